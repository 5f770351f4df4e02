"""From scripts and options to jobs."""

from collections.abc import Sequence
from pathlib import Path

from pytest_ckpt.core.errors import CannotRun, choose
from pytest_ckpt.core.job import Job, Machine, Placement, Settings
from pytest_ckpt.core.placement import place
from pytest_ckpt.core.script import ROUTE, Script, ScriptJob
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.scenarios.scripts import SCRIPT_SCENARIOS
from pytest_ckpt.scripts.imports import imported_by
from pytest_ckpt.scripts.launchers import read_command

_NO_RESUME = (
    'say how the script resumes: --ckpt-resume="--resume_from_checkpoint {checkpoint}", or '
    "--ckpt-resume=auto "
    "if it does so by itself (in a hook, Script(resume=...))"
)


def plan_script(
    settings: Settings, machine: Machine, script: Script, folders: Sequence[Path], scenarios: Sequence[str]
) -> list[ScriptJob]:
    """The script's paths count from the first of `folders` that has its files."""
    names = [choose("scenario", name, [*SCENARIOS, "all"]) for name in scenarios]
    command = read_command(script, folders, settings.world_size)
    imports, ranks, unplaced = imported_by(command), command.ranks or 1, None
    try:
        placement = place(settings.device, machine.gpus, ranks, distributed=command.ranks is not None)
    except CannotRun as reason:
        placement, unplaced = Placement("cuda", "nccl", ranks), str(reason)
    jobs = [
        Job(script.name, ROUTE, "", scenario, None, placement, _unsuited(script, scenario) or unplaced)
        for scenario in (SCRIPT_SCENARIOS if "all" in names else dict.fromkeys(names))
    ]
    return [ScriptJob(job, script, command, imports) for job in jobs]


def _unsuited(script: Script, scenario: str) -> str | None:
    if scenario not in SCRIPT_SCENARIOS:
        return f"a script runs only {', '.join(SCRIPT_SCENARIOS)}"
    return _NO_RESUME if script.resume is None and scenario != "roundtrip" else None
