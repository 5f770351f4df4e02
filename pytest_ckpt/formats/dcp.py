"""A distributed checkpoint: `.metadata` says where each chunk of a tensor lies in the files beside it."""

import io
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pytest_ckpt.formats import pickles
from pytest_ckpt.formats.readers import (
    Box,
    Contents,
    Damage,
    Invalid,
    Reader,
    block_reader,
    check_shape,
    sizes,
)
from pytest_ckpt.formats.torch_save import read_archive, verify_checksums


@dataclass(frozen=True)
class SavedItem:
    """One call of `torch.save` within a `.distcp` file."""

    file: Path
    start: int
    end: int

    def contents(self) -> Contents:
        try:
            contents = read_archive(self.file, self.end, self.start)
        except Invalid:
            contents = None
        if contents is None:
            raise self._damaged()
        return contents

    def verify(self) -> None:
        self.contents()
        try:
            verify_checksums(self.file, self.end, self.start)
        except Invalid:
            raise self._damaged() from None

    def _damaged(self) -> Invalid:
        reason = f"lists {self.file.name}, which is damaged between bytes {self.start} and {self.end}"
        return Invalid(reason, Damage.ALTERED)


@dataclass(frozen=True)
class Chunked(Reader):
    chunks: list[tuple[Box, SavedItem]]

    def block(self, box: Box) -> Tensor:
        values = self.empty(sizes(box)).zero_()
        for place, record in self.chunks:
            common = [
                slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, place, strict=True)
            ]
            if all(each.start < each.stop for each in common):
                chunk = record.contents().tensors.get("")
                if chunk is None or chunk.shape != sizes(place):
                    raise Invalid(f"lists {record.file.name}, which holds a chunk of another kind or shape")
                values[_within(box, common)] = block_reader(chunk)(_within(place, common))
        return values


def _within(outer: Box, inner: list[slice]) -> Box:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


def read(file: Path) -> Contents | None:
    """Where the ranks saved without collectives, each has its own `__N.metadata`, with only its chunks."""
    if not (name := re.fullmatch(r"(__\d+)?\.metadata", file.name)):
        return None
    try:
        return _contents(
            file.parent, pickles.load(io.BytesIO(file.read_bytes()))[0].state, is_one_rank=bool(name[1])
        )
    except pickles.DAMAGE:
        raise Invalid("is not whole checkpoint metadata") from None


def _contents(folder: Path, metadata: dict[str, Any], *, is_one_rank: bool) -> Contents:
    described, places = metadata["state_dict_metadata"], metadata["storage_data"]
    records: dict[str, dict[tuple[int, ...], SavedItem]] = defaultdict(dict)
    for index, place in places.items():
        shard, start = folder / place.state["relative_path"], place.state["offset"]
        if not shard.is_file() or shard.stat().st_size < (end := start + place.state["length"]):
            damage = Damage.CUT if shard.is_file() else Damage.LOST
            raise Invalid(f"lists {shard.name}, which is missing or cut off", damage)
        offsets = index.state["offset"].args[0] if index.state.get("offset") else ()
        records[index.state["fqn"]][offsets] = SavedItem(shard, start, end)
    if any("transform_descriptors" in place.state for place in places.values()):  # Compressed.
        return Contents({}, frozenset(described), is_opaque=True)
    tensors, values, is_opaque = {}, dict[str, Any](), False
    for key, each in described.items():
        if each.name == "TensorStorageMetadata":
            tensors[key] = _tensor(key, each.state, records[key], is_one_rank).lazy()
            continue
        inner = records[key][()].contents()
        values |= {f"{key}.{name}".rstrip("."): value for name, value in inner.values.items()}
        is_opaque |= inner.is_opaque or bool(inner.tensors)
    others = frozenset(described.keys() - tensors.keys())
    return Contents(tensors, others, is_opaque, values, has_checksums=True)


def _tensor(
    key: str, described: dict[str, Any], records: dict[tuple[int, ...], SavedItem], is_one_rank: bool
) -> Chunked:
    shape, chunks = list(described["size"].args[0]), []
    check_shape(shape, sum(record.end - record.start for record in records.values()))
    for chunk in described["chunks"]:
        offsets, lengths = (chunk.state[name].args[0] for name in ("offsets", "sizes"))
        box = tuple(slice(at, at + length) for at, length, _ in zip(offsets, lengths, shape, strict=True))
        if offsets in records:
            chunks.append((box, records[offsets]))
    if is_one_rank and len(chunks) == 1:  # The rank's piece stands for the tensor, as in a pickled DTensor.
        shape = sizes(chunks[0][0])
        chunks = [(tuple(slice(0, size) for size in shape), chunks[0][1])]
    if not is_one_rank and (held := sum(math.prod(sizes(box)) for box, _ in chunks)) < math.prod(shape):
        raise Invalid(f"has chunks for only {held} of the {math.prod(shape)} elements of {key}")
    return Chunked(pickles.dtype_of(described["properties"].state[0]), shape, chunks)
