"""What `torch.save` writes, as a zip archive or in the legacy layout, and TorchScript archives."""

import io
import mmap
import re
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_ckpt.formats import pickles
from pytest_ckpt.formats.readers import Contents, Damage, Invalid, itemsize
from pytest_ckpt.formats.torch_objects import Decoder

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_MARKER = re.compile(r"done|success|complete|finished|ready|marker", re.IGNORECASE)
_BLOCK = 1 << 20
_ZIP_MAGIC = b"PK\3\4"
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
    return (head.startswith(_ZIP_MAGIC) and b"/data.pkl" in head) or _LEGACY_MAGIC in head[:32]


def read_archive(file: Path, end: int, start: int = 0) -> Contents | None:
    """What one call of `torch.save` wrote between two offsets of a file."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end, access=mmap.ACCESS_READ) as data:
        head = data[start : start + 32]
        try:
            if head.startswith(_ZIP_MAGIC):
                return _zip(file, data, start)
            return _legacy(file, data, start) if _LEGACY_MAGIC in head else None
        except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error, *pickles.DAMAGE) as error:
            raise Invalid(f"is not a whole torch file: {error}") from None


def verify_checksums(file: Path, end: int | None = None, start: int = 0) -> None:
    """Read all of an archive that was listed. `torch.load` would not notice that a byte has changed."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end or 0, access=mmap.ACCESS_READ) as data:
        if data[start : start + 4] != _ZIP_MAGIC:
            return
        for name, (span, expected) in _records(data, start).items():
            opened.seek(span.start)
            checksum = 0
            for at in range(span.start, span.stop, _BLOCK):
                checksum = zlib.crc32(opened.read(min(_BLOCK, span.stop - at)), checksum)
            if expected not in (checksum, 0):  # torch can be told to write none.
                reason = f"has changed since it was written: its record {name} fails its checksum"
                raise Invalid(reason, Damage.ALTERED)


class _Window(io.RawIOBase):
    """The bytes from `start` on, as a stream of their own.

    `zipfile` counts the offsets of a zip64 archive from the beginning of its stream, so it must not see the
    archives that stand before this one in a DCP file.
    """

    def __init__(self, data: Any, start: int) -> None:
        self._data, self._start, self._position = data, start, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data) - self._start)[whence]
        if position < 0:
            raise OSError("the position is before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        first = self._start + self._position
        read: bytes = self._data[first : None if size < 0 else first + size]
        self._position += len(read)
        return read


def _records(data: Any, start: int) -> dict[str, tuple[slice, int]]:
    """Where each record that is not compressed lies in the file, and its checksum."""
    found = {}
    for entry in zipfile.ZipFile(_Window(data, start)).infolist():
        if entry.compress_type == zipfile.ZIP_STORED:
            name_and_padding = struct.unpack_from("<2H", data, start + entry.header_offset + 26)
            first = start + entry.header_offset + 30 + sum(name_and_padding)
            span = slice(first, min(first + entry.file_size, len(data)))
            found[entry.filename.partition("/")[2]] = span, entry.CRC
    return found


def _zip(file: Path, data: Any, start: int) -> Contents | None:
    records = _records(data, start)
    if "data.pkl" not in records:
        return None
    spans = {name.removeprefix("data/"): span for name, (span, _) in records.items()}
    pickled = data[spans["data.pkl"]]
    is_big_endian = "byteorder" in spans and data[spans["byteorder"]] == b"big"
    if is_big_endian:
        return Contents({}, is_opaque=True, has_checksums=True)
    contents = Decoder(file, spans).contents(pickles.load(io.BytesIO(pickled))[0], len(pickled))
    is_opaque = contents.is_opaque or any(name.startswith("constants/") for name in records)
    return replace(contents, is_opaque=is_opaque, has_checksums=records["data.pkl"][1] != 0)


def _legacy(file: Path, data: Any, start: int) -> Contents | None:
    """Three pickles of preamble, the object, the storages' keys, and each storage after its length."""
    data.seek(start)
    *_, (value, references), (keys, _) = (pickles.load(data) for _ in range(5))
    dtypes = {
        reference[2]: pickles.dtype_of(reference[1]) for reference in references if reference[0] == "storage"
    }
    if not dtypes.keys() >= set(keys):
        return None
    storages, end = {}, data.tell()
    pickled_bytes = end - start
    for key in keys:
        start = end + 8
        end = start + struct.unpack_from("<Q", data, end)[0] * itemsize(dtypes[key])
        storages[key] = slice(start, min(end, len(data)))
    return Decoder(file, storages).contents(value, pickled_bytes)
