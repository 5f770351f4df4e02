"""Hold loaded tensors against the saved ones, and say what most likely happened to each that differs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.bitwise import difference
from pytest_ckpt.state.tensors import dense, digest, dtype_name, is_hollow, local
from pytest_ckpt.workers.causes import Advice

DROPPED = (
    "The save left it out, so the load kept or made up other values.",
    "Save the whole state_dict(), buffers included, and load with strict=True.",
)
_NOT_IN_MODEL = (
    "The load built another model than was saved: another class, or other settings.",
    "Load with the class and the config of the saved model.",
)
_TRANSIENT = (
    "It is a non-persistent buffer, which no checkpoint holds, and the load did not rebuild it. "
    "transformers 5 builds on the meta device, so what __init__ computes is lost.",
    "Register it with persistent=True, or compute it again in _init_weights.",
)
_CAST_TRANSIENT = (
    "model.to(dtype) also casts non-persistent buffers such as RoPE's inv_freq, which a load rebuilds "
    "in float32.",
    "Build or load the model in the dtype (from_config(config, dtype=...)) instead of casting it.",
)
_CAST = (
    "The save or the load casts the weights. Accelerate upcasts them under mixed precision, transformers 4 "
    "loads as float32 by default, and from_pretrained gives all weights one dtype.",
    "Do not cast, and load with dtype='auto'. If the cast is meant, declare it with Route(expect=...).",
)
_RESHAPED = (
    "The tensor was reshaped or resized on the way, or the config no longer describes the model.",
    "Save whole tensors, and update the config when you resize a layer.",
)
_NOT_LOADED = (
    "The load never set it: it still holds the values of the model to load into.",
    "Load into the model that you return, with strict=True. dcp.load needs load_state_dict after it.",
)
_ALTERED = (
    "The save or the load changes the values, or the load initializes them again.",
    "Write and read the tensors as they are. If the change is meant, declare it with Route(expect=...).",
)
_MOST_MAPS = 4


@dataclass(frozen=True)
class Expected:
    """One saved tensor. Its value is fetched only if the loaded one differs."""

    dtype: str
    shape: list[int]
    digest: str
    value: Callable[[], Tensor]


@dataclass(frozen=True)
class Clues:
    """What else is known of a load, by which a difference gets its code and its cause."""

    transient: Collection[str] = ()
    before_load: Mapping[str, str] = field(default_factory=dict)
    """The digests of the model that was loaded into."""
    not_found: Collection[str] = ()
    """Names that the loader did not find, or that the files provably lack."""
    not_seen: Collection[str] = ()
    """Names that the audit did not see in any file, perhaps because the format renames them."""


def compare_tensors(
    actual: Mapping[str, Tensor], expected: Mapping[str, Expected], clues: Clues
) -> list[Finding]:
    differing: dict[str, dict[str, str]] = {}
    found = {name: digest(tensor) for name, tensor in actual.items() if name in expected}
    for name, entry in expected.items():
        if found.get(name) != entry.digest:
            code = _code(name, actual.get(name), found.get(name), entry, clues)
            differing.setdefault(code, {})[name] = found.get(name, "")
    findings = []
    for code, group in differing.items():
        names = list(group)
        if code == "tensor-missing":
            findings.append(_missing(names, actual, clues))
        elif code == "bits-changed":
            findings.append(_bits_changed(group, actual, expected, clues))
        else:
            findings.append(_form_changed(code, names, local(actual[names[0]]), expected[names[0]], clues))
    if extra := [name for name in actual if name not in expected]:
        message = f"the loaded model has {listed(extra)}, which the saved one lacked"
        findings.append(Finding("tensor-unexpected", extra, message, *_NOT_IN_MODEL))
    return findings


def _code(name: str, tensor: Tensor | None, found: str | None, entry: Expected, clues: Clues) -> str:
    if tensor is None or is_hollow(tensor):
        return "tensor-missing"
    if name not in clues.transient and (
        name in clues.not_found or (name in clues.not_seen and found == clues.before_load.get(name))
    ):
        return "tensor-missing"
    if list(local(tensor).shape) != entry.shape:
        return "shape-changed"
    return "dtype-changed" if dtype_name(tensor) != entry.dtype else "bits-changed"


def _missing(names: list[str], actual: Mapping[str, Tensor], clues: Clues) -> Finding:
    first = names[0]
    if first not in actual:
        where, advice = "is not in the loaded model", _NOT_IN_MODEL
    elif is_hollow(actual[first]):
        where, advice = "has no values: it is still on the meta device", DROPPED
    else:
        where, advice = "is not in the checkpoint", DROPPED
    message = f"{first} {where}{more(len(names) - 1)}"
    return Finding("tensor-missing", names, message, *(_TRANSIENT if first in clues.transient else advice))


def _form_changed(code: str, names: list[str], tensor: Tensor, entry: Expected, clues: Clues) -> Finding:
    is_transient = all(name in clues.transient for name in names)
    if code == "shape-changed":
        change, advice = (
            f"{entry.shape} came back as {list(tensor.shape)}",
            _TRANSIENT if is_transient else _RESHAPED,
        )
    else:
        change, advice = (
            f"{entry.dtype} came back as {dtype_name(tensor)}",
            _CAST_TRANSIENT if is_transient else _CAST,
        )
    return Finding(code, names, f"{names[0]}: {change}{more(len(names) - 1)}", *advice)


def _bits_changed(
    found: dict[str, str], actual: Mapping[str, Tensor], expected: Mapping[str, Expected], clues: Clues
) -> Finding:
    names = list(found)
    first = names[0]
    differences = [difference(name, actual[name], expected[name].value()) for name in names[:_MOST_MAPS]]
    twins = [name for name, entry in expected.items() if entry.digest == found[first]]
    if first in clues.transient:
        advice = _TRANSIENT
    elif found[first] == clues.before_load.get(first):
        advice = _NOT_LOADED
    elif twins:
        advice = f"It holds the values of {twins[0]}.", "Match tensors by name, not by position or shape."
    else:
        advice = _recognize(dense(actual[first]), dense(expected[first].value()))
    message = f"{first}: {differences[0]}{more(len(names) - 1)}"
    return Finding("bits-changed", names, message, *advice, maps=[each.map for each in differences])


def _recognize(actual: Tensor, expected: Tensor) -> Advice:
    found = digest(actual)
    if actual.is_floating_point():
        for narrow in (torch.bfloat16, torch.float16, torch.float32):
            if digest(expected.to(narrow).to(expected.dtype)) == found:
                cause = f"The values were rounded through {str(narrow).removeprefix('torch.')} on the way."
                return cause, "Save in the model's own dtype, or declare the export with Route(expect=...)."
    if actual.dim() == 2 and digest(expected.T.reshape(expected.shape)) == found:
        return (
            "The tensor was transposed.",
            "Save tensor.contiguous(), and transpose on both sides or neither.",
        )
    if actual.is_complex() and digest(expected.conj()) == found:
        return "A conjugate view was saved without its sign.", "Save tensor.resolve_conj()."
    return _ALTERED
