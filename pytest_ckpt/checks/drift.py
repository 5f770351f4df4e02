"""What may rightly differ after a load: in a golden from other code or libraries, or by a declared upcast."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pytest_ckpt.checks.saved_tensors import SavedTensors
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.recording.events import Converted
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, digest

_OF_A_LIBRARY = re.compile(r"(^|\.)(generation_|peft_)?config\.")


@dataclass(frozen=True)
class Drift:
    """Since a golden was written. `environment` says how that differs, if it does.

    `library` is set if the model is one of transformers, and that has another version.
    """

    written_with: str = ""
    environment: str = ""
    library: bool = False

    def set_aside(
        self, actual: State, expected: State, files: SavedTensors, converted: Converted, computes_alike: bool
    ) -> tuple[State, State, list[str]]:
        """Both states without the differences that are explained, and notes on those."""
        if not self.written_with:
            return actual, expected, []
        if self.environment:
            computed = actual.transient | expected.transient  # Not stored, and so of a kind with the outputs.
            actual, expected = actual.without(computed), expected.without(computed)
        if self.library:
            actual, expected = _without_moved_settings(actual, expected, converted)
        gone = {name: each for name, each in expected.tensors.items() if name not in actual.tensors}
        new = {name: each for name, each in actual.tensors.items() if name not in expected.tensors}
        names = listed(list(gone))
        if gone and _size(gone) == _size(new) and _is_written_back(converted, expected, files):
            note = (
                f"transformers has renamed or regrouped {names}; it converts them back to the golden's files"
            )
            return actual.without(new), expected.without(gone), [note]
        was, now = (sorted((each.digest, name) for name, each in side.items()) for side in (gone, new))
        if gone and computes_alike and [pair[0] for pair in was] == [pair[0] for pair in now]:
            renames = {old: name for (_, old), (_, name) in zip(was, now, strict=True)}
            note = f"{names} came back under new names, and the model computes the same"
            return actual, expected.renamed(lambda name: renames.get(name, name)), [note]
        return actual, expected, []


def _without_moved_settings(actual: State, expected: State, converted: Converted) -> tuple[State, State]:
    """Versions add, move and drop settings. One that the library still reads has not been dropped."""
    one_sided = actual.settings.keys() ^ expected.settings.keys()
    lost = {
        name
        for name in one_sided - actual.settings.keys()
        if converted.settings.get(name) == expected.settings[name]
    }
    moved = {name for name in one_sided - lost if _OF_A_LIBRARY.search(name)}
    ours, theirs = (
        replace(state, settings={name: value for name, value in state.settings.items() if name not in moved})
        for state in (actual, expected)
    )
    return ours, theirs


def _size(tensors: Mapping[str, LazyTensor]) -> int:
    return sum({tensor.digest: tensor.numel for tensor in tensors.values()}.values())


def _is_written_back(converted: Converted, expected: State, files: SavedTensors) -> bool:
    """Whether the library saves the loaded model with each value under the name that it has in the golden."""
    old = expected.tensors | {copy.key: copy.tensor for copy in files.every_copy()}
    return bool(converted.tensors) and all(
        key in old and old[key].digest == each for key, each in converted.tensors.items()
    )


def set_aside_upcasts(
    actual: State, expected: State, declared: Collection[str]
) -> tuple[State, State, list[str]]:
    """A model may declare modules that it loads in float32. Their values must still be exact."""
    exact = [
        name
        for name, tensor in expected.tensors.items()
        if name in declared and name in actual.tensors
        if digest(tensor.read().float()) == actual.tensors[name].digest
    ]
    return (actual.without(exact), expected.without(exact), exact) if exact else (actual, expected, [])
