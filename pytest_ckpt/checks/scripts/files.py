"""Every weights file that a script writes has to be the live model at that step."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import PurePath

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.files import invalid_files, under_fsdp
from pytest_ckpt.checks.scripts.comparison import NAN, Comparison, first_nan, is_derived
from pytest_ckpt.checks.scripts.objects import refused_by_default
from pytest_ckpt.checks.scripts.runs import Run, Save, ScriptRuns, unnumbered
from pytest_ckpt.checks.scripts.saves import (
    copies_of,
    holds_weights,
    live,
    lookalikes,
    unread,
)
from pytest_ckpt.checks.scripts.throwaways import thrown_away, untrained_twins
from pytest_ckpt.core.events import Note, Sharded
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark, unverified
from pytest_ckpt.inspection.weights import STANDARD
from pytest_ckpt.recording.training import RESULT, owner_of
from pytest_ckpt.scripts.best_weights import LiveBest
from pytest_ckpt.scripts.budget import Shortened
from pytest_ckpt.scripts.divisions import SAVING
from pytest_ckpt.scripts.events import Moment, StaleLast
from pytest_ckpt.scripts.pace import options_to_lower
from pytest_ckpt.scripts.spec import Halted, Stop

_OF_WEIGHTS = re.compile(
    r"([-_.\d]*(model|net(work)?|weights?|params|adapter|lora|final|best|last|latest|ckpt|checkpoint|epoch|step"
    r"|generator|discriminator|encoder|decoder|backbone|classifier|head|actor|critic|policy|unet|vae|student))+"
    r"[-_.\d]*",
    re.IGNORECASE,
)
_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)
_KEYS_OF_WEIGHTS = {"model", "state_dict", "model_state", "model_state_dict"}

_NEVER_SAVED = (
    "The write was never reached: a save interval that is longer than the run, a rank guard that no rank "
    "passes, or a callback that never fires.",
    "Pass arguments that make the script save within this run, such as --save_steps 2, into {out}.",
)
_EMPTY = (
    "The state dict that was saved is empty, as after a filter that no name passes. Older versions of PEFT "
    "find no name of the adapter's if the script has replaced model.state_dict by get_peft_model_state_dict.",
    "Check what the filter keeps. With PEFT, leave the model's state_dict as it is.",
)
_UNREGISTERED = (
    "The module that was saved has no weights of its own. Layers in a plain list or dict are no part of it.",
    "Keep its layers in an nn.ModuleList or an nn.ModuleDict, or save the module that is trained.",
)
_NO_COPY = (
    "state_dict() gives the model's own tensors and no copy, so training goes on to overwrite the best ones.",
    "Keep copy.deepcopy(model.state_dict()).",
)
_MODEL_LEFT_OUT = (
    "An optimizer trains this, and the script's checkpoints leave it out.",
    "Save the state_dict() of every module that an optimizer trains, and each tensor that it has besides.",
)


def the_files_are_whole(runs: ScriptRuns) -> Iterator[Remark]:
    whole = runs.whole
    for stale in sorted(whole.launch.ranks[0].of(StaleLast), key=lambda each: each.held < each.step)[-1:]:
        yield _stale_last(runs, stale)
    for save in whole.saves:
        invalid = {
            runs.shown(name): why
            for name, why in save.folder.invalid.items()
            if name in save.written and name not in save.still_open
        }
        if invalid:
            yield invalid_files(invalid)
            return
    if not whole.launch.ok or not whole.steps:
        yield NotRun("the script did not train to its end")
    elif _gathers(whole) and (names := list(map(runs.shown, _empty_files_of_weights(whole)))):
        yield Finding("nothing-written", names, f"{names[0]} holds no weights{more(len(names) - 1)}", *_EMPTY)
    elif _gathers(whole) and (names := list(map(runs.shown, weightless_saves(whole)))):
        message = f"{names[0]} holds no weights, and neither does any other file"
        yield Finding("nothing-written", names, message, *_UNREGISTERED)
    elif is_cut_short(whole) and not any(holds_weights(whole, save) for save in whole.saves):
        what = f"the script had saved no weights by optimizer step {len(whole.steps)}, and was cut short"
        yield unverified(what, how_to_save_sooner(whole), cause=_how_slow(whole))
    elif not any(holds_weights(whole, save) for save in whole.saves):
        files = sorted({runs.shown(name) for save in whole.saves for name in save.written})
        message = f"the script took {len(whole.steps)} optimizer steps and saved no weights"
        message += f" after any of them, only {listed(files)}" if files else ""
        advice: Advice = _NEVER_SAVED
        if not _gathers(whole):
            advice = blame.NOT_SET_TO_GATHER
        elif any(model.sharded_by in ("FSDP1", "FSDP2") for model in whole.models(1)):
            advice = under_fsdp(advice)
        yield Finding("nothing-written", [], message, *advice, list(range(len(whole.launch.ranks))))
    elif not _gathers(whole) and (folders := _exports_without_weights(whole)):
        names = list(map(runs.shown, folders))
        message = f"{names[0]} has a config.json and no weights file that from_pretrained reads"
        yield Finding("nothing-written", names, message, *blame.NOT_SET_TO_GATHER)


def _empty_files_of_weights(run: Run) -> Iterator[str]:
    """A rank may write an empty state dict into a file of its own, if another rank has gathered the whole.

    So may every checkpoint that has the weights beside it.
    """
    series = Counter(unnumbered(name) for save in run.saves for name in save.contents)
    for save in (save for save in run.saves if save.step):
        filled = {unnumbered(copy.file) for copy in copies_of(run, save)}
        for name, contents in save.contents.items():
            if contents.is_opaque or name in save.still_open or unnumbered(name) in filled:
                continue
            emptied = {key for key, layers in contents.empty.items() if _should_have_weights(run, layers)}
            if not contents.tensors and contents.others <= emptied and _promises_weights(run, name):
                yield name
            if emptied & _KEYS_OF_WEIGHTS and not (filled and series[unnumbered(name)] > 1):
                yield name


def _should_have_weights(run: Run, layers: frozenset[str]) -> bool:
    """An empty state dict of these `layers` is right, unless they are those of a trained model."""
    trained: dict[str, set[str]] = {}
    for name in run.trainable:
        inner = name.removeprefix(owner := owner_of(name)).lstrip(".")
        trained.setdefault(owner, set()).add(inner.rpartition(".")[0])
    return not layers or any(each <= layers for each in trained.values() if each != {""})


def weightless_saves(run: Run) -> list[str]:
    """The files of a module that has no weights, if the run has ended and saved none anywhere."""
    if run.was_stopped or any(holds_weights(run, save) for save in run.saves):
        return []
    files = (pair for save in run.saves if save.step for pair in save.contents.items())
    return list(dict.fromkeys(name for name, contents in files if any(contents.empty.values())))


def _promises_weights(run: Run, name: str) -> bool:
    """A script may write its adapter's file though it has been told to train none."""
    file = PurePath(name)
    lacks_it = _ADAPTER.search(file.stem) and not any(map(_ADAPTER.search, run.trainable))
    return bool(STANDARD.fullmatch(file.name) or (_OF_WEIGHTS.fullmatch(file.stem) and not lacks_it))


def is_cut_short(run: Run) -> bool:
    return bool(run.launch.events(Halted) or run.launch.events(Shortened))


def _how_slow(run: Run) -> str:
    """Where its time went, if that ran out."""
    times = [each.at for each in run.launch.ranks[0].of(Moment) if each.step]
    if Halted(Stop.NO_TIME) not in run.launch.events(Halted) or not times:
        return ""
    return f"Its start and its steps took {max(times) - run.started_at:.0f} s of --ckpt-timeout."


def how_to_save_sooner(run: Run) -> str:
    more_time = " Or raise --ckpt-timeout." * (Halted(Stop.NO_TIME) in run.launch.events(Halted))
    if more_time and any(SAVING.search(each.lowered) for each in run.launch.events(Shortened)):
        return "Raise --ckpt-timeout, or pass the options that make its start and its steps faster."
    if options := options_to_lower(run.launch):
        return f"Lower whichever of these options makes it save sooner: {listed(options, 6)}.{more_time}"
    return f"Pass the option that makes it save sooner, such as --save_steps 2.{more_time}"


def _stale_last(runs: ScriptRuns, stale: StaleLast) -> Finding | Caution:
    name = runs.sandbox.shown(stale.path)
    message = f"{name} still holds step {stale.held} after step {stale.step}, so a restart from it loses work"
    cause = (
        f"ModelCheckpoint renews it only along with a checkpoint that is among the best by {stale.monitor}."
    )
    fix = (
        "Take save_last from this callback, and add a second ModelCheckpoint(save_last=True) with no monitor."
    )
    finding = Finding("work-lost", [name], message, cause if stale.monitor else "", fix)
    later = f"{name} will keep an earlier step as soon as the score does not improve"
    return finding if stale.held < stale.step else Caution(replace(finding, message=later))


def _gathers(run: Run) -> bool:
    return all(event.gathers_on_save for event in run.launch.events(Sharded))


def _exports_without_weights(run: Run) -> list[str]:
    """Trainer's checkpoints are no exports: it resumes from DeepSpeed's files."""
    files = [PurePath(name) for save in run.saves for name in save.written]
    others = {
        file.parent
        for file in files
        if file.suffix == ".safetensors" or "model" in file.stem or file.parent.name.startswith("checkpoint-")
    }
    return sorted({str(file.parent) for file in files if file.name == "config.json"} - set(map(str, others)))


def each_file_is_the_live_model(runs: ScriptRuns) -> Iterator[Remark]:
    """A file of weights is right if it equals the model, a live module, an average, or an earlier step."""
    whole = runs.whole
    remarks = [*_of_saves(runs), *_of_best_weights(whole)]
    # Every save of a run tends to call for the same note.
    notes = {unnumbered(remark.text): remark for remark in reversed(remarks) if isinstance(remark, Note)}
    yield from (*(remark for remark in remarks if not isinstance(remark, Note)), *reversed(notes.values()))
    if not (files := {(save, copy.file) for save in whole.saves for copy in copies_of(whole, save)}):
        yield from _without_a_readable_file(runs)
        return
    if whole.launch.ok:
        yield from _models_in_no_file(runs)
    if not runs.can_resume:
        # No restart shows how the file is loaded.
        yield from refused_by_default(runs, *max(files, key=lambda pair: (pair[0].step, pair[1])))
    if not any(isinstance(remark, Finding) for remark in remarks):
        count = len({file for _, file in files})
        detail = f"{count} file{'s' * (count > 1)}" + f", written {len(files)} times" * (len(files) > count)
        yield next(of_the_training(whole), CardRow("saved weights", "right", detail))


def _of_best_weights(run: Run) -> Iterator[Finding]:
    for best in dict.fromkeys(run.launch.events(LiveBest)):
        message = f"{best.name} changes with every step, so it holds the last weights, at {best.line}"
        yield Finding("bits-changed", [best.name], message, *_NO_COPY)


@cache
def _of_saves(runs: ScriptRuns) -> list[Remark]:
    return [remark for save in runs.whole.saves for remark in _of_save(runs, save)]


def _of_save(runs: ScriptRuns, save: Save) -> Iterator[Remark]:
    whole, copies = runs.whole, copies_of(runs.whole, save)
    for copy in (*copies, *lookalikes(whole, save)):
        yield from Comparison(runs, save, copy, [each for each in copies if each is not copy]).remarks()
    for name in unread(whole, save) if not copies else ():
        yield Note(f"{runs.shown(name)} is in a format that cannot be read, so its weights were not checked")


def _without_a_readable_file(runs: ScriptRuns) -> Iterator[Remark]:
    whole = runs.whole
    files = [name for save in whole.saves for name in unread(whole, save) if not is_derived(runs, name)]
    if files and not runs.can_resume:
        yield unverified(
            f"{runs.shown(files[-1])} is in a format that cannot be read, and no other file holds the "
            "weights",
            "Say how the script resumes, by --ckpt-resume, so that a restart can judge the file.",
            names=[runs.shown(files[-1])],
        )
    elif any(holds_weights(whole, save) for save in whole.saves):
        yield NotRun("no file could be held against the live model", skips=bool(files) and not runs.restarts)
    else:
        yield NotRun("no weights were saved")


def of_the_training(run: Run) -> Iterator[Remark]:
    """What would let a wrong file pass."""
    last = live(run, len(run.steps)).models
    if name := first_nan({name: t for name, t in last[0].tensors.items() if name in run.trainable}):
        yield unverified(f"training made {name} NaN after the last save, which hides any difference", NAN[1])
    elif changes_no_weight(run):
        yield unverified(
            "training changed no weight, so a save of the untrained model would have passed",
            "See that the loss has a gradient, and that the learning rate is above 0 in the first steps.",
        )


def changes_no_weight(run: Run) -> bool:
    last = live(run, len(run.steps)).models
    is_changed = not run.steps[0][0].parts["weights"].items() <= run.steps[-1][0].parts[RESULT].items()
    # Master copies are written back to the model only after the step.
    return not is_changed and all(model.digests() == last[0].digests() for model in last)


def _models_in_no_file(runs: ScriptRuns) -> Iterator[Remark]:
    """An export may leave out a discriminator or a critic. A checkpoint with an optimizer's state may not."""
    whole = runs.whole
    saved = {
        owner_of(name) for save in whole.saves for copy in copies_of(whole, save) for name in copy.tensors
    }
    first = [name for name in whole.trainable if owner_of(name).endswith("#1")]
    if "" in saved and not any(_goes_on_changing(whole, name) for name in first):
        saved |= {*map(owner_of, first)}  # It had no prefix while it was the only model.
    # One that began after the last save of a run that was stopped may be in the next.
    last = max((save.step for save in whole.saves if save.with_tensors), default=0)
    due = live(whole, last).models[0].tensors if last and whole.was_stopped else whole.trainable
    names = sorted(name for name in whole.trainable if name in due and owner_of(name) not in {"", *saved})
    passing = thrown_away(whole) | untrained_twins(whole) if names else set()
    names = [name for name in names if owner_of(name) not in passing]
    if not names or any(unread(whole, save) or lookalikes(whole, save) for save in whole.saves):
        return
    tensors, owner = live(whole, len(whole.steps)).models[0].tensors, owner_of(names[0])
    message = f"{owner} is trained, and no file holds it: "
    message += f"its shape is {tensors[owner].shape}" if owner in tensors else listed(names)
    may_be_floats = all(name in tensors and tensors[name].numel == 1 for name in names)
    if any(save.with_optimizer for save in whole.saves) and not may_be_floats:
        yield Finding("tensor-missing", names, message, *_MODEL_LEFT_OUT)
    else:
        yield Note(message)


def _goes_on_changing(run: Run, name: str) -> bool:
    results = [step[0].parts["result"] for step in run.steps]
    return len({repr(result[name]) for result in results if name in result}) > 1
