"""The bitwise comparison, for users' own tests."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pytest_ckpt.checks.compare import Clues, Expected, compare_tensors
from pytest_ckpt.core.result import Finding, root_cause_first
from pytest_ckpt.state.settings import compare_settings, read_settings, settings_in
from pytest_ckpt.state.tensors import digest, dtype_name, is_hollow, local, named_tensors, transient_names
from pytest_ckpt.state.ties import compare_ties, find_ties


def assert_bitwise_equal(actual: Any, expected: Any) -> None:
    """Raise `AssertionError` unless every tensor has the same dtype, shape and bytes.

    Takes two tensors, two state dicts (nested ones too) or two modules. Equal NaNs match, and `0.0` does
    not match `-0.0`. Modules are also compared in their non-persistent buffers and their ties, but not in
    their configs. A module against a state dict is compared by its `state_dict()`.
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
        if not isinstance(value, nn.Module | Mapping | Tensor):
            raise TypeError(f"expected a module, a state dict or a tensor, not a {type(value).__name__}")
    if isinstance(actual, Tensor) != isinstance(expected, Tensor):
        raise TypeError(f"cannot compare a {type(actual).__name__} with a {type(expected).__name__}")
    if isinstance(actual, nn.Module) and isinstance(expected, nn.Module):
        ours, theirs = named_tensors(actual), named_tensors(expected)
        transient = transient_names(expected)
        findings = compare_ties(find_ties(ours), find_ties(theirs), (set(ours) & set(theirs)) - transient)
        findings += compare_settings(*(read_settings(each, holders=()) for each in (actual, expected)))
    else:
        (ours, our_rest), (theirs, their_rest) = _split(actual), _split(expected)
        findings = compare_settings(our_rest, their_rest)
    if hollow := [name for name, tensor in theirs.items() if is_hollow(tensor)]:
        raise ValueError(f"{hollow[0]} has no values to compare: it is on the meta device")
    described = {name: _describe(tensor) for name, tensor in theirs.items()}
    return root_cause_first([*compare_tensors(ours, described, Clues()), *findings])


def _describe(tensor: Tensor) -> Expected:
    return Expected(dtype_name(tensor), list(local(tensor).shape), digest(tensor), lambda: tensor)


def _split(value: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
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
    return tensors, rest
