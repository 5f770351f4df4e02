"""Judge the weight files on their own, whatever the load makes of them."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pytest_ckpt.checks.compare import DROPPED
from pytest_ckpt.checks.weight_files import Invalid, Stored, list_tensors, read_index
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.workers.causes import GATHER

NOT_GATHERED = (
    "The state was not gathered: the state dict came from the sharded or the unwrapped model, so it holds "
    "this rank's local or flat shards.",
    GATHER,
)
_CUT = ("The tensor was flattened, cut or emptied before it was written.", "Save each tensor whole.")
_BROKEN = (
    "The write did not finish, several writers met, or an earlier save left files behind.",
    "Save into a new folder from one rank, close every file, and then rename the folder into place.",
)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)")
_INDEX = re.compile(r"(.+)(\.safetensors|\.bin)\.index(\.\w+|)\.json")  # The last group is a variant.
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
_TEXT = (".json", ".txt", ".md", ".yaml", ".yml", ".jinja", ".log", ".py")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


@dataclass
class Audit:
    """What the files hold. `pieces` has, for each tensor of the model, its copies and parts by file."""

    folder: Path
    truth: Snapshot
    files: list[Path]
    invalid: dict[str, str] = field(default_factory=dict)
    pieces: dict[str, list[tuple[Path, Stored]]] = field(default_factory=dict)
    strangers: list[str] = field(default_factory=list)
    """Keys that match no name of the model, in files of which others do."""
    has_unknown_format: bool = False
    has_tensors: bool = False

    @classmethod
    def of(cls, folder: Path, truth: Snapshot) -> Self:
        self = cls(folder, truth, files_in(folder))
        listings: dict[Path, list[Stored]] = {}
        for file in self.files:
            try:
                stored = list_tensors(file)
            except Invalid as error:
                self._reject(file, str(error))
                continue
            if stored is not None:
                listings[file] = stored
                self._match(file, stored)
            elif file.suffix not in (*_TEXT, ".distcp") and file.stat().st_size:
                self.has_unknown_format = True
        self._check_indexes(listings)
        return self

    def _reject(self, file: Path, reason: str) -> None:
        self.invalid.setdefault(str(file.relative_to(self.folder)), reason)

    def _match(self, file: Path, stored: list[Stored]) -> None:
        """A file may hold the model under a prefix: `module.`, or its key in an outer dict."""
        self.has_tensors = self.has_tensors or bool(stored)
        keys = [_WRAPPERS.sub("", each.key) for each in stored]
        prefixes = Counter(
            key[:start]
            for key in keys
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if key[start:] in self.truth.tensors
        )
        prefix = prefixes.most_common(1)[0][0] if prefixes else ""
        for key, each in zip(keys, stored, strict=True):
            if key.startswith(prefix) and key[len(prefix) :] in self.truth.tensors:
                self.pieces.setdefault(key[len(prefix) :], []).append((file, each))
            elif key.startswith(prefix) and (prefixes or file.suffix == ".safetensors"):
                self.strangers.append(key)

    def _check_indexes(self, listings: Mapping[Path, list[Stored]]) -> None:
        indexed: set[Path] = set()
        for index in (file for file in self.files if _INDEX.fullmatch(file.name)):
            try:
                shards = {key: index.parent / name for key, name in read_index(index).items()}
            except Invalid as error:
                self._reject(index, str(error))
                continue
            indexed.update(shards.values())
            held = {
                shard: {each.key for each in listings[shard]} for shard in {*shards.values()} & {*listings}
            }
            if gone := sorted({shard.name for shard in shards.values() if not shard.is_file()}):
                self._reject(
                    index, f"is stale or incomplete: it lists {listed(gone)}, missing from the folder"
                )
            elif absent := [key for key, shard in shards.items() if key not in held.get(shard, {key})]:
                self._reject(index, f"places {listed(absent)} in a shard without it")
            elif unlisted := sorted({key for keys in held.values() for key in keys} - set(shards)):
                self._reject(index, f"does not list {listed(unlisted)}, though a shard holds it")
            whole = index.with_name(_INDEX.sub(r"\1\3\2", index.name))
            if whole in self.files and whole not in shards.values() and not gone:
                self._reject(whole, f"lies beside {index.name}: one is stale, and loaders prefer this one")
        for file in self.files:
            if (
                _SHARD.fullmatch(file.name)
                and file not in indexed
                and any(i.parent == file.parent for i in indexed)
            ):
                self._reject(file, "is a stale shard: the index does not list it")

    def not_seen(self, left_out: Collection[str] = ()) -> set[str]:
        """The tensors that should be in a file and are in none that could be read, under any tied name."""
        if not self.has_tensors or self.has_unknown_format:
            return set()
        due = set(self.truth.tensors) - {*self.truth.transient, *self.truth.unsaved, *left_out, *self.pieces}
        return {
            name for name in due if not self.truth.ties.partners(name) & set(self.pieces) and "[" not in name
        }

    def lacking(self, left_out: Collection[str] = ()) -> set[str]:
        """`not_seen`, where no key of another spelling could be the tensor."""
        return set() if self.strangers or self.invalid or not self.pieces else self.not_seen(left_out)

    def holds_no_weights(self) -> bool:
        return not (self.has_tensors or self.has_unknown_format or self.invalid)

    def structure(self) -> list[Finding]:
        if not self.invalid:
            return []
        lines = [f"{name} {reason}" for name, reason in self.invalid.items()]
        return [Finding("file-invalid", list(self.invalid), "\n".join(lines[:8]), *_BROKEN)]

    def shapes(self, *, came_back: bool, sharded: bool, writers: Mapping[Path, int]) -> list[Finding]:
        """Tensors that were saved flat, empty or in part.

        A load that restores them proves a format that reshapes or splits on purpose. Then only a copy
        that has lost elements counts, such as a second checkpoint in a subfolder.
        """
        wrong: dict[str, tuple[Path, Stored]] = {}
        for name, entry in self.truth.tensors.items():
            odd = [(file, each) for file, each in self.pieces.get(name, ()) if each.shape != entry.shape]
            size = math.prod(entry.shape)
            if not odd or (came_back and not sharded and all(each.numel for _, each in odd)):
                continue
            is_one_set = (
                len({file.parent for file, _ in odd}) == 1 or len({writers.get(f) for f, _ in odd}) > 1
            )
            is_complete = (
                sum(each.numel for _, each in odd) >= size if is_one_set else odd[0][1].numel >= size
            )
            is_rearranged = len(odd) == 1 and is_complete and len(odd[0][1].shape) > 1
            if not (is_complete and (came_back or len(odd) > 1)) and not is_rearranged:
                wrong[name] = odd[0]
        if not wrong:
            return []
        name, (file, stored) = next(iter(wrong.items()))
        kind = "empty" if not stored.numel else "flat" if len(stored.shape) == 1 else "partial"
        message = (
            f"{name}: {self.truth.tensors[name].shape} was saved as {stored.shape}{more(len(wrong) - 1)}\n"
            f"{file.relative_to(self.folder)} holds {kind} tensors in place of whole ones"
        )
        return [Finding("shape-changed", list(wrong), message, *(NOT_GATHERED if sharded else _CUT))]

    def missing(self, names: Collection[str]) -> list[Finding]:
        ordered = [name for name in self.truth.tensors if name in names]
        if not ordered:
            return []
        message = f"{ordered[0]} is not in the checkpoint{more(len(ordered) - 1)}"
        return [Finding("tensor-missing", ordered, message, *DROPPED)]
