"""The bitwise comparison, for users' own tests."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pytest_ckpt.checks.record import Comparison, RoundTrip
from pytest_ckpt.checks.settings import setting_findings
from pytest_ckpt.checks.tensors import tensor_findings, tie_findings
from pytest_ckpt.core.result import Finding, root_cause_first
from pytest_ckpt.inspection.diff import Checkpoint, diff
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.state import State, lazily, read_module
from pytest_ckpt.state.tensors import HOLLOW, flattened
from pytest_ckpt.state.wrappers import unwrap


def assert_bitwise_equal(actual: Any, expected: Any) -> None:
    """Raise `AssertionError` unless every tensor has the same dtype, shape and bytes.

    Takes two tensors, two state dicts (nested ones too) or two modules. Equal NaNs match, and `0.0` does
    not match `-0.0`. Modules are also compared in their non-persistent buffers and their ties, but not in
    their configs. A module against a state dict is compared by its `state_dict()`.

    Either side may also be the path of a checkpoint, which is compared as `python -m pytest_ckpt diff` does.
    """
    __tracebackhide__ = True
    if findings := differences(actual, expected):
        lines = [f"{finding.code}  {finding.message}" for finding in findings]
        names = list(dict.fromkeys(name for finding in findings for name in finding.names))
        raise AssertionError(
            "\n".join([*lines, *([f"all names  {', '.join(names[:50])}"] * (len(names) > 1))])
        )


def differences(actual: Any, expected: Any) -> list[Finding]:
    for value in (actual, expected):
        if not isinstance(value, nn.Module | Mapping | Tensor | str | os.PathLike):
            raise TypeError(
                f"expected a module, a state dict, a tensor or a path, not a {type(value).__name__}"
            )
    if any(isinstance(each, str | os.PathLike) for each in (actual, expected)):
        return diff(_checkpoint(expected, "expected"), _checkpoint(actual, "actual")).findings
    if isinstance(actual, Tensor) != isinstance(expected, Tensor):
        raise TypeError(f"cannot compare a {type(actual).__name__} with a {type(expected).__name__}")
    if isinstance(actual, nn.Module) and isinstance(expected, nn.Module):
        both = Comparison(read_module(actual, holders=()), read_module(expected, holders=()))
    else:
        both = Comparison(_state_of(actual), _state_of(expected))
    if hollow := [name for name, tensor in both.expected.tensors.items() if tensor.digest == HOLLOW]:
        raise ValueError(f"{hollow[0]} has no values to compare: it is on the meta device")
    return root_cause_first(
        [*tensor_findings(both, RoundTrip()), *tie_findings(both), *setting_findings(both, RoundTrip())]
    )


def _checkpoint(value: Any, role: str) -> Checkpoint:
    if isinstance(value, str | os.PathLike):
        return Checkpoint.at(value)
    model = unwrap(value) if isinstance(value, nn.Module) else None
    return Checkpoint.of(f"the {role} state", _state_of(value).tensors, model)


def _state_of(value: Any) -> State:
    """The tensors and the other values, each by its path."""
    tensors: dict[str, Tensor] = {}
    rest: dict[str, Any] = {}

    def visit(path: str, each: Any) -> None:
        if isinstance(each, Tensor):
            tensors[path or "tensor"] = each
        elif isinstance(each, Mapping | list | tuple):
            for key, inner in each.items() if isinstance(each, Mapping) else enumerate(each):
                visit(f"{path}.{key}" if path else str(key), inner)
        else:
            rest.update(settings_in(path, each))

    visit("", value.state_dict() if isinstance(value, nn.Module) else value)
    return State(lazily(flattened(tensors)), settings=rest)
