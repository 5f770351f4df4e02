"""Which files make up each checkpoint at a path."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePath

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.formats import Folder, read_folder
from pytest_ckpt.formats.folder import INDEX, SHARD

_NUMBERED = re.compile(
    r"(?<![a-z])(?:checkpoint|ckpt|step|epoch|iter|save|snapshot)[a-z]*[-_=.]?\d+|^\d+$|^last(?:-v\d+)?\.ckpt$",
    re.I,
)
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".tar")
_OWNS_ZERO_FOLDER = ("training_args.bin", "trainer_state.json", "random_states_0.pkl")


@dataclass(frozen=True)
class Member:
    """One checkpoint of a run: its name in the run's folder, and its files relative to `root`."""

    name: str
    root: Path
    files: list[str]

    def read(self) -> Folder:
        return read_folder(self.root, self.files)


def discover(path: Path) -> tuple[Member, list[Member]]:
    """The files that belong to the path itself, and the numbered checkpoints below it, oldest first."""
    if not path.exists():
        raise BadInput(f"{path}: there is no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise BadInput(f"{path}: it is not a regular file")
        return Member(path.name, path.parent, [path.name, *_shards_of(path)]), []
    files, empty = _below(path)
    if not files:
        raise BadInput(f"{path}: the folder is empty")
    groups: dict[PurePath | None, list[PurePath]] = defaultdict(list)
    for file in files:
        groups[_numbered_part(path, file)].append(file)
    for folder in empty:
        if _numbered_part(path, folder / "file") == folder:
            groups[folder] = []
    own = Member(".", path, [str(file) for file in groups.pop(None, ())])
    return own, sorted(_members(path, groups), key=_age)


def _below(path: Path) -> tuple[list[PurePath], set[PurePath]]:
    """The files, and the folders without any. Links are followed, and hidden folders are left out."""

    def refuse(error: OSError) -> None:
        raise error

    found: list[PurePath] = []
    visited: set[PurePath] = set()
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        here = Path(folder)
        visited.add(here.relative_to(path))
        above = {each.resolve() for each in (here, *here.parents)}
        folders[:] = [each for each in folders if each[0] != "." and (here / each).resolve() not in above]
        found += (
            file.relative_to(path) for name in names if (file := here / name).is_file() or not file.exists()
        )
    return sorted(found), visited.difference(*(file.parents for file in found))


def _shards_of(index: Path) -> list[str]:
    if not (match := INDEX.fullmatch(index.name)):
        return []
    shards = filter(None, map(SHARD.fullmatch, os.listdir(index.parent)))
    return [shard[0] for shard in shards if shard.expand(r"\1\2.\3") == match.expand(r"\1\3\4.\2")]


def _numbered_part(root: Path, file: PurePath) -> PurePath | None:
    """The outermost folder on the way to the file, or else the file, whose name has a step in it."""
    for part in (*reversed(file.parents[:-1]), file):
        if _NUMBERED.search(part.name) and (part != file or file.suffix in _SUFFIXES):
            is_zero = part.name.startswith("global_step")
            if not (is_zero and any((root / part.with_name(each)).exists() for each in _OWNS_ZERO_FOLDER)):
                return part
    return None


def _members(root: Path, groups: dict[PurePath | None, list[PurePath]]) -> list[Member]:
    """Files of one step in one folder, such as a model's and an optimizer's, are one checkpoint."""
    members: dict[tuple[object, ...], Member] = {}
    for part, files in groups.items():
        assert part is not None
        if files == [part]:
            steps = re.findall(r"\d+|last", "".join(_NUMBERED.findall(part.name)))
            members.setdefault((part.parent, *steps), Member(str(part), root / part.parent, [])).files.append(
                part.name
            )
        else:
            members[part,] = Member(str(part), root / part, [str(file.relative_to(part)) for file in files])
    return list(members.values())


def _age(member: Member) -> tuple[list[int], float, list[int]]:
    """Go by the count in the name, as copying a run changes its times. Lightning's `last.ckpt` comes last."""
    name = PurePath(member.name)
    numbers = [int(each) for each in re.findall(r"\d+", name.name)]
    counted = re.search(r"step[a-z]*[-_=.]?\d+", name.name, re.I) or _NUMBERED.search(name.name)
    assert counted
    step = float("inf") if name.name.startswith("last") else int(re.sub(r"\D", "", counted[0]))
    return [int(each) for each in re.findall(r"\d+", str(name.parent))], step, numbers
