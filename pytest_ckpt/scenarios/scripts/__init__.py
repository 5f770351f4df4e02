"""The scenarios in the form that they take for a script."""

from collections.abc import Callable

from pytest_ckpt.scenarios.scripts import disruptions, exports, resume
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial

SCRIPT_SCENARIOS: dict[str, Callable[[ScriptTrial], object]] = {
    "roundtrip": exports.roundtrip,
    "resume": resume.run,
    "interrupt": disruptions.interrupt,
    "preempt": disruptions.preempt,
    "disk-full": disruptions.disk_full,
    "reshard": resume.reshard,
}
