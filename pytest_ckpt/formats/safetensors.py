"""The safetensors format."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pytest_ckpt.formats.contents import Contents, Invalid, Region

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
        # The library validates the header, but does not say where a tensor lies.
        with safe_open(file, framework="np"), open(file, "rb") as opened:
            header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            start = opened.tell()
    except SafetensorError as error:
        raise Invalid(f"is not a whole safetensors file: {error}") from None
    header.pop("__metadata__", None)
    tensors = {
        key: Region(file, start + each["data_offsets"][0], _DTYPES[each["dtype"]], each["shape"]).lazy()
        for key, each in header.items()
        if each["dtype"] in _DTYPES
    }
    return Contents(tensors, is_opaque=len(tensors) < len(header))
