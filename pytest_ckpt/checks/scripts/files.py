"""Every weights file that a script writes has to be the live model at that step."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.files import BROKEN
from pytest_ckpt.checks.scripts.copies import ModelCopy, Values, copies_in, is_rearranged
from pytest_ckpt.checks.scripts.runs import Run, Save, ScriptRuns
from pytest_ckpt.core.events import Note, Sharded
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.scripts.events import StaleLast
from pytest_ckpt.scripts.trained import owner_of
from pytest_ckpt.state.bitwise import difference
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import dense

_NEVER_SAVED = (
    "The write was never reached: a save interval that is longer than the run, a rank guard that no rank "
    "passes, or a callback that never fires.",
    "Pass arguments that make the script save within this run, such as --save_steps 2, into {out}.",
)
_SHARDED_EXPORT = (
    " Under SHARDED_STATE_DICT, Trainer.save_model writes nothing.",
    " Before save_model, call trainer.accelerator.state.fsdp_plugin.set_state_dict_type('FULL_STATE_DICT').",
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
# A log may be named so, and hold one object on each line or still be open.
_LOG = re.compile(r"/(?![^/]*(config|index|token|vocab|trainer_state))[^/]*\.json$")
_KEPT_APART = re.compile(
    r"(?<![a-z])(ema|swa|avg|ref|reference|teacher|base|init|initial)(?![a-z])", re.IGNORECASE
)


@cache
def _values(run: Run, step: int) -> Values:
    return Values(run.models(step))


@cache
def copies_of(run: Run, save: Save) -> list[ModelCopy]:
    now = _values(run, save.step)
    return copies_in(save, now, _values(run, 0)) if save.step and now.models else []


def unread(run: Run, save: Save) -> list[str]:
    """The files of a save that no format can list, and that are large enough to hold the trained weights."""
    models = _values(run, save.step).models if save.step else []
    least = sum(
        each.numel for model in models[:1] for name, each in model.tensors.items() if name in run.trainable
    )
    opaque = [name for name, contents in save.contents.items() if contents.is_opaque]
    files = [
        name for name in save.written if name in (*save.folder.unknown, *opaque) and "tfevents" not in name
    ]
    return [name for name in files if least and (save.folder.path / name).stat().st_size >= 2 * least]


def holds_weights(run: Run, save: Save) -> bool:
    return bool(copies_of(run, save) or unread(run, save) or _other_weights(run, save))


def _other_weights(run: Run, save: Save) -> list[str]:
    """The files whose tensors have the shapes of the model's, under other names and with other values."""
    shapes = [each.shape for model in _values(run, save.step).models[:1] for each in model.tensors.values()]
    matched = {copy.file for copy in copies_of(run, save)} | set(save.with_optimizer)
    return [
        name
        for name, contents in save.contents.items()
        if save.step and name not in matched and "-of-" not in name
        if any(len(each.shape) > 1 and each.shape in shapes for each in contents.tensors.values())
    ]


def the_files_are_whole(runs: ScriptRuns) -> Iterator[Remark]:
    whole = runs.whole
    for stale in whole.launch.ranks[0].of(StaleLast)[-1:]:
        yield _stale_last(runs, stale)
    for save in whole.saves:
        invalid = {
            runs.shown(name): why
            for name, why in save.folder.invalid.items()
            if name in save.written and not _LOG.search(name)
        }
        if invalid:
            lines = [f"{name} {why}" for name, why in invalid.items()]
            yield Finding("file-invalid", list(invalid), "\n".join(lines[:8]), *BROKEN)
            return
    if not whole.launch.ok or not whole.steps:
        yield NotRun("the script did not train to its end")
    elif not any(holds_weights(whole, save) for save in whole.saves):
        files = sorted({runs.shown(name) for save in whole.saves for name in save.written})
        message = f"the script took {len(whole.steps)} optimizer steps and saved no weights"
        message += f" after any of them, only {listed(files)}" if files else ""
        advice: Advice = _NEVER_SAVED
        if not _gathers(whole):
            advice = blame.NOT_SET_TO_GATHER
        elif any(model.sharded_by in ("FSDP1", "FSDP2") for model in whole.models(1)):
            advice = advice[0] + _SHARDED_EXPORT[0], advice[1] + _SHARDED_EXPORT[1]
        yield Finding("nothing-written", [], message, *advice, list(range(len(whole.launch.ranks))))
    elif not _gathers(whole) and (folders := _exports_without_weights(whole)):
        names = list(map(runs.shown, folders))
        message = f"{names[0]} has a config.json and no weights file that from_pretrained reads"
        yield Finding("nothing-written", names, message, *blame.NOT_SET_TO_GATHER)


def _stale_last(runs: ScriptRuns, stale: StaleLast) -> Finding:
    name = runs.sandbox.shown(stale.path)
    message = f"{name} still holds step {stale.held} after step {stale.step}, so a restart from it loses work"
    cause = (
        f"ModelCheckpoint renews it only along with a checkpoint that is among the best by {stale.monitor}."
    )
    fix = (
        "Take save_last from this callback, and add a second ModelCheckpoint(save_last=True) with no monitor."
    )
    return Finding("work-lost", [name], message, cause if stale.monitor else "", fix)


def _gathers(run: Run) -> bool:
    return all(each.gathers_on_save for each in run.launch.events(Sharded))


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
    whole, said = runs.whole, set[str]()
    for save in whole.saves:
        copies = copies_of(whole, save)
        for copy in copies:
            remarks = _Comparison(runs, save, copy, [each for each in copies if each is not copy]).remarks()
            for remark in remarks:
                # Every save of a run tends to call for the same note.
                if not isinstance(remark, Note) or re.sub(r"\d+", "", remark.text) not in said:
                    said.add(re.sub(r"\d+", "", remark.text) if isinstance(remark, Note) else "")
                    yield remark
        for name in unread(whole, save) if not copies else ():
            yield Note(
                f"{runs.shown(name)} is in a format that cannot be read, so its weights were not checked"
            )
        for name in _other_weights(whole, save):
            yield Note(
                f"{runs.shown(name)} holds no tensor of the live model; it may be an average or a merge"
            )
    if not any(copies_of(whole, save) for save in whole.saves):
        saved = any(holds_weights(whole, save) for save in whole.saves)
        is_only_check = saved and not runs.restarts
        yield NotRun(
            "no file could be held against the live model" if saved else "no weights were saved",
            is_only_check,
        )
        return
    if whole.launch.ok:
        yield from _models_in_no_file(runs)
        yield from _weights_that_are_nan(whole)
    if (
        whole.steps
        and whole.steps[0][0].parts["weights"].items() <= whole.steps[-1][0].parts["result"].items()
    ):
        yield Note("training changed no weight, so a save of the untrained model would have passed")


def _weights_that_are_nan(run: Run) -> Iterator[NotRun]:
    for name, tensor in _values(run, len(run.steps)).models[0].tensors.items():
        if name in run.trainable and dense(tensor.read()).isnan().any():
            yield NotRun(f"training made {name} NaN, which hides any difference", skips=True)
            return


def _models_in_no_file(runs: ScriptRuns) -> Iterator[Remark]:
    """An export may leave out a discriminator or a critic. A checkpoint with an optimizer's state may not."""
    whole = runs.whole
    saved = {
        owner_of(name) for save in whole.saves for copy in copies_of(whole, save) for name in copy.tensors
    }
    names = sorted(name for name in whole.trainable if owner_of(name) and owner_of(name) not in saved)
    if not names or any(unread(whole, save) or _other_weights(whole, save) for save in whole.saves):
        return
    tensors, owner = _values(whole, len(whole.steps)).models[0].tensors, owner_of(names[0])
    message = f"{owner} is trained, and no file holds it: "
    message += f"its shape is {tensors[owner].shape}" if owner in tensors else listed(names)
    may_be_floats = all(name in tensors and tensors[name].numel == 1 for name in names)
    if any(save.with_optimizer for save in whole.saves) and not may_be_floats:
        yield Finding("tensor-missing", names, message, *_MODEL_LEFT_OUT)
    else:
        yield Note(message)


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
        return _values(self.runs.whole, self.save.step)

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

    def remarks(self) -> Iterator[Remark]:
        tensors, untrained = self.copy.tensors, _values(self.runs.whole, 0)
        cut = [name for name, each in tensors.items() if each.shape != self.model.tensors[name].shape]
        wrong = [name for name, each in tensors.items() if not self.now.holds(name, each)]
        trained = [name for name in tensors if self._is_trained(name, tensors[name].dtype)]
        is_live = bool(trained) and 2 * len(set(trained) & set(wrong)) <= len(trained)
        if self.model.sharded_by and (cut or any(key.endswith("_flat_param") for key in self.copy.strangers)):
            yield from self._shards(cut)
        elif wrong and trained and all(untrained.holds(name, tensors[name]) for name in trained):
            yield self._untrained(trained)
        elif wrong and (step := self._earlier_step(wrong)):
            yield Note(
                f"{self.name} holds the weights of step {step}, and was written after step {self.save.step}"
            )
        elif is_live:
            yield from self._differences(wrong, cut)
        elif wrong or (self.copy.strangers and not self._is_only_the_frozen_part()):
            yield Note(
                f"{self.name} holds no trained tensor of the live model; it may be an average or a merge"
            )
        elif self._is_only_the_frozen_part() or self._is_the_base_alone():
            yield self._untrained([name for name in self.model.tensors if self._is_trained(name)])
        else:
            yield from self._differences([], [])

    def _is_trained(self, name: str, dtype: str = "") -> bool:
        """Whether training has changed a parameter by enough to show in `dtype`."""
        dtype = dtype or self.model.tensors[name].dtype
        before = _values(self.runs.whole, 0).digests(name, dtype)
        return name in self.runs.whole.trainable and not self.now.digests(name, dtype) <= before

    def _is_only_the_frozen_part(self) -> bool:
        trained = {name for name in self.model.tensors if self._is_trained(name)}
        held = {name for copy in (self.copy, *self.others) for name in copy.tensors}
        is_whole = not self.copy.strangers and 2 * len(self.copy.tensors) > len(self.model.tensors) - len(
            trained
        )
        return is_whole and bool(trained) and trained.isdisjoint(held)

    def _is_the_base_alone(self) -> bool:
        """A folder for `from_pretrained` with the layers around an adapter, which lies elsewhere."""
        home = PurePath(self.copy.file).parent
        trained = [name for name in self.model.tensors if self._is_trained(name)]
        beside = [each for each in (self.copy, *self.others) if home in PurePath(each.file).parents]
        covered = os.path.commonpath(list(map(_as_path, self.copy.tensors)))
        return (
            str(home / "config.json") in self.save.written
            and any(_as_path(name).is_relative_to(covered) for name in trained)
            and all(each.tensors.keys().isdisjoint(trained) for each in beside)
        )

    def _untrained(self, names: list[str]) -> Remark:
        is_beside_the_model = any(each.file == self.copy.file for each in self.others)
        is_saved = any(
            self.now.holds(name, each.tensors[name])
            for each in self.others
            for name in each.tensors.keys() & names
        )
        if is_saved and (is_beside_the_model or _KEPT_APART.search(self.file)):
            return Note(f"{self.name} holds a copy of the untrained weights")
        message = f"{self.file} holds the untrained weights: {listed(names)}\n{self.where}"
        return Finding("bits-changed", names, message, *_UNTRAINED)

    def _earlier_step(self, wrong: list[str]) -> int | None:
        names = [*wrong, *(name for name in self.copy.tensors if name in self.runs.whole.trainable)]
        for step in reversed(range(1, self.save.step)):
            if all(_values(self.runs.whole, step).holds(name, self.copy.tensors[name]) for name in names):
                return step
        return None

    def _shards(self, cut: list[str]) -> Iterator[Remark]:
        """A file for each rank, each with that rank's shards, is a sharded checkpoint of the script's own."""
        ranks = len(self.runs.whole.launch.ranks)
        siblings = [each for each in self.others if each.tensors.keys() == self.copy.tensors.keys()]
        pieces = [
            each
            for each in siblings
            if all(each.tensors[name].shape != self.model.tensors[name].shape for name in cut[:1])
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
            names = sorted(key for key in self.copy.strangers if key.endswith("_flat_param"))
            message = (
                f"{self.file} holds FSDP's flat parameters in place of the model's tensors\n{self.where}"
            )
            yield Finding("shape-changed", names, message, *blame.NOT_GATHERED)
        if not is_own_format and cut and (missing := self._missing()) and not self.copy.strangers:
            yield self._left_out(missing, blame.NOT_GATHERED)

    def _differences(self, wrong: list[str], cut: list[str]) -> Iterator[Remark]:
        tensors, live = self.copy.tensors, self.model.tensors
        cut = [
            name
            for name in cut
            if not is_rearranged([tensors[name]], [live[name]]) or len(tensors[name].shape) < 2
        ]
        if cut:
            yield self._cut(
                cut, ("The tensor was cut or flattened before it was written.", "Save each tensor whole.")
            )
        if changed := [name for name in wrong if tensors[name].shape == live[name].shape]:
            saved, expected = tensors[changed[0]].read(), live[changed[0]].read()
            found = difference(changed[0], saved, expected.to(saved.dtype))
            message = f"{changed[0]}: {found}{more(len(changed) - 1)}\n{self.where}"
            yield Finding("bits-changed", changed, message, *_CHANGED, maps=[found.map])
        strangers = self.copy.strangers.values()
        missing = [name for name in self._missing() if not is_rearranged(strangers, [live[name]])]
        if converted := [name for name in missing if self._is_converted(name)]:
            yield Note(f"{self.file} holds {listed(converted)} in another form, which was not checked")
            missing = [name for name in missing if name not in converted]
        if missing and self._may_be_a_merge():
            yield Note(f"{self.file} lacks {listed(missing)}, and holds other tensors; it may be a merge")
        elif missing:
            yield self._left_out(missing, blame.LEFT_OUT)

    def _is_converted(self, name: str) -> bool:
        """Whether the tensor's layer has a new matrix, as after quantizing it or removing a weight norm."""
        layer = _layer_of(name)
        is_leaf = all(_layer_of(each) == layer for each in self.model.tensors if each.startswith(layer))
        return is_leaf and any(
            len(each.shape) > 1 and (self.copy.part + key.removeprefix(self.copy.prefix)).startswith(layer)
            for key, each in self.copy.strangers.items()
        )

    def _may_be_a_merge(self) -> bool:
        """A merge changes frozen weights, and gives them the names that they had before the adapter came."""
        absent = self.model.tensors.keys() - self.runs.whole.trainable - self.copy.tensors.keys()
        shapes = [self.model.tensors[name].shape for name in absent]
        return any(len(each.shape) > 1 and each.shape in shapes for each in self.copy.strangers.values())

    def _missing(self) -> list[str]:
        """What the copy lacks, and gets neither from a tie nor from another file of the save."""
        whole, part, held = self.runs.whole, self.copy.part, set(self.copy.tensors)
        due = self._due()
        is_main = 2 * len(held) >= sum(name.startswith(part) for name in due)
        held.update(*(each.tensors for each in self.others if not is_main or held.isdisjoint(each.tensors)))
        # A part of the model may be exported alone, as long as some file of the run has the rest.
        held.update(
            name
            for save in whole.saves
            for each in copies_of(whole, save)
            for name in each.tensors
            if not name.startswith(part)
        )
        return [name for name in due if held.isdisjoint({name, *self.model.ties.partners(name)})]

    def _due(self) -> list[str]:
        """What never changed may be left to the model that training began with, as an adapter does."""
        whole, model, held = self.runs.whole, self.model, self.copy.tensors.keys()
        untrained = _values(whole, 0)
        fixed = {
            name
            for name, each in model.tensors.items()
            if name not in whole.trainable
            and self.now.digests(name, each.dtype) <= untrained.digests(name, each.dtype)
        }
        frozen = fixed & whole.steps[0][0].parts["weights"].keys()
        excused = {
            *model.transient,
            *model.unsaved,
            *(fixed - frozen if 2 * len(frozen & held) > len(frozen) else fixed),
        }
        owners = {owner_of(name) for name in held}
        return [
            name
            for name in model.tensors
            if name not in excused and "[" not in name and owner_of(name) in owners
        ]

    def _cut(self, names: list[str], advice: Advice) -> Finding:
        saved, live = self.copy.tensors[names[0]], self.model.tensors[names[0]]
        kind = "empty" if not saved.numel else "flat" if len(saved.shape) == 1 else "partial"
        message = f"{names[0]}: {live.shape} was saved as {saved.shape}{more(len(names) - 1)}"
        return Finding("shape-changed", names, f"{message}\n{kind} tensors in {self.where}", *advice)

    def _left_out(self, names: list[str], advice: Advice) -> Finding:
        message = f"{names[0]} is not in the checkpoint{more(len(names) - 1)}\n{self.where}"
        return Finding("tensor-missing", names, message, *advice)
