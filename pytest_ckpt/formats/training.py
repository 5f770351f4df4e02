"""What files record of training: their plain values, their optimizers, and how far the run had come."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pytest_ckpt.formats import text
from pytest_ckpt.formats.folder import Folder
from pytest_ckpt.formats.readers import Contents, Invalid

GLOBAL_STEP_NAMES = ("global_step", "global_steps", "num_updates", "completed_steps")
STEP_NAMES = (*GLOBAL_STEP_NAMES, "iter_num", "iteration", "train_step", "current_step", "step", "iter")
"""What training programs call their step, with the least ambiguous first."""

# Elsewhere, as in `args.step` or `scheduler.step`, such a name means something else.
_PROGRESS = re.compile(
    r"((app|meta(data)?|extra|progress|trainer|((extra|train(er|ing)?)_)?state|optimizer_history\.\d+)\.)*(\w+)"
)
_OPTIMIZER = re.compile(r"(.*\.|)param_groups\..+")


@dataclass(frozen=True)
class Count:
    """A number that a file keeps under a name such as `global_step`."""

    file: str
    name: str
    value: int


def plain_values(folder: Folder, name: str) -> dict[str, Any]:
    """The numbers, text and flat lists of them in a torch, DCP or JSON file, by dotted key.

    A file of another kind, or a damaged one, has none. Tensors are not among them, however small.
    """
    if name in folder.contents:
        return folder.contents[name].values
    try:
        return dict(_flattened(_json(folder, name), ""))
    except RecursionError:
        return {}


def _json(folder: Folder, name: str) -> Any:
    try:
        return text.load_json(folder.path / name) if name.endswith(".json") else {}
    except (Invalid, OSError):
        return {}


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def recorded_step(folder: Folder) -> int | None:
    """The step at which one checkpoint's files were written, or None if they do not say.

    That is the program's own counter where it saved one, and else the number of updates that an optimizer
    has counted. File names are not looked at.
    """
    if found := counts(folder, STEP_NAMES):
        return found[0].value
    updates = (count for contents in folder.contents.values() for count in optimizer_steps(contents).values())
    return max(updates, default=None)


def counts(folder: Folder, names: tuple[str, ...]) -> list[Count]:
    """The counters of these names, in the order of the names and then with the highest first."""
    found = []
    for file in folder.files:
        if (contents := folder.contents.get(file)) is not None:
            if "torch_manual_seed" in contents.tensors:  # Accelerate's `step` counts accumulated batches.
                continue
            keys = [key for key in (*contents.others, *contents.tensors) if key.endswith(names)]
            values = {key: _number(contents, key) for key in keys if _PROGRESS.fullmatch(key)}
        elif text.describes_a_model(PurePath(file).name) or not isinstance(data := _json(folder, file), dict):
            continue
        else:  # A log may be long, so lists are not entered.
            sections = {key: value for key, value in data.items() if isinstance(value, dict)}
            values = data | {f"{key}.{name}": value for key in sections for name, value in data[key].items()}
        for key, value in values.items():
            name = key.rpartition(".")[2]
            if name in names and type(value) is int and value >= 0 and _PROGRESS.fullmatch(key):
                found.append(Count(file, name, value))
    return sorted(found, key=lambda count: (names.index(count.name), -count.value))


def optimizers(contents: Contents) -> list[str]:
    """The prefix of each optimizer's keys. An optimizer is known by its `param_groups`, wherever they are."""
    keys = (key for key in contents.values if "param_groups." in key)
    return sorted({match[1] for match in map(_OPTIMIZER.fullmatch, keys) if match})


def optimizer_steps(contents: Contents) -> dict[str, int]:
    """The updates that each optimizer has counted, by its prefix. Plain SGD counts none.

    A parameter that sometimes has no gradient falls behind, so the highest count stands for all.
    """
    found = {}
    keys = [key for key in (*contents.others, *contents.tensors) if key.endswith(".step")]
    for prefix in optimizers(contents):
        numbers = (_number(contents, key) for key in keys if key.startswith(f"{prefix}state."))
        if steps := [number for number in numbers if number is not None]:
            found[prefix] = max(steps)
    return found


def _number(contents: Contents, key: str) -> int | None:
    """A whole number, which may be kept as a float or in a tensor."""
    value, tensor = contents.values.get(key), contents.tensors.get(key)
    if tensor and tensor.numel == 1 and not tensor.known_digest:
        try:
            value = tensor.read().item()
        except Invalid:
            return None
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int else None
