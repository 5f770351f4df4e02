"""Decide what a start of a script gets by chance, and find the lines that depend on it.

A control run repeats the reference's entropy, and a restart gets its own, as a new process on a cluster does.
"""

import ast
import functools
import linecache
import os
import random
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn import init
from torch.nn.modules.module import register_module_parameter_registration_hook

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.recording.training import random_state
from pytest_ckpt.recording.variables import is_users_file
from pytest_ckpt.scripts import clock_seeds
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.workers.rank import PACKAGE

_NUMPYS_ENTROPY = patch("numpy.random.bit_generator:randbits", "A generator without a seed draws one here.")
_PYTHONS_SEED = patch("random:Random.seed", "A generator without a seed draws one here.")
_TORCHS_SEED = patch("torch:seed", "It draws a seed from the operating system.")
_SEEDING = {
    patch(target, "A generator that the script has seeded is no longer suspected."): generator
    for target, generator in {
        "random:seed": "python",
        "numpy.random:seed": "numpy",
        "torch:manual_seed": "torch",
        "torch.random:manual_seed": "torch",
    }.items()
}
_IMPORT = patch(
    "importlib.machinery:SourceFileLoader.exec_module",
    "A library may draw as it is imported, which in some runs the server has done ahead.",
)
CLOCK = "seeded by the clock"
_WITH_A_SEED = re.compile(r"RandomState\((?!\)|None)")
_SPLITS = ("random_split", "train_test_split")
_MOST_LINES, _MOST_CALLS = 5000, 500_000


@dataclass(frozen=True)
class Unseeded:
    """`line` draws from a generator that has no seed.

    If it `builds` a layer, a load may make up for that. Nothing does if it `splits` a dataset.
    """

    generator: str
    line: str
    builds: bool = False
    splits: bool = False


@dataclass(frozen=True)
class Unordered:
    """`line` makes a set or a hash, whose order or value differs with each start of Python."""

    line: str


def give_entropy(seed: int, emit: Callable[[Unseeded], None]) -> None:
    """Seed the global generators, and each generator that the script later makes without a seed."""
    source = random.Random(seed)
    # One for each file of a library, as another run may have no need of some.
    sources = defaultdict[str, random.Random](lambda: random.Random(seed))

    def for_numpy(_: Any, bits: int) -> int:
        if (line := users_line()) != "library code" and not _is_seeded_next():
            emit(Unseeded("numpy.random.default_rng()", line))
        return source.getrandbits(bits)

    def for_python(
        seed_with: Callable[..., None], generator: Any, a: Any = None, *more: Any, **options: Any
    ) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
        caller = next(frame for frame in frames if frame.f_code.co_filename != random.__file__)
        if a is None and is_users_file(caller.f_code.co_filename):
            emit(Unseeded("random.Random()", users_line()))
            a = source.getrandbits(128)
        elif a is None and not _makes_names(caller):
            a = sources[caller.f_code.co_filename].getrandbits(128)
        seed_with(generator, a, *more, **options)

    def for_torch(_: Any) -> int:
        torch.random.manual_seed(drawn := source.getrandbits(63))
        return drawn

    seed_everything(seed)
    _NUMPYS_ENTROPY.around(for_numpy)
    _PYTHONS_SEED.around(for_python)
    _TORCHS_SEED.around(for_torch)
    clock_seeds.install(source, lambda: emit(Unseeded(CLOCK, users_line())))
    _undo_draws_of_imports()


def _makes_names(frame: FrameType) -> bool:
    """Python's own generators and a library's global ones may, as those of `tempfile` and `datasets` do."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or frame.f_code.co_name == "<module>"


def _is_seeded_next() -> bool:
    """`RandomState(seed)` and a copy of a generator draw entropy first, and then throw it away."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(frame for frame in frames if not frame.f_code.co_filename.startswith(PACKAGE))
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    return caller.f_globals.get("__name__") == "numpy.random._pickle" or bool(_WITH_A_SEED.search(line))


def _undo_draws_of_imports() -> None:
    """Those of a library, such as rich, from Python's global generator. A seed that it sets stays."""
    seeds = 0

    def seed(original: Callable[..., None], *args: Any, **options: Any) -> None:
        nonlocal seeds
        seeds += 1
        original(*args, **options)

    def execute(original: Callable[..., None], loader: Any, module: Any) -> None:
        state, count = random.getstate(), seeds
        original(loader, module)
        if count == seeds and not is_users_file(loader.path):
            random.setstate(state)

    next(row for row, generator in _SEEDING.items() if generator == "python").around(seed)
    _IMPORT.around(execute)


class ChanceTracer:
    """Follows the script line by line, for a while, and emits the lines that depend on chance."""

    def __init__(self, emit: Callable[[Unseeded | Unordered], None], steps: Callable[[], int]) -> None:
        self._steps, self._calls = steps, 0
        self._emit, self._lines, self._count = emit, set[str](), 0
        self._states = random_state()
        self._line, self._builds, self._splits = "", False, False
        self._is_users = functools.cache(is_users_file)

    def install(self) -> None:
        def seeding(generator: str) -> Callable[..., Any]:
            def call(seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                self._states.pop(generator, None)
                self._states.pop("cuda" if generator == "torch" else "", None)
                return seed(*args, **kwargs)

            return call

        for row, generator in _SEEDING.items():
            row.around(seeding(generator))
        register_module_parameter_registration_hook(lambda *_: setattr(self, "_builds", True))
        sys.settrace(self._trace)
        os.register_at_fork(after_in_child=lambda: sys.settrace(None))  # A loader's worker is not heard.

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_users(frame.f_code.co_filename):
            self._calls += 1
            self._splits |= frame.f_code.co_name in _SPLITS
            self._builds |= frame.f_code.co_filename == init.__file__
            return None
        if event == "line":
            self._count += 1
            with own_work():
                self._next_line(frame.f_code.co_filename, frame.f_lineno)
            if self._count > _MOST_LINES or (self._calls > _MOST_CALLS and self._steps() > 1):
                sys.settrace(None)
        return self._trace

    def _next_line(self, file: str, number: int) -> None:
        now = random_state() if self._states else {}
        for generator in [name for name, state in self._states.items() if now[name] != state]:
            self._emit(Unseeded(generator, self._line, self._builds, self._splits))
            self._states[generator] = now[generator]
        self._line, self._builds, self._splits = f"{file}:{number}", False, False
        if self._line not in self._lines:
            self._lines.add(self._line)
            if _makes_a_set(linecache.getline(file, number)):
                self._emit(Unordered(self._line))


def _makes_a_set(line: str) -> bool:
    """Whether a line that parses alone makes a set or a hash, other than to sort, count or search it."""
    try:
        nodes = list(ast.walk(ast.parse(line.strip() + (" pass" if line.rstrip().endswith(":") else ""))))
    except SyntaxError:
        return False
    calls = [(getattr(node.func, "id", ""), node) for node in nodes if isinstance(node, ast.Call)]
    sets = [node for name, node in calls if name in ("set", "frozenset", "hash")]
    harmless = [node for name, node in calls if name in ("sorted", "len")]
    harmless_nodes = {
        inner
        for node in (*harmless, *(n for n in nodes if isinstance(n, ast.Compare)))
        for inner in ast.walk(node)
    }
    return not harmless_nodes.issuperset([*sets, *(n for n in nodes if isinstance(n, ast.Set | ast.SetComp))])
