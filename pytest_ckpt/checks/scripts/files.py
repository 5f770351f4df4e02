"""Every weights file that a script writes has to be the live model at that step."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, cached_property
from pathlib import PurePath
from pickle import UnpicklingError

from torch.serialization import get_unsafe_globals_in_checkpoint

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.files import invalid_files, left_out, saved_in_part, under_fsdp
from pytest_ckpt.checks.scripts.runs import Run, Save, ScriptRuns, unnumbered
from pytest_ckpt.checks.scripts.saves import (
    Source,
    copies_of,
    flat_parameters,
    holds_weights,
    is_an_average,
    live,
    lookalikes,
    sources,
    unread,
)
from pytest_ckpt.core.events import Note, Sharded
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark, unverified
from pytest_ckpt.inspection.weights import STANDARD
from pytest_ckpt.scripts.budget import Shortened
from pytest_ckpt.scripts.events import StaleLast
from pytest_ckpt.scripts.pace import options_to_lower
from pytest_ckpt.scripts.save_sites import SAVING
from pytest_ckpt.scripts.spec import Halted, Stop
from pytest_ckpt.scripts.trained import owner_of
from pytest_ckpt.state.matching import FLOATS, Elements, ModelCopy, Values, is_rearranged
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense, difference

_NEVER_SAVED = (
    "The write was never reached: a save interval that is longer than the run, a rank guard that no rank "
    "passes, or a callback that never fires.",
    "Pass arguments that make the script save within this run, such as --save_steps 2, into {out}.",
)
_EMPTY = (
    "The state dict that was saved is empty, or has none of the adapter's names. Older versions of PEFT find "
    "none if the script has replaced model.state_dict by get_peft_model_state_dict.",
    "Leave the model's state_dict as it is, and pass save_pretrained the whole of it or none.",
)
_UNTRAINED = (
    "The save took its tensors from a copy that was made before training, or from another model than the "
    "optimizer trains.",
    "Take the state dict from the trained model in each save. Merge an adapter into the base, or "
    "save it too.",
)
_MODEL_LEFT_OUT = (
    "An optimizer trains this, and the script's checkpoints leave it out.",
    "Save the state_dict() of every module that an optimizer trains, and each tensor that it has besides.",
)
_CHANGED = (
    "The save changed these tensors, or took them from another copy of the model than the rest.",
    "Write the live model's state dict as it is.",
)
_ZEROED = "These tensors were written as zeros.", _CHANGED[1]
_NAN = (
    "Training made these weights NaN, and the script saved them without a word.",
    "Look for what the loss divides by or takes the log of, and stop before a save if it is not finite.",
)
_DERIVE = "If it is computed on purpose, say so: --ckpt-derived={0}, or Script(derived=[{0!r}])."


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
        yield Finding("nothing-written", names, f"{names[0]} holds no tensor{more(len(names) - 1)}", *_EMPTY)
    elif is_cut_short(whole) and not any(holds_weights(whole, save) for save in whole.saves):
        what = f"the script had saved no weights by optimizer step {len(whole.steps)}, and was cut short"
        yield unverified(what, how_to_save_sooner(whole))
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
    for save in (save for save in run.saves if save.step):
        for name, contents in save.contents.items():
            is_empty = not (contents.tensors or contents.is_opaque or name in save.still_open)
            if is_empty and STANDARD.fullmatch(PurePath(name).name):
                yield name


def is_cut_short(run: Run) -> bool:
    return bool(run.launch.events(Halted) or run.launch.events(Shortened))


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
    remarks = _of_saves(runs)
    # Every save of a run tends to call for the same note.
    notes = {unnumbered(remark.text): remark for remark in reversed(remarks) if isinstance(remark, Note)}
    yield from (*(remark for remark in remarks if not isinstance(remark, Note)), *reversed(notes.values()))
    if not (files := {(save, copy.file) for save in whole.saves for copy in copies_of(whole, save)}):
        yield from _without_a_readable_file(runs)
        return
    if whole.launch.ok:
        yield from _models_in_no_file(runs)
    if not runs.can_resume:
        yield from _refused_by_default(runs, *max(files, key=lambda pair: (pair[0].step, pair[1])))
    if not any(isinstance(remark, Finding) for remark in remarks):
        right = CardRow("saved weights", "right", f"{len(files)} file{'s' * (len(files) > 1)}")
        yield next(of_the_training(whole), right)


@cache
def _of_saves(runs: ScriptRuns) -> list[Remark]:
    return [remark for save in runs.whole.saves for remark in _of_save(runs, save)]


def _of_save(runs: ScriptRuns, save: Save) -> Iterator[Remark]:
    whole, copies = runs.whole, copies_of(runs.whole, save)
    for copy in (*copies, *lookalikes(whole, save)):
        yield from _Comparison(runs, save, copy, [each for each in copies if each is not copy]).remarks()
    for name in unread(whole, save) if not copies else ():
        yield Note(f"{runs.shown(name)} is in a format that cannot be read, so its weights were not checked")


def _refused_by_default(runs: ScriptRuns, save: Save, file: str) -> Iterator[Note]:
    """No restart shows how the file is loaded."""
    if not save.contents[file].has_checksums:  # Only a zip archive has those.
        return
    refusal = f"torch.load needs weights_only=False for {runs.shown(file)}"
    try:
        if names := sorted(get_unsafe_globals_in_checkpoint(save.folder.path / file)):
            yield Note(f"{refusal}, which holds {listed(names)}")
    except UnpicklingError:
        yield Note(f"{refusal}, whose pickle it cannot read otherwise, as with pickle_protocol=4")
    except (ValueError, RuntimeError):  # It is another archive than `torch.save` writes.
        return


def _is_derived(runs: ScriptRuns, file: str) -> bool:
    """A pattern may be that of the file, of the end of its path, or of a folder above it."""
    path = PurePath(runs.shown(file))
    patterns = [prefix + pattern.rstrip("/") for pattern in runs.derived for prefix in ("", "*/")]
    return any(fnmatch(str(place), pattern) for place in (path, *path.parents) for pattern in patterns)


def _without_a_readable_file(runs: ScriptRuns) -> Iterator[Remark]:
    whole = runs.whole
    files = [name for save in whole.saves for name in unread(whole, save) if not _is_derived(runs, name)]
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
    if name := _first_nan({name: t for name, t in last[0].tensors.items() if name in run.trainable}):
        yield unverified(f"training made {name} NaN after the last save, which hides any difference", _NAN[1])
    elif changes_no_weight(run):
        yield unverified(
            "training changed no weight, so a save of the untrained model would have passed",
            "See that the loss has a gradient, and that the learning rate is above 0 in the first steps.",
        )


def changes_no_weight(run: Run) -> bool:
    last = live(run, len(run.steps)).models
    is_changed = not run.steps[0][0].parts["weights"].items() <= run.steps[-1][0].parts["result"].items()
    # Master copies are written back to the model only after the step.
    return not is_changed and all(model.digests() == last[0].digests() for model in last)


def _first_nan(tensors: Mapping[str, LazyTensor]) -> str | None:
    return next(
        (name for name, t in tensors.items() if t.dtype in FLOATS and dense(t.read()).isnan().any()), None
    )


def _is_zero(tensor: LazyTensor) -> bool:
    return tensor.dtype in FLOATS and bool(tensor.numel) and not dense(tensor.read()).any()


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


def _as_path(name: str) -> PurePath:
    return PurePath("/", *name.split("."))


def _layer_of(name: str) -> str:
    return re.sub(r"((?<![^.])parametrizations\..*|[^.]*)$", "", name, count=1)


@dataclass(frozen=True)
class _Comparison:
    """One copy of the model in a file, beside the live model and the `others` of the same save."""

    runs: ScriptRuns
    save: Save
    copy: ModelCopy
    others: Sequence[ModelCopy]

    @property
    def now(self) -> Values:
        return live(self.runs.whole, self.save.step)

    @property
    def model(self) -> State:
        return self.now.models[0]

    @property
    def file(self) -> str:
        return self.runs.shown(self.copy.file)

    @property
    def name(self) -> str:
        return f"{self.copy.prefix}* in {self.file}" if self.copy.prefix else self.file

    @property
    def where(self) -> str:
        line = self.runs.whole.line_that_wrote(self.runs.sandbox, self.copy.file)
        return f"{self.file} after step {self.save.step}{line}"

    @property
    def before(self) -> Values:
        return live(self.runs.whole, 0)

    @cached_property
    def wrong(self) -> list[str]:
        return [name for name, tensor in self.copy.tensors.items() if not self.now.holds(name, tensor)]

    @cached_property
    def trained(self) -> list[str]:
        """The copy's tensors that training has changed."""
        return [name for name, tensor in self.copy.tensors.items() if self._is_trained(name, tensor.dtype)]

    def _was_only_moved(self) -> bool:
        earlier = (save.snapshot.values() for save in self.runs.whole.saves if save.step < self.save.step)
        return any(self.save.snapshot[self.copy.file] in entries for entries in earlier)

    def remarks(self) -> Iterator[Remark]:
        tensors, wrong = self.copy.tensors, self.wrong
        cut = [name for name, tensor in tensors.items() if tensor.shape != self.model.tensors[name].shape]
        if broken := self._not_finite():
            yield broken
        elif self.model.sharded_by and (cut or flat_parameters(self.copy)) and not self._source():
            yield from self._shards(cut)
        elif zeros := [
            name for name in wrong if name in self.trained and name not in cut and self._was_zeroed(name)
        ]:
            yield self._changed(zeros, _ZEROED)
        elif _is_derived(self.runs, self.copy.file):
            return
        elif self._is_untrained():
            yield from self._untrained()
        elif wrong and (step := self._earlier_step()):
            if not self._was_only_moved():
                when = f"was written after step {self.save.step}"
                yield Note(f"{self.name} holds the weights of step {step}, and {when}")
            yield from self._lacking()
        elif tensors and not wrong and not self.absent:
            return
        elif source := self._source():
            if self.copy.file not in self.save.with_optimizer:
                yield Note(f"{self.name} holds {source.name}, as it was after step {source.step}")
            absent = [name for name in self.absent if self._is_trained(name)]
            if absent and not (cut or self.copy.unmatched):
                yield left_out(absent, blame.LEFT_OUT, self.where)
        elif self._is_partly_right():
            yield from self._differences(cut)
        else:
            yield self._unverified(
                "equals neither the trained model, nor a module or an average that was live"
            )

    def _unverified(self, what: str) -> Finding:
        fix = _DERIVE.format(PurePath(self.copy.file).name)
        return unverified(f"{self.name} {what}\n{self.where}", fix, names=[self.file])

    def _not_finite(self) -> Finding | None:
        """A tensor that equals the live one is read only if training has led to NaN."""
        results = (
            self.runs.whole.steps[self.save.step - 1][0].parts["result"]
            if self.save.step <= len(self.runs.whole.steps)
            else {}
        )
        suspects = {
            name
            for name, each in results.items()
            if name in self.runs.whole.trainable and not all(map(math.isfinite, each.sample))
        }
        is_last = self.save is self.runs.whole.saves[-1]
        saved_step = {
            n: t
            for n, t in self.copy.tensors.items()
            if n in self.wrong or n in suspects or (is_last and n in self.trained)
        }
        if (name := _first_nan(saved_step if self.copy.tensors else self.copy.unmatched)) is None:
            return None
        advice = _CHANGED if name in self.wrong or not self.copy.tensors else _NAN
        return Finding("not-finite", [name], f"{name} holds NaN\n{self.where}", *advice)

    def _was_zeroed(self, name: str) -> bool:
        return _is_zero(self.copy.tensors[name]) and not self.before.holds(name, self.copy.tensors[name])

    def _source(self) -> Source | None:
        """The module or average that this is a copy of."""
        tensors, whole = self.copy.tensors, self.runs.whole
        every = [*tensors.values(), *self.copy.unmatched.values()]
        matrices = [tensor for tensor in every if len(tensor.shape) > 1]
        for source in sources(whole, self.save):
            if self.wrong and source.has_all(tensors[name] for name in {*self.wrong, *self.trained}):
                averaged = (is_an_average(whole, source.step, name, tensors[name]) for name in self.trained)
                is_as_it_is = all(source.values.has(tensors[name]) for name in self.wrong)
                is_live = (tensors[n].digest in self.now.digests(n, tensors[n].dtype) for n in self.trained)
                is_right = source.is_module or (not any(is_live) and all(averaged))
                if is_right and (is_as_it_is or source.is_all_in(every)):
                    return source
            elif not self.wrong and source.has_all(matrices) and source.is_all_in(every):
                return source
        return None

    def _is_partly_right(self) -> bool:
        """Whether it is plain that this was meant to be the trained model."""
        tensors = self.copy.tensors
        if any(tensors[name].dtype not in FLOATS for name in self.trained if name in self.wrong):
            return False  # It may have been quantized.
        stale = {name for name in self.trained if self.before.holds(name, tensors[name])}
        others = [name for name in self.wrong if name in self.trained and name not in stale]
        if others and all(is_an_average(self.runs.whole, self.save.step, n, tensors[n]) for n in others):
            return False  # A slow average leaves some tensors as they were.
        return (
            bool(stale)
            or bool(set(self.trained) - set(self.wrong))
            or (bool(tensors) and not (self.wrong or self.copy.unmatched))
        )

    def _is_trained(self, name: str, dtype: str = "") -> bool:
        """Whether training has changed a parameter by enough to show in `dtype`."""
        dtype = dtype or self.model.tensors[name].dtype
        before = live(self.runs.whole, 0).digests(name, dtype)
        return name in self.runs.whole.trainable and not self.now.digests(name, dtype) <= before

    def _is_untrained(self) -> bool:
        """Whether it holds trained tensors as they were at first, or only the frozen ones around them."""
        tensors = self.copy.tensors
        if self.trained:
            return all(self.before.holds(name, tensors[name]) for name in self.trained)
        if not tensors or self.wrong or any(len(copy.shape) > 1 for copy in self.copy.unmatched.values()):
            return False
        home, covered = PurePath(self.copy.file).parent, os.path.commonpath(list(map(_as_path, tensors)))
        trained = [name for name in self.model.tensors if self._is_trained(name) and name not in tensors]
        # A folder for `from_pretrained` has to hold the adapter itself. Any other may leave it to another
        # file.
        others = self.others
        if str(home / "config.json") in self.save.written:
            others = [copy for copy in others if home in PurePath(copy.file).parents]
        is_around = any(_as_path(name).is_relative_to(covered) for name in trained)
        return is_around and all(copy.tensors.keys().isdisjoint(trained) for copy in others)

    def _untrained(self) -> Iterator[Remark]:
        """Beside the trained model, it may be the reference that the loss compares that with."""
        names = self.trained or [name for name in self.model.tensors if self._is_trained(name)]
        saved = [
            copy
            for copy in self.others
            if any(self.now.holds(n, copy.tensors[n]) for n in copy.tensors.keys() & names)
        ]
        source = self._source() if self.wrong else None
        if any(copy.file == self.copy.file for copy in saved) or (saved and source and source.is_called):
            yield Note(f"{self.name} holds a copy of the untrained weights")
        else:
            message = f"{self.file} holds the untrained weights: {listed(names)}\n{self.where}"
            fix = f"{_UNTRAINED[1]} {_DERIVE.format(PurePath(self.copy.file).name)}"
            yield Finding("bits-changed", names, message, _UNTRAINED[0], fix)

    def _earlier_step(self) -> int | None:
        names = [*self.wrong, *(name for name in self.copy.tensors if name in self.runs.whole.trainable)]
        for step in reversed(range(1, self.save.step)):
            if all(live(self.runs.whole, step).holds(name, self.copy.tensors[name]) for name in names):
                return step
        return None

    def _shards(self, cut: list[str]) -> Iterator[Remark]:
        """A file for each rank, each with that rank's shards, is a sharded checkpoint of the script's own."""
        ranks = len(self.runs.whole.launch.ranks)
        siblings = [other for other in self.others if other.tensors.keys() == self.copy.tensors.keys()]
        pieces = [
            sibling
            for sibling in siblings
            if all(sibling.tensors[name].shape != self.model.tensors[name].shape for name in cut[:1])
        ]
        is_own_format = len({each.file for each in (self.copy, *pieces)}) >= ranks
        is_for_a_loader = any(
            name.endswith("/config.json") and name.startswith(self.copy.file.rpartition("/")[0] + "/")
            for name in self.save.written
        )
        if (
            self.model.sharded_by == "ZeRO-3"
            and cut
            and not any(self.copy.tensors[name].numel for name in cut)
        ):
            yield self._cut(cut, blame.PLACEHOLDERS)
            return
        if is_own_format and not (is_for_a_loader and self.copy.file.endswith(".safetensors")):
            yield Note(
                f"each rank saves its own shards, which load only on {ranks} ranks and are judged "
                "by a restart"
            )
        elif cut:
            yield self._cut(cut, blame.NOT_GATHERED)
        else:
            names = flat_parameters(self.copy)
            message = (
                f"{self.file} holds FSDP's flat parameters in place of the model's tensors\n{self.where}"
            )
            yield Finding("shape-changed", names, message, *blame.NOT_GATHERED)
        if not is_own_format and cut and (missing := self._missing()) and not self.copy.unmatched:
            yield left_out(missing, blame.NOT_GATHERED, self.where)

    def _differences(self, cut: list[str]) -> Iterator[Remark]:
        tensors, model = self.copy.tensors, self.model.tensors
        cut = [
            name
            for name in cut
            if len(tensors[name].shape) < 2 or not is_rearranged([tensors[name]], [model[name]])
        ]
        if cut:
            yield self._cut(cut, blame.CUT)
        if changed := [name for name in self.wrong if tensors[name].shape == model[name].shape]:
            yield self._changed(changed, _CHANGED)
        yield from self._lacking()

    def _changed(self, names: list[str], advice: Advice) -> Finding:
        saved, expected = self.copy.tensors[names[0]].read(), self.model.tensors[names[0]].read()
        found = difference(names[0], saved, expected.to(saved.dtype))
        message = f"{names[0]}: {found}{more(len(names) - 1)}\n{self.where}"
        return Finding("bits-changed", names, message, *advice, maps=[found.map])

    @cached_property
    def absent(self) -> list[str]:
        """What is missing, and is not in the file in another arrangement either."""
        unmatched = Elements(self.copy.unmatched.values())
        return [name for name in self._missing() if not unmatched.has(self.model.tensors[name])]

    def _lacking(self) -> Iterator[Finding]:
        absent = self.absent
        if absent and (all(map(self._is_converted, absent)) or self._may_be_a_merge()):
            yield self._unverified(f"lacks {listed(absent)}, and holds other tensors in their place")
        elif absent:
            yield left_out(
                [name for name in absent if not self._is_converted(name)], blame.LEFT_OUT, self.where
            )

    def _is_converted(self, name: str) -> bool:
        """Whether the tensor's layer has a new matrix, as after quantizing it or removing a weight norm."""
        layer = _layer_of(name)
        is_leaf = all(_layer_of(tensor) == layer for tensor in self.model.tensors if tensor.startswith(layer))
        return is_leaf and any(
            len(each.shape) > 1 and (self.copy.part + key.removeprefix(self.copy.prefix)).startswith(layer)
            for key, each in self.copy.unmatched.items()
        )

    def _may_be_a_merge(self) -> bool:
        """A merge changes frozen weights, and gives them the names that they had before the adapter came."""
        absent = self.model.tensors.keys() - self.runs.whole.trainable - self.copy.tensors.keys()
        shapes = [self.model.tensors[name].shape for name in absent]
        # Under a library's names for them, parts of one file can look like copies of their own.
        parts = [self.copy, *(copy for copy in self.others if copy.file == self.copy.file)]
        saved = (tensor for copy in parts for tensor in (*copy.unmatched.values(), *copy.tensors.values()))
        return any(
            len(tensor.shape) > 1 and tensor.shape in shapes and not self.now.has(tensor) for tensor in saved
        )

    def _missing(self) -> list[str]:
        """What the copy lacks, and gets neither from a tie nor from a file that has the rest of the model."""
        whole, held = self.runs.whole, set(self.copy.tensors)
        module = PurePath(os.path.commonpath([_as_path(name).parent for name in held] or [PurePath("/")]))
        held.update(*(copy.tensors for copy in self.others if held.isdisjoint(copy.tensors)))
        # One of the model's modules may be exported alone, as long as some file of the run has the rest.
        elsewhere = {name for save in whole.saves for copy in copies_of(whole, save) for name in copy.tensors}
        held.update(name for name in elsewhere if not _as_path(name).is_relative_to(module))
        return [name for name in self._due() if held.isdisjoint({name, *self.model.ties.partners(name)})]

    def _due(self) -> list[str]:
        """What never changed may be left to the model that training began with, as an adapter does."""
        whole, model, held = self.runs.whole, self.model, self.copy.tensors.keys()
        fixed = {
            name
            for name, tensor in model.tensors.items()
            if name not in whole.trainable
            and self.now.digests(name, tensor.dtype) <= self.before.digests(name, tensor.dtype)
        }
        frozen = fixed & whole.steps[0][0].parts["weights"].keys()
        # A copy with a frozen layer in which nothing is trained means to be the whole model.
        adapted = {layer for name in whole.trainable for layer in _as_path(name).parents[:2]}
        is_whole = not self.copy.adapter and any(
            adapted.isdisjoint(_as_path(n).parents[:1]) for n in frozen & held
        )
        excused = {*model.transient, *model.unsaved, *(fixed - frozen if is_whole else fixed)}
        owners = {owner_of(name) for name in held}
        return [
            name
            for name in model.tensors
            if name not in excused and "[" not in name and owner_of(name) in owners
        ]

    def _cut(self, names: list[str], advice: Advice) -> Finding:
        return saved_in_part(
            names, self.model.tensors[names[0]], self.copy.tensors[names[0]], self.where, advice
        )
