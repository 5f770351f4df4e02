"""List the tensors in a weight file, without loading them and without running any code from it."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError, safe_open

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


class Invalid(Exception):
    """The file claims a format that it does not keep."""


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. `is_local` marks one rank's part of a DTensor or ShardedTensor."""

    key: str
    shape: list[int]
    is_local: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def list_tensors(file: Path) -> list[Stored] | None:
    """The file's tensors, or None for a format that is not known."""
    if file.suffix == ".safetensors":
        return _safetensors(file)
    if file.name == ".metadata":
        return _dcp(file)
    if file.suffix in _TORCH_SUFFIXES:
        return _torch(file)
    return None


def read_index(file: Path) -> dict[str, str]:
    """A shard index: the file of each tensor."""
    try:
        weight_map = json.loads(file.read_bytes())["weight_map"]
        return {str(key): str(shard) for key, shard in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Invalid(f"is not a shard index: {error!r}") from None


def _safetensors(file: Path) -> list[Stored]:
    try:
        with safe_open(file, framework="np") as opened:
            return [Stored(key, opened.get_slice(key).get_shape()) for key in opened.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise Invalid(f"is not a whole safetensors file: {error}") from None


def _torch(file: Path) -> list[Stored] | None:
    with open(file, "rb") as opened:
        magic = opened.read(2)
    if not magic and file.suffix != ".bin":
        raise Invalid("is empty")
    if magic != b"PK":
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", name)]
            content = _outline(archive.open(names[0])) if names else None
    except zipfile.BadZipFile as error:
        raise Invalid(f"is not a whole torch file: {error}") from None
    if not isinstance(content, dict | list | tuple):
        return [] if isinstance(content, _Object) and content.name.endswith("Arguments") else None
    return list(_tensors_in(content, ""))


def _dcp(file: Path) -> list[Stored] | None:
    with open(file, "rb") as opened:
        metadata = _outline(opened)
    if metadata is None:
        raise Invalid("is not whole checkpoint metadata")
    try:
        described, stored = metadata.state["state_dict_metadata"], metadata.state["storage_data"]
        parts = [each.state for each in stored.values()]
        for part in parts:
            shard = file.parent / part["relative_path"]
            if not shard.is_file() or shard.stat().st_size < part["offset"] + part["length"]:
                raise Invalid(f"lists {shard.name}, which is missing or cut off")
        sizes = {key: each.state["size"] for key, each in described.items() if "Tensor" in each.name}
        return [Stored(key, list(size.args[0])) for key, size in sizes.items()]
    except (AttributeError, KeyError, TypeError):
        return None


class _Object:
    """Stands in for every class and function that a pickle names, and keeps what it was given."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> "_Object":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> None:
        """Whatever else a pickle does to it is ignored."""

    __setitem__ = append = extend = __call__


class _Dict(dict[Any, Any]):
    """Unlike a plain dict it takes attributes, as a state dict's `_metadata`."""


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Dict if name == "OrderedDict" else type(name, (_Object,), {"name": name})

    def persistent_load(self, pid: Any) -> None:
        return None


def _outline(file: IO[bytes]) -> Any:
    try:
        return _Outliner(file).load()
    except Exception:  # Objects that need more than a stand-in, or a damaged pickle.
        return None


def _tensors_in(value: Any, key: str, is_local: bool = False) -> Iterator[Stored]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _tensors_in(each, key if is_local else f"{key}.{name}".lstrip("."), is_local)
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from _tensors_in(each, key if is_local else f"{key}.{index}".lstrip("."), is_local)
    elif isinstance(value, _Object) and value.name.startswith("_rebuild_tensor"):
        yield Stored(key, list(value.args[2]), is_local)
    elif isinstance(value, _Object) and value.name.startswith("_rebuild_parameter"):
        yield from _tensors_in(value.args[0], key, is_local)
    elif isinstance(value, _Object) and value.name in ("_rebuild_from_type_v2", "ShardedTensor", "Shard"):
        kind = getattr(value.args[1], "name", "") if value.args else value.name
        if kind in ("DTensor", "ShardedTensor", "Shard"):
            yield from _tensors_in([value.args, value.state], key, is_local=True)
        elif value.args[0].name.startswith("_rebuild_tensor"):
            yield Stored(key, list(value.args[2][2]), is_local)
