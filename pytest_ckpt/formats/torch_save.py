"""What `torch.save` writes, as a zip archive or in the legacy layout, and TorchScript archives."""

import io
import mmap
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_ckpt.formats import pickles
from pytest_ckpt.formats.contents import Contents, Invalid
from pytest_ckpt.formats.readers import itemsize
from pytest_ckpt.formats.torch_objects import Decoder

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_MARKER = re.compile(r"done|success|complete|finished|ready|marker", re.IGNORECASE)
_BLOCK = 1 << 20
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read(file: Path) -> Contents | None:
    """Any name will do for a whole file. A damaged one is this format's only if its suffix says so."""
    if size := file.stat().st_size:
        try:
            return read_archive(file, size)
        except Invalid:
            if file.suffix in (*_SUFFIXES, ".pkl"):
                raise
    elif file.suffix in _SUFFIXES and file.suffix != ".bin" and not _MARKER.search(file.stem):
        raise Invalid("is empty")
    return None


def begins(head: bytes) -> bool:
    """Whether these are the first bytes of what `torch.save` writes."""
    return (head.startswith(b"PK") and b"/data.pkl" in head) or _LEGACY_MAGIC in head[:32]


def read_archive(file: Path, end: int, start: int = 0) -> Contents | None:
    """What one call of `torch.save` wrote between two offsets of a file."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end, access=mmap.ACCESS_READ) as data:
        head = data[start : start + 32]
        try:
            if head.startswith(b"PK"):
                return _zip(file, data)
            return _legacy(file, data, start) if _LEGACY_MAGIC in head else None
        except (zipfile.BadZipFile, NotImplementedError, struct.error, *pickles.DAMAGE) as error:
            raise Invalid(f"is not a whole torch file: {error}") from None


def verify_checksums(file: Path, end: int | None = None, start: int = 0) -> None:
    """Read all of an archive that was listed. `torch.load` would not notice that a byte has changed."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end or 0, access=mmap.ACCESS_READ) as data:
        if data[start : start + 2] != b"PK":
            return
        for name, span, expected in _records(data):
            opened.seek(span.start)
            checksum = 0
            for at in range(span.start, span.stop, _BLOCK):
                checksum = zlib.crc32(opened.read(min(_BLOCK, span.stop - at)), checksum)
            if expected not in (checksum, 0):  # torch can be told to write none.
                raise Invalid(f"has changed since it was written: its record {name} fails its checksum")


def _records(data: Any) -> Iterator[tuple[str, slice, int]]:
    for entry in zipfile.ZipFile(data).infolist():
        if entry.compress_type == zipfile.ZIP_STORED:
            lengths = struct.unpack_from(
                "<2H", data, entry.header_offset + 26
            )  # Of the name and the padding.
            start = entry.header_offset + 30 + sum(lengths)
            yield (
                entry.filename.partition("/")[2],
                slice(start, min(start + entry.file_size, len(data))),
                entry.CRC,
            )


def _zip(file: Path, data: Any) -> Contents | None:
    records = {name: span for name, span, _ in _records(data)}
    if "data.pkl" not in records:
        return None
    value, _ = pickles.load(io.BytesIO(data[records["data.pkl"]]))
    decoder = Decoder(file, {name.removeprefix("data/"): span for name, span in records.items()})
    return decoder.contents(value, is_opaque=any(name.startswith("constants/") for name in records))


def _legacy(file: Path, data: Any, start: int) -> Contents | None:
    """Three pickles of preamble, the object, the storages' keys, and each storage after its length."""
    data.seek(start)
    *_, (value, references), (keys, _) = (pickles.load(data) for _ in range(5))
    dtypes = {each[2]: pickles.dtype_of(each[1]) for each in references if each[0] == "storage"}
    if not dtypes.keys() >= set(keys):
        return None
    storages, end = {}, data.tell()
    for key in keys:
        start = end + 8
        end = start + struct.unpack_from("<Q", data, end)[0] * itemsize(dtypes[key])
        storages[key] = slice(start, min(end, len(data)))
    return Decoder(file, storages).contents(value)
