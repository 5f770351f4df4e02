"""From scripts and options to jobs."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.core.errors import CannotRun, choose
from pytest_ckpt.core.job import Job, Machine, Placement, Settings, place
from pytest_ckpt.core.script import ROUTE, Script, ScriptJob
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.scenarios.scripts import SCRIPT_SCENARIOS
from pytest_ckpt.scripts.imports import imported_by
from pytest_ckpt.scripts.launchers import read_command

_NO_RESUME = (
    'say how the script resumes: --ckpt-resume="--resume_from_checkpoint {checkpoint}", or '
    "--ckpt-resume=auto if it does so by itself (in a hook, Script(resume=...))"
)


def plan_script(
    settings: Settings, machine: Machine, script: Script, folders: Sequence[Path], scenarios: Sequence[str]
) -> list[ScriptJob]:
    """The script's paths count from the first of `folders` that has its files."""
    names = [choose("scenario", name, [*SCENARIOS, *SCRIPT_SCENARIOS, "all"]) for name in scenarios]
    most = max(settings.world_size, settings.nodes)
    command = replace(read_command(script, folders, most), gpus=machine.gpus, most_ranks=most)
    imports = imported_by(command)

    def job_for(scenario: str, ranks: int | None) -> Job:
        skip, nodes = _unsuited(script, scenario), settings.nodes
        if nodes > 1:  # The command may be that of one node, and a lone process may start ranks.
            ranks = math.ceil((ranks or most) / nodes) * nodes
        if nodes > 1 and scenario not in ("roundtrip", "resume"):
            skip = skip or f"{scenario} runs on one node only"
        try:
            placement = place(settings.device, machine.gpus, ranks or 1, distributed=ranks is not None)
        except CannotRun as reason:
            placement, skip = Placement("cuda", "nccl", ranks or 1), skip or str(reason)
        return Job(script.name, ROUTE, "", scenario, None, replace(placement, nodes=nodes), skip)

    scenarios = list(SCRIPT_SCENARIOS if "all" in names else dict.fromkeys(names))
    batch = uuid.uuid4().hex[:10]
    return [ScriptJob(job_for(name, command.ranks), script, command, batch, imports) for name in scenarios]


def _unsuited(script: Script, scenario: str) -> str | None:
    if scenario not in SCRIPT_SCENARIOS:
        return f"a script runs only {', '.join(SCRIPT_SCENARIOS)}"
    return _NO_RESUME if script.resume is None and scenario != "roundtrip" else None
