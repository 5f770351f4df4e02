"""How a script's runs ended, and whether it trained at all.

Where the plugin kept it from doing something, the script is not blamed.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from pytest_ckpt.checks.errors import of_stage
from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.scripts.files import how_to_save_sooner
from pytest_ckpt.checks.scripts.objects import refused_by_default
from pytest_ckpt.checks.scripts.refusals import (
    LACKS_A_PACKAGE,
    OFFLINE,
    notes_of_stops,
    stopped_by_us,
)
from pytest_ckpt.checks.scripts.runs import Restart, Run, ScriptRuns
from pytest_ckpt.core.events import Launch, LoaderKeys, Note, Raised, Stalled
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, NotRun, Remark, unverified
from pytest_ckpt.inspection.weights import STANDARD
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.disruptions import Struck
from pytest_ckpt.scripts.budget import Shortened
from pytest_ckpt.scripts.events import (
    EvaluationCut,
    Moment,
    NoOptimizer,
    NoPython,
    OtherThread,
    OwnProcess,
    OwnRanks,
    Passes,
    Shrunk,
)
from pytest_ckpt.scripts.loops import skips_a_save
from pytest_ckpt.scripts.shells import NoProgram
from pytest_ckpt.scripts.spec import Kept
from pytest_ckpt.scripts.thin_layers import ThinLayers
from pytest_ckpt.scripts.thinning import Thinned
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import PACKAGE

_NO_STEP = (
    "No optimizer.step() followed a backward pass. The data may be empty, the step limit 0, or a checkpoint "
    "that the script found may say that it is done. Training without gradients is not followed.",
    "Pass arguments that make the script take a few steps, such as --max_steps 6.",
)
_UNWATCHED = (
    "It may have ended before its training. Or it sets PYTHONPATH for an interpreter that it names by its "
    "path, which then runs unwatched.",
    "Call the interpreter python, or keep the old value, as in PYTHONPATH=.:$PYTHONPATH.",
)
_TRACEBACK = "Traceback (most recent call last)"
_CAUGHT = (
    "It may have caught that error itself, as a function under loguru's logger.catch does.",
    "See the error in the script's output. If the command trains without the plugin, report this as a bug of "
    "pytest-ckpt.",
)
_MISNAMED = (
    "The restart refused the path that it was given, before it had read any saved file.",
    "If its option takes the folder around the checkpoint, pass {folder}. If it takes a step, pass {number}.",
)
_NOT_WRITTEN = (
    "The restart opens {}, which no save has written. The checkpoint has {}.",
    "Load the file that is saved. A newer library may name it otherwise, as save_pretrained does.",
)
_LATE_BEST = (
    "The restart needs the best model, which the shortened run saved only later, as it scored few samples.",
    "Begin with a best score that any first one beats, such as -1, or let the restart do without the file.",
)
_TOO_LONG = (
    "The run is longer than the timeout.",
    "Pass arguments that end it after a few steps, such as --max_steps 6 --save_steps 2, or raise "
    "--ckpt-timeout.",
)
_SLOW_START = (
    "It had yet to call a model with a gradient. It may still have been fetching or preparing its data, "
    "which it does anew in each run.",
    "Prepare its data by a run without the plugin, point it at less data or a smaller model, or raise "
    "--ckpt-timeout.",
)
_SLOW_STEP = (
    "It had begun its first step, which may be too large for a CPU.",
    "Pass its options for a smaller batch, shorter inputs or a smaller model, or raise --ckpt-timeout.",
)
_SLOW_STEPS = "The run was shortened, but its start or its steps take too long on a CPU.", _SLOW_STEP[1]
_SLOW_PASSES = (
    "It accumulates gradients, or its loss scaler skips steps until the scale is low enough.",
    "Pass its options for less accumulation, no fp16 or a smaller model, or raise --ckpt-timeout.",
)
_SLOW_MODEL = (
    "It was still calling a model, as in an evaluation or in sampling, which is slow on a CPU.",
    "Pass its options for less of that, or raise --ckpt-timeout.",
)
_UNLESS_THEY_PREPARE = "If those processes only prepare its data, raise --ckpt-timeout."
_EXITS = ("SystemExit", "CalledProcessError")
_NO_PACKAGE = (
    "The command needs a package or a program that pytest's environment lacks, or has in another version.",
    "Install it there.",
)
_LACKS_DATA = (
    *("FileNotFoundError", "NotADirectoryError", "DatasetNotFoundError", "DataFilesNotFoundError"),
    *("LocalEntryNotFoundError", "RepositoryNotFoundError", "GatedRepoError", "OfflineModeIsEnabled"),
)
_NO_DATA = (
    "The script needs a file or a download that this machine lacks.",
    "Point it at a small local copy of its data or its model.",
)
_UNANSWERED = "EOF when reading a line"
_ASKS = (
    "The script asks a question, and has no terminal here, as in a batch job.",
    "Pass its option for asking nothing, or pipe the answer into it, as in: yes | python train.py",
)
_REFUSED_ARGUMENTS = (
    "The script's parser refused its arguments, so it had not begun.",
    "Mend the command or --ckpt-resume, by what the parser says.",
)
_OLD_LOCAL_RANK = (
    "Since torch 2.0, torch.distributed.launch passes --local-rank, and the script knows only --local_rank.",
    "Add --local-rank to its parser. If it reads LOCAL_RANK from the environment, launch it with --use-env.",
)
_OF_A_STAND_IN = ("AttributeError", "NotImplementedError")
_OUR_FAULT = (
    "One of pytest-ckpt's hooks or stand-ins raised. Your code is not at fault.",
    "Report it as a bug of pytest-ckpt, with this traceback.",
)
_OTHER_VERSION = (
    "pytest-ckpt does not know this version of the library. Your code is not at fault.",
    "Use a version that the README names. If yours is newer, report this as a bug of pytest-ckpt.",
)
_IN_A_LIBRARY = (
    "A library raised before the first step. The cause may be an argument, this machine, or a stand-in that "
    "the notes name.",
    "If the command starts without the plugin, try --ckpt-real-weights, and report this as a bug of "
    "pytest-ckpt.",
)
_OF_AN_EXTENSION = re.compile(r"Error building extension.*nvcc|CUDA_HOME environment variable", re.DOTALL)
_NO_EXTENSION = (
    "The script builds an extension for CUDA, which needs a real GPU and its toolkit.",
    "If it can do without that on a CPU, begin the command with CUDA_VISIBLE_DEVICES= to hide the GPU.",
)
_OF_SHAPES = re.compile(r"shape|\bsizes?\b|dimension|channels|divisible by", re.IGNORECASE)
_OF_LATE_LAYERS = re.compile(r"empty parameter list|layers_to_transform")
_TOO_NARROW = (
    "The script may have a size of its pretrained model written into it, and the tiny one is smaller.",
    "Take the size from the model's config, or pass --ckpt-real-weights.",
)
_OUR_FRAME = re.compile(rf'\n( +)File "(<frozen runpy>|{re.escape(PACKAGE)}).*(\n\1 .*)*')


def the_runs_end_well(runs: ScriptRuns) -> Iterator[Remark]:
    whole = runs.whole
    yield from endings(runs, whole)
    if whole.launch.ok and not whole.steps:
        if threads := whole.launch.events(OtherThread):
            yield _in_a_thread(threads[0].line)
        elif own := whole.launch.events(OwnProcess):
            yield _own_ranks(own[0].line)
        elif whole.launch.events(NoPython):
            what = f"the command started no Python script that could be watched{last_output(whole)}"
            yield unverified(what, _UNWATCHED[1], cause=_UNWATCHED[0])
        elif whole.launch.events(NoOptimizer):
            yield unverified(
                "the script computes gradients, has no torch optimizer, and changes no weight of a module",
                "Update the weights by a torch.optim.Optimizer, or test the save code as a route.",
            )
        elif any(_TRACEBACK in text for text in whole.launch.ranks[0].text.values()):
            what = f"the script printed an error, and ended without an optimizer step{last_output(whole)}"
            yield unverified(what, _CAUGHT[1], cause=_CAUGHT[0])
        else:
            yield Finding(
                "nothing-written",
                [],
                f"the script ended without an optimizer step{last_output(whole)}",
                *_NO_STEP,
            )
    for restart in runs.restarts:
        for finding in () if restart.aftermath else endings(runs, restart.run):
            message = f"the restart after step {restart.saved_step}: {finding.message}"
            finding = replace(finding, message=message)
            if finding.code != "load-raised":
                yield finding
                continue
            finding = _unless_the_best_was_late(whole, restart, _unless_misnamed(runs, restart, finding))
            yield unless_only_exported(whole, finding)
            if runs.is_named_by_hand and restart.checkpoint:
                yield Note(f"the checkpoint that was named is {runs.shown(restart.checkpoint)}")
            if "Weights only load failed" in message and (save := whole.save_after(restart.saved_step)):
                for file in (
                    file for file in save.contents if str(runs.sandbox.root / file) in restart.reads
                ):
                    yield from refused_by_default(runs, save, file)
    yield from notes_of_stops(whole.launch)


def _unless_misnamed(runs: ScriptRuns, restart: Restart, finding: Finding) -> Finding:
    errors = restart.run.launch.events(Raised)
    is_plain = any((finding.cause, finding.fix) == of_stage(error, "load", None) for error in errors)
    is_named = any(PurePath(restart.checkpoint or "?").name in error.text for error in errors)
    if not (runs.is_named_by_hand and is_plain and is_named) or restart.has_read_a_saved_file:
        return finding
    folder, files = PurePath(restart.checkpoint or ""), [*map(PurePath, restart.began_with)]
    inside = re.search(rf"{re.escape(folder.name)}/([^/']+\.\w+)'", finding.message.partition("\n")[0])
    held = sorted(file.name for file in files if file.parent == folder)
    if inside and held and all(file.name != inside[1] for file in files):
        return replace(finding, cause=_NOT_WRITTEN[0].format(inside[1], listed(held, 6)), fix=_NOT_WRITTEN[1])
    return replace(finding, cause=_MISNAMED[0], fix=_MISNAMED[1])


def _unless_the_best_was_late(whole: Run, restart: Restart, finding: Finding) -> Finding:
    """A score on a few samples may be 0 at first, where a real one would have had its model saved."""
    missing = [error.text for error in restart.run.launch.events(Raised) if error.kind == "FileNotFoundError"]
    later = {name for save in whole.saves for name in save.with_tensors if name not in restart.began_with}
    is_late = any(is_the_best(name) and PurePath(name).name in text for name in later for text in missing)
    if is_late and any(whole.launch.events(kind) for kind in (Thinned, ThinLayers, EvaluationCut)):
        return replace(finding, code="unverified", cause=_LATE_BEST[0], fix=_LATE_BEST[1])
    return finding


def unless_only_exported(run: Run, finding: Finding) -> Finding:
    """If weights are all that a run has saved, its checkpoints may be yet to come."""
    names = [PurePath(save.folder.whole_of(file)).name for save in run.saves for file in save.with_tensors]
    is_to_come = skips_a_save(run.launch) and not any(save.with_optimizer for save in run.saves)
    if not (run.was_stopped and (is_to_come or (names and all(map(STANDARD.fullmatch, names))))):
        return finding
    what = f"the run was stopped before it had saved more than an export\n{finding.message}"
    return unverified(what, how_to_save_sooner(run))


def endings(runs: ScriptRuns, run: Run) -> list[Finding]:
    if own := run.launch.events(OwnRanks):
        return [_own_ranks(own[0].line)]
    findings = [_in_a_scripts_terms(runs, run, finding) for finding in explain(run.launch)]
    return [
        each if each.cause == _OUR_FAULT[0] else replace(each, message=_OUR_FRAME.sub("", each.message))
        for each in findings
    ]


def _in_a_scripts_terms(runs: ScriptRuns, run: Run, finding: Finding) -> Finding:
    launch, errors = run.launch, run.launch.events(Raised)
    if finding.code == "hung":
        if any(event.deadlock or event.flooding for event in launch.events(Stalled)):
            return finding
        if run is runs.whole and _was_still_training(run, runs.timeout):
            message = (
                f"the script was still training after {runs.timeout:g} s, at optimizer step {len(run.steps)}"
            )
            cause, fix = _SLOW_STEPS if launch.events(Shortened) else _TOO_LONG
            return Finding("unverified", [], message, cause, fix, finding.ranks)
        if run is runs.whole and not launch.events(Passes) and (threads := launch.events(OtherThread)):
            return _in_a_thread(threads[0].line)
        if run is runs.whole and not run.steps and (own := launch.events(OwnProcess)):
            doubt = _own_ranks(own[0].line)
            return replace(
                doubt, cause=f"It took no step itself in {runs.timeout:g} s. {_UNLESS_THEY_PREPARE}"
            )
        is_computing = " in _call_impl" in finding.message and " waits in " not in finding.message
        if run is runs.whole and not run.steps:
            message = f"the script did not reach its first step: {finding.message}"
            cause, fix = _SLOW_STEP if launch.events(Passes) else _SLOW_MODEL if is_computing else _SLOW_START
            if (passes := max((each.count for each in launch.events(Passes)), default=0)) > 1:
                cause, fix = f"It had made {passes} backward passes. {_SLOW_PASSES[0]}", _SLOW_PASSES[1]
            return Finding("unverified", [], message, cause, fix, finding.ranks)
        finding = replace(finding, message=f"after {len(run.steps)} optimizer steps, {finding.message}")
        if run is runs.whole and is_computing and launch.events(Shortened):
            return replace(finding, code="unverified", cause=_SLOW_MODEL[0], fix=_SLOW_MODEL[1])
        return finding
    if ours := stopped_by_us(launch, finding.message):
        return ours
    if any(error.is_own and error.kind not in LACKS_A_PACKAGE for error in errors) and not launch.events(
        Struck
    ):
        return replace(finding, code="unverified", cause=_OUR_FAULT[0], fix=_OUR_FAULT[1])
    if any(error.text == _UNANSWERED for error in errors):
        return replace(finding, code="unverified", cause=_ASKS[0], fix=_ASKS[1])
    if run is runs.whole and finding.ranks:
        finding = _not_the_scripts_fault(run, finding) or finding
    if any(error.kind == "SystemExit" and "/argparse.py:" in error.where for error in errors):
        is_of_the_rank = re.search(
            r"unrecognized arguments: --local-rank=\d+$", last_output(run), re.MULTILINE
        )
        cause, fix = _OLD_LOCAL_RANK if is_of_the_rank else _REFUSED_ARGUMENTS
        finding = replace(finding, cause=cause, fix=fix)
    if any(error.kind in (*_EXITS, NoProgram.__name__) for error in errors):
        return replace(finding, message=finding.message + last_output(run))
    return finding


def asks_a_question(run: Run) -> bool:
    """Before any step. It may have caught the error of getting no answer, and only printed that."""
    said = [*(error.text for error in run.launch.events(Raised)), *run.launch.ranks[0].text.values()]
    return not run.steps and any(_UNANSWERED in text for text in said)


def _was_still_training(run: Run, timeout: float) -> bool:
    """Whether the wait since its last step is no longer than its steps are."""
    times = sorted({event.step: event.at for event in run.launch.ranks[0].of(Moment)}.values())
    longest = max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)
    return bool(run.steps and times) and run.started_at + timeout - times[-1] < max(3 * longest, timeout / 10)


def _in_a_thread(line: str) -> Finding:
    return unverified(
        f"the script trains in a thread, at {line}, where its steps cannot be followed",
        "Train in the main thread, or test the save code as a route.",
    )


def _own_ranks(line: str) -> Finding:
    return unverified(
        f"the script starts its own ranks, at {line}, where they cannot be watched",
        "Have them join a process group, and start them by the method spawn. Or read RANK, LOCAL_RANK and "
        "WORLD_SIZE from the environment, and begin the command with torchrun.",
    )


def _not_the_scripts_fault(run: Run, finding: Finding) -> Finding | None:
    """An error of the whole run that says nothing of checkpoints, and for which no line has to be mended."""
    rank = run.launch.ranks[finding.ranks[0]]
    error = rank.last(Raised)
    if error is None or (finding.cause, finding.fix) != of_stage(error, rank.stage, None):
        return None
    if error.kind == "TargetGone":
        cause, fix = _OTHER_VERSION
    elif rank.stage == "start":  # The script has not begun yet.
        cause, fix = _OUR_FAULT
    elif not run.steps and _OF_AN_EXTENSION.search(error.text):
        cause, fix = _NO_EXTENSION
    elif error.kind in LACKS_A_PACKAGE:
        cause, fix = _NO_PACKAGE
    elif finding.code != "raised" or error.kind in _EXITS:
        return None
    elif error.kind in OFFLINE or (_lacks_data(error) and not run.steps):
        cause, fix = _NO_DATA
    elif "MagicMock" in error.text or (error.where.startswith(PACKAGE) and error.kind in _OF_A_STAND_IN):
        cause, fix = _OUR_FAULT
    elif Kept.WIDTH in sizes_it_may_need(run):
        cause, fix = _TOO_NARROW
    elif ways := _ways_of_shortening(run.launch):
        cause = f"The error may be its own, or it may not bear being shortened: {'; '.join(ways[:3])}."
        fix = "If it runs without the plugin, pass its own options for a short run, or raise --ckpt-steps."
    elif not run.steps and is_library_file(error.where) and not error.where.startswith(PACKAGE):
        cause, fix = _IN_A_LIBRARY
    else:
        return None
    return replace(finding, code="unverified", cause=cause, fix=fix)


def _ways_of_shortening(launch: Launch) -> list[str]:
    """The data comes last, since a run that raises is also tried with all of it."""
    shortened = sorted(launch.events(Shortened), key=lambda each: each.is_of_data)
    thinned = [each.what for each in launch.events(Thinned)] + [
        each.what for each in launch.events(ThinLayers)
    ]
    return list(dict.fromkeys([*thinned, *(each.what for each in shortened)]))


def sizes_it_may_need(run: Run) -> Kept:
    """By the error with which a tiny model has met the script's own layers or indexes."""
    shrunk, errors = run.launch.events(Shrunk), [] if run.steps else run.launch.events(Raised)
    if shrunk and any(error.kind == "IndexError" or _OF_LATE_LAYERS.search(error.text) for error in errors):
        return Kept.DEPTH
    is_of_shapes = any(_OF_SHAPES.search(error.text) for error in errors)
    if not (is_of_shapes and any(each.is_smaller for each in shrunk)):
        return Kept.NOTHING
    return Kept.WIDTH if any(each.is_narrower for each in shrunk) else Kept.WIDTH | Kept.OTHERS


def _lacks_data(error: Raised) -> bool:
    return error.kind in _LACKS_DATA or "download" in error.functions


def last_output(run: Run) -> str:
    text = run.launch.ranks[0].text
    lines = (text.get("stdout", "") + text.get("stderr", "")).splitlines()[-10:]
    return "\nlast output:" * bool(lines) + "".join(f"\n  {line[:300]}" for line in lines)


def the_restart_loads_every_key(runs: ScriptRuns) -> Iterator[Remark]:
    """A script warns of much besides its checkpoint, so only the loaders' lists of keys count."""
    restarts = [restart for restart in runs.restarts if not restart.aftermath]
    if not restarts:
        yield NotRun("no checkpoint was loaded")
    usual = {name for keys in runs.whole.launch.events(LoaderKeys) for name in keys.missing | keys.unexpected}
    for restart in restarts:
        for keys in restart.run.launch.events(LoaderKeys) if restart.run.steps else ():
            lists = {"missing": sorted(keys.missing - usual), "unexpected": sorted(keys.unexpected - usual)}
            for kind, names in lists.items():
                message = f"{kind} keys in the restart after step {restart.saved_step}: {listed(names)}"
                if names and not any(re.search(pattern, message) for pattern in runs.allow_warnings):
                    cause = "The checkpoint's names are not those of the model that loads it."
                    fix = (
                        "Save and load the same module, without its DDP or compile wrapper, and use "
                        "strict=True."
                    )
                    yield Finding("load-warned", names, message, cause, fix)
