"""Every setting has to come back."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.record import Comparison, RoundTrip, Setup, for_each_model
from pytest_ckpt.checks.source import edits
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.settings import CLASS, differing_layers, settings_in

_KEEP_IT = {
    "config": "Keep it in the config as JSON data with text keys, and build from the saved config.",
    "generation_config": "Save it with model.generation_config.save_pretrained(path), and keep that file.",
    "adapter_config": "Save it with the adapter's save_pretrained, and keep that file as it is.",
}
_KEEP_THE_LAYER = (
    "The load builds the layer anew, and not as the saved model had it. A state dict does not hold this.",
    "Make it an argument that the saved config holds, or set it again in the load.",
)
_HOLDER = re.compile(
    r"((?P<owner>[^.]+)\.)*?((?P<holder>config|generation_config)|peft_config\.(?P<adapter>[^.]+))(?=[.[])"
)


@for_each_model
def settings_come_back(comparison: Comparison, trip: RoundTrip, setup: Setup) -> list[Finding]:
    # Layers follow from the config and the tensors, so a fault in those would be told twice.
    return setting_findings(comparison, trip) or _layer_findings(comparison)


def setting_findings(comparison: Comparison, trip: RoundTrip) -> list[Finding]:
    names = [name for name in comparison.differences.settings if not name.startswith(trip.lost_extra_states)]
    if not names:
        return []
    actual, expected = comparison.actual.settings, comparison.expected.settings
    advice = _blame(names[0], expected.get(names[0]), trip)
    return [Finding("config-changed", names, _describe(names, actual, expected), *advice)]


def _layer_findings(comparison: Comparison) -> list[Finding]:
    differences, actual, expected = (
        comparison.differences,
        comparison.actual.layers,
        comparison.expected.layers,
    )
    is_other_model = set(differences.tensors.values()) - {"bits-changed", "dtype-changed"}
    names = differing_layers(actual, expected)
    if not names or is_other_model or differences.settings or differences.parts:
        return []
    replaced = tuple(name.removesuffix(CLASS) for name in names if name.endswith(CLASS))
    names = [name for name in names if name.endswith(CLASS) or not name.startswith(replaced)]
    return [Finding("config-changed", names, _describe(names, actual, expected), *_KEEP_THE_LAYER)]


def _describe(names: list[str], actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    def show(settings: Mapping[str, Any], name: str) -> str:
        return repr(settings[name])[:100] if name in settings else "unset"

    lines = [f"{name}: {show(expected, name)} became {show(actual, name)}" for name in names[:6]]
    lines[0] += more(len(names) - 1)
    return "\n".join(lines)


def _blame(name: str, value: Any, trip: RoundTrip) -> Advice:
    if trip.save and any(name in each.settings for _, each in edits(trip.save)):
        return "The save edits the setting in the live model, and writes that.", "Edit a copy of the config."
    found = _HOLDER.match(name)
    if not found or trip.folder is None:
        return "The load did not restore it.", "Save it with the weights, and set it again in the load."
    holder, owner = found["holder"] or "adapter_config", found["adapter"] or found["owner"]
    # A part has a folder of its name. Otherwise only one file of its kind can be told to be the part's.
    files = [file for file in trip.folder.files if Path(file).name == f"{holder}.json"]
    own = [file for file in files if Path(file).parent.name == ("" if owner in (None, "default") else owner)]
    if files and len(own or files) > 1:
        return "", _KEEP_IT[holder]
    file = (own or files or [f"{holder}.json"])[0]
    try:
        saved = dict(settings_in(found[0], json.loads((trip.folder.path / file).read_bytes())))
    except (OSError, ValueError):
        return f"The save wrote no {file} that can be read, and the load set it anew.", _KEEP_IT[holder]
    if name in saved and saved[name] == value:
        return (
            f"{file} holds the right value, but the load sets it anew.",
            "Let the load keep the saved value.",
        )
    if name not in saved and re.sub(r"\[(\d+)\]", r".\1", name) in saved:
        cause = f"{file} holds it with its key as text, as JSON must, and the load does not take it back."
        return cause, _KEEP_IT[holder]
    what = "another value" if name in saved else "no such setting"
    return f"The save wrote {what} to {file}.", _KEEP_IT[holder]
