"""The state of training has to be of the same step, and of the same model, as the weights beside it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Caution, Finding, Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.formats.training import STEP_NAMES, Count, counts, optimizer_steps
from pytest_ckpt.inspection.companions import shapes_by_config
from pytest_ckpt.inspection.discovery import grouped
from pytest_ckpt.inspection.weights import RANK_FILE, TensorSet, weights_in

Shapes = Counter[tuple[int, ...]]

_MIXED = (
    "The folder mixes two saves, as when a save into a used folder or a copy over one is cut short.",
    "Copy the whole checkpoint again from where it was written, or go back to an earlier one.",
)
_FIRST_LOSS_SCALE = 2.0**16


def steps_agree(folder: Folder) -> Iterator[Remark]:
    """Compare only the counters that are known to move together."""
    homes = grouped(weights_in(folder), lambda found: found.home)
    counters = grouped(counts(folder, STEP_NAMES), lambda count: PurePath(count.file).parent)
    for home, sets in homes.items():
        updates = {
            found.name: max(steps.values()) for found in sets if (steps := optimizer_steps(found.contents))
        }
        here = counters.get(home, [])
        remarks = [
            *_among_ranks(updates, here),
            *_by_name(sets, here),
            *_of_deepspeed(sets, updates),
            *_of_trainer(folder, home, here, updates),
            *_of_accelerate(folder, home, updates),
        ]
        yield from remarks[:1]  # One file of another step is at odds with all the others.


def _disagreement(*steps: tuple[str, int]) -> Finding:
    (first, step), *others = steps
    message = f"{first} is of step {step}, but " + " and ".join(
        f"{name} is of step {at}" for name, at in others
    )
    return Finding("file-invalid", [name for name, _ in steps], message, *_MIXED)


def _among_ranks(updates: dict[str, int], here: list[Count]) -> Iterator[Finding]:
    steps = [Count(name, "updates", step) for name, step in updates.items()] + here
    of_ranks = (count for count in steps if RANK_FILE.fullmatch(count.file) or "zero_pp_rank_" in count.file)
    for alike in grouped(
        of_ranks, lambda count: (re.sub(r"(rank[-_]?)\d+", "", count.file), count.name)
    ).values():
        highest = {count.file: count.value for count in sorted(alike, key=lambda count: count.value)}
        if len(by_step := {step: (name, step) for name, step in highest.items()}) > 1:
            yield _disagreement(by_step[max(by_step)], by_step[min(by_step)])


def _by_name(sets: list[TensorSet], here: list[Count]) -> Iterator[Finding]:
    """The weights, the optimizer and a JSON file may each keep the step under the same name.

    One file of each kind has to agree, since another may be a teacher's weights or a best score's step.
    """
    kinds = {found.name: "optimizer" for found in sets if found.has_optimizer}
    kinds |= {found.name: "weights" for found in sets if found.is_model and found.contents.others}
    kinds |= {count.file: "json" for count in here if count.file.endswith(".json")}
    for alike in grouped((count for count in here if count.file in kinds), lambda count: count.name).values():
        by_kind = grouped(alike, lambda count: kinds[count.file])
        # A JSON file may be anything, so it counts only where the optimizer is in a file of its own.
        for other in (by_kind.get("weights"), by_kind.get("json")):
            own = by_kind.get("optimizer")
            if own and other and {count.value for count in own}.isdisjoint(count.value for count in other):
                yield _disagreement((other[0].file, other[0].value), (own[0].file, own[0].value))


def _of_deepspeed(sets: list[TensorSet], updates: dict[str, int]) -> Iterator[Finding]:
    for model in (found for found in sets if found.is_zero):
        step, skipped = (model.contents.values.get(key) for key in ("global_steps", "skipped_steps"))
        if not (isinstance(step, int) and isinstance(skipped, int)):
            continue
        for name, counted in updates.items():
            is_beside = PurePath(name).parent == model.file.parent and name.endswith("optim_states.pt")
            # Older versions step the optimizer once to make its state.
            if is_beside and not step - skipped <= counted <= step + 1:
                yield _disagreement((model.name, step), (name, counted))


def _values(folder: Folder, file: PurePath) -> dict[str, Any]:
    return folder.contents[str(file)].values if str(file) in folder.contents else {}


def _schedule(folder: Folder, file: PurePath) -> int | None:
    """How often a scheduler has stepped. One that has a `best` steps after each evaluation."""
    values = _values(folder, file)
    return values["last_epoch"] if type(values.get("last_epoch")) is int and "best" not in values else None


def _of_trainer(
    folder: Folder, home: PurePath, here: list[Count], updates: dict[str, int]
) -> Iterator[Remark]:
    """Trainer's optimizer and scheduler count each step, unless float16 overflows and both skip it."""
    state = str(home / "trainer_state.json")
    step = next((count.value for count in here if (count.file, count.name) == (state, "global_step")), None)
    if step is None or any(name.endswith("optim_states.pt") for name in updates):
        return
    steps = [
        (name, counted)
        for name, counted in updates.items()
        if "optimizer" in PurePath(name).parts[len(home.parts)]
    ]
    if steps and (scheduled := _schedule(folder, home / "scheduler.pt")) is not None:
        if steps[0][1] != scheduled and _has_the_scheduled_rate(folder, steps[0][0], home / "scheduler.pt"):
            steps.clear()  # Some optimizers step several times a step, and some start their count anew.
        steps.append((str(home / "scheduler.pt"), scheduled))
    skips = _most_skips(folder, home, step)
    if len({at for _, at in steps}) > 1 or any(
        not 0 <= step - at <= (step if skips is None else skips) for _, at in steps
    ):
        yield _disagreement((state, step), *steps)
    elif skips is None and any(at < step for _, at in steps):
        yield Note("not checked: whether float16 skipped as many steps as the optimizer is behind")


def _has_the_scheduled_rate(folder: Folder, optimizer: str, scheduler: PurePath) -> bool:
    """Whether the learning rate shows that both files are of one step. A constant one shows nothing."""
    own, rates = _values(folder, PurePath(optimizer)), _values(folder, scheduler).get("_last_lr")
    rate = own.get("param_groups.0.lr")
    return isinstance(rates, list) and rates[:1] == [rate] and rate != own.get("param_groups.0.initial_lr")


def _most_skips(folder: Folder, home: PurePath, step: int) -> int | None:
    """Each skip halves the loss scale, which doubles once in an interval. None if no file shows the scale."""
    scaler = _values(folder, home / "scaler.pt")
    scale, interval = scaler.get("scale"), scaler.get("growth_interval")
    if isinstance(scale, float) and 0 < scale < math.inf and isinstance(interval, int) and interval > 0:
        return max(round(math.log2(_FIRST_LOSS_SCALE / scale)) + step // interval, 0)
    arguments = _values(folder, home / "training_args.bin")
    return None if arguments.get("fp16") or "fp16" in arguments.values() else 0


def _of_accelerate(folder: Folder, home: PurePath, updates: dict[str, int]) -> Iterator[Finding]:
    """A scheduler may step once an epoch or once for each rank, but it leaves its rate in the optimizer."""
    optimizer, scheduler = home / "optimizer.bin", home / "scheduler.bin"
    counted, scheduled = updates.get(str(optimizer)), _schedule(folder, scheduler)
    rate, rates = (
        _values(folder, optimizer).get("param_groups.0.lr"),
        _values(folder, scheduler).get("_last_lr"),
    )
    is_only = not any(str(home / name) in folder.files for name in ("optimizer_1.bin", "scheduler_1.bin"))
    if (
        is_only
        and counted
        and scheduled not in (None, counted)
        and isinstance(rates, list)
        and rate not in (None, *rates)
    ):
        message = f"{scheduler} last set the learning rate to {rates[0]}, but {optimizer} has {rate}"
        yield Finding("file-invalid", [str(scheduler), str(optimizer)], message, *_MIXED)


def optimizers_fit(folder: Folder) -> Iterator[Remark]:
    """Each moment of an optimizer has the shape of the weight that it belongs to."""
    sets = weights_in(folder)
    for found in sets:
        models = [
            model for model in sets if model.is_model and found.home in (model.home, *model.home.parents)
        ]
        is_whole = not (
            RANK_FILE.fullmatch(found.name)
            or found.file.suffix == ".metadata"
            or any(model.contents.is_opaque for model in models)
        )
        for prefix in found.optimizers if models and is_whole else ():
            yield from _fit(folder, found, prefix, models)


def _moments(found: TensorSet, prefix: str) -> dict[str, tuple[int, ...]]:
    """One shape for each parameter. A `projector` keeps them in a smaller space, as GaLore's does."""
    keys = (*found.contents.tensors, *found.contents.others)
    if any(".projector" in key for key in keys):
        return {}
    return {
        key.rpartition(".")[0]: tuple(tensor.shape)
        for key, tensor in found.contents.tensors.items()
        if key.startswith(f"{prefix}state.") and key.endswith((".exp_avg", ".momentum_buffer", ".square_avg"))
    }


def _count_idle(found: TensorSet, prefix: str, with_moments: int) -> int:
    """The parameters that an optimizer lists but has no moments for, as they never had a gradient."""
    groups = (
        value
        for key, value in found.contents.values.items()
        if key.startswith(f"{prefix}param_groups.") and key.endswith(".params")
    )
    return max(sum(len(group) for group in groups if isinstance(group, list)) - with_moments, 0)


def _are_replaced(surplus: Shapes, unclaimed: Shapes, idle: int) -> bool:
    """Whether weights of other shapes stand where the optimizer's should, and are not just never trained."""
    dimensions = {len(shape) for shape in surplus} & {len(shape) for shape in unclaimed}
    return max(dimensions, default=0) > 1 and unclaimed.total() > idle


def _fit(folder: Folder, found: TensorSet, prefix: str, models: list[TensorSet]) -> Iterator[Remark]:
    moments = _moments(found, prefix)
    wanted = Shapes(moments.values())
    saved = Shapes(tuple(tensor.shape) for model in models for tensor in model.weights.values())
    if all(len(shape) < 2 for shape in wanted) or not wanted - saved:  # Flat ones are shards of many weights.
        return
    for model in models:  # Its files may hold apart what the model holds fused.
        saved |= Shapes(shapes_by_config(folder, model))
    if not (surplus := wanted - saved):
        return
    key, shape = next(item for item in reversed(moments.items()) if item[1] in surplus)
    message = (
        f"{key} in {found.name} is for a weight of shape {list(shape)}, of which {models[0].name} has "
        f"{'too few' if shape in saved else 'none'}{more(surplus.total() - 1)}"
    )
    if all(shape in saved for shape in surplus) or _are_replaced(
        surplus, saved - wanted, _count_idle(found, prefix, len(moments))
    ):
        cause = "The optimizer is that of another model, or of this one before it was changed."
        yield Finding("shape-changed", [found.name], message, cause, _MIXED[1])
    else:
        cause = "Something is trained that is not among the saved weights, such as a parameter of the loss."
        yield Caution(Finding("tensor-missing", [found.name], message, cause))
