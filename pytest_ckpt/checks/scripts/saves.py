"""What a script's saves hold, where those values can have come from, and which save a restart is given."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

import torch

from pytest_ckpt.checks.scripts.runs import (
    Run,
    Save,
    ScriptRuns,
    is_in,
    optimizer_prefixes,
    twins,
    unnumbered,
)
from pytest_ckpt.checks.timelines import differing
from pytest_ckpt.core.order import is_log
from pytest_ckpt.core.script import names_a_checkpoint
from pytest_ckpt.formats.training import STEP_NAMES
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.training import Part, owner_of
from pytest_ckpt.scripts.events import CopyOfWeights, Moment
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.state.matching import FLOATS, ModelCopy, Values, is_rearranged, match_names, match_values
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense

_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")

_NUMBER = re.compile(r"\d+(\.\d*)?(e-?\d+)?")


@cache
def live(run: Run, step: int) -> Values:
    return Values(run.models(step))


@cache
def _copies(run: Run, save: Save) -> list[ModelCopy]:
    """Every tensor of the save, less an optimizer's. A set of shards counts as one file."""
    now = live(run, save.step)
    if not (save.step and now.models):
        return []
    sets: dict[str, tuple[str, dict[str, LazyTensor]]] = {}
    for file, contents in sorted(save.contents.items()):
        prefixes = optimizer_prefixes(contents)
        optimizers = tuple(f"{prefix}{part}" for prefix in prefixes for part in ("state.", "param_groups"))
        tensors = {key: tensor for key, tensor in contents.tensors.items() if not key.startswith(optimizers)}
        sets.setdefault(_SHARD_NUMBER.sub("", file), (file, {}))[1].update(tensors)
    found = [copy for file, tensors in sets.values() for copy in match_names(file, tensors, now)]
    loose = [name for name in now.models[0].tensors if name == owner_of(name)]
    for copy in found:
        for values in filter(lambda values: values.models, (now, live(run, 0))):
            match_values(copy, values, loose)
    return found


def copies_of(run: Run, save: Save) -> list[ModelCopy]:
    """The copies of the model that a save holds, whether or not their values are right."""
    return [copy for copy in _copies(run, save) if copy.tensors or flat_parameters(copy)]


def flat_parameters(copy: ModelCopy) -> list[str]:
    return sorted(key for key in copy.unmatched if key.endswith("_flat_param"))


def lookalikes(run: Run, save: Save) -> list[ModelCopy]:
    """The files whose matrices all have shapes of the model's, under other names and with other values."""
    shapes = [tensor.shape for model in live(run, save.step).models[:1] for tensor in model.tensors.values()]
    matched = {copy.file for copy in copies_of(run, save)} | set(save.with_optimizer)
    found = []
    for copy in _copies(run, save):
        matrices = [tensor.shape for tensor in copy.unmatched.values() if len(tensor.shape) > 1]
        is_bare = list(copy.unmatched) == [""]  # One tensor by itself, such as a batch of samples.
        if (
            copy.file not in matched
            and matrices
            and not is_bare
            and all(shape in shapes for shape in matrices)
        ):
            found.append(copy)
    return found


def unread(run: Run, save: Save) -> list[str]:
    """The files of a save that no format can list, and that are large enough to hold the trained weights."""
    models = live(run, save.step).models if save.step else []
    tensors = models[0].tensors if models else {}
    least = sum(tensor.numel for name, tensor in tensors.items() if name in run.trainable)
    opaque = [name for name, contents in save.contents.items() if contents.is_opaque]
    files = [name for name in save.written if name in (*save.folder.unknown, *opaque) and not is_log(name)]
    return [name for name in files if least and getattr(save.snapshot[name], "size", 0) >= 2 * least]


def holds_weights(run: Run, save: Save) -> bool:
    return bool(copies_of(run, save) or unread(run, save) or lookalikes(run, save))


def is_live(run: Run, save: Save, copy: ModelCopy) -> bool:
    return all(live(run, save.step).holds(name, tensor) for name, tensor in copy.tensors.items())


@dataclass(frozen=True)
class Source:
    """A module that was live, or an average that training kept up, as it was after `step`."""

    name: str
    step: int
    values: Values
    is_module: bool = True
    is_called: bool = False

    def has_all(self, saved: Iterable[LazyTensor]) -> bool:
        """A library may split or join a module's tensors as it saves them."""
        rest = [tensor for tensor in saved if not self.values.has(tensor)]
        if not rest or not self.is_module or not all(tensor.dtype in FLOATS for tensor in rest):
            return not rest
        shapes = [tensor.shape for model in self.values.models for tensor in model.tensors.values()]
        with suppress(FileNotFoundError):
            are_reshaped = not any(tensor.shape in shapes for tensor in rest)
            return are_reshaped and is_rearranged(self.values.models[-1].tensors.values(), rest)
        return False

    def is_all_in(self, saved: Sequence[LazyTensor]) -> bool:
        """Whether the file has every matrix of one of its forms."""

        def is_whole(model: State) -> bool:
            held = {name for tensor in saved for name in Values([model]).names_of(tensor)}
            excused = held | model.transient | model.unsaved
            rest = [t for name, t in model.tensors.items() if len(t.shape) > 1 and name not in excused]
            return not rest or is_rearranged(saved, rest)

        return any(map(is_whole, self.values.models))


def sources(run: Run, save: Save) -> Iterator[Source]:
    """What a file of this save may rightly hold beside the trained model, the newest first."""
    for model in live(run, save.step).models[1:]:  # As after a merge, or with a weight norm removed.
        for owner in dict.fromkeys(map(owner_of, model.tensors)):
            others = [name for name in model.tensors if owner_of(name) != owner]
            yield Source("the model in another form", save.step, Values([model.without(others)]))
    events = [event for event in run.launch.events(CopyOfWeights) if 0 < event.step <= save.step]
    distinct = {(event.step, event.name): event for event in events}.values()
    for event in sorted(distinct, key=lambda event: (event.step, ":" in event.name), reverse=True):
        if event.is_module or _is_kept_up(run, event.name):
            name = event.name.rpartition(":")[2]
            yield Source(
                name, event.step, _copy(run, event.name, event.step), event.is_module, event.is_called
            )


@cache
def _copy(run: Run, name: str, step: int) -> Values:
    return Values(run.copies(name, step))


@cache
def _is_kept_up(run: Run, name: str) -> bool:
    events = [event for event in run.launch.ranks[0].of(CopyOfWeights) if event.name == name]
    return (
        any(event.in_step for event in events) and len({repr(event.state.digests()) for event in events}) > 1
    )


def is_an_average(run: Run, step: int, name: str, saved: LazyTensor) -> bool:
    """Whether each element lies between the least and the most that the model's has been, up to rounding."""
    history = []
    for number in range(step + 1):
        with suppress(FileNotFoundError, IndexError, KeyError):
            history.append(dense(live(run, number).models[0].tensors[name].read()).double())
    values = dense(saved.read())
    if not (history and values.is_floating_point() and values.shape == history[0].shape):
        return False
    low, high = torch.stack(history).aminmax(dim=0)
    slack = 2 * len(history) * torch.finfo(values.dtype).eps * torch.maximum(low.abs(), high.abs())
    return bool(((low - slack <= values) & (values <= high + slack)).all())


@cache
def checkpoints_of(whole: Run, sandbox: Sandbox) -> dict[int, str]:
    """What `{checkpoint}` stands for, by step.

    Where some saves hold an optimizer's state, or else their step, the others are exports. Of several series
    of files, such as the last and the best, the one that is saved most often counts.
    """
    saves = [
        save for save in whole.saves if save.step and (save.with_optimizer or holds_weights(whole, save))
    ]
    files = {save: save.with_optimizer for save in saves if save.with_optimizer}
    files = files or {save: names for save in saves if (names := _counted_files(whole, save))}
    files = files or {save: _weight_files(whole, save) for save in saves}
    counts = Counter(series for names in files.values() for series in set(map(unnumbered, names)))
    most = max(counts.values(), default=0)
    files = {
        save: [name for name in names if counts[unnumbered(name)] == most] for save, names in files.items()
    }
    # Where every score was the best so far, the best is saved as often as the last, and holds the same.
    for is_picked in (is_the_best, _has_a_score):
        if any(not is_picked(name) for names in files.values() for name in names):
            files = {save: [name for name in names if not is_picked(name)] for save, names in files.items()}
    return {save.step: _path(whole, save, files, sandbox) for save, names in files.items() if names}


def number_of(runs: ScriptRuns, checkpoint: str | None) -> str:
    """The number in its name that rises from save to save, as it is written there, or else none."""
    paths = [checkpoint or "", *checkpoints_of(runs.whole, runs.sandbox).values()]
    names = [re.sub(r"\.[a-z]+\d$", "", PurePath(path).name) for path in paths]
    # What looks like a score may be two numbers, as in `resnet18.3.pth`.
    scores = r"\d+\.\d+", r"(?<![a-z\d])\d+\.\d+"
    numbers = (_rising(runs, [re.sub(score, "", name) for name in names]) for score in scores)
    return next(filter(None, numbers), "")


def number_for(runs: ScriptRuns, checkpoint: str, step: int) -> str:
    """What `{number}` stands for. A `last.pt` has that of the numbered file which is saved beside it."""
    if number := number_of(runs, checkpoint):
        return number
    # A name that counts thousands of steps has 0 throughout a short run.
    if zero := re.search(r"(?<!\d)0+(?=k?$)", PurePath(checkpoint).stem):
        return zero[0]
    every = [name for save in runs.whole.saves for name in save.with_tensors]
    for name in save.with_tensors if (save := runs.whole.save_after(step)) else ():
        series = [PurePath(each).stem for each in every if unnumbered(each) == unnumbered(name)]
        if series[1:] and (number := _rising(runs, [PurePath(name).stem, *series])):
            return number
    return str(step)


def _rising(runs: ScriptRuns, names: list[str]) -> str:
    """Of the first name's numbers that rise in the other names, the last, or the lowest for an epoch."""
    own, *series = (re.findall(r"\d+", name) for name in names)
    columns = zip(own, *(each for each in series if len(each) == len(own)), strict=True)
    rising = [ours for ours, *all_ in columns if all(int(a) < int(b) for a, b in itertools.pairwise(all_))]
    return min(rising, key=int, default="") if runs.is_told_an_epoch else ["", *rising][-1]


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
    own = save.with_optimizer or _weight_files(run, save)
    takes_a_file = any(
        path in names for path in checkpoints_of(whole, sandbox).values() for names in files.values()
    )
    return own[0] if takes_a_file and len(own) == 1 else _path(run, save, files | {save: own}, sandbox)


def path_in(ours: Save, theirs: Save, path: str) -> str | None:
    """What stands for the reference's checkpoint in another run's save of the same step."""
    for name, twin in twins(ours, theirs).items():
        if is_in(twin, path):
            return str([PurePath(name), *PurePath(name).parents][len(PurePath(twin).relative_to(path).parts)])
    return None


def as_named_by(run: Run, whole: Run, sandbox: Sandbox, path: str) -> str:
    """A path of the reference's in another run, which may put its own time into the name of a folder."""
    found = checkpoints_of(whole, sandbox)
    if run is whole or not found:
        return path
    is_new = run.steps and not differing(run.steps[0], whole.steps[0], Part.WEIGHTS)
    for save in run.saves if is_new else ():
        theirs = whole.save_after(save.step)
        if theirs and (own_path := path_in(save, theirs, path)) and unnumbered(own_path) == unnumbered(path):
            return own_path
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
    before, has_path = dict(_numbers_in(command)), names_a_checkpoint(resume)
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


def _has_a_score(name: str) -> bool:
    return bool(re.search(r"\d\.\d\d", PurePath(name).name))


def _counted_files(whole: Run, save: Save) -> list[str]:
    """The files of weights that say how far the run has come. The best one's epoch is only a remark."""
    names = [name for name in _weight_files(whole, save) if name in save.contents]
    counted = [name for name in names if save.contents[name].values.keys() & {*STEP_NAMES, "epoch"}]
    return [name for name in counted if not is_the_best(name)]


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
    # A folder that was there before the save is the run's, and its number may be a time.
    earlier = [moment.snapshot for moment in whole.launch.ranks[0].of(Moment) if moment.step < save.step]
    own = [each for each in own if not (earlier and earlier[-1].get(str(each)))]
    if numbered := [each for each in own if re.search(r"\d", each.name) and not re.search(r"\d", main.name)]:
        return str(numbered[0])
    weights = _weight_files(whole, save)
    by_rank = _like(str(main), files[save])
    if len(by_rank) > len(whole.launch.ranks) and str(main) in unread(whole, save):
        by_rank = [str(main)]  # They are several saves between two steps, as in reinforcement learning.
    if str(main) in weights and main.name != ".metadata" and len(by_rank) == 1:
        configs = {str(main.with_name(name)) for name in ("config.json", "adapter_config.json")}
        is_pretrained = main.suffix in (".safetensors", ".bin") and not configs.isdisjoint(save.written)
        return str(main.parent if is_pretrained else main)
    nearest = max(weights, key=lambda name: len(os.path.commonpath([name, main])), default=str(main))
    folder = os.path.commonpath([main.parent, PurePath(nearest).parent])
    # Where saves lie side by side in one folder, only a file can tell them apart.
    is_shared = any(other.is_relative_to(folder) and str(other) not in save.written for other in others)
    return nearest if is_shared and 1 in (len(by_rank), len(_like(nearest, weights))) else folder


def _like(file: str, files: Iterable[str]) -> list[str]:
    """Those whose names differ only in their numbers, as the files of several ranks do."""
    return [name for name in dict.fromkeys(files) if re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", file)]
