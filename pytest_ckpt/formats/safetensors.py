"""The safetensors format."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pytest_ckpt.formats.contents import Contents, Invalid
from pytest_ckpt.formats.readers import Strided, check_shape, row_major

_DTYPES = {
    f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint", "float") for n in (8, 16, 32, 64)
}
_DTYPES |= {f"F8_{kind.upper()}": f"float8_{kind}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_DTYPES |= {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


def read(file: Path) -> Contents | None:
    if file.suffix != ".safetensors":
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
            check_shape(shape, end - first)
            tensors[key] = Strided(dtype, shape, file, start + first, row_major(shape)).lazy()
    aliases = {
        name: kept for name, kept in metadata.items() if kept in tensors
    }  # As `save_model` notes them.
    return Contents(tensors, is_opaque=len(tensors) < len(header), aliases=aliases)
