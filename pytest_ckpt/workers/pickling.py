"""Carry users' functions, classes and models into a worker.

cloudpickle finds a module by its name, which fails for a conftest: several share one name, and under
`--import-mode=importlib` none can be imported by it. Pickling such classes by value instead would break
`torch.save(model)`, `AutoConfig.register` and transformers' look at a model's source. So a user's module
travels as its file: the worker imports that, then takes over the module's plain global values.
"""

import dataclasses
import importlib
import importlib.util
import io
import marshal
import os
import pickle
import sys
import sysconfig
import types
import weakref
from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import cloudpickle

from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.workers.process import Filter, filtered

T = TypeVar("T")
Declared = TypeVar("Declared", Case, Route)

# As `pip install --target` makes them. The project itself may have a wheel's metadata lying about.
_INSTALL_FOLDERS = [
    folder
    for folder in map(Path.absolute, map(Path, sys.path))
    if any(folder.glob("*.dist-info/INSTALLER")) and not Path.cwd().is_relative_to(folder)
]
_LIBRARY_ROOTS = tuple(
    f"{root}/" for root in (sysconfig.get_path("stdlib"), Path(__file__).parents[1], *_INSTALL_FOLDERS)
)
_shadowed: weakref.WeakSet[types.ModuleType] = weakref.WeakSet()
_claimed: set[str] = set()
_imported: dict[str, types.ModuleType] = {}
imported_from: dict[str, str] = {}
"""The working folder in which pytest imported a file."""
MOVED = "PYTEST_CKPT_MOVED"
"""A variable with two lines: where the user's project was when a value was packed, and where it is now."""


def is_library_file(filename: str) -> bool:
    """Whether the file is Python's, an installed package's or ours, and so not the user's own."""
    if filename.startswith(tuple(_claimed)):
        return False
    return filename.startswith((*_LIBRARY_ROOTS, "<frozen")) or any(
        folder in filename for folder in ("/site-packages/", "/dist-packages/")
    )


def claim(filename: str) -> None:
    """Count an installed file or folder as the user's own, as a program is that they run."""
    _claimed.add(filename)


def remember(module: types.ModuleType) -> None:
    """Make known a module that another of the same name may push out of `sys.modules`."""
    _shadowed.add(module)


def users_files() -> set[Path]:
    return {Path(each.__file__ or "") for each in (*sys.modules.values(), *_shadowed) if _is_users(each)}


def relocated(value: Any) -> Any:
    """A path in the project, as it is now. Any other value stays as it is."""
    old, _, new = os.environ.get(MOVED, "").partition("\n")
    is_inside = old and isinstance(value, str | PurePath) and PurePath(value).is_relative_to(old)
    return type(value)(PurePath(new) / PurePath(value).relative_to(old)) if is_inside else value


@dataclass(frozen=True)
class Pickled(Generic[T]):
    """A pickled value that passes through other processes unopened."""

    data: bytes

    def open(self) -> T:
        value: T = pickle.loads(self.data)
        return value


def pack(value: T) -> Pickled[T]:
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return Pickled(buffer.getvalue())


@dataclass(frozen=True)
class ModelCopier:
    """A builder of copies of one model. `torch.save` keeps the views that plain pickling would part."""

    data: bytes

    @classmethod
    def of(cls, model: Any) -> "ModelCopier":
        import torch

        buffer = io.BytesIO()
        torch.save(
            model, buffer, pickle_module=sys.modules[__name__], pickle_protocol=pickle.HIGHEST_PROTOCOL
        )
        return cls(buffer.getvalue())

    def __call__(self) -> Any:
        import torch

        return torch.load(io.BytesIO(self.data), map_location="cpu", weights_only=False)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and _is_users(value):
            folder = imported_from.get(value.__file__ or "", ".")
            return _import_file, (value.__name__, value.__file__, folder, _plain_globals(value))
        if isinstance(value, type | types.FunctionType):
            for module in _users_modules(value.__module__):
                if _look_up(module, value.__qualname__) is value:
                    return _look_up_again, (module, value.__qualname__)
        if isinstance(value, types.FunctionType):
            for module in _users_modules(value.__globals__.get("__name__", "")):
                if vars(module) is value.__globals__:
                    return _reduce_inner_function(value, module)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file name, which stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.CellType):
            return _reduce_cell(value)
        return super().reducer_override(value)


def _is_users(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    return file.endswith(".py") and not is_library_file(file) and vars(module)["__name__"] != "__main__"


def _users_modules(name: str) -> list[types.ModuleType]:
    named = [sys.modules.get(name), *(module for module in _shadowed if module.__name__ == name)]
    return [module for module in named if module is not None and _is_users(module)]


def _look_up(module: types.ModuleType, qualified_name: str) -> Any:
    found: Any = module
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _look_up_again(module: types.ModuleType, qualified_name: str) -> Any:
    if (found := _look_up(module, qualified_name)) is None:
        raise ImportError(f"importing {module.__file__} in a worker did not define {qualified_name}")
    return found


def _is_plain(value: object, depth: int = 3) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return depth > 0 and len(value) <= 1000 and all(_is_plain(each, depth - 1) for each in value)
    return type(value) in (str, int, float, bool, type(None)) or isinstance(value, PurePath)


def _plain_globals(module: types.ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name[:2] != "__" and _is_plain(value)}


def _import_file(name: str, file: str, folder: str, values: dict[str, Any]) -> types.ModuleType:
    """The module in `file`. The first time, it also takes the values that its globals have in pytest."""
    file, values = relocated(file), {key: relocated(value) for key, value in values.items()}
    if file not in _imported:
        known = [module for module in _users_modules(name) if module.__file__ == file]
        if known and known[0] in _shadowed:
            return known[0]
        with chdir(relocated(folder) if os.path.isdir(relocated(folder)) else "."):
            _imported[file] = module = known[0] if known else _import(name, file)
        remember(module)
        for key, value in values.items():
            current = vars(module).get(key)
            if not _is_plain(current) or current != value:
                vars(module)[key] = value
    return _imported[file]


def _import(name: str, file: str) -> types.ModuleType:
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
    if spec is not None and spec.origin == file:
        return importlib.import_module(name)
    path = Path(file)
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        folder = path.parents[1] if path.name == "__init__.py" else path.parent
        _import(parent, str(folder / "__init__.py"))
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if path.name != "__init__.py" or path.exists():
        spec.loader.exec_module(module)
    return module


def _reduce_inner_function(function: types.FunctionType, module: types.ModuleType) -> tuple[Any, ...]:
    """A lambda or closure goes by value, but shares the globals of its module as it does in pytest."""
    names = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")
    state = (None, {name: getattr(function, name) for name in names})
    # pytest has rewritten its asserts to use these globals, which a plain import of the module lacks.
    helpers = {name: value for name, value in vars(module).items() if name.startswith("@py")}
    return _make_function, (function.__code__, module, function.__closure__, helpers), state


def _make_function(code: types.CodeType, module: types.ModuleType, cells: Any, helpers: Any) -> Any:
    vars(module).update(helpers)
    return types.FunctionType(code, vars(module), closure=cells)


def _reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    """An empty cell that is filled afterwards, so that closures can share it and refer to themselves."""
    try:
        return _make_cell, (), (None, {"cell_contents": cell.cell_contents})
    except ValueError:
        return _make_cell, ()


def _make_cell() -> types.CellType:
    return types.CellType()


@dataclass(frozen=True)
class Shipped(Generic[Declared]):
    """`spec` has every setting, for planning. Beside `pickled`, its functions are only stand-ins."""

    spec: Declared
    pickled: Pickled[Declared] | None = None

    def open(self) -> Declared:
        return self.spec if self.pickled is None else self.pickled.open()


def ship(value: Declared, filters: Sequence[Filter] = ()) -> Shipped[Declared]:
    """For a user's case or route. It travels as one piece, so that its closures go on sharing state."""
    functions = {name: filtered(each, filters) for name, each in vars(value).items() if callable(each)}
    stand_ins: dict[str, Any] = dict.fromkeys(functions, _in_a_rank)
    if isinstance(value, Route):
        stand_ins |= {name: [_in_a_rank] * len(getattr(value, name)) for name in ("earlier", "later")}
    try:
        return Shipped(dataclasses.replace(value, **stand_ins), pack(dataclasses.replace(value, **functions)))
    except Exception as error:
        raise BadInput(
            f"{type(value).__name__.lower()} {value.name!r} cannot be sent to a worker: {error}. "
            "Create that object inside the function that uses it."
        ) from None


def _in_a_rank(*_: Any) -> None:
    raise RuntimeError("a user's function can be called only in a rank")
