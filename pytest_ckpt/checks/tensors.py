"""Every tensor has to come back bitwise, tied as it was."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.record import Comparison, RoundTrip, Setup, for_each_model
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, Remark
from pytest_ckpt.state.tensors import HOLLOW, Pair, difference

_OTHER_MODEL = (
    "The load built another model than was saved: another class, or other settings.",
    "Load with the class and the config of the saved model.",
)
_UNREGISTERED = (
    "It is a plain tensor, or is held in a plain container or object. state_dict() leaves those out.",
    "Use nn.Parameter, nn.ModuleList or nn.ModuleDict. Freeze a helper that is never trained.",
)
_TIE_LOST = (
    "The load made a tensor for each name, so training will move them apart.",
    "Copy into the tied model (no assign=True), or tie again after the load: model.tie_weights().",
)
_TIE_SPLIT = (
    "assign=True wraps each name anew. They get separate gradients, and part on the next .to().",
    "Load without assign=True, or tie again after the load: model.tie_weights().",
)
_RENAMED = "If the layer was renamed since a golden was stored, say so with Route(renames={old: new})."
_MOST_MAPS = 4


@for_each_model
def every_tensor_comes_back(comparison: Comparison, trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    yield from map(Note, comparison.notes)
    findings = [blame.upstream(trip, finding) for finding in tensor_findings(comparison, trip)]
    ours, theirs = comparison.actual.unregistered, comparison.expected.unregistered
    hidden = [
        name
        for name, digest in theirs.items()
        if trip.reference and name not in trip.reference.left_out
        if ours.get(name, digest) != digest
        or (not setup.is_filled and not comparison.proves(name, digest) and trip.files.lacks_values(digest))
    ]
    if hidden:
        message = f"{hidden[0]} did not come back from the checkpoint{more(len(hidden) - 1)}"
        findings.append(Finding("tensor-missing", hidden, message, *_UNREGISTERED))
    for finding in findings:
        yield finding if trip.step is None else _as_divergence(finding, trip.step)


def _as_divergence(finding: Finding, step: int) -> Finding:
    headline = (
        f"first difference at step {step} (right after the load), in the weights: {listed(finding.names)}"
    )
    return replace(finding, code="resume-diverged", message=f"{headline}\n{finding.message}")


def may_be_missing(comparison: Comparison, trip: RoundTrip) -> set[str]:
    """The keys that a loader may miss: a surviving tie fills them, or the route leaves them out."""
    missing, ties = blame.not_found(comparison.loader), comparison.actual.ties
    tied = {
        name for pair in ties.share_memory for name in pair if not ties.partners(name) | {name} <= missing
    }
    return tied.union(trip.reference.left_out if trip.reference else ())


def tensor_findings(comparison: Comparison, trip: RoundTrip) -> list[Finding]:
    """One finding for each way in which tensors differ. An empty trip gives the differences alone."""
    actual, expected = comparison.actual.tensors, comparison.expected.tensors
    groups: dict[str, list[str]] = {}
    differing = {
        name: code
        for name, code in comparison.differences.tensors.items()
        if not name.startswith(trip.lost_extra_states)
    }
    if differing:
        lost = {*trip.files.lacking(), *blame.not_found(comparison.loader)} - may_be_missing(comparison, trip)
        before = comparison.before_load
        lost |= {
            name
            for name in trip.files.not_seen()
            if name in actual and actual[name].digest == before.get(name)
        }
        for name, code in differing.items():
            is_lost = name in lost and name in expected and name not in comparison.expected.transient
            groups.setdefault("tensor-missing" if is_lost else code, []).append(name)
    return [_finding(code, names, comparison, trip) for code, names in groups.items()]


def _finding(code: str, names: list[str], comparison: Comparison, trip: RoundTrip) -> Finding:
    actual, expected = comparison.actual.tensors, comparison.expected.tensors
    first, rest, maps = names[0], more(len(names) - 1), []
    if code == "tensor-unexpected":
        return Finding(
            code, names, f"the loaded model has {listed(names)}, which the saved one lacked", *_OTHER_MODEL
        )
    if first not in actual:
        twins = [
            name
            for name, each in actual.items()
            if name not in expected and each.digest == expected[first].digest
        ]
        advice = (f"Its values came back as {twins[0]}.", _RENAMED) if twins else _OTHER_MODEL
        return Finding(code, names, f"{first} is not in the loaded model{rest}", *advice)
    loaded, source = actual[first], expected[first]
    if loaded.digest == HOLLOW:
        what = " has no values: it is still on the meta device"
    elif code == "tensor-missing":
        what = " is not in the checkpoint" if blame.is_absent(first, source, trip) else " was not loaded"
    elif code == "bits-changed":
        found = [difference(name, actual[name].read(), expected[name].read()) for name in names[:_MOST_MAPS]]
        what, maps = f": {found[0]}", [each.map for each in found]
    elif code == "shape-changed":
        what = f": {source.shape} came back as {loaded.shape}"
    else:
        what = f": {source.dtype} came back as {loaded.dtype}"
    return Finding(code, names, first + what + rest, *blame.of_tensor(first, comparison, trip), maps=maps)


@for_each_model
def ties_come_back(comparison: Comparison, trip: RoundTrip, setup: Setup) -> list[Finding]:
    return tie_findings(comparison)


def tie_findings(comparison: Comparison) -> list[Finding]:
    def finding(code: str, pairs: list[Pair], what: str, advice: tuple[str, str]) -> list[Finding]:
        names = sorted({name for pair in pairs for name in pair})
        return [
            Finding(code, names, f"{a} and {b} {what}{more(len(pairs) - 1)}", *advice) for a, b in pairs[:1]
        ]

    found = comparison.differences
    lost = finding("tie-lost", found.ties_lost, "were one tensor and are now two", _TIE_LOST)
    split = finding("tie-lost", found.ties_split, "share memory but are now two parameters", _TIE_SPLIT)
    added = finding("tie-added", found.ties_added, "were separate and are now one tensor", blame.TIE_ADDED)
    return (lost or split) + added
