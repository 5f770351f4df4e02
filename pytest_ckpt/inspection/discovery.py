"""Which files make up each checkpoint at a path.

What the files record decides: whether they hold weights, an optimizer and a step. A name such as
`checkpoint-500` speaks for files that record none of that, as a torn file does.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TypeVar

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.formats import Folder, Invalid, read_folder, recorded_step, text, zero
from pytest_ckpt.formats.folder import INDEX, SHARD, shards_in
from pytest_ckpt.formats.training import GLOBAL_STEP_NAMES, counts, optimizer_steps
from pytest_ckpt.inspection.weights import INNER_FOLDER, RANK_FILE, STANDARD, weights_in

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)

NUMBERED = re.compile(
    r"(?<![a-z])(?:checkpoint|ckpt|step|epoch|iter|save|snapshot)[a-z]*[-_=.]?\d+(?:_\d+(?![\da-z]))*"
    r"|^\d+$|(?<![a-z])(?:last|latest)(?:-v\d+)?(?=$|\.)",
    re.I,
)
_ENDS_IN_NUMBER = re.compile(r"(?:.*[-_])?(\d+)(\.[a-z]+)+")
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".tar")
# A folder with one of these was laid out by Trainer or Accelerate, and its files belong together.
_OF_A_LIBRARY = {"training_args.bin", "trainer_state.json", "random_states_0.pkl"}
_SETTING = re.compile(r"hyper_parameters\..*|(.*\.)?(seed|learning_rate|initial_lr|weight_decay)")


@dataclass(frozen=True)
class Outline:
    """What the headers of some files show.

    `shapes` and `settings` are hashes, to tell runs apart by. `updates` has what each optimizer has counted.
    """

    step: int | None = None
    epoch: int | None = None
    has_weights: bool = False
    has_optimizer: bool = False
    shapes: int = 0
    settings: int = 0
    updates: tuple[int, ...] = ()

    @classmethod
    def of(cls, folder: Folder) -> "Outline":
        sets = weights_in(folder)
        shapes = {
            (key, *tensor.shape) for found in sets if found.is_model for key, tensor in found.weights.items()
        }
        values = {key: value for found in sets for key, value in found.contents.values.items()}
        settings = {key: value for key, value in values.items() if _SETTING.fullmatch(key)}
        if not any(key.endswith("initial_lr") for key in settings):  # No scheduler changes it.
            settings |= {key: value for key, value in values.items() if key.endswith("param_groups.0.lr")}
        # Any other step may start anew with each epoch.
        epochs = [] if counts(folder, GLOBAL_STEP_NAMES) else counts(folder, ("epoch",))
        return cls(
            recorded_step(folder),
            epochs[0].value if epochs else None,
            bool(shapes),
            any(found.has_optimizer for found in sets),
            hash(frozenset(shapes)),
            hash(repr(sorted(settings.items()))),
            tuple(step for found in sets for step in optimizer_steps(found.contents).values()),
        )

    @property
    def is_of_training(self) -> bool:
        return self.has_weights and (self.has_optimizer or self.step is not None or self.epoch is not None)


@dataclass(frozen=True)
class Member:
    """One checkpoint of the folder `run`: the path to resume from, and its files relative to `root`."""

    path: Path
    root: Path
    files: list[str]
    run: Path

    @classmethod
    def folder(cls, path: Path, files: list[str]) -> "Member":
        return cls(path, path, files, path.parent)

    @property
    def is_file(self) -> bool:
        return self.path != self.root

    @property
    def is_numbered(self) -> bool:
        return bool(NUMBERED.search(self.path.name))

    def read(self) -> Folder:
        return read_folder(self.root, self.files)

    @cached_property
    def outline(self) -> Outline:
        """A run may have thousands of checkpoints, so only this is kept of each."""
        return self._outline_of(
            name for name in self.files if not text.describes_a_model(PurePath(name).name)
        )

    @cached_property
    def position(self) -> tuple[int, int] | None:
        """The epoch and the step that the files record. Trainer's own record saves listing the others."""
        outline = self._outline_of({"trainer_state.json"}.intersection(self.files))
        if outline.step is None:
            outline = self.outline
        if outline.step is None and outline.epoch is None:
            return None
        return outline.epoch or 0, outline.step or 0

    def _outline_of(self, names: Iterable[str]) -> Outline:
        try:
            return Outline.of(read_folder(self.root, names))
        except OSError:  # It is reported if the checkpoint has to be read.
            return Outline()

    def with_files_of(self, others: Iterable["Member"]) -> "Member":
        files = (str((other.root / name).relative_to(self.root)) for other in others for name in other.files)
        return replace(self, files=sorted({*self.files, *files}))


def discover(path: Path) -> tuple[Member, list[Member]]:
    """The files that belong to the path itself, and the checkpoints below it, in no order."""
    if not path.exists():
        raise BadInput(f"{path}: there is no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise BadInput(f"{path}: it is not a regular file")
        return Member(path, path.parent, [path.name, *_shards_of(path)], path.parent), []
    own, members = _search(path, {path.resolve(), *path.resolve().parents})
    if not (own.files or any(member.files for member in members)):
        raise BadInput(f"{path}: the folder is empty")
    if own.is_numbered and all(_is_part(member, own) for member in members):
        return own.with_files_of(members), []
    return own, members


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _shards_of(index: Path) -> list[str]:
    if not INDEX.fullmatch(index.name):
        return []
    try:
        return [shard for shard in set(shards_in(index).values()) if (index.parent / shard).is_file()]
    except Invalid:  # Reading the index as a checkpoint will say so.
        return []


def _search(folder: Path, above: set[Path]) -> tuple[Member, list[Member]]:
    """The checkpoints in a folder, and its other files. Links are followed, and hidden folders left out."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    names = [entry.name for entry in entries if entry.is_file() or not os.path.exists(entry)]
    has_owner = not _OF_A_LIBRARY.isdisjoint(names)
    is_zero = any(map(zero.MODEL_FILE.fullmatch, names))
    parts, members = list[Member](), list[Member]()
    for path in (folder / entry.name for entry in entries if entry.is_dir() and entry.name[0] != "."):
        if (target := path.resolve()) in above:
            continue
        rest, inner = _search(path, above | {target})
        is_inner = INNER_FOLDER.fullmatch(path.name) and (has_owner or folder.suffix == ".ckpt")
        if is_zero or is_inner:
            parts += [rest, *inner]
        elif rest.is_numbered and _is_one_checkpoint(rest, inner):
            members.append(rest.with_files_of(inner))
        elif not inner and rest.outline.is_of_training:
            members.append(rest)
        else:
            parts.append(rest)
            members += inner
    if not is_zero:
        members += (loose := _among_files(folder, names, has_owner, bool(members)))
        names = sorted(set(names).difference(*(member.files for member in loose)))
    own = Member.folder(folder, names).with_files_of(parts)
    if has_owner and members and own.outline.has_optimizer and not own.is_numbered:
        return replace(own, files=[]), [
            *members,
            replace(own, run=folder),
        ]  # A last state, beside the others.
    return own, members


def _is_part(member: Member, outer: Member) -> bool:
    """As `actor/` and `model_step100.pt` are in `step_100/`."""
    if member.is_numbered:
        return _numbers(member.path.name) == _numbers(outer.path.name) and not outer.path.name.isdigit()
    return not member.is_file


def _is_one_checkpoint(outer: Member, inner: list[Member]) -> bool:
    """A folder with a number in its name may also be one run of a sweep, such as `0` or `epochs_3`."""
    others = [member for member in inner if not _is_part(member, outer)]
    if outer.path.name.isdigit() or not others:
        return not others
    if not all(member.is_file or INNER_FOLDER.fullmatch(member.path.name) for member in others):
        return False
    # The number of a file in there is a rank's, unless the files show that it is a step.
    files = [member for member in others if member.is_numbered and member.is_file]
    if any(file.outline.step and str(file.outline.step) in _numbers(file.path.name) for file in files):
        return False
    return len({member.position for member in others if member.is_numbered} - {None}) <= 1


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+|last|latest", " ".join(NUMBERED.findall(name))))


def _among_files(folder: Path, names: list[str], has_owner: bool, is_run: bool) -> list[Member]:
    """The checkpoints that are files, or sets of files, and not folders."""
    files = [Member(folder / name, folder, [name], folder) for name in names if name.endswith(_SUFFIXES)]
    groups = list(
        grouped((file for file in files if file.is_numbered), lambda file: _numbers(file.path.name)).values()
    )
    others = [file for file in files if not (has_owner or file.is_numbered or _is_piece(file.path.name))]
    groups += (series := _series(others))
    taken = {file.path for group in series for file in group}
    others = [file for file in others if file.path not in taken]
    if groups or is_run or len(others) > 1:
        saves = [file for file in others if file.outline.is_of_training]
        if groups or is_run or _are_alternatives(saves):
            groups += [[file] for file in saves]
    members = [member for group in groups for member in _checkpoints_in(group)]
    return (
        _join_by_step(members, [file for file in others if not file.outline.has_weights]) if members else []
    )


def _is_piece(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (RANK_FILE, SHARD, STANDARD))


def _series(files: list[Member]) -> list[list[Member]]:
    """Such as `model_100.pt` and `optim_100.pt`. Numbers from 0 on are ranks, unless the steps differ."""
    numbers = {
        file.path: int(match[1]) for file in files if (match := _ENDS_IN_NUMBER.fullmatch(file.path.name))
    }
    groups = grouped((file for file in files if file.path in numbers), lambda file: numbers[file.path])
    if len(groups) < 2:
        return []
    if 0 in groups and len({file.position for group in groups.values() for file in group} - {None}) < 2:
        return []
    return list(groups.values())


def _are_alternatives(saves: list[Member]) -> bool:
    """Whether two are saves of one model. Its average has the same shapes, but the same step too."""
    return any(
        len({save.position for save in alike}) > 1 or sum(save.outline.has_optimizer for save in alike) > 1
        for alike in grouped(saves, lambda save: save.outline.shapes).values()
    )


def _checkpoints_in(files: list[Member]) -> list[Member]:
    """Files with one number, such as a model's and an optimizer's, go together unless each is whole."""
    if len(files) == 1:
        return files
    whole = [file for file in files if file.outline.has_weights and file.outline.has_optimizer]
    if (
        len(whole) == len(files)
        and not any(_is_piece(file.path.name) for file in files)
        and _are_alternatives(whole)
    ):
        return files
    first = next(iter(whole or [file for file in files if file.outline.has_weights] or files))
    return [first.with_files_of(files)]


def _join_by_step(members: list[Member], weightless: list[Member]) -> list[Member]:
    """An optimizer's file belongs to the weights that record the same step, whatever the two are called."""
    spare = [
        file
        for file in (*members, *weightless)
        if file.outline.has_optimizer and not file.outline.has_weights
    ]
    by_step = {file.outline.step: file for file in spare if file.outline.step is not None}
    joined, used = [], set()
    for member in members:
        if member.outline.has_weights and not member.outline.has_optimizer and member.outline.step in by_step:
            used.add((optimizer := by_step[member.outline.step]).path)
            member = member.with_files_of([optimizer])
        joined.append(member)
    return [member for member in joined if member.path not in used]
