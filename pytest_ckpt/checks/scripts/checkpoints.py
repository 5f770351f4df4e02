"""Which of a script's saves it can restart from, and what a restart is told about one."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePath

from pytest_ckpt.checks.scripts.runs import Run, Save, is_in, twins, unnumbered
from pytest_ckpt.checks.scripts.saved_weights import copies_of, holds_weights, is_live, unread
from pytest_ckpt.scripts.sandbox import Sandbox

_NUMBER = re.compile(r"\d+(\.\d*)?(e-?\d+)?")


@cache
def checkpoints_of(whole: Run, sandbox: Sandbox) -> dict[int, str]:
    """What `{checkpoint}` stands for, by step.

    Where some saves hold an optimizer's state, the others are exports. Of several series of files, such as
    the last and the best, the one that is saved most often counts.
    """
    saves = [
        save for save in whole.saves if save.step and (save.with_optimizer or holds_weights(whole, save))
    ]
    files = {save: save.with_optimizer for save in saves if save.with_optimizer}
    files = files or {save: _weight_files(whole, save) for save in saves}
    counts = Counter(series for names in files.values() for series in set(map(unnumbered, names)))
    most = max(counts.values(), default=0)
    files = {
        save: [name for name in names if counts[unnumbered(name)] == most] for save, names in files.items()
    }
    return {save.step: _path(whole, save, files, sandbox) for save, names in files.items() if names}


def checkpoint_in(run: Run, save: Save, whole: Run, sandbox: Sandbox) -> str | None:
    """What a person would name of a save that the reference need not have made, such as one at a signal."""
    theirs, usual = whole.save_after(save.step), checkpoints_of(whole, sandbox).get(save.step)
    usual = usual and as_named_by(run, whole, sandbox, usual)
    if theirs and usual and any(is_in(name, usual) for name in save.written):
        return usual
    if not (save.step and (save.with_optimizer or holds_weights(run, save))):
        return None
    files = {
        each: each.with_optimizer or _weight_files(whole, each)
        for each in whole.saves
        if each.step != save.step
    }
    files = {
        each: [as_named_by(run, whole, sandbox, name) for name in names]
        for each, names in files.items()
        if each.with_tensors
    }
    return _path(run, save, files | {save: save.with_optimizer or _weight_files(run, save)}, sandbox)


def path_in(ours: Save, theirs: Save, path: str) -> str | None:
    """What stands for the reference's checkpoint in another run's save of the same step."""
    for name, twin in twins(ours, theirs).items():
        if is_in(twin, path):
            return str([PurePath(name), *PurePath(name).parents][len(PurePath(twin).relative_to(path).parts)])
    return None


def as_named_by(run: Run, whole: Run, sandbox: Sandbox, path: str) -> str:
    """A path of the reference's in another run, which may have made a folder of its own for all its saves."""
    found = checkpoints_of(whole, sandbox)
    if run is whole or not found:
        return path
    shared = os.path.commonpath(list(found.values())) if len(found) > 1 else os.path.dirname(*found.values())
    for save in run.saves:
        for name, twin in twins(save, whole.save_after(save.step) or whole.saves[-1]).items():
            for own, other in zip(PurePath(name).parents[::-1], PurePath(twin).parents[::-1], strict=False):
                if own != other and is_in(shared, str(other)) and is_in(path, str(other)):
                    return str(own / PurePath(path).relative_to(other))
    return path


def changed_options(command: Sequence[str], resume: Sequence[str]) -> dict[str, str]:
    """The options to which the resume arguments give another number, such as more steps.

    A number may also be the very switch that resumes, unless a path is given for that.
    """
    before, has_path = dict(_numbers_in(command)), any("{checkpoint}" in word for word in resume)
    return {
        option: value
        for option, value in _numbers_in(resume)
        if before.get(option, "") != value and (has_path or float(before.get(option, 0)))
    }


def _numbers_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    pairs = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    return (
        (option, value)
        for option, value in pairs
        if _NUMBER.fullmatch(value) and not _NUMBER.fullmatch(option)
    )


def _weight_files(whole: Run, save: Save) -> list[str]:
    copies = copies_of(whole, save)
    live = [copy for copy in copies if is_live(whole, save, copy)]
    return [copy.file for copy in live or copies] or unread(whole, save) or list(save.contents)


def _path(whole: Run, save: Save, files: dict[Save, list[str]], sandbox: Sandbox) -> str:
    """The folder that is this save's alone, or else its one file, or else the folder of its files."""
    main = PurePath(max(files[save], key=lambda name: getattr(save.snapshot[name], "time", 0)))
    given = [each.relative_to(sandbox.root) for each in (sandbox.out, sandbox.work, sandbox.home)]
    folders = [parent for parent in main.parents if not any(root.is_relative_to(parent) for root in given)]
    if named := [folder for folder in folders if folder.suffix == ".ckpt"]:  # Lightning's, if it is sharded.
        return str(named[-1])
    others = [PurePath(name) for each, names in files.items() if each is not save for name in names]
    own = [folder for folder in folders if not any(other.is_relative_to(folder) for other in others)]
    if own and others:
        return str(own[-1])
    if numbered := [each for each in own if re.search(r"\d", each.name) and not re.search(r"\d", main.name)]:
        return str(numbered[0])
    weights = _weight_files(whole, save)
    by_rank = [name for name in files[save] if re.sub(r"\d+", "", name) == re.sub(r"\d+", "", str(main))]
    if str(main) in weights and main.name != ".metadata" and len(by_rank) == 1:
        is_pretrained = str(main.with_name("config.json")) in save.written and main.suffix in (
            ".safetensors",
            ".bin",
        )
        return str(main.parent if is_pretrained else main)
    nearest = max(weights, key=lambda name: len(os.path.commonpath([name, main])), default=str(main))
    folder = os.path.commonpath([main.parent, PurePath(nearest).parent])
    # Where saves lie side by side in one folder, only a file can tell them apart.
    is_shared = any(other.is_relative_to(folder) and str(other) not in save.written for other in others)
    return nearest if is_shared and len(by_rank) == 1 else folder
