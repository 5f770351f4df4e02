"""Find the model's tensors in the files, so that the files can say which side is at fault."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from pytest_ckpt.formats import Folder
from pytest_ckpt.state.matching import Values, is_named_after, match_names
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor
from pytest_ckpt.state.wrappers import clean_name


@dataclass(frozen=True)
class Copy:
    """A tensor in a file, which may be a whole one of the model's or a piece."""

    file: str
    key: str
    tensor: LazyTensor

    def equals(self, other: LazyTensor) -> bool:
        try:
            return self.tensor.shape == other.shape and self.tensor.digest == other.digest
        except OSError:  # The load has removed the file.
            return False


@dataclass
class SavedTensors:
    """`copies` go by the model's names. `unmatched` match no name, and so may be any tensor renamed."""

    model: State = field(default_factory=State)
    expected: list[str] = field(default_factory=list)
    """The tensors that a checkpoint has to hold."""
    copies: dict[str, list[Copy]] = field(default_factory=dict)
    unmatched: list[Copy] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The files that may hold tensors which cannot be listed."""
    keys: list[str] = field(default_factory=list)
    """Those of every value in the files, tensor or not."""
    is_empty: bool = True
    is_all_listed: bool = False
    """Whether the files have the model, and nothing beside their `keys`."""

    @classmethod
    def of(cls, folder: Folder, model: State, left_out: Collection[str]) -> Self:
        excused = {*model.transient, *model.unsaved, *left_out}
        opaque = [file for file, contents in folder.contents.items() if contents.is_opaque]
        self = cls(model, [name for name in model.tensors if name not in excused])
        self.unread = [*folder.unknown, *folder.invalid, *opaque]
        self.is_empty = not self.unread and not any(each.tensors for each in folder.contents.values())
        self.keys = [
            clean_name(key) for each in folder.contents.values() for key in (*each.tensors, *each.others)
        ]
        for file, contents in folder.contents.items():
            copies = [Copy(file, key, tensor) for key, tensor in contents.tensors.items()]
            found = self._match(file, contents.tensors)
            for copy in copies:
                name = found.get(copy.key)
                (self.copies.setdefault(name, []) if name else self.unmatched).append(copy)
        holds_module = any(each.holds_module for each in folder.contents.values())
        self.is_all_listed = bool(self.copies) and not self.unread and not holds_module
        return self

    def _match(self, file: str, tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
        """The model's name for each key. A file is taken for one of the model's modules only on evidence."""
        for copy in match_names(file, tensors, Values([self.model])):
            is_equal = (
                Copy(file, "", saved).equals(self.model.tensors[name]) for name, saved in copy.tensors.items()
            )
            if not copy.part or is_named_after(file, copy.part) or any(is_equal):
                return {key: name for name, key in copy.keys.items()}
        return {}

    def every_copy(self) -> list[Copy]:
        return [*self.unmatched, *(copy for copies in self.copies.values() for copy in copies)]

    def lacks_key(self, name: str) -> bool:
        """Whether it is certain that no file has a value at or below this key."""
        return self.is_all_listed and not any(f".{name}." in f".{key}." for key in self.keys)

    def lacks_values(self, digest: str) -> bool:
        return self.is_all_listed and all(copy.tensor.digest != digest for copy in self.unmatched)

    def named(self, name: str) -> list[Copy]:
        """The copies under this name, or else under one that is tied to it."""
        tied = (
            copy
            for partner in sorted(self.model.ties.partners(name))
            for copy in self.copies.get(partner, ())
        )
        return self.copies.get(name) or list(tied)

    def holding(self, name: str, value: LazyTensor) -> Copy | None:
        return next((copy for copy in (*self.named(name), *self.unmatched) if copy.equals(value)), None)

    def not_seen(self) -> list[str]:
        """The tensors that are expected and that no file lists under any of their names."""
        return (
            []
            if self.unread
            else [name for name in self.expected if not self.named(name) and "[" not in name]
        )

    def lacking(self) -> list[str]:
        """`not_seen`, where no key of another spelling could be the tensor."""
        weight_files = {copy.file for copies in self.copies.values() for copy in copies}
        sizes = {self.model.tensors[name].numel for name in self.not_seen()}
        could_be = any(copy.file in weight_files or copy.tensor.numel in sizes for copy in self.unmatched)
        return [] if could_be or not self.copies else self.not_seen()
