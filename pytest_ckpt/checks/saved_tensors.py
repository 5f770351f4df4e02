"""Find the model's tensors in the files, so that the files can say which side is at fault."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from pytest_ckpt.formats import Folder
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
    """`copies` go by the model's names. `strangers` match no name, and so may be any tensor renamed."""

    model: State = field(default_factory=State)
    due: list[str] = field(default_factory=list)
    """The tensors that a checkpoint has to hold."""
    copies: dict[str, list[Copy]] = field(default_factory=dict)
    strangers: list[Copy] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The files that may hold tensors which cannot be listed."""
    is_empty: bool = True

    @classmethod
    def of(cls, folder: Folder, model: State, left_out: Collection[str]) -> Self:
        excused = {*model.transient, *model.unsaved, *left_out}
        opaque = [file for file, contents in folder.contents.items() if contents.is_opaque]
        self = cls(model, [name for name in model.tensors if name not in excused])
        self.unread = [*folder.unknown, *folder.invalid, *opaque]
        self.is_empty = not self.unread and not any(each.tensors for each in folder.contents.values())
        names = {_as_key(name): name for name in model.tensors}
        for file, contents in folder.contents.items():
            if not self._match(file, contents.tensors, names):
                self._match(file, contents.tensors, dict(self._shortened()), is_last_try=True)
        return self

    def _match(
        self,
        file: str,
        tensors: Mapping[str, LazyTensor],
        names: Mapping[str, str],
        is_last_try: bool = False,
    ) -> bool:
        """A file may hold the model under a prefix: `module.`, or its key in an outer dict."""
        keys = {key: clean_name(key) for key in tensors}
        prefixes = Counter(
            key[:start]
            for key in keys.values()
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if key[start:] in names
        )
        prefix = prefixes.most_common(1)[0][0] if prefixes else ""
        for key, cleaned in keys.items() if prefixes or is_last_try else ():
            name = names.get(cleaned[len(prefix) :]) if cleaned.startswith(prefix) else None
            (self.copies.setdefault(name, []) if name else self.strangers).append(
                Copy(file, key, tensors[key])
            )
        return bool(prefixes)

    def _shortened(self) -> Iterator[tuple[str, str]]:
        """peft saves each tensor without the part of its name that says which adapter it belongs to."""
        adapters = {path.split(".")[1] for path in self.model.settings if path.startswith("peft_config.")}
        for name in self.due if adapters else ():
            yield (
                ".".join(part for part in name.split(".") if part not in (*adapters, "modules_to_save")),
                name,
            )

    def named(self, name: str) -> list[Copy]:
        """The copies under this name, or else under one that is tied to it."""
        tied = (copy for each in sorted(self.model.ties.partners(name)) for copy in self.copies.get(each, ()))
        return self.copies.get(name) or list(tied)

    def holding(self, name: str, value: LazyTensor) -> Copy | None:
        return next((copy for copy in (*self.named(name), *self.strangers) if copy.equals(value)), None)

    def not_seen(self) -> list[str]:
        """The tensors that are due and that no file lists under any of their names."""
        return [] if self.unread else [name for name in self.due if not self.named(name) and "[" not in name]

    def lacking(self) -> list[str]:
        """`not_seen`, where no key of another spelling could be the tensor."""
        weight_files = {copy.file for copies in self.copies.values() for copy in copies}
        sizes = {self.model.tensors[name].numel for name in self.not_seen()}
        could_be = any(each.file in weight_files or each.tensor.numel in sizes for each in self.strangers)
        return [] if could_be or not self.copies else self.not_seen()


def _as_key(name: str) -> str:
    """Extra state is named as Python indexes it, and files are flattened with dots."""
    return re.sub(r"\['?([^]']*)'?\]", r".\1", name)
