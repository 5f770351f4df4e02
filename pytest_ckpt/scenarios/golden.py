"""Load a checkpoint that an earlier version of the code or its libraries wrote."""

import platform
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from pytest_ckpt.checks.drift import Drift
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.goldens import store as golden
from pytest_ckpt.scenarios.steps.saving import build_and_save
from pytest_ckpt.scenarios.steps.verifying import verify_folder, verify_save
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.workers.shipped import Shipped
from pytest_ckpt.zoo.builders import Configured, Tiny

_UPDATE = "Run again with --ckpt-golden-update, and commit what it writes."


def run(trial: Trial) -> list[Finding]:
    job, root = trial.job, trial.settings.golden
    assert root is not None
    entry = golden.entry_folder(root, job.case, job.route, job.topology, job.dtype)
    try:
        return _update(trial, entry) if trial.settings.golden_update else _check(trial, entry)
    except golden.TooNew as error:
        message = f"{entry / golden.MANIFEST} {error}"
        return [
            Finding(
                "file-invalid",
                [golden.MANIFEST],
                message,
                "A newer release wrote it.",
                "Upgrade pytest-ckpt.",
            )
        ]
    except golden.Damaged as error:
        cause = "The golden was edited, or changed by line-ending conversion or a missing Git LFS download."
        fix = f"Restore it from version control. Or: {_UPDATE}"
        return [
            Finding(
                "file-invalid",
                list(error.args[1:]),
                f"the golden in {entry} is damaged: {error.args[0]}",
                cause,
                fix,
            )
        ]


def _update(trial: Trial, entry: Path) -> list[Finding]:
    with suppress(FileNotFoundError, golden.Damaged):
        golden.Manifest.read(entry)  # A newer format is never overwritten.
    data = trial.folder / "golden"
    saved = trial.launch(build_and_save, data / "truth")
    if findings := verify_save(trial, saved, data / "truth"):
        trial.note("no golden was stored, as the round trip failed")
        return findings
    shutil.copytree(trial.checkpoint, data / "checkpoint")
    if _is_shrunk(trial):  # How a config shrinks changes with both libraries, and this model must not.
        model = trial.case.spec.build()
        model.config.architectures = [type(model).__name__]
        model.config.to_json_file(data / "config.json")
    left_out = sorted({name for names in saved.told("left out") for name in names})
    golden.store(entry, data, _environment(trial), trial.job.placement.world_size, left_out)
    trial.note(f"stored the golden in {entry}")
    return []


def _check(trial: Trial, entry: Path) -> list[Finding]:
    try:
        manifest = golden.Manifest.read(entry)
    except FileNotFoundError:
        message = f"there is no golden in {entry}: store one with --ckpt-golden-update"
        return [
            Finding(
                "golden-missing", [], message, "The test is new, or its case or route was renamed.", _UPDATE
            )
        ]
    if damaged := manifest.damaged_files(entry):
        raise golden.Damaged(f"missing or changed: {listed(damaged)}", *damaged)
    data = Path(shutil.copytree(entry / manifest.data, trial.folder / "golden"))  # A load may write.
    shutil.copytree(data / "checkpoint", trial.checkpoint, dirs_exist_ok=True)
    if _is_shrunk(trial) and (data / "config.json").exists():
        case = replace(trial.case.spec, build=Configured(str(data / "config.json"), "as configured"))
        trial = replace(trial, case=Shipped(case))
    now, then = _environment(trial), manifest.environment
    changes = [f"{key} was {then.get(key)} and is {now[key]}" for key in now if then.get(key) != now[key]]
    drift = Drift(", ".join(changes), library=then.get("transformers") != now["transformers"])
    return verify_folder(trial, data / "truth", left_out=manifest.left_out, drift=drift)


def _is_shrunk(trial: Trial) -> bool:
    build = trial.case.spec.build
    return isinstance(build, Tiny) or (isinstance(build, Configured) and build == Configured(build.file))


def _environment(trial: Trial) -> dict[str, str]:
    """All that can move an output in its last bit."""
    versions = {name: trial.machine.environment[name] for name in ("torch", "transformers")}
    processor = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as info:
        processor = next(line for line in info if line.startswith("model name")).partition(":")[2].strip()
    device = (
        trial.machine.gpu_name
        if trial.job.placement.device == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return {**versions, "processor": processor, "device": device}


GOLDEN = Scenario("golden", run)
