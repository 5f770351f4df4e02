"""Import a script's libraries ahead of its ranks, and compile its own modules once. Both take seconds."""

import ast
import hashlib
import importlib
import importlib.machinery
import marshal
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, cast

from pytest_ckpt.compat.cuda import has_gpu
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.script import Command, TargetKind
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.workers.client import FORK_SAFE
from pytest_ckpt.workers.preloading import get_ahead, preload

_LIBRARIES = FORK_SAFE | {
    *("datasets", "sentence_transformers", "trl", "torchaudio", "torchmetrics"),
    *("omegaconf", "pandas", "scipy", "sklearn", "tensorboard"),
}
# They bind a launcher by name, which in the server would be the real one.
_PROGRAMS = ("trl.cli", "accelerate.commands.accelerate_cli")
_TRITON = patch(
    "transformers.utils:is_triton_available",
    "TRL asks as it is imported, and would then run Triton's kernels on the pretend GPU.",
    ">=4.56",
)
_COMPILE = patch(
    "importlib.machinery:SourceFileLoader.source_to_code",
    "A script may write no __pycache__, so each of its runs would compile the project again.",
)


def imported_by(command: Command) -> tuple[str, ...]:
    """What the script's own file imports of the libraries that survive a fork, each as `module:name`."""
    names = _imports_in(file_of(command))
    return tuple(dict.fromkeys(name for name in names if _is_library(name, command.project)))


def import_ahead(names: Iterable[str]) -> None:
    _do_without_triton()
    get_ahead([(_package(name), partial(pkgutil.resolve_name, name)) for name in names])


def import_learnt(modules: Iterable[str], command: Command) -> None:
    """Import what earlier ranks had to."""
    _do_without_triton()
    preload([name for name in modules if _is_library(name, command.project) and name != command.target])


def keep_bytecode(folder: Path) -> None:
    """Keep what this process has to compile in `folder`, for the script's later runs."""

    def kept(compile_: Callable[..., CodeType], loader: Any, /, *args: Any, **options: Any) -> CodeType:
        return compiled_once(folder, (args, options), partial(compile_, loader, *args, **options))

    with own_work():
        folder.mkdir(exist_ok=True)
    _COMPILE.around(kept)


def compiled_once(folder: Path, key: object, compile_: Callable[[], CodeType]) -> CodeType:
    file = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with own_work(), suppress(FileNotFoundError):
        return cast("CodeType", marshal.loads(file.read_bytes()))
    code = compile_()
    with own_work(), suppress(OSError):  # The run may have been shown a full disk.
        (new := file.with_suffix(f".{os.getpid()}")).write_bytes(marshal.dumps(code))
        new.rename(file)
    return code


def _do_without_triton() -> None:
    if not has_gpu():
        _TRITON.replace(lambda _: lambda *_, **__: False)


def _package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def _is_library(name: str, project: Path) -> bool:
    """A folder or file of the project may have a library's name, as `datasets` often does."""
    package = _package(name)
    if name.startswith(_PROGRAMS):
        return False
    return package in _LIBRARIES and not any(
        (project / each).exists() for each in (f"{package}.py", f"{package}/__init__.py")
    )


def file_of(command: Command) -> Path:
    if command.kind in (TargetKind.CODE, TargetKind.PROGRAM):
        return Path()
    if command.kind is TargetKind.FILE:
        return command.project / command.folder / Path(command.target).expanduser()
    path, origin = [str(command.project / command.folder), *sys.path], ""
    for name in command.target.split("."):
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        path, origin = (
            list(spec.submodule_search_locations or ()) if spec else [],
            (spec and spec.origin) or "",
        )
    return Path(origin)


def code_of(command: Command) -> Iterator[str]:
    """The file that is run. For a module or a console command, also its package, unless it is a framework."""
    if not (file := file_of(command)).is_file():
        return
    yield str(file)
    packages = [command.target] if command.is_module else [] if file.suffix else _imports_in(file)
    for package in set(map(_package, packages)):
        if not is_framework(package) and (spec := importlib.machinery.PathFinder.find_spec(package)):
            yield from (f"{folder}/" for folder in spec.submodule_search_locations or ())


def is_framework(package: str) -> bool:
    """Whether it is Python's, ours, or a library that we know. Any other may be a training program."""
    return package in _LIBRARIES or package in (*sys.stdlib_module_names, "pytest_ckpt", "__main__")


def _imports_in(file: Path) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError):
        return list(_names(ast.parse(file.read_bytes())))
    return []


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (f"{name.name}:" for name in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "transformers":
            yield f"transformers:{node.attr}"  # It imports each of its names on first use.
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}:{name.name}" for name in node.names)
