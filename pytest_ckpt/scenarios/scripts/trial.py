"""One test of a script under way: it makes a reference, and restarts from it."""

import os
import re
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.faults import RestartFault, fault_of
from pytest_ckpt.checks.scripts.runs import (
    Aftermath,
    MissingOnNode,
    Restart,
    Run,
    Save,
    ScriptRuns,
)
from pytest_ckpt.checks.scripts.saves import changed_options, checkpoints_of, number_for
from pytest_ckpt.core.events import Launch, Returned
from pytest_ckpt.core.job import Job, Placement, Settings
from pytest_ckpt.core.order import Access
from pytest_ckpt.core.script import (
    Command,
    Resume,
    Script,
    fill_in,
    names_a_checkpoint,
    names_an_epoch,
    restart_of,
)
from pytest_ckpt.formats import Folder, read_folder
from pytest_ckpt.recording.holds import Overtaking
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scenarios.scripts.reference import Candidate, Search, has_given_up
from pytest_ckpt.scenarios.scripts.replays import steps_to_replay
from pytest_ckpt.scenarios.scripts.workspace import Attempt, Workspace
from pytest_ckpt.scenarios.steps.proofs import launch_and_prove, patience_between
from pytest_ckpt.scripts.events import Moment
from pytest_ckpt.scripts.launching import start_command
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshot, Snapshots, together, written
from pytest_ckpt.scripts.spec import Cut, Experiment, Purpose, RunSpec, Stopper
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.holding import Hold
from pytest_ckpt.workers.launch import imported_by_ranks

_GRACE = 30.0


class _GivenUp(Exception):
    """Ends the proof of a reference."""


@dataclass
class ScriptTrial:
    """Starts the runs that a scenario asks for, and adds them to the record."""

    job: Job
    script: Script
    command: Command
    settings: Settings
    workspace: Workspace
    record: Record = field(default_factory=Record)
    _reference: Candidate = field(init=False)
    _specs: dict[Run, RunSpec] = field(default_factory=dict)
    _overtaken: dict[object, bool] = field(default_factory=dict)

    @property
    def sandbox(self) -> Sandbox:
        return self.workspace.sandbox

    @property
    def snapshots(self) -> Snapshots:
        return self.workspace.snapshots

    @property
    def runs(self) -> ScriptRuns:
        assert self.record.script
        return self.record.script

    @property
    def is_late(self) -> bool:
        """Whether the script's experiments have together taken longer than one run may."""
        return self.workspace.seconds > self.settings.timeout

    @property
    def excuses_findings(self) -> bool:
        """Whether a fault that was found may be expected, so that only a further one would fail the test."""
        return bool(self.settings.xfail or self.script.xfail or self.settings.baseline)

    def has_time_for(self, steps: int) -> bool:
        """Whether a run of so many would end within half the timeout."""
        return self._reference.seconds * steps / len(self.runs.whole.steps) < self.settings.timeout / 2

    def run_whole(self) -> Run:
        """Make the reference."""
        script, settings = self.script, self.settings
        restart_of(script, self.command)  # One that cannot work is refused before the first run.
        spec = RunSpec(self.command, self.sandbox, self.snapshots, settings.real_weights)
        search = Search(self._candidate, script.resume is not None, self.job.scenario != "roundtrip")
        self._reference = search.find(replace(spec, steps=settings.steps, timeout=settings.timeout))
        run = self._reference.run
        if self._spec.cuts is Cut.NOTHING:
            self.record.notes.append("the script raised with cut data, so it got all of it")
        self.record.launches.append(run.launch)
        self.record.script = ScriptRuns(
            self.sandbox,
            run,
            allow_warnings=[*settings.allow_warnings, *script.allow_warnings],
            timeout=settings.timeout,
            derived=[*settings.derived, *script.derived],
            leaves_resume_to_its_test="resume" in self.job.beside,
            can_resume=script.resume is not None,
            is_named_by_hand=names_a_checkpoint(script.resume_words),
            is_told_an_epoch=names_an_epoch(script.resume_words),
            changed_options=changed_options(script.words, script.resume_words),
        )
        return run

    def run_again(
        self,
        experiment: Experiment,
        on: Snapshot | None = None,
        most_steps: int | None = None,
        keeps_weights: bool = False,
    ) -> Run:
        """Repeat the reference, with its entropy and its hash seed, in new folders or `on` these."""
        whole = self.runs.whole
        steps = len(whole.steps) + (not whole.was_stopped) if most_steps is None else most_steps
        spec = replace(
            self._spec,
            role=Purpose.CONTROL,
            most_steps=steps,
            experiment=experiment,
            keeps_weights=keeps_weights,
        )
        return self._experiment(on or {}, spec)

    def control(self) -> Run:
        self.runs.control = self.runs.control or self.run_again(Experiment(traces_chance=True))
        return self.runs.control

    def is_overtaken(self, held: Access, goal: Access, step: int) -> bool:
        """Whether a rank comes to `goal` without waiting for `held`, in the reference's save after `step`."""
        if (lines := (held.place[:3], goal.place[:3])) not in self._overtaken:
            hold = Overtaking(
                held.place, patience_between(self.runs.whole.launch, held, goal), goal=goal.place
            )
            launch = self._start({}, replace(self._spec, role=Purpose.CONTROL, most_steps=step), hold)
            self.record.experiments.append(launch)
            self._overtaken[lines] = bool(launch.hold and launch.hold.has_happened)
        return self._overtaken[lines]

    def restart(
        self,
        snapshot: Snapshot,
        checkpoint: str | None,
        saved_step: int,
        most_steps: int,
        aftermath: Aftermath | None = None,
        reference: Run | None = None,
    ) -> Restart:
        """Start the script from these folders, as a new process.

        Without a `checkpoint` it gets no resume arguments.
        """
        values = self._placeholders(checkpoint or "", saved_step)
        worsens = reference and self._specs[reference].experiment.worsens_after
        resume = restart_of(self.script, self.command) if checkpoint else Resume()
        environ = {name: fill_in(value, values) for name, value in resume.environ.items()}
        spec = replace(
            self._spec,
            role=Purpose.RESTART,
            resume=Resume([_filled(word, values) for word in resume.words], resume.replaced, environ),
            # A restart that has nothing to load can be told from its reference only by the same chances.
            entropy=len(self.runs.restarts) + 1 if saved_step else 0,
            other_hash_seed=bool(saved_step),
            most_steps=most_steps,
            experiment=Experiment(worsens_after=None if worsens is None else 0),
        )
        run = self._experiment(snapshot, spec)
        reference = reference or self.runs.whole
        restart = Restart(run, reference, saved_step, checkpoint, aftermath, snapshot, worsens is not None)
        if self.sandbox.node and (fault := fault_of(self.runs, restart)):
            restart = self._with_copies(restart, fault)
        self.runs.restarts.append(restart)
        if run.launch.ok and (fault := fault_of(self.runs, restart)) and fault.finding.code != "work-lost":
            self.control()
        return restart

    def _placeholders(self, checkpoint: str, step: int) -> dict[str, object]:
        sandbox, path = self.sandbox, self.sandbox.root / checkpoint
        # Where every save writes the same files into one folder of the project, that is the one around them.
        is_one_folder = [*checkpoints_of(self.runs.whole, sandbox).values()].count(checkpoint) > 1 and any(
            name.startswith(f"{checkpoint}/") for name in self.runs.whole.saves[-1].snapshot
        )
        is_outermost = path == sandbox.out or (is_one_folder and path.parent == sandbox.work)
        number = number_for(self.runs, checkpoint, step)
        folder = path if is_outermost else path.parent
        numbers = {"number": number, "number+1": str(int(number) + 1).zfill(len(number))}
        return {"out": sandbox.out, "checkpoint": path, "folder": folder, **numbers}

    def spec_of(self, run: Run) -> RunSpec:
        return self._specs[run]

    def repeat(self, restart: Restart, spec: RunSpec, placement: Placement | None = None) -> Run:
        """Make a restart again from the same folders, in another way."""
        return self._experiment(restart.began_with, spec, placement)

    def _with_copies(self, restart: Restart, fault: RestartFault) -> Restart:
        """Restart with every file on every node. If that cures the fault, it stands for the restart."""
        names = node_names(self.job.placement.nodes)
        copied = {name: entry for node in names for name, entry in together(restart.began_with, node).items()}
        everywhere = copied | dict(restart.began_with)
        cured = replace(
            restart, run=self._experiment(everywhere, self._specs[restart.run]), began_with=everywhere
        )
        if (remaining := fault_of(self.runs, cured)) and remaining.kind == fault.kind:
            return restart
        lacking = MissingOnNode(restart.began_with, restart.checkpoint or "", fault.finding)
        self.runs.missing_on_node = self.runs.missing_on_node or lacking
        return cured

    @property
    def _spec(self) -> RunSpec:
        """What every other run shares with the reference."""
        return self._reference.spec

    def _start(
        self, snapshot: Snapshot, spec: RunSpec, hold: Hold | None = None, placement: Placement | None = None
    ) -> Launch:
        self.snapshots.restore(snapshot)
        shutil.rmtree(self.sandbox.temporary)
        self.sandbox.temporary.mkdir()
        Stopper.file_in(self.sandbox.records).unlink(missing_ok=True)
        settings = self.settings
        # A scheduler does not wait for long either, and a loop may never catch up with a moved count.
        if spec.experiment.disruption or spec.experiment.variables:
            settings = replace(
                settings, timeout=min(settings.timeout, max(_GRACE, 5 * self._reference.seconds))
            )
        return start_command(spec, placement or self.job.placement, settings, hold)

    def _experiment(self, snapshot: Snapshot, spec: RunSpec, placement: Placement | None = None) -> Run:
        def start() -> Attempt:
            started_at = time.monotonic()
            launch = self._start(snapshot, spec, placement=placement)
            self.workspace.seconds += time.monotonic() - started_at
            left = self.snapshots.take() if spec.experiment.disruption else None
            return Attempt(launch, started_at, left=left)

        attempt = self.workspace.once(_key(spec, snapshot, placement), start, self.command.log)
        run = self._run_of(attempt, snapshot)
        self.record.experiments.append(run.launch)
        self._specs[run] = spec
        return run

    def _candidate(self, spec: RunSpec) -> Candidate:
        attempt = self.workspace.once(_key(spec, {}), partial(self._run_and_prove, spec), self.command.log)
        return Candidate(self._run_of(attempt, {}), spec, attempt.seconds)

    def _run_and_prove(self, spec: RunSpec) -> Attempt:
        """The reference is made again wherever the order of its operations is in doubt.

        It has a snapshot before each file operation if any test of the script will be killing it there.
        """
        is_killed = self.script.resume is not None and "interrupt" in (self.job.scenario, *self.job.beside)
        started_at = time.monotonic()
        self.snapshots.restore({})
        first: list[Attempt] = []

        def begin(hold: Hold | None) -> Launch:
            if hold is None:
                launch = self._start({}, replace(spec, keeps_weights=True, every_operation=is_killed))
                first.append(Attempt(launch, started_at, time.monotonic() - started_at))
                if has_given_up(launch):
                    raise _GivenUp
                return launch
            steps = steps_to_replay(self._run_of(first[0], {}), hold)
            launch = self._start({}, replace(spec, role=Purpose.CONTROL, most_steps=steps), hold)
            self.record.experiments.append(launch)
            return launch

        try:
            done = launch_and_prove(begin, self.sandbox.root, self.sandbox.folder)
        except _GivenUp:
            return first[0]
        # The sandbox shortens the paths.
        return replace(first[0], launch=replace(done, proof=replace(done.proof, saved=Path())))

    def _run_of(self, attempt: Attempt, before: Snapshot) -> Run:
        done, saves, node = attempt.launch, [], self.sandbox.node
        # The rank that is last to leave a save sees all of it, and no rank can begin the next one sooner.
        moments = sorted(
            (event for event in done.events(Moment) if not event.operation), key=lambda m: (m.step, m.at)
        )
        by_step = {moment.step: moment.snapshot for moment in moments}
        if attempt.left is not None:
            by_step[max((step.number for step in done.events(Step)), default=0)] = attempt.left
        for step, on_disks in by_step.items():
            snapshot = together(on_disks, node)
            if files := written(snapshot, together(before, node)):
                paths = (path for moment in moments if moment.step == step for path in moment.still_open)
                still_open = frozenset(os.path.relpath(path, self.sandbox.root) for path in paths)
                saves.append(Save(step, snapshot, files, partial(self._read, snapshot), on_disks, still_open))
            before = on_disks
        return Run(done, saves, done.ok and not done.events(Returned), attempt.started_at, before)

    def _read(self, snapshot: Snapshot) -> Folder:
        self.snapshots.lay_out(snapshot, folder := self.sandbox.records / f"save-{time.monotonic_ns()}")
        return read_folder(folder)


def _filled(word: str, values: Mapping[str, object]) -> str:
    """Hydra takes a path with a `=` in it, as Lightning's have, only in quotes."""
    filled = fill_in(word, values)
    name, _, path = filled.partition("=")
    has_hydra = "hydra" in {*sys.modules, *imported_by_ranks()}
    is_an_override = has_hydra and re.fullmatch(r"\+*[\w.]+=\{\w+\}", word)
    return f"{name}='{path}'" if is_an_override and "=" in path else filled


def _key(spec: RunSpec, snapshot: Snapshot, placement: Placement | None = None) -> str:
    """What tells a run from any other in one workspace."""
    own = {name: value for name, value in vars(spec).items() if name not in ("command", "snapshots")}
    return repr((own, sorted(snapshot.items()), placement))
