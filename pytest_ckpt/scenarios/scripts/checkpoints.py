"""Which of a script's saves it can restart from, and what `{checkpoint}` stands for in each."""

import os
import re
from pathlib import PurePath

from pytest_ckpt.checks.scripts.files import copies_of, holds_weights, unread
from pytest_ckpt.checks.scripts.runs import Run, Save
from pytest_ckpt.scripts.sandbox import Sandbox

_EXPORT = re.compile(r"best|final|export|(?<![a-z])ema(?![a-z])", re.IGNORECASE)


def checkpoints_of(whole: Run, sandbox: Sandbox) -> dict[int, str]:
    """By step. Where some saves hold an optimizer's state, the others are exports."""
    saves = [
        save for save in whole.saves if save.step and (save.with_optimizer or holds_weights(whole, save))
    ]
    files = {save: save.with_optimizer for save in saves if save.with_optimizer}
    files = files or {save: _weight_files(whole, save) for save in saves}
    regular = {
        save: [name for name in names if not _EXPORT.search(_inside(name, sandbox))]
        for save, names in files.items()
    }
    files = {save: names for save, names in regular.items() if names} or files
    return {save.step: _path(whole, save, files, sandbox) for save, names in files.items() if names}


def _inside(name: str, sandbox: Sandbox) -> str:
    return sandbox.shown(str(sandbox.root / name))


def _weight_files(whole: Run, save: Save) -> list[str]:
    return [copy.file for copy in copies_of(whole, save)] or unread(whole, save) or list(save.contents)


def _path(whole: Run, save: Save, files: dict[Save, list[str]], sandbox: Sandbox) -> str:
    """The folder that is this save's alone, or else its one file, or else the folder of its files."""
    main = PurePath(max(files[save], key=lambda name: getattr(save.snapshot[name], "time", 0)))
    given = [each.relative_to(sandbox.root) for each in (sandbox.out, sandbox.work, sandbox.home)]
    folders = [each for each in main.parents if not any(root.is_relative_to(each) for root in given)]
    if named := [each for each in folders if each.suffix == ".ckpt"]:  # Lightning's, if it is sharded.
        return str(named[-1])
    others = [PurePath(name) for each, names in files.items() if each is not save for name in names]
    own = [each for each in folders if not any(other.is_relative_to(each) for other in others)]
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
    return os.path.commonpath([main.parent, PurePath(nearest).parent])
