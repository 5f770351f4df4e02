"""Which model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pytest_ckpt.core import declared


@dataclass(frozen=True)
class Case:
    """A model to save and load.

    Args:
        name: Stands in test ids and reports.
        build: Returns a new `nn.Module`, or a bundle: a dict of parts, or an object that holds them.
            It runs in workers, once for each process.
        inputs: `inputs(model)` returns a dict of keyword arguments, or a tuple, for one forward pass.
        observe: `observe(model)` returns plain data or tensors that must be the same after the load.
        fill: `False` keeps the weights as built.
        routes: The names of the routes that suit the model.
        allow_warnings: Regular expressions for load warnings to accept.
        xfail: Findings that are expected, each with its reason: `"code"`, or `"code:pattern"` for
            only the names that match.
    """

    name: str
    build: Callable[[], Any]
    _: KW_ONLY
    inputs: Callable[[Any], Any] | None = None
    observe: Callable[[Any], Any] | None = None
    fill: bool = True
    routes: Sequence[str] | None = None
    allow_warnings: Sequence[str] = ()
    xfail: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        owner = f"case {self.name!r}"
        declared.check_name("case", self.name)
        declared.check_function(owner, self.build, "build")
        if self.inputs is not None:
            declared.check_function(owner, self.inputs, "inputs", "model")
        if self.observe is not None:
            declared.check_function(owner, self.observe, "observe", "model")
        declared.check_xfail(owner, self.xfail)
        object.__setattr__(
            self, "allow_warnings", declared.patterns(f"{owner}: allow_warnings", self.allow_warnings)
        )
        if self.routes is not None:
            object.__setattr__(self, "routes", declared.texts(f"{owner}: routes", self.routes))
