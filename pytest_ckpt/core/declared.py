"""What users declare: a model, and save and load code. A mistake in either is named where it was made."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

from pytest_ckpt.core.errors import BadInput, unknown
from pytest_ckpt.core.result import CODES


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise BadInput(f"a {kind}'s name must be one line of text, not {name!r}")


def takes_ctx(function: Callable[..., Any]) -> bool:
    return takes(function, "ctx")


def takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def check_function(owner: str, function: Any, role: str, *parameters: str, ctx: bool = False) -> None:
    """Raise unless `function` can be called as `role(*parameters)`."""
    listed = ", ".join(parameters)
    form = f"{role}({listed})" + (f" or {role}({listed}, ctx)" if ctx else "")
    form += " or saves(name, tensor), with these names" * (form.startswith("saves(name) "))
    if not callable(function) or (hasattr(function, "state_dict") and not isinstance(function, type)):
        raise BadInput(f"{owner}: {role} must be a function, {form}, not a {type(function).__name__}")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return  # A builtin need not tell its signature.
    try:
        signature.bind(*parameters, **({"ctx": None} if ctx and takes_ctx(function) else {}))
    except TypeError:
        raise BadInput(f"{owner}: {role}{signature} has the wrong signature. Write {form}.") from None


def texts(what: str, value: Any) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str | re.Pattern) for each in found):
        raise BadInput(f"{what} must be a string or a list of strings, not {value!r}")
    return found


def patterns(owner: str, value: str | Iterable[str]) -> tuple[str, ...]:
    found = texts(owner, value)
    for pattern in found:
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise BadInput(f"{owner}: {pattern!r} is not a regular expression: {error}") from None
        if not compiled.pattern.strip() or ("" in compiled.pattern.split("|") and compiled.search("")):
            raise BadInput(f"{owner}: {pattern!r} is empty, and so would accept everything")
    return found


def check_xfail(owner: str, xfail: Mapping[str, str]) -> None:
    if not isinstance(xfail, Mapping):
        raise BadInput(f"{owner}: xfail must be a dict of finding code to reason, not {xfail!r}")
    for key in xfail:
        code, colon, pattern = str(key).partition(":")
        patterns(f"{owner}: xfail", [pattern] if colon else [])
        if code not in CODES:
            raise BadInput(f"{owner}: {unknown('finding code', code, CODES)}")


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
        check_name("case", self.name)
        check_function(owner, self.build, "build")
        if self.inputs is not None:
            check_function(owner, self.inputs, "inputs", "model")
        if self.observe is not None:
            check_function(owner, self.observe, "observe", "model")
        check_xfail(owner, self.xfail)
        object.__setattr__(self, "allow_warnings", patterns(f"{owner}: allow_warnings", self.allow_warnings))
        if self.routes is not None:
            object.__setattr__(self, "routes", texts(f"{owner}: routes", self.routes))


class Training(Protocol):
    """The run that a route's own `train` has to make in the `resume` scenario."""

    steps: int
    """How many optimizer steps the whole run has."""

    @property
    def save_at(self) -> int:
        """After how many of them to save, or to go on if `resuming`. Read it anew at each step."""

    @property
    def resuming(self) -> bool:
        """Whether to load the checkpoint and train only the remaining steps."""

    def loss(self, model: Any, step: int, optimizer: Any, scheduler: Any = None, batch: Any = None) -> Any:
        """Record the state that `step` (from 0) starts from, and return its loss.

        Batches that the loop feeds the model are recorded anyway. Give any other as `batch`.
        """


@dataclass(frozen=True)
class Context:
    """What a route's function gets by declaring a parameter `ctx`."""

    rank: int
    world_size: int
    topology: str
    device: Any
    optimizer: Any = None
    scheduler: Any = None
    training: Training | None = None
    sharding: str | None = None
    """What the topology shards by, such as `"FSDP2"`."""
    mesh: Any = None
    """The ranks' `DeviceMesh`, with those of the dimensions `replicate`, `shard` and `tp` that it has."""
    local_rank: int = 0
    node: int = 0
    nodes: int = 1

    @property
    def data_rank(self) -> int:
        """Which batch this rank trains on. The ranks of one tensor-parallel group have the same."""
        is_cut = self.mesh is not None and "tp" in self.mesh.mesh_dim_names
        return self.rank // (self.mesh["tp"].size() if is_cut else 1)

    def call(self, function: Callable[..., Any] | None, *args: Any) -> Any:
        """Call a route's function, with this context if it asks for one."""
        assert function, "no scenario that needs `save` and `load` suits a route without them"
        return function(*args, ctx=self) if takes_ctx(function) else function(*args)


@dataclass(frozen=True)
class Route:
    """Save code and load code.

    Args:
        name: Stands in test ids and reports.
        save: `save(model, path)` runs on every rank. `path` is an existing folder that a node's ranks share.
        load: `load(fresh, path)` runs in a new process and returns the loaded model, or several.
        prepare: `prepare(model)` returns what to test in place of each build, such as the model with an
            adapter. Like the other functions, it may skip by `pytest.skip` or `unittest.SkipTest`.
        wrap: `wrap(model)` replaces the topology's own wrapping. What it returns goes to `save`.
        topologies: The only topologies that the route runs on.
        sharded_load: `True` runs `load` on every new rank, with `fresh` wrapped. `"reshard"` does so
            in that scenario alone.
        saves: `saves(name)` is false for tensors that are left out on purpose. It may also be
            `saves(name, tensor)`.
        expect: `expect(model)` turns an unsharded copy into what should come back.
        needs: Attributes without which a model does not suit the route, such as `"save_pretrained"`.
        resumable: Opts in to `resume`, where `save` and `load` also handle `ctx.optimizer`,
            `ctx.scheduler` and the random state.
        train: `train(model, path, ctx)` makes `ctx.training`'s run in `resume`, for code that owns
            its training loop. It replaces `wrap`, `save` and `load` there, and implies `resumable`.
            A route that has it needs no `save` and `load`, and then runs only there and in `interrupt`.
        earlier: Other save functions that may have written the folder before, for `overwrite`.
        later: Other save functions that may write over this route's checkpoint, for `overwrite`.
        renames: For `golden`, the parts of tensors' names that have changed since, each old one with its new.
        resave: In `overwrite`, also save the loaded model over its own source.
        allow_warnings: Regular expressions for load warnings to accept.
        xfail: Findings that are expected, each with its reason: `"code"`, or `"code:pattern"` for
            only the names that match.
    """

    name: str
    save: Callable[..., object] | None = None
    load: Callable[..., Any] | None = None
    _: KW_ONLY
    prepare: Callable[..., Any] | None = None
    wrap: Callable[..., Any] | None = None
    topologies: Sequence[str] | None = None
    sharded_load: bool | Literal["reshard"] = False
    saves: Callable[..., object] | None = None
    expect: Callable[..., Any] | None = None
    needs: Sequence[str] = ()
    resumable: bool | None = None
    train: Callable[..., object] | None = None
    earlier: Sequence[Callable[..., object]] = ()
    later: Sequence[Callable[..., object]] = ()
    resave: bool = False
    renames: Mapping[str, str] = field(default_factory=dict, hash=False)
    allow_warnings: Sequence[str] = ()
    xfail: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        owner = f"route {self.name!r}"
        check_name("route", self.name)
        if self.resumable is None:
            object.__setattr__(self, "resumable", self.train is not None)
        if (self.save, self.load) != (None, None) or not (self.train and self.resumable):
            check_function(owner, self.save, "save", "model", "path", ctx=True)
            check_function(owner, self.load, "load", "fresh", "path", ctx=True)
        for role, parameters in _OPTIONAL_FUNCTIONS.items():
            if (function := getattr(self, role)) is not None:
                tensor = ["tensor"] if role == "saves" and takes(function, "tensor") else []
                check_function(owner, function, role, *parameters, *tensor, ctx=True)
        for name, more in (("sharded_load", ["reshard"]), ("resumable", []), ("resave", [])):
            if (value := getattr(self, name)) not in [True, False, None, *more]:
                raise BadInput(f"{owner}: {name} must be one of {[True, False, *more]}, not {value!r}")
        for name in ("earlier", "later"):
            if not isinstance(saves := getattr(self, name), Iterable):
                raise BadInput(f"{owner}: {name} must be a list of save functions, not {saves!r}")
            object.__setattr__(self, name, tuple(saves))
        for save in (*self.earlier, *self.later):
            check_function(owner, save, "save", "model", "path", ctx=True)
        if not isinstance(self.renames, Mapping) or not all(
            isinstance(each, str) for pair in self.renames.items() for each in pair
        ):
            raise BadInput(f"{owner}: renames must be a dict of old names to new ones, not {self.renames!r}")
        check_xfail(owner, self.xfail)
        object.__setattr__(self, "allow_warnings", patterns(f"{owner}: allow_warnings", self.allow_warnings))
        object.__setattr__(self, "needs", texts(f"{owner}: needs", self.needs))
        if self.topologies is not None:
            object.__setattr__(self, "topologies", texts(f"{owner}: topologies", self.topologies))


_OPTIONAL_FUNCTIONS = {
    "prepare": ("model",),
    "wrap": ("model",),
    "saves": ("name",),
    "expect": ("model",),
    "train": ("model", "path"),
}
