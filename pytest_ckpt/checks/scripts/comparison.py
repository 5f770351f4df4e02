"""Hold one copy of the model in a script's file against the live model, and say what it is instead."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import PurePath

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.files import left_out, saved_in_part
from pytest_ckpt.checks.scripts.runs import Save, ScriptRuns, unnumbered
from pytest_ckpt.checks.scripts.saves import (
    Source,
    copies_of,
    flat_parameters,
    is_an_average,
    live,
    sources,
)
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, Remark, unverified
from pytest_ckpt.recording.training import owner_of
from pytest_ckpt.state.matching import FLOATS, Elements, ModelCopy, Values, is_rearranged
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense, difference

_UNTRAINED = (
    "The save took its tensors from a copy that was made before training, or from another model than the "
    "optimizer trains.",
    "Take the state dict from the trained model in each save. Merge an adapter into the base, or "
    "save it too.",
)
_CHANGED = (
    "The save changed these tensors, or took them from another copy of the model than the rest.",
    "Write the live model's state dict as it is.",
)
_ZEROED = "These tensors were written as zeros.", _CHANGED[1]
NAN = (
    "Training made these weights NaN, and the script saved them without a word.",
    "Look for what the loss divides by or takes the log of, and stop before a save if it is not finite.",
)
_DERIVE = "If it is computed on purpose, say so: --ckpt-derived={0}, or Script(derived=[{0!r}])."


@dataclass(frozen=True)
class Comparison:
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
        elif is_derived(self.runs, self.copy.file):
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
        if (name := first_nan(saved_step if self.copy.tensors else self.copy.unmatched)) is None:
            return None
        advice = _CHANGED if name in self.wrong or not self.copy.tensors else NAN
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
                averaged = (self._is_averaged(name, source.step) for name in self.trained)
                is_as_it_is = all(source.values.has(tensors[name]) for name in self.wrong)
                is_right = source.is_module or all(averaged)
                if is_right and (is_as_it_is or source.is_all_in(every)):
                    return source
            elif not self.wrong and source.has_all(matrices) and source.is_all_in(every):
                return source
        return None

    def _is_averaged(self, name: str, step: int) -> bool:
        """An average equals the live tensor only by rounding, where the last step has barely moved that."""
        tensor = self.copy.tensors[name]
        is_live = tensor.digest in self.now.digests(name, tensor.dtype)
        return is_an_average(self.runs.whole, step - is_live, name, tensor)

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
        """Beside the trained model, it may be the loss's reference, or an average that begins later."""
        names = self.trained or [name for name in self.model.tensors if self._is_trained(name)]
        saved = [
            copy
            for copy in self.others
            if any(self.now.holds(n, copy.tensors[n]) for n in copy.tensors.keys() & names)
        ]
        source = self._source() if self.wrong else None
        is_meant = saved and ((source and source.is_called) or self._changes_later())
        if any(copy.file == self.copy.file for copy in saved) or is_meant:
            yield Note(f"{self.name} holds a copy of the untrained weights")
        else:
            message = f"{self.file} holds the untrained weights: {listed(names)}\n{self.where}"
            fix = f"{_UNTRAINED[1]} {_DERIVE.format(PurePath(self.copy.file).name)}"
            yield Finding("bits-changed", names, message, _UNTRAINED[0], fix)

    def _changes_later(self) -> bool:
        """And not by lagging behind the model, as an export does that is one save late."""
        whole, ours = self.runs.whole, self.copy
        later = (
            Comparison(self.runs, save, copy, ())
            for save in whole.saves
            if save.step > self.save.step
            for copy in copies_of(whole, save)
            if unnumbered(copy.file) == unnumbered(ours.file)
        )
        return any(
            each.copy.tensors[name].digest != ours.tensors[name].digest
            for each in later
            if not (each.wrong and each._earlier_step())
            for name in each.copy.tensors.keys() & self.trained
        )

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


def is_derived(runs: ScriptRuns, file: str) -> bool:
    """A pattern may be that of the file, of the end of its path, or of a folder above it."""
    path = PurePath(runs.shown(file))
    patterns = [prefix + pattern.rstrip("/") for pattern in runs.derived for prefix in ("", "*/")]
    return any(fnmatch(str(place), pattern) for place in (path, *path.parents) for pattern in patterns)


def first_nan(tensors: Mapping[str, LazyTensor]) -> str | None:
    return next(
        (name for name, t in tensors.items() if t.dtype in FLOATS and dense(t.read()).isnan().any()), None
    )


def _is_zero(tensor: LazyTensor) -> bool:
    return tensor.dtype in FLOATS and bool(tensor.numel) and not dense(tensor.read()).any()


def _as_path(name: str) -> PurePath:
    return PurePath("/", *name.split("."))


def _layer_of(name: str) -> str:
    return re.sub(r"((?<![^.])parametrizations\..*|[^.]*)$", "", name, count=1)
