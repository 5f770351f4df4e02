"""The safetensors format."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pytest_ckpt.formats.readers import Contents, Invalid, Strided, check_shape, row_major

_DTYPES = {
    f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint", "float") for n in (8, 16, 32, 64)
}
_DTYPES |= {f"F8_{kind.upper()}": f"float8_{kind}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_DTYPES |= {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"}


def read(file: Path) -> Contents | None:
    """Any name will do for a file that begins as this format's do: with a length, and then JSON."""
    if file.suffix != ".safetensors":
        with open(file, "rb") as opened:
            if opened.read(10)[4:] != b'\0\0\0\0{"':
                return None
    try:
        return _contents(file)
    except (SafetensorError, ValueError) as error:
        raise Invalid(f"is not a whole safetensors file: {error}") from None


def _contents(file: Path) -> Contents:
    # The library validates the header, but does not say where a tensor lies.
    with open(file, "rb") as opened, safe_open(file, framework="np"):
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        start = opened.tell()
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for key, each in header.items():
        if dtype := _DTYPES.get(each["dtype"]):
            shape, (first, end) = each["shape"], each["data_offsets"]
            if each["dtype"] == "F4":  # The header counts values, and torch counts their pairs.
                shape = [*shape[:-1], shape[-1] // 2]
            check_shape(shape, end - first)
            tensors[key] = Strided(dtype, shape, file, start + first, row_major(shape)).lazy()
    # `save_model` notes there which tied names it left out.
    aliases = {name: kept for name, kept in metadata.items() if kept in tensors}
    return Contents(tensors, is_opaque=len(tensors) < len(header), aliases=aliases)
