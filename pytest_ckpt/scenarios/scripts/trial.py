"""One test of a script under way, as its conductor holds it."""

import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.restarts import Fault, fault_of
from pytest_ckpt.checks.scripts.runs import Kill, Lacking, Restart, Run, Save, ScriptRuns
from pytest_ckpt.core.events import Launch, Returned
from pytest_ckpt.core.job import Job, Settings
from pytest_ckpt.core.script import Command, Script, fill_in
from pytest_ckpt.formats import read_folder
from pytest_ckpt.scenarios.steps.proofs import launch_and_prove
from pytest_ckpt.scripts.events import Moment
from pytest_ckpt.scripts.launching import start_command
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshot, Snapshots, together, written
from pytest_ckpt.scripts.spec import Role, RunSpec
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.holding import Hold


@dataclass(frozen=True)
class ScriptTrial:
    job: Job
    script: Script
    command: Command
    settings: Settings
    folder: Path
    record: Record = field(default_factory=Record)

    @cached_property
    def sandbox(self) -> Sandbox:
        """That of the first node."""
        nodes = self.job.placement.nodes
        names = node_names(nodes) if nodes > 1 else [""]
        sandboxes = [Sandbox(self.folder, self.command.project, Path.home(), name) for name in names]
        for sandbox in sandboxes:
            sandbox.create()
        return sandboxes[0]

    @cached_property
    def snapshots(self) -> Snapshots:
        return Snapshots(self.sandbox)

    @property
    def runs(self) -> ScriptRuns:
        assert self.record.script
        return self.record.script

    def run_whole(self, every_operation: bool = False) -> Run:
        command, settings = self.command, self.settings
        if command.asked and command.asked != command.ranks:
            self.record.notes.append(
                f"{command.ranks} ranks stood for the launcher's {command.asked} (see --ckpt-world-size)"
            )
        run = self._run({}, replace(self._spec, keeps_weights=True, every_operation=every_operation))
        self.record.launches.append(run.launch)
        words = [*["-m"] * command.is_module, command.target, *command.arguments]
        form = "torchrun --nproc_per_node 2 " + " ".join(
            word if "{out}" in word else shlex.quote(word) for word in words
        )
        allowed = [*settings.allow_warnings, *self.script.allow_warnings]
        self.record.script = ScriptRuns(self.sandbox, run, form, allowed, settings.timeout)
        return run

    def restart(
        self,
        snapshot: Snapshot,
        checkpoint: str | None,
        due: int,
        most_steps: int,
        kills: Sequence[Kill] = (),
    ) -> Restart:
        """Start the script from these folders. Without a `checkpoint` it gets no resume arguments."""
        values = {"out": self.sandbox.out, "checkpoint": self.sandbox.root / (checkpoint or "")}
        resume = [fill_in(word, values) for word in self.script.resume_words] if checkpoint else []
        spec = replace(self._spec, resume=resume, role=Role.RESTART, most_steps=most_steps)
        restart = Restart(self._run(snapshot, spec), due, kills, snapshot)
        self.record.experiments.append(restart.run.launch)
        if self.sandbox.node and (fault := fault_of(self.runs, restart)):
            restart = self._with_copies(restart, spec, fault, checkpoint or "")
        self.runs.restarts.append(restart)
        run = restart.run
        if run.launch.ok and self.runs.again is None and fault_of(self.runs, restart):
            self.runs.again = self._run({}, self._spec)
        return restart

    def _with_copies(self, restart: Restart, spec: RunSpec, fault: Fault, checkpoint: str) -> Restart:
        """Restart with every file on every node. If that cures the fault, it stands for the restart."""
        names = node_names(self.job.placement.nodes)
        copied = {name: entry for node in names for name, entry in together(restart.began_with, node).items()}
        cured = replace(restart, run=self._run(copied | dict(restart.began_with), spec))
        self.record.experiments.append(cured.run.launch)
        if (remaining := fault_of(self.runs, cured)) and remaining.kind == fault.kind:
            return restart
        self.runs.lacking = self.runs.lacking or Lacking(restart.began_with, checkpoint, fault.finding)
        return cured

    @property
    def _spec(self) -> RunSpec:
        return RunSpec(self.command, self.sandbox, self.snapshots, self.settings.real_weights)

    def _run(self, snapshot: Snapshot, spec: RunSpec) -> Run:
        """The run that keeps its weights is made again wherever the order of its operations is in doubt."""
        plain, started = self._spec, []

        def begin(hold: Hold | None) -> Launch:
            self.snapshots.restore(snapshot)
            shutil.rmtree(self.sandbox.temporary)
            self.sandbox.temporary.mkdir()
            started.append(time.monotonic())
            done = start_command(plain if hold else spec, self.job.placement, self.settings, hold)
            self.record.experiments.extend([done] if hold else [])
            return done

        if spec.keeps_weights:
            done = launch_and_prove(begin, self.sandbox.root, self.folder)
            done = replace(done, proof=replace(done.proof, saved=Path()))  # The sandbox shortens the paths.
        else:
            done = begin(None)
        return Run(done, self._saves(done, snapshot), done.ok and not done.events(Returned), started[0])

    def _saves(self, done: Launch, before: Snapshot) -> list[Save]:
        saves = []
        # The rank that is last to leave a save sees all of it, and no rank can begin the next one sooner.
        moments = sorted(done.events(Moment), key=lambda moment: (moment.step, moment.at))
        for step, snapshot in {each.step: each.snapshot for each in moments if not each.operation}.items():
            on_disks = snapshot
            snapshot = together(on_disks, self.sandbox.node)
            if files := written(snapshot, together(before, self.sandbox.node)):
                folder = self.sandbox.records / f"save-{time.monotonic_ns()}"
                self.snapshots.lay_out(snapshot, folder)
                saves.append(Save(step, snapshot, files, read_folder(folder), on_disks))
            before = on_disks
        return saves
