"""What a restart did not get back, with its cause and its fix in words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pytest_ckpt.checks.counterparts import in_the_terms_of
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.timelines import Differing, same
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.recording.held import Stateful
from pytest_ckpt.recording.training import (
    Fingerprint,
    Part,
    Step,
)

_SAVE_OPTIMIZER = (
    "Save optimizer.state_dict() and load it. Under FSDP use get_optimizer_state_dict on both sides."
)
NO_OPTIMIZER = (
    "The optimizer has no state after the load: it was not loaded, or the load fills only the keys "
    "that it finds in a new optimizer, which has none.",
    _SAVE_OPTIMIZER,
)
SAVE_WEIGHTS = (
    "Save the whole state_dict() in its own dtype after optimizer.step(), and load it with strict=True into "
    "the model that is trained."
)
AS_THEN = "so shuffles, samples or augments as it did then. Inside an epoch, it has lost its place too."
ALSO_THE_POSITION = (
    "If a save can fall inside an epoch, also save the position in it, and skip what was trained."
)
SAVE_POSITION = (
    "Save the epoch, the position in it and the sampler's seed, and skip the batches that were trained."
)
SAVE_SCHEDULE = (
    "Save scheduler.state_dict() after scheduler.step(). Make the scheduler first, then load the optimizer, "
    "then the scheduler, and do not step it."
)
RANDOM = (
    "The random state was not restored, so dropout, shuffling and sampling draw other numbers from here on.",
    "Save each rank's torch.get_rng_state(), on a GPU torch.cuda.get_rng_state() too, and the state of any "
    "other generator that is used. Restore them last. Give a DataLoader a generator of its own, since it "
    "draws a seed.",
)
ACCUMULATED = (
    "Gradients that were accumulated before the save are lost.",
    "Save only right after an optimizer step.",
)
MORE_PASSES = (
    "The restart makes more passes before this step. It may count its accumulation from another batch, or "
    "keep the gradients of a pass that only warms up.",
    "Restore the count by which it accumulates, and clear the gradients after a warm-up.",
)
LOST_BUFFERS = (
    "Buffers were not restored.",
    "Save and load the whole state_dict(), and not only the parameters.",
)
BUFFERS_BY_RANK = (
    "Each rank has buffers of its own, such as the statistics of a batch norm, and the checkpoint "
    "has one rank's.",
    "Save each rank's buffers, or keep them equal with SyncBatchNorm or DDP's broadcast_buffers.",
)
OTHER_PARAMETERS = (
    "The load gave the model new parameters, and the optimizer still holds the old ones.",
    "Load without assign=True, or make the optimizer after the load.",
)
NO_MASTERS = (
    "The optimizer's own master weights are missing: it made them anew from the model's narrower ones.",
    "Save the float32 master weights with the optimizer's state, and load them in their own dtype.",
)
SAVE_VARIABLE = "Save it with the checkpoint, after it is updated, and restore it."
LAYERS_RATE = (
    "The script changes this attribute as training goes on, and no state dict holds it.",
    "Set it from the epoch or the step before the loop trains, so that a restart sets it too.",
)
OTHER_INPUTS = (
    "The restart gives the model other inputs, as when it lacks a hidden state or has a stage yet to begin.",
    "Save what makes these inputs or switches them on, and restore it.",
)
WHAT_IS_SAVED = "what is saved"
UNSEEN = (
    "The batch, the weights, the optimizer and the random state all matched, so the step depends on state "
    "that the checkpoint lacks, such as a counter or accumulated gradients.",
    "Save every variable that the loop carries from one step to the next, and restore it. In a model, keep "
    "it in a persistent buffer or in get_extra_state().",
)
ONE_AHEAD = "The schedule was restored, but it is one step ahead.", "Do not step it after the load."
OF_OBJECTS = {
    Part.OPTIMIZER: (
        "The optimizer's wrapper keeps slow weights of its own, and they were not restored.",
        "Put them into its state_dict() by the weights' positions, and not by their ids, and load them.",
    ),
    Part.RATE: ("The schedule was not restored.", SAVE_SCHEDULE),
    Part.SCALE: (
        "The loss scaler was not restored, so the restart has to find its scale anew, and skips "
        "steps to do so.",
        "Save scaler.state_dict() after scaler.update(), and load it into the scaler that training uses.",
    ),
    Part.AVERAGE: (
        "A copy of the weights that training keeps up, such as an EMA, was not restored.",
        "Save it with the checkpoint, and load it on a restart.",
    ),
    Part.VARIABLE: (
        "An object that keeps state from step to step was not restored.",
        "Save its state with the checkpoint, and load it on a restart.",
    ),
}
_TRAINERS_CALLBACK = (
    "Trainer saves a callback's state, and loads it only if it is told to.",
    "Pass restore_callback_states_from_checkpoint=True to TrainingArguments.",
)


@dataclass(frozen=True)
class Loss:
    """One thing that a restart did not get back. Most have one part; a lost shuffle has two.

    `detail` says how far it is off. What differs `at_load` is wrong even if training is not deterministic.
    """

    step: int
    parts: Mapping[str, Sequence[str]]
    detail: str
    advice: Advice
    ranks: Sequence[int] = ()
    line: str = ""
    at_load: bool = False
    values: Differing = field(default_factory=dict, compare=False, repr=False)
    along: Sequence[str] = ()
    """The parts that differ only because this one does, and have no finding of their own."""
    is_a_guess: bool = False
    """Whether it is blamed only because nothing else is known to differ."""

    @property
    def is_unseen(self) -> bool:
        """Whether the weights of a later step show only that something was lost, and not what."""
        return self.advice[0].startswith(UNSEEN[0])

    @property
    def is_unexplained(self) -> bool:
        return self.is_unseen or self.is_a_guess

    @property
    def is_of_the_order(self) -> bool:
        """Whether the batches are others, and as many and as large as they were."""
        return self.advice[1].startswith(SAVE_POSITION)

    @property
    def names(self) -> list[str]:
        return [
            f"{part}: {name}" if name else part
            for part, names in self.parts.items()
            for name in names or [""]
        ]

    @property
    def tensors(self) -> set[Fingerprint]:
        """As the reference had them."""
        return {
            each
            for each in tree_leaves([was for _, was in self.values.values()])
            if isinstance(each, Fingerprint)
        }

    def finding(self, first: int) -> Finding:
        """`first` is the step with which the restart began."""
        when = "right after the load" if self.step == first else f"the restart began with step {first}"
        parts = (f"the {part}" + f": {listed(names)}" * bool(names) for part, names in self.parts.items())
        lines = [f"first difference at step {self.step} ({when}), in {' and in '.join(parts)}", self.detail]
        message = "\n".join(filter(None, lines)) + f", at {self.line}" * bool(self.line)
        return Finding("resume-diverged", self.names, message, *self.advice, list(self.ranks))


def not_deterministic(noise: str) -> Finding:
    fix = "Give every generator a fixed seed, and take none from the clock or the operating system."
    if noise.endswith(Part.DATA):
        fix += " If several processes or threads fill one queue with batches, test with one of them."
    return unverified(
        f"training is not deterministic: two uninterrupted runs differ {noise}\nThe state right after the "
        "load is right, and later steps cannot be compared.",
        fix,
    )


def of_object(number: int, state: Stateful, values: Differing, is_anew: bool) -> Loss:
    """One that `is_anew` is as it was at the first step of all."""
    named = {f"{state.label}.{name}".lstrip("."): pair for name, pair in values.items()}
    advice = OF_OBJECTS[state.part]
    now, was = values.get("last_epoch", (None, None))
    if state.part is Part.RATE and now is not None and now + 1 == was > 1 and not is_anew:
        advice = "The schedule was restored, but it is one step behind.", "Save after scheduler.step()."
    elif state.part is Part.RATE and now is not None and now - 1 == was:
        advice = ONE_AHEAD
    elif state.label == "EarlyStoppingCallback":
        advice = _TRAINERS_CALLBACK
    elif narrow := narrowed(values):
        advice = f"{state.label} was cast to {narrow} on the way.", "Save and load it in its own dtype."
    return Loss(number, {state.part: list(named)}, how_far(named), advice, (), state.line, True, values)


def how_far(values: Differing) -> str:
    """The first difference in figures, as in `StepLR.last_epoch: 4 became 0`."""
    name, (now, was) = next(iter(values.items()))
    if isinstance(now, list) and isinstance(was, list) and len(now) == len(was):
        now, was = next(pair for pair in zip(now, was, strict=True) if not same(*pair))
    if now is None:
        missing = [key for key, (each, _) in values.items() if each is None]
        return f"{listed(missing, 1)} {'are' if missing[1:] else 'is'} missing"
    if not (isinstance(now, Fingerprint) and isinstance(was, Fingerprint)):
        return f"{name}: {figure(was)} became {figure(now)}"
    if (now.shape, now.dtype) != (was.shape, was.dtype):
        return f"{name}: {was.dtype} {list(was.shape)} became {now.dtype} {list(now.shape)}"
    pairs = [pair for pair in zip(now.sample, was.sample, strict=True) if not same(*pair)]
    if not pairs:
        return f"{name} has other values"
    new, old = max(
        pairs, key=lambda pair: math.inf if math.isnan(pair[0] - pair[1]) else abs(pair[0] - pair[1])
    )
    return f"{name}: an element of {old:.8g} became {new:.8g}"


def figure(value: Any) -> str:
    if isinstance(value, Fingerprint):
        return f"a tensor of shape {list(value.shape)}"
    return f"{value:.10g}" if isinstance(value, float) else f"{value!r:.60}"


def narrowed(values: Differing) -> str | None:
    """The dtype that every one of these tensors went through, if that explains them all."""
    pairs = [pair for pair in values.values() if all(isinstance(each, Fingerprint) for each in pair)]
    pairs = [(now, was) for now, was in pairs if now.shape == was.shape]
    for narrow in ("float16", "bfloat16", "float32") if len(pairs) == len(values) else ():
        casts = [torch.tensor(was.sample, dtype=torch.float64).to(getattr(torch, narrow)) for _, was in pairs]
        is_cast = all(tuple(cast.tolist()) == now.sample for cast, (now, _) in zip(casts, pairs, strict=True))
        if is_cast and any(now.sample != was.sample for now, was in pairs):
            return narrow
    return None


def of_mode(resumed: Iterable[Step], whole: Iterable[Step]) -> Advice | None:
    """If the two runs made the same steps with other modules in eval mode."""
    ours, theirs = ({name for step in steps for name in step.in_eval_mode} for steps in (resumed, whole))
    if ours == theirs:
        return None
    names, run = (ours - theirs, "resumed") if ours - theirs else (theirs - ours, "uninterrupted")
    what = "the model" if "" in names else f"the submodule {listed(sorted(names))}"
    return (
        f"Only the {run} run trains with {what} in eval mode, which changes dropout and batch norm.",
        "Call model.train() after a load, and after a save or an evaluation that calls model.eval().",
    )


def of_freezing(resumed: Sequence[Step], whole: Sequence[Step]) -> Advice | None:
    ours, theirs = in_the_terms_of(whole[-1], resumed[-1]).trainable, whole[-1].trainable
    if ours == theirs:
        return None
    names, run = (theirs - ours, "resumed") if theirs - ours else (ours - theirs, "uninterrupted")
    return (
        f"Only the {run} run has frozen {listed(sorted(names))}. A checkpoint does not hold requires_grad.",
        "After the load, freeze and unfreeze as the finished epochs or steps have done.",
    )


def of_optimizer(values: Differing) -> Advice:
    state = {name: pair for name, pair in values.items() if "param_groups" not in name}
    if any(now is None for now, _ in state.values()):
        return NO_OPTIMIZER
    if narrow := narrowed(state):
        return f"The optimizer's state was cast to {narrow} on the way.", "Save and load it in its own dtype."
    for name, (now, was) in state.items():
        if name.endswith(".step") and isinstance(now, float) and isinstance(was, float):
            return (
                f"The optimizer counts {now:g} steps after the load, and had counted {was:g}.",
                _SAVE_OPTIMIZER,
            )
    if state:
        return "The optimizer's state came back with other values.", _SAVE_OPTIMIZER
    name, (now, was) = next(iter(values.items()))
    cause = f"The optimizer's state came back, but {name} is {now} and was {was}."
    return cause, "Load the optimizer's param_groups too, and do not set them afterwards."
