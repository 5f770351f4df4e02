"""Tokenizers, schedulers, other parts and what `observe` returns have to come back too."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.record import Comparison, RoundTrip, Setup, for_each_model, for_each_trip
from pytest_ckpt.checks.source import edits
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.recording.events import Observed, Reused
from pytest_ckpt.state.parts import ABSENT, OTHER_KEY, Change, changes

_BOTH_SIDES = "Save it with its save_pretrained, and return what its from_pretrained reads from that folder."
_READ_IT = "Write it in the save, and return what the load reads."
_KEYS = (
    "A key that is not text did not come back. JSON turns each into text.",
    "Convert the keys in the load.",
)
_NOT_LOADED = (
    "The load did not read it from the checkpoint, so nothing shows that the checkpoint holds it.",
    f"{_BOTH_SIDES} If it is left out on purpose, let Route(saves=...) be false for its name.",
)
_OBSERVED = (
    "The tensors came back, but something else that observe reads did not.",
    "Save that state with the weights, as get_extra_state() does, and set it again in the load.",
)
# What a part does follows from its other aspects, which say more of the cause.
_BEHAVIOUR = ("encoding", "decoding", "output")
_TOKENS = ("vocabulary", "added_tokens")


@for_each_model
def parts_come_back(comparison: Comparison, trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    saved = comparison.expected.parts
    if not saved:
        yield NotRun("the model has no tokenizer or other part")
    for name, reason in saved.items():
        if isinstance(reason, str):
            yield Note(f"{name} was not compared, as {reason}; Case(observe=...) can turn it into data")
            yield NotRun(f"{name} cannot be compared")
    found = [part for part in comparison.differences.parts if not _has_drifted(part, trip)]
    if found:
        found.sort(key=lambda change: _topic(change) in _BEHAVIOUR)
        yield _finding(found, _blame(found[0], trip))
    for reused in trip.load.ranks[comparison.rank].of(Reused) if trip.load else ():
        if required := reused.required:
            message = (
                f"{required[0]} is the very object that build() made for the load{more(len(required) - 1)}"
            )
            yield Finding("part-changed", required, message, *_NOT_LOADED)
        if reused.others:
            yield Note(
                f"the load kept the {listed(reused.others)} that build() made, "
                "which would be equal whatever the files hold"
            )


@for_each_trip
def observed_values_are_equal(trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    assert trip.reference
    source, seen = trip.reference.observed, trip.load.events(Observed) if trip.load else []
    if trip.step is not None:
        yield NotRun("observe is not called in resume")
    elif source is None:
        yield NotRun("the case has no observe")
    elif trip.drift.environment:
        yield from _blind(trip.drift.environment)
    elif any(comparison.actual.sharded_by for comparison in trip.comparisons):
        yield from _blind("the loaded model is sharded")
    elif not seen:
        yield NotRun("the tensors did not come back")
    for each in seen if source else ():
        if each.error:
            message = f"observe raises on the loaded model, and not on the saved one: {each.error}"
            yield Finding("part-changed", ["observe"], message, *_OBSERVED)
        elif source and (found := list(changes({"observe": each.aspects}, {"observe": source.aspects}))):
            yield _finding(found, _OBSERVED)


def _blind(reason: str) -> list[Remark]:
    return [Note(f"observe was not compared: {reason}"), NotRun(reason)]


def _topic(change: Change) -> str:
    return change.aspect.rpartition(".")[2]


def _has_drifted(change: Change, trip: RoundTrip) -> bool:
    """Another machine may compute other bits, and another version of a library adds and drops settings."""
    is_new_or_gone = change.aspect and not change.keys and ABSENT in (change.saved, change.loaded)
    return bool(
        (trip.drift.environment and _topic(change) == "output") or (trip.drift.library and is_new_or_gone)
    )


def _finding(found: list[Change], advice: Advice) -> Finding:
    by_name: dict[str, list[Change]] = {}
    for change in found:
        by_name.setdefault(change.name, []).append(change)
    lines = [_describe(each[0]) + more(len(each) - 1) for each in by_name.values()]
    return Finding("part-changed", list(by_name), "\n".join(lines[:6]), *advice)


def _describe(change: Change) -> str:
    if change.is_lost_part:
        return f"{change.part} is not in what the load returned"
    keys = (
        key[1:] if isinstance(key, str) and key.startswith(OTHER_KEY) else repr(key) for key in change.keys
    )
    place = change.name + "".join(f"[{key:.60}]" for key in keys)
    return f"{place}: {change.saved!r:.100} became {change.loaded!r:.100}"


def _blame(change: Change, trip: RoundTrip) -> Advice:
    edited = {part.name for _, found in (edits(trip.save) if trip.save else ()) for part in found.parts}
    topic = _topic(change)
    if change.name in edited:
        return "The save edits it in the live model, and writes that.", "Edit a copy."
    if change.is_lost_part:
        return "The load has to return every part that build() returns.", _READ_IT
    if not topic:
        is_key_lost = change.loaded is ABSENT and str(change.keys[-1]).startswith(OTHER_KEY)
        return _KEYS if is_key_lost else ("", _READ_IT)
    if topic in _BEHAVIOUR:
        return "Its vocabulary and settings came back, but a rule that it applies did not.", _BOTH_SIDES
    if topic == "class":
        return f"The load builds a {change.loaded}.", f"Load it with {change.saved}.from_pretrained."
    if topic == "special_tokens" and change.keys[:1] == ("all",):
        return "", _BOTH_SIDES
    return (_of_token if topic in _TOKENS and change.keys else _of_setting)(change, trip)


def _of_token(change: Change, trip: RoundTrip) -> Advice:
    token = change.keys[0]
    if ABSENT not in (change.saved, change.loaded):
        return "", _BOTH_SIDES
    is_in_files = any(name == token for _, name, _ in _saved_values(trip, change.part))
    if is_in_files == (change.saved is not ABSENT):
        return f"The files are right about {token!r}, but the load makes another tokenizer.", _BOTH_SIDES
    what = "holds a token that the source lacks" if is_in_files else "lacks the token"
    return f"What the save wrote {what}.", "Save the tokenizer that the model uses, after its last change."


def _of_setting(change: Change, trip: RoundTrip) -> Advice:
    assert trip.folder
    key = next(each for each in (*change.keys[::-1], _topic(change)) if isinstance(each, str))
    found = _saved_values(trip, change.part)
    held = [(file, value) for file, name, value in found if name == key and value is not ABSENT]
    if right := [file for file, value in held if _holds(value, change)]:
        cause = f"{right[0]} holds the right {key}, but the load sets another."
        return cause, "Let the load keep the saved value."
    if held:
        return (
            f"The save wrote another {key} to {held[0][0]}.",
            "Save the part that the model uses, as it is.",
        )
    if trip.folder.unknown or any(each.others for each in trip.folder.contents.values()):
        return "", _BOTH_SIDES  # It may be in a pickle.
    return (
        f"No saved file has a setting named {key}.",
        f"Save the part, and keep all of its files. Give {key} to its constructor or to from_pretrained, "
        "since save_pretrained may miss an attribute that is set later.",
    )


def _holds(value: Any, change: Change) -> bool:
    """A change may be that of one element of the list that the file has."""
    for index in (key for key in change.keys if isinstance(key, int)):
        value = value[index] if isinstance(value, list) and index < len(value) else None
    return bool(value == change.saved)


def _saved_values(trip: RoundTrip, part: str) -> Iterator[tuple[str, str, Any]]:
    """Each file, key and value in the JSON files and chat templates. A text in them counts as a key too."""

    def walk(value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, str):
            yield value, ABSENT
        elif isinstance(value, dict):
            yield from value.items()
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from walk(each)

    assert trip.folder
    own = [file for file in trip.folder.files if file.startswith(f"{part}/")]
    for file in own or trip.folder.files:
        with suppress(OSError, ValueError, RecursionError):
            if file.endswith(".json"):
                yield from (
                    (file, *each) for each in walk(json.loads((trip.folder.path / file).read_bytes()))
                )
            elif file.endswith(".jinja"):
                yield (
                    file,
                    file.rpartition("/")[2].removesuffix(".jinja"),
                    (trip.folder.path / file).read_text("utf-8"),
                )
