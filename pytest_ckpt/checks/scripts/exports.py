"""The folders that a script writes for `from_pretrained` have to fit their own config and tokenizer."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from pytest_ckpt.checks.companions import tokenizers_fit
from pytest_ckpt.checks.scripts.files import each_file_is_the_live_model
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.formats.folder import SHARD
from pytest_ckpt.inspection.configs import tensors_fit_their_configs
from pytest_ckpt.inspection.values import tensors_are_plain
from pytest_ckpt.inspection.weights import STANDARD


def each_folder_fits_together(runs: ScriptRuns) -> Iterator[Remark]:
    """A folder may be filled over several steps, so it is judged as the last of them left it."""
    last = {PurePath(name).parent: save for save in runs.whole.saves for name in save.written}
    if not (last and runs.whole.launch.ok):
        yield NotRun("the script did not save and end")
    elif any(isinstance(each, Finding) for each in each_file_is_the_live_model(runs)):
        yield NotRun("the saved tensors are wrong")
    else:
        for home, save in last.items():
            is_sharded = any(model.sharded_by for model in runs.whole.models(save.step))
            place = f"in {runs.shown(str(home))}, after step {save.step}"
            for each in _audit(_directly_in(save.folder, home), is_sharded):
                yield replace(each, message=f"{each.message}\n{place}") if isinstance(each, Finding) else each


def _audit(folder: Folder, is_sharded: bool) -> Iterator[Remark]:
    """A file under a name of the script's own is for the script's own loader, and may hold a rank's share."""
    standard = replace(
        folder,
        contents={name: each for name, each in folder.contents.items() if _is_standard(name)},
    )
    yield from tokenizers_fit(standard if is_sharded else folder)
    if "config.json" in folder.files and standard.contents:
        yield from tensors_are_plain(standard)
        yield from (each for each in tensors_fit_their_configs(standard) if isinstance(each, Finding))


def _is_standard(name: str) -> bool:
    shard = SHARD.fullmatch(name)
    return bool(STANDARD.fullmatch(shard.expand(r"\1\2.\3") if shard else name)) or name.endswith(".model")


def _directly_in(folder: Folder, home: PurePath) -> Folder:
    names = {name: PurePath(name).name for name in folder.files if PurePath(name).parent == home}
    return Folder(
        folder.path / home,
        list(names.values()),
        {short: folder.contents[name] for name, short in names.items() if name in folder.contents},
        {short: folder.invalid[name] for name, short in names.items() if name in folder.invalid},
        [short for name, short in names.items() if name in folder.unknown],
    )
