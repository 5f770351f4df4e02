"""Why a script's restart has lost a part, by its checkpoint's files and by the experiments made on it."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import replace

from pytest_ckpt.checks.counterparts import models_in, trained_in
from pytest_ckpt.checks.errors import Advice, recognized
from pytest_ckpt.checks.losses import LOST_BUFFERS, NO_OPTIMIZER, OF_OBJECTS, RANDOM, Loss, how_far
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.runs import Restart, Run, Save, ScriptRuns
from pytest_ckpt.checks.scripts.saves import unread
from pytest_ckpt.checks.scripts.trainers import of_its_trainer
from pytest_ckpt.checks.timelines import differing, unlike
from pytest_ckpt.core.order import FILLS
from pytest_ckpt.core.phrasing import listed, name_ranks
from pytest_ckpt.recording.disruptions import FolderChange
from pytest_ckpt.recording.held import Held
from pytest_ckpt.recording.training import Part
from pytest_ckpt.scripts.entropy import CLOCK, Unordered, Unseeded
from pytest_ckpt.scripts.events import LoadEnded, PersistentWorkers, RandomLoaded, WeightsLoaded
from pytest_ckpt.scripts.loops import EarlyStage

_LONGEST_ERROR = 300
_SEED = (
    "Seed it before its first use, with the same seed in every start: torch.manual_seed, random.seed, "
    "numpy.random.seed, or the generator's own argument. Or save what was drawn."
)
_BY_THE_CLOCK = (
    "The seed comes from the clock or the process, so each start draws other numbers.",
    "Pass a fixed seed, or save the seed and give it to the restart.",
)
_SWAPPED = (
    "For its save the script puts other weights into the model, such as an average. The restart trains "
    "those, and not the ones that training went on with.",
    "Save the model before the exchange, and the average beside it.",
)
_DRIFTED = (
    "Before the save, {} had other {} than rank 0's, which the restart gives to every rank.",
    "Keep the ranks alike: call the model through its DDP wrapper, and seed all that changes weights. If "
    "they differ on purpose, as shards do, let each rank save and load its own.",
)
_PERSISTENT = (
    "has persistent workers, whose seed is drawn only in a process's first epoch.",
    "No checkpoint holds the generators of workers, so pass persistent_workers=False.",
)
_DECAYED_TWICE = (
    "A decay is applied twice. The loaded optimizer's rate has it, and the scheduler applies it again as it "
    "is stepped to its place, or as it is made with last_epoch right at a decay.",
    "Make the scheduler without last_epoch, then load the optimizer and the scheduler, and do not step it.",
)
_NOT_DECAYED = (
    "The rate lacks a decay. This scheduler only multiplies the rate that it finds in the optimizer.",
    "Load the optimizer's state dict too, which holds the rate, after the scheduler is made.",
)
_DRAWN_AFTER_THE_SAVE = (
    "The uninterrupted run draws numbers between its save and its next step, and the restart does not.",
    "Save after any sampling or validation, or run those inside torch.random.fork_rng().",
)
_DRAWN_AFTER_THE_LOAD = (
    "The restart then draws numbers that the uninterrupted run does not, as a new model or loader does.",
    "Restore the random state last. Give a DataLoader a generator of its own, since it draws a seed.",
)
_DRAWN_BY_BOTH = (
    "Before the next step, one run draws numbers that the other does not.",
    f"{_DRAWN_AFTER_THE_SAVE[1]} {_DRAWN_AFTER_THE_LOAD[1]}",
)
_FIRST_STAGE = (
    "An earlier stage has trained {}, and the restart has it with other weights.",
    "Save and load it, though it is no longer trained.",
)
_STAGE_AGAIN = "If that line changes something once, a later restart has to change it too."
_NO_STATE = "The optimizer has no state after the load."
_ON_EVERY_RANK = "If a library saves it, as Accelerate's save_state does, call that on every rank."
_LOAD = "Load it on a restart, into the object that training uses, and do not make that anew afterwards."


def explained(runs: ScriptRuns, restart: Restart, resumed: Resumption, loss: Loss) -> Loss:
    """With the cause that the evidence shows, if it shows one."""
    start = resumed.first - 1

    def is_cured_in(run: Run | None) -> bool:
        if run is None or not (run.launch.ok and run.steps):
            return False
        again = Resumption(run.timeline.shifted(start), restart.reference.timeline)
        return all(other.parts.keys().isdisjoint(loss.parts) for other in again.losses)

    control = runs.control.launch if runs.control else restart.run.launch
    own = restart.run.launch.events(Unseeded)
    clocks = [each.line for each in own if each.generator == CLOCK]
    if clocks and is_cured_in(restart.same_entropy):
        return replace(loss, advice=_BY_THE_CLOCK, line=clocks[0])
    own = [each for each in own if each.generator != CLOCK]
    if own and loss.is_unseen:
        cause = f"The generator {own[0].generator} has no seed, so each start draws other numbers."
        return Loss(loss.step, {Part.RANDOM: [own[0].generator]}, "", (cause, _SEED), loss.ranks, own[0].line)
    draws = [event for event in control.events(Unseeded) if Part.WEIGHTS in loss.parts or not event.builds]
    draws = [draw for draw in draws if draw.generator != CLOCK]
    if is_cured_in(restart.same_entropy):
        draws = [draw for draw in draws if draw.generator in loss.parts.get(Part.RANDOM, ())] or draws
        what = f"The generator {draws[0].generator} has" if draws else "A generator has"
        cause = f"{what} no seed, so each start draws other numbers, such as another split of the data."
        return replace(loss, advice=(cause, _SEED), line=draws[0].line if draws else loss.line)
    if is_cured_in(restart.same_start):
        lines = [event.line for event in control.events(Unordered)]
        cause = (
            "This depends on the order of a set or on hash(), for which each start of Python has another "
            "seed."
        )
        return replace(
            loss, advice=(cause, "Sort the set, or save its order."), line=lines[0] if lines else loss.line
        )
    if Part.DATA in loss.parts and (splits := [draw.line for draw in draws if draw.splits]):
        cause = f"The split at {splits[0]} has no seed, so a restart trains on what was held out."
        return replace(loss, advice=(f"{cause} {loss.advice[0]}", f"Seed the split. {loss.advice[1]}"))
    if (loss.is_unseen or [*loss.parts] == [Part.DATA]) and (frozen := _frozen_and_lost(resumed)):
        return frozen
    if advice := of_its_trainer(runs, restart, loss):
        return replace(loss, advice=advice)
    if Part.RATE in loss.parts and (advice := _of_a_decay(resumed, loss)):
        return replace(loss, advice=advice)
    if (loss.is_unseen or [*loss.parts] == [Part.DATA]) and (line := _stage_before(runs, restart)):
        cause = f"{loss.advice[0]} An earlier restart goes on alike, and a stage begins at {line}."
        loss = replace(loss, advice=(cause, f"{loss.advice[1]} {_STAGE_AGAIN}"))
    if loss.is_unseen:
        return _with_a_lead(resumed, loss)
    if loss.is_a_guess and (anew := resumed.variables.begun_anew):
        doubt = f"No step draws from it, though, and the restart has also begun {listed(anew)} anew."
        loss = replace(loss, advice=(f"{loss.advice[0]} {doubt}", loss.advice[1]))
    save, held = restart.reference.save_after(start), resumed.reference.held.get((resumed.first, False))
    if loss.advice == LOST_BUFFERS and save and held and (file := _file_with(save, held[0], loss)):
        cause = f"Buffers were saved, in {runs.shown(file)}, and the load skips them or their whole model."
        return replace(loss, advice=(cause, _LOAD))
    if advice := _of_drifted_ranks(resumed, loss):
        return replace(loss, advice=advice)
    if loss.at_load and Part.WEIGHTS in loss.parts:
        return _of_weights(restart, resumed, loss)
    if Part.DATA in loss.parts and (workers := restart.run.launch.events(PersistentWorkers)):
        cause = f"{loss.advice[0]} The loader at {workers[0].line} {_PERSISTENT[0]}"
        loss = replace(loss, advice=(cause, f"{loss.advice[1]} {_PERSISTENT[1]}"))
    if Part.RANDOM in loss.parts and not restart.aftermath:
        return _drawn_in_between(restart, resumed, loss) or _by_the_ranks(restart, resumed, loss)
    is_plain = not restart.aftermath and loss.advice in (NO_OPTIMIZER, *OF_OBJECTS.values())
    return _by_the_files(runs, save, held[0], loss) if save and held and is_plain else loss


def _frozen_and_lost(resumed: Resumption) -> Loss | None:
    """A model that an earlier stage has trained, and that only computes what the restart trains on."""
    step, held = resumed.reference.steps[resumed.first][0], resumed.ours.held.get((resumed.first, False), [])
    own = [*models_in(resumed.ours.steps[resumed.first][0].parts[Part.WEIGHTS]).values()]
    for owner, tensors in models_in(step.parts[Part.WEIGHTS]).items():
        if owner in trained_in(step) or tensors in own:
            continue
        alike = [
            each
            for rank in held[:1]
            for each in rank.objects.values()
            if tensors.keys() <= each.values.keys()
        ]
        if alike and all(unlike(each.values, tensors) for each in alike):
            values = {
                f"{alike[0].label}.{name}": pair for name, pair in unlike(alike[0].values, tensors).items()
            }
            advice = _FIRST_STAGE[0].format(alike[0].label), _FIRST_STAGE[1]
            return Loss(
                resumed.first, {Part.WEIGHTS: [*values]}, how_far(values), advice, [0], alike[0].line, True
            )
    return None


def _stage_before(runs: ScriptRuns, restart: Restart) -> str:
    """The lines of the stages that were brought forward, if the first restart has lost nothing."""
    first, stages = runs.restarts[0], runs.whole.launch.events(EarlyStage)
    if not stages or restart.aftermath or first.saved_step >= restart.saved_step or not first.run.steps:
        return ""
    earlier = Resumption(first.run.timeline.shifted(first.saved_step), runs.whole.timeline)
    return "" if earlier.losses else " and at ".join(dict.fromkeys(each.line for each in stages))


def of_a_caught_error(load: LoadEnded) -> Advice:
    cause, fix = recognized(load.error) or (textwrap.shorten(load.error, _LONGEST_ERROR), "")
    fix = f"{fix} Let a failed load end the job, unless there is no checkpoint yet."
    return f"The load at {load.line} raised, and the script caught that and went on. {cause}", fix.lstrip()


def _of_a_decay(resumed: Resumption, loss: Loss) -> Advice | None:
    """If the rate is off by just the factor of a scheduler, whose position is right."""
    objects = resumed.reference.held.get((resumed.first, False), [Held(0)])[0].objects.values()
    factors = [state.values["gamma"] for state in objects if isinstance(state.values.get("gamma"), float)]
    rates = [pair for name, pair in loss.values.items() if name.endswith(".lr") and all(pair)]
    now, was = rates[0] if rates else (math.nan, math.nan)
    for factor in factors:
        if math.isclose(now, was * factor):
            return _DECAYED_TWICE
        if math.isclose(now * factor, was):
            return _NOT_DECAYED
    return None


def _with_a_lead(resumed: Resumption, loss: Loss) -> Loss:
    """No experiment shows that a tensor matters, so it is named and not blamed."""
    ours, theirs = (
        run.held.get((resumed.first, False), [Held(0)])[0] for run in (resumed.ours, resumed.reference)
    )
    if not (names := sorted(unlike(ours.samples, theirs.samples).keys() & ours.samples.keys())):
        return loss
    lead = f"Of the script's own tensors, the restart has other values in {listed(names)}."
    return replace(loss, advice=(f"{loss.advice[0]} {lead}", loss.advice[1]))


def _drawn_in_between(restart: Restart, resumed: Resumption, loss: Loss) -> Loss | None:
    """If every rank has set the generators to their state at the save, and they differ all the same."""
    names, saves = loss.parts[Part.RANDOM], resumed.reference.held.get((resumed.first - 1, True), [])
    if len(saves) != len(restart.run.launch.ranks):
        return None

    def is_as_saved(state: Mapping[str, str], save: Held) -> bool:
        return all(name in save.random_state and state.get(name) == save.random_state[name] for name in names)

    loads = [
        [each.line for each in rank.of(RandomLoaded) if is_as_saved(each.state, save)]
        for rank, save in zip(restart.run.launch.ranks, saves, strict=True)
    ]
    if not (names and all(loads)):
        return None
    is_kept = is_as_saved(resumed.ours.steps[resumed.first][0].parts[Part.RANDOM], saves[0])
    was_kept = is_as_saved(resumed.reference.steps[resumed.first][0].parts[Part.RANDOM], saves[0])
    cause, fix = _DRAWN_AFTER_THE_SAVE if is_kept else _DRAWN_AFTER_THE_LOAD if was_kept else _DRAWN_BY_BOTH
    cause = f"The random state is restored as it was saved, at {loads[0][0]}. {cause}"
    return replace(
        loss, advice=(loss.advice[0].replace(RANDOM[0], cause), loss.advice[1].replace(RANDOM[1], fix))
    )


def _by_the_ranks(restart: Restart, resumed: Resumption, loss: Loss) -> Loss:
    """Whether the random state is lost on just those ranks that take no part in the save."""
    steps = zip(resumed.ours.steps[loss.step], resumed.reference.steps[loss.step], strict=True)
    differs = [
        differing([ours], [theirs], Part.RANDOM).keys() & loss.parts[Part.RANDOM] for ours, theirs in steps
    ]
    differs = [names - differs[0] for names in differs]  # Every rank may lose a further generator.
    lost = [index for index, names in enumerate(differs) if names]
    idle = [
        rank.index
        for rank in restart.reference.launch.ranks
        if not any(each.step and each.operation.verb in FILLS for each in rank.of(FolderChange))
    ]
    if not lost or lost != idle:
        return loss
    ours = resumed.ours.steps[loss.step]
    if not any(differing([ours[index]], [ours[0]], Part.RANDOM).keys() & differs[index] for index in lost):
        cause = (
            f"Each rank has a random state of its own, and the restart gives rank 0's to {name_ranks(lost)}."
        )
        return replace(loss, advice=(cause, "Save the state of every rank, and let each load its own."))
    cause = f"Each rank has a random state of its own, and the save writes no file on {name_ranks(lost)}."
    return replace(loss, advice=(f"{loss.advice[0]} {cause}", f"{_ON_EVERY_RANK} {loss.advice[1]}"))


def _by_the_files(runs: ScriptRuns, save: Save, held: Held, loss: Loss) -> Loss:
    """Whether it is the save or the load that has left the part out."""
    if file := _file_with(save, held, loss):
        what = _NO_STATE if loss.advice == NO_OPTIMIZER else loss.advice[0]
        cause = f"{what} It was saved, in {runs.shown(file)}, so the restart does not load it or resets it."
        return replace(loss, advice=(cause, _LOAD))
    loaded = _by_last_name({name: now for name, (now, _) in loss.values.items()})
    for file, contents in save.contents.items():
        saved = _by_last_name(contents.values)
        is_its_kind = Part.VARIABLE in loss.parts or (
            Part.RATE in loss.parts and "_step_count" in dict(saved)
        )
        if is_its_kind and all(each in saved for each in loaded):
            cause = f"{runs.shown(file)} holds the value from before the last update."
            return replace(loss, advice=(cause, "Save after the update, or make up for it in the load."))
    is_readable = not (unread(runs.whole, save) or any(each.is_opaque for each in save.contents.values()))
    is_alone = len(runs.whole.launch.ranks) == 1 or not save.with_optimizer  # Shards have other values.
    is_known = not save.with_optimizer or any(len({*was.sample}) > 1 for was in loss.tensors)
    if loss.advice == NO_OPTIMIZER and is_readable and is_alone and is_known:
        return replace(loss, advice=(f"{_NO_STATE} No file of the save holds it.", loss.advice[1]))
    return loss


def _file_with(save: Save, held: Held, loss: Loss) -> str | None:
    """A tensor is known by its value, unless that is one number all over, and a number by its name too."""
    lost = {name: was for name, (_, was) in loss.values.items()}
    digests = {was.digest for was in loss.tensors if len({*was.sample}) > 1}
    # Two schedulers have the same position, and only one of them may have been saved.
    live = [each for state in held.objects.values() for each in _by_last_name(state.values)]
    for file, contents in save.contents.items():
        if digests and digests <= {tensor.digest for tensor in contents.tensors.values()}:
            return file
        saved = _by_last_name(contents.values)
        if not digests and all(saved.count(each) >= max(live.count(each), 1) for each in _by_last_name(lost)):
            return file
    return None


def _by_last_name(values: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(key.rpartition(".")[2], value) for key, value in values.items()]


def _of_drifted_ranks(resumed: Resumption, loss: Loss) -> Advice | None:
    """If a part differs, and every rank of the restart has that of the reference's first."""
    first, ours = resumed.reference.steps[resumed.first][0], resumed.ours.steps[resumed.first]
    for part, what in {Part.WEIGHTS: "weights", Part.OPTIMIZER: "state in the optimizer"}.items():
        is_lost = loss.at_load and part in loss.parts and resumed.differing(resumed.first, part)
        if is_lost and not any(differing([each], [first], part) for each in ours):
            return _DRIFTED[0].format(name_ranks(loss.ranks), what), _DRIFTED[1]
    return None


def _of_weights(restart: Restart, resumed: Resumption, loss: Loss) -> Loss:
    values = resumed.differing(resumed.first, Part.WEIGHTS)
    saved = {was.digest for _, was in values.values()}
    for loaded in restart.run.launch.events(WeightsLoaded):
        if saved and saved <= loaded.digests:
            initial = restart.reference.steps[0][0].parts[Part.WEIGHTS]
            is_initial = all(initial.get(name) == now for name, (now, _) in values.items())
            cause = (
                "The weights were loaded, and afterwards overwritten" + " by the initial ones" * is_initial
            )
            fix = "Initialize the model, and load any pretrained weights, before the checkpoint is loaded."
            return replace(loss, advice=(f"{cause}.", fix), line=loaded.line)
    restored = {name: now.digest for name, (now, _) in values.items() if now}
    at_the_save = restart.reference.models(resumed.first - 1)[1:]
    is_swapped = restored and any(restored.items() <= model.digests().items() for model in at_the_save)
    return replace(loss, advice=_SWAPPED) if is_swapped else loss
