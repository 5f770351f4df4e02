"""A script that is started again has to go on exactly as its whole run did, from its newest checkpoint."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.scripts.endings import endings
from pytest_ckpt.checks.scripts.files import copies_of
from pytest_ckpt.checks.scripts.runs import Restart, Run, Save, ScriptRuns
from pytest_ckpt.checks.training import AT_LOAD, of_mode, of_optimizer
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.recording.events import Step

Differing = dict[str, tuple[Any, Any]]
"""By name, the value in the restart and that in the whole run."""

_POSITION = AT_LOAD["data"][1]
_SCHEDULE = (
    "The schedule was not restored.",
    "Save scheduler.state_dict(). Make the scheduler first, then load the optimizer, then the scheduler, and "
    "do not step it. Save after scheduler.step().",
)
_RANDOM = (
    f"The random state was not restored. {AT_LOAD['random state'][0]}",
    f"{AT_LOAD['random state'][1]} Give a DataLoader a generator of its own, since it draws a seed.",
)
_WEIGHTS = (
    "The restart did not get the weights that the model had at the save.",
    "Save the whole state_dict() in its own dtype after optimizer.step(), and load it with strict=True into "
    "the model that is trained.",
)
_ACCUMULATED = (
    "Gradients that were accumulated before the save are lost.",
    "Save only right after an optimizer step.",
)
_BUFFERS = (
    "Buffers were not restored.",
    "Save and load the whole state_dict(), and not only the parameters.",
)
_UNSEEN = (
    "The batch, the weights, the optimizer and the random state all matched, so the step depends on state "
    "that the checkpoint lacks, such as a counter, a loss scaler or a generator of the script's own.",
    "Save every variable that the loop carries from one step to the next, and restore it.",
)
_BESIDE = (
    "Training went on alike, so this is state that never reaches the model, such as an EMA or the best score "
    "so far, and the restart made it anew.",
    "Save it with the checkpoint, and load it on a restart.",
)
_REMOVED = (
    "The restart removed a file that the run before it had written.",
    "Clear the output folder only when there is no checkpoint to go on from.",
)
_COUNT = (
    "The restart does not count its steps from where the save left off.",
    "Save the step, and go on from it.",
)
_PASSED_OVER = (
    "The restart did not find or did not choose the newest checkpoint, and said nothing.",
    "Look where the save writes, sort checkpoints by their step as a number, and let a failed load raise.",
)
_DELETED = (
    "The save changes or removes the old checkpoint before the new one is whole, so {} kills lose both.",
    "Write to a temporary name, close the file, and os.replace it into place. Delete older checkpoints last.",
)
_UNFINISHED = (
    "After {} kills the restart picks a checkpoint that is not finished.",
    "Write each checkpoint under a name that the restart does not look for, close its files, and rename it "
    "once it is whole.",
)
_LEFT_BEHIND = (
    "After {} kills training goes on alike, but a file that the save had yet to write is stale or missing.",
    "Write the checkpoint that a restart takes last, after the best model and any other file.",
)
_TRAINERS_FOLDER = (
    "Trainer writes straight into checkpoint-N, and after {} kills the restart picks that unfinished folder.",
    "In a TrainerCallback's on_save, call wait_for_everyone() and then write an empty file into the folder "
    "on the main process. Resume from the newest folder that has this file, and keep "
    "save_total_limit above 1.",
)
_GENERATOR_STATES = ("uint8", "uint32")


@dataclass(frozen=True)
class Fault:
    """`kind` is the same for restarts that fail alike."""

    kind: str
    finding: Finding


def restarts_go_on_alike(runs: ScriptRuns) -> Iterator[Remark]:
    restarts = [each for each in runs.restarts if not each.kills and each.run.launch.ok]
    if not restarts:
        yield NotRun(runs.cannot_restart or "no training was resumed", skips=bool(runs.cannot_restart))
    for restart in restarts:
        if (fault := fault_of(runs, restart)) and (noise := _noise(runs, restart)):
            yield NotRun(noise, skips=True)
        elif fault:
            yield fault.finding
        elif names := _differing(restart.run.steps[0], runs.whole.steps[restart.due], "random state"):
            yield Note(
                f"a restart has another random state ({listed(list(names))}), which changed nothing here"
            )


def a_killed_save_can_be_restarted(runs: ScriptRuns) -> Iterator[Remark]:
    restarts = [each for each in runs.restarts if each.kills]
    if not restarts:
        yield NotRun("no save was interrupted")
        return
    total, groups = sum(len(each.kills) for each in restarts), dict[str, list[tuple[Restart, Finding]]]()
    for restart in restarts:
        if (fault := fault_of(runs, restart)) and (noise := _noise(runs, restart)):
            yield NotRun(noise, skips=True)
        elif fault:
            groups.setdefault(fault.kind, []).append((restart, fault.finding))
    if groups:
        yield from _grouped(groups, total)
    yield Note(f"the saves were cut short at {total} points; loss of power is not tested")


def _grouped(groups: Mapping[str, list[tuple[Restart, Finding]]], total: int) -> Iterator[Finding]:
    """One finding for each code, with a paragraph for each way in which restarts fail."""
    by_code: dict[str, list[list[tuple[Restart, Finding]]]] = {}
    for group in groups.values():
        by_code.setdefault("work-lost" if group[0][1].code == "work-lost" else "torn-checkpoint", []).append(
            group
        )
    for code, alike in by_code.items():
        kills = [kill for group in alike for restart, _ in group for kill in restart.kills]
        share = f"{len(kills)} of {total}"
        lines = [
            f"{share} kills leave folders from which the restart "
            f"{'loses work' if code == 'work-lost' else 'fails'}"
        ]
        for group in alike:
            points = [kill.description for restart, _ in group for kill in restart.kills]
            lines += [f"{points[0]}{more(len(points) - 1)}", f"  {group[0][1].message.splitlines()[0]}"]
        cause, fix = _PASSED_OVER if code == "work-lost" else _UNFINISHED
        if all(group is groups.get("files") for group in alike):
            cause, fix = _LEFT_BEHIND
        elif any(kill.damaged for kill in kills):
            cause, fix = _DELETED
        elif any(kill.is_of_trainer for kill in kills):
            cause, fix = _TRAINERS_FOLDER
        names = list(dict.fromkeys(name for group in alike for _, finding in group for name in finding.names))
        yield Finding(
            code, names, "\n".join(lines), cause.format(share), fix, sorted({kill.rank for kill in kills})
        )


def fault_of(runs: ScriptRuns, restart: Restart) -> Fault | None:
    """The first thing that is wrong with a restart."""
    whole, run = runs.whole, restart.run
    if failures := endings(runs, run):
        return Fault(_unnumbered(failures[0].message.splitlines()[0]), failures[0])
    start = started_from(whole, restart)
    if start < restart.due:
        what = f"went on from step {start}" if start else "began again from the start"
        message = f"the restart {what}, though the checkpoint of step {restart.due} was finished"
        return Fault(f"lost {bool(start)}", Finding("work-lost", [], message, *_PASSED_OVER))
    for number, (ours, theirs) in enumerate(zip(run.steps, whole.steps[start:], strict=False), start + 1):
        if finding := _compare(ours, theirs, whole, number, start):
            return Fault(finding.names[0].partition(":")[0], finding)
    end = start + len(run.steps)
    if end > len(whole.steps) or (end < len(whole.steps) and not run.was_stopped):
        what = f"went on to step {end}" if end > len(whole.steps) else f"ended at step {end}"
        message = f"the restart after step {start} {what}, and the whole run ended at step {len(whole.steps)}"
        return Fault("count", Finding("resume-diverged", ["weights"], message, *_COUNT))
    for save in run.saves:
        if save.step and (finding := _compare_files(runs, save, start) or _lost_file(runs, restart, save)):
            return Fault("files", finding)
    return None


@cache
def started_from(whole: Run, restart: Restart) -> int:
    """After which of the whole run's steps the restart went on, by what its first step began with."""
    if not restart.run.steps:
        return max([restart.due, *(kill.step for kill in restart.kills)])
    first = restart.run.steps[0]
    weights = [number for number, step in enumerate(whole.steps) if not _differing(first, step, "weights")]
    if all(
        ours.parts["weights"].items() <= last.parts["result"].items()
        for ours, last in zip(first, whole.steps[-1], strict=True)
    ):
        weights.append(len(whole.steps))

    def has_the_same(number: int, *parts: str) -> bool:
        return number < len(whole.steps) and not any(
            _differing(first, whole.steps[number], part) for part in parts
        )

    saved = {restart.due, *(kill.step for kill in restart.kills)}
    exact = [number for number in weights if has_the_same(number, "data", "optimizer", "learning rate")]
    if exact:
        return max(saved.intersection(exact) or exact)
    if saved.intersection(weights):
        return max(saved.intersection(weights))
    # Older weights with the right batch are a fault of the save or the load, and not an older checkpoint.
    return (
        restart.due
        if has_the_same(restart.due, "data")
        else max([each for each in weights if each] or [restart.due])
    )


def _differing(ours: Sequence[Step], theirs: Sequence[Step], part: str) -> Differing:
    return {
        name: pair
        for a, b in zip(ours, theirs, strict=True)
        for name, pair in _on_one_rank(a, b, part).items()
    }


def _on_one_rank(ours: Step, theirs: Step, part: str) -> Differing:
    """A load may add empty state for a parameter that has none, so only the whole run's names count."""
    values = ours.parts[part]
    return {
        name: (values.get(name), was)
        for name, was in theirs.parts[part].items()
        if repr(values.get(name)) != repr(was)
    }


def _compare(ours: list[Step], theirs: list[Step], whole: Run, number: int, start: int) -> Finding | None:
    found = {part: _differing(ours, theirs, part) for part in theirs[0].parts}
    parts: dict[str, tuple[Differing, Advice]] = {}
    if found["weights"]:
        parts["weights"] = found["weights"], _WEIGHTS if number == start + 1 else _UNSEEN
    if found["optimizer"]:
        parts["optimizer"] = found["optimizer"], of_optimizer(found["optimizer"])
    # The learning rate is lost along with an optimizer that was not loaded at all.
    if found["learning rate"] and not any(now is None for now, _ in found["optimizer"].values()):
        now, was = next(iter(found["learning rate"].values()))
        parts["learning rate"] = (
            found["learning rate"],
            (f"The learning rate is {now}, and was {was}. {_SCHEDULE[0]}", _SCHEDULE[1]),
        )
    elif found["settings"] and not found["optimizer"]:
        parts["optimizer"] = found["settings"], of_optimizer(found["settings"])
    if found["data"]:
        parts |= _of_data(ours, whole, number, found["random state"])
    if found["result"] and not parts:
        if advice := of_mode(ours, theirs):
            parts["weights"] = found["result"], advice
        elif found["result"].keys().isdisjoint(theirs[0].parts["weights"]):
            parts["weights"] = found["result"], _BUFFERS
        elif drawn := {
            name: pair for name, pair in found["random state"].items() if _is_drawn_from(whole, name)
        }:
            parts["random state"] = drawn, _RANDOM
        else:
            parts["weights"] = found["result"], _UNSEEN
    if not parts:
        return None
    when = "the first after the restart" if number == start + 1 else f"the restart was after step {start}"
    described = [
        f"the {part}" + f": {listed(list(values))}" * bool(values) for part, (values, _) in parts.items()
    ]
    message = f"first difference at step {number} ({when}), in " + "\nand in ".join(described)
    names = [
        f"{part}: {name}" if name else part for part, (values, _) in parts.items() for name in values or [""]
    ]
    causes, fixes = zip(*(advice for _, advice in parts.values()), strict=True)
    ranks = [
        rank
        for rank, pair in enumerate(zip(ours, theirs, strict=True))
        if any(_on_one_rank(*pair, part) for part in found if part != "random state")
    ]
    return Finding("resume-diverged", names, message, " ".join(causes), " ".join(fixes), ranks)


def _of_data(
    ours: list[Step], whole: Run, number: int, random_state: Differing
) -> dict[str, tuple[Differing, Advice]]:
    """Tell a lost place in the data from a batch that was drawn with other random numbers."""
    batches = [[step.parts["data"]["batches"] for step in each] for each in whole.steps]
    mine = [step.parts["data"]["batches"] for step in ours]
    if mine in batches:
        other = batches.index(mine)
        cause = f"The position in the data was lost: step {number} gets the batch that step {other + 1} had."
        # The batch follows from a generator that was drawn from for this step, and is where it was then.
        before, replayed = (whole.steps[index] for index in (max(number - 2, 0), other))
        drawn = _differing(before, whole.steps[number - 1], "random state")
        stale = random_state.keys() - _differing(ours, replayed, "random state").keys()
        drawn = {name: pair for name, pair in drawn.items() if name in stale}
        if drawn:
            cause = f"Step {number} gets the batch and the random state that step {other + 1} had."
    elif len(mine[0]) != len(due := batches[number - 1][0]):
        cause = f"The step has {len(mine[0])} batches, and had {len(due)}. {_ACCUMULATED[0]}"
        return {"data": ({}, (cause, _ACCUMULATED[1]))}
    elif mine[0][0] in due[1:] and due[0] not in mine[0]:
        cause = f"The step begins with batch {due.index(mine[0][0]) + 1} of its {len(due)}. {_ACCUMULATED[0]}"
        return {"data": ({}, (cause, _ACCUMULATED[1]))}
    else:
        cause = (
            "The batch is none that the whole run had, so the data is shuffled, cut or augmented in "
            "another way."
        )
        drawn = {name: pair for name, pair in random_state.items() if _is_drawn_from(whole, name)}
    return {"data": ({}, (cause, _POSITION))} | ({"random state": (drawn, _RANDOM)} if drawn else {})


def _is_drawn_from(whole: Run, generator: str) -> bool:
    states = [repr([step.parts["random state"].get(generator) for step in each]) for each in whole.steps]
    return len(set(states)) > 1


def _compare_files(runs: ScriptRuns, save: Save, start: int) -> Finding | None:
    """Hold each file of a restart against the file of that name, as the whole run had it at that step."""
    theirs = [each for each in runs.whole.saves if each.step <= start + save.step][-1:]
    differing: dict[str, list[str]] = {}
    for name, contents in save.folder.contents.items() if theirs else ():
        twin = _twin(name, save, theirs[0], start)
        # The values of a distributed checkpoint lie in other files than the one that lists them.
        if twin and (save.snapshot[name] != theirs[0].snapshot[twin] or name.endswith(".metadata")):
            keys = [
                key
                for key, tensor in theirs[0].folder.contents[twin].tensors.items()
                if tensor.dtype not in _GENERATOR_STATES
                and str(runs.sandbox.root) not in key  # Lightning keeps scores by the path of their file.
                and (key not in contents.tensors or contents.tensors[key].digest != tensor.digest)
            ]
            differing |= {runs.shown(name): keys} if keys else {}
    for file, keys in list(differing.items())[:1]:
        message = f"after step {start + save.step}, {file} differs from the whole run's: {listed(keys)}"
        message = message.removesuffix(": ")  # A file of one bare tensor.
        names = [f"{file}: {key}".removesuffix(": ") for file, keys in differing.items() for key in keys]
        return Finding("resume-diverged", names, f"{message}\nthe restart was after step {start}", *_BESIDE)
    return None


def _lost_file(runs: ScriptRuns, restart: Restart, save: Save) -> Finding | None:
    """A file of weights that the whole run had at the step of the restart, and kept to its end."""
    saves, start = runs.whole.saves, started_from(runs.whole, restart)
    for name in (copy.file for each in saves if each.step <= start for copy in copies_of(runs.whole, each)):
        if name in saves[-1].snapshot and name not in save.snapshot and not _is_rotated(restart, save, name):
            message = f"after step {start + save.step}, {runs.shown(name)} is missing; the whole run has it"
            return Finding("resume-diverged", [runs.shown(name)], message, *_REMOVED)
    return None


def _is_rotated(restart: Restart, save: Save, name: str) -> bool:
    """Whether it gave way to a newer one. What a kill leaves counts among the checkpoints to keep."""
    written = {file for each in restart.run.saves if each.step <= save.step for file in each.written}
    newer = {_unnumbered(file) for file in written if file in save.snapshot}
    return bool(restart.kills) and name in restart.began_with and _unnumbered(name) in newer


def _unnumbered(text: str) -> str:
    return re.sub(r"\d+", "", text)


def _twin(name: str, ours: Save, theirs: Save, start: int) -> str | None:
    """The whole run's file of that name. A restart may make a folder of its own, by a number or the time."""
    if name in theirs.folder.contents:
        return name
    own = name.rpartition("/")[2]
    alike = [each for each in theirs.contents if each.rpartition("/")[2] == own]
    is_of_that_step = name in ours.written and start + ours.step == theirs.step and len(alike) == 1
    return alike[0] if is_of_that_step and _unnumbered(alike[0]) == _unnumbered(name) else None


def _noise(runs: ScriptRuns, restart: Restart) -> str | None:
    """Why a restart's difference proves nothing. What it loaded counts all the same."""
    if runs.again is None or not restart.run.launch.ok or started_from(runs.whole, restart) < restart.due:
        return None
    fault = fault_of(runs, Restart(runs.again, 0))
    first, theirs = restart.run.steps[:1], runs.whole.steps[restart.due :]
    loaded = ("weights", "optimizer", "learning rate")
    if not fault or (
        not restart.kills and first and any(_differing(first[0], theirs[0], part) for part in loaded)
    ):
        return None
    where = fault.finding.names[:1] or ["their length"]
    return (
        f"training is not deterministic: two uninterrupted runs differ in {where[0]}. Seed every "
        "generator that the script makes"
    )
