"""A distributed checkpoint: `.metadata` says where each chunk of a tensor lies in the files beside it."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from pytest_ckpt.formats import pickles
from pytest_ckpt.formats.contents import Contents, Invalid
from pytest_ckpt.formats.torch_save import read_archive
from pytest_ckpt.state.tensors import LazyTensor


class _Chunk(NamedTuple):
    file: Path
    start: int
    end: int
    offsets: tuple[int, ...]


def read(file: Path) -> Contents | None:
    if file.name != ".metadata":
        return None
    try:
        with open(file, "rb") as opened:
            metadata = pickles.load(opened)[0].state
        chunks, is_opaque = defaultdict(list), False
        for index, place in metadata["storage_data"].items():
            shard, start = file.parent / place.state["relative_path"], place.state["offset"]
            if not shard.is_file() or shard.stat().st_size < (end := start + place.state["length"]):
                raise Invalid(f"lists {shard.name}, which is missing or cut off")
            offsets = index.state["offset"].args[0] if index.state.get("offset") else ()
            chunks[index.state["fqn"]].append(_Chunk(shard, start, end, offsets))
            is_opaque |= "transform_descriptors" in place.state or shard.suffix == ".safetensors"
        tensors, described = {}, metadata["state_dict_metadata"]
        for key, each in described.items():
            if each.name == "TensorStorageMetadata" and not is_opaque:
                dtype, shape = each.state["properties"].state[0].name, list(each.state["size"].args[0])
                tensors[key] = LazyTensor(dtype, shape, partial(_assemble, key, dtype, shape, chunks[key]))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Invalid("is not whole checkpoint metadata") from None
    return Contents(tensors, frozenset(described.keys() - tensors.keys()), is_opaque)


def _assemble(key: str, dtype: str, shape: list[int], chunks: list[_Chunk]) -> torch.Tensor:
    whole = torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu")
    for chunk in chunks:
        contents = read_archive(chunk.file, chunk.end, chunk.start)
        if contents is None or "" not in contents.tensors:
            raise Invalid(f"places {key} in {chunk.file.name}, where there is no plain tensor")
        part = contents.tensors[""].read()
        if part.shape == whole.shape:
            return part
        whole[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, part.shape, strict=True))] = part
    return whole
