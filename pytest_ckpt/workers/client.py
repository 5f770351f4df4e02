"""pytest's handle on the warm server, and the requests that run ahead.

Imports neither torch nor transformers."""

import os
import pickle
import select
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from typing import Any, Generic, ParamSpec, TypeVar, cast

from pytest_ckpt.compat.cgroups import core_limits
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.result import Result
from pytest_ckpt.workers.channel import Channel, Request, connect
from pytest_ckpt.workers.other_seed import HASH_SEED
from pytest_ckpt.workers.scratch import make_scratch, remove_scratch, restore_scratch

# Libraries that are known to survive a fork. What pytest or a rank has imported of them, the server
# imports too, so that later forks need not.
FORK_SAFE = frozenset(
    {"accelerate", "diffusers", "hypothesis", "peft", "safetensors", "timm", "torch", "transformers"}
    | {"PIL", "pytest", "tokenizers", "torchvision"}
    | {"deepspeed", "lightning", "lightning_fabric", "pytorch_lightning"}
)
_ENVIRONMENT = {
    # One thread: a thread pool does not survive a fork, and sums come out the same on every run.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # A library that the server imports, outside any sandbox, may import it.
    "WANDB_ERROR_REPORTING": "false",
    # Lets `torch.cuda.is_available()` answer without initializing the driver.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # glibc would otherwise keep freed tensors of up to 32 MB, and so half a copy of a real model.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
}
# A fork copies one entry for each page of memory, so a heap in huge pages is cheaper to fork.
_UNLESS_SET = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SERVE = (
    f"import sys; sys.path[:] = sys.argv.pop(1).split('\\n'); from {__package__}.server import main; main()"
)

P = ParamSpec("P")
R = TypeVar("R")
Show = Callable[[str | None], None]

_MOST_AHEAD = 32


def _import_conditions() -> object:
    prefixes = ("HF_", "TRANSFORMERS_", "TORCH_", "CUDA_", "ACCELERATE_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return variables, [getattr(PathFinder.find_spec(name), "origin", None) for name in sorted(FORK_SAFE)]


class WorkerLost(RuntimeError):
    """The server or a conductor ended without an answer."""


class WorkerError(RuntimeError):
    """Our own code raised in a conductor."""


class Call(Generic[R]):
    """A request under way. Closing it kills its processes."""

    def __init__(self, server: "Server", request: Request) -> None:
        self._server, self._request = server, request
        self._channel, self._taken_by = server.send(request)
        self._answers: list[tuple[str, Any, list[str]]] = []
        self.progress: str | None = None
        """Its latest word of what it does."""

    def fileno(self) -> int:
        return self._channel.fileno()

    def close(self) -> None:
        self._channel.close()

    def is_done(self, timeout: float = 0) -> bool:
        """Whether it has answered or ended. This takes in what has come within the timeout."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        while not self._answers and poll.poll(timeout * 1000):
            timeout = 0
            try:
                messages = self._channel.receive_ready()
            except EOFError:
                return True
            for message in messages:
                if message[0] == "progress":
                    self.progress = message[1]
                else:
                    self._answers.append(message)
        return bool(self._answers)

    def result(self, show: Show | None = None) -> R:
        """Wait for the answer. Meanwhile `show` gets its `progress`, at least twice a second."""
        try:
            return self._answer(show)
        except WorkerLost:
            if self._taken_by.poll() is None:
                raise
        # The server died, most likely with the request still in its queue.
        self._channel, self._taken_by = self._server.send(self._request)
        return self._answer(show)

    def _answer(self, show: Show | None) -> R:
        try:
            while not self.is_done(0.5):
                if show:
                    show(self.progress)
        finally:
            self.close()
        if not self._answers:
            with suppress(subprocess.TimeoutExpired):  # A dying server must not be sent the next request.
                self._taken_by.wait(1)
            raise WorkerLost(f"a worker ended without an answer\n{self._server.output()}")
        kind, value, imported = self._answers[0]
        self._server.preload(imported)
        if kind != "value":
            raise BadInput(value) if kind == "bad input" else WorkerError(value)
        return cast(R, value)


class Server:
    """Starts at once and warms up in the background. It is started again if it dies."""

    variables: Mapping[str, str] = {}
    """For the environment of its workers."""

    def __init__(self, warm_up: str, hash_seed: str = "0") -> None:
        """With one `hash_seed`, sets of names iterate alike on every rank, spawned or forked."""
        self._warm_up, self._hash_seed = warm_up, hash_seed
        self._second: Server | None = None
        self._wanted: dict[str, None] = {}
        self._modules_seen = 0
        self.scratch = make_scratch()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        arguments = ["\n".join(sys.path), str(theirs.fileno()), str(self.scratch), self._warm_up]
        restore_scratch(self.scratch)
        with theirs, open(self.scratch / "server.log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment(),
                start_new_session=True,  # Ctrl-C is for pytest, which then stops the server in order.
            )
        self._sent = 0
        self._started_with = _import_conditions()

    def restart_if_outdated(self) -> None:
        """A conftest may have changed which libraries are imported, or how, since the server started."""
        if self._started_with != _import_conditions():
            self.close()
            self._start()

    def _environment(self) -> dict[str, str]:
        return {
            **_UNLESS_SET,
            **os.environ,
            **_ENVIRONMENT,
            **self.variables,
            "PYTHONHASHSEED": self._hash_seed,
        }

    def second(self) -> "Server":
        """The server with another hash seed, which starts when it is first asked for."""
        self._second = self._second or Server(self._warm_up, HASH_SEED)
        return self._second

    def preload(self, modules: Iterable[str], *, trusted: bool = False) -> None:
        """Have the server import these before its next fork."""
        for name in modules:
            if trusted or name.partition(".")[0] in FORK_SAFE:
                self._wanted[name] = None

    def submit(
        self, task: Callable[[], R], ahead: Callable[[], object] | None = None, needs_other_seed: bool = False
    ) -> Call[R]:
        """Start `task` in a new conductor, after the server itself has called `ahead`."""
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            self.preload(list(sys.modules))
        surroundings = os.getcwd(), self._environment(), list(sys.path)
        request = Request(
            pickle.dumps(task), *surroundings, pickle.dumps(ahead) if ahead else b"", needs_other_seed
        )
        return Call(self, request)

    def send(self, request: Request) -> tuple[Channel, subprocess.Popen[bytes]]:
        """The channel on which the answer will come, and the server that took the request."""
        lent = [self.second().control().fileno()] if request.needs_other_seed else []
        channel = connect(self.control(), list(self._wanted)[self._sent :], request, lent)
        self._sent = len(self._wanted)
        return channel, self._process

    def control(self) -> socket.socket:
        if self._process.poll() is not None:
            self._control.close()
            self._start()
        return self._control

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self.submit(partial(function, *args, **kwargs)).result()

    def output(self) -> str:
        try:
            return (self.scratch / "server.log").read_text(errors="replace")[-4000:]
        except OSError:
            return ""

    def close(self) -> None:
        if self._second:
            self._second.close()
            self._second = None
        self._control.close()
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        remove_scratch(self.scratch)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *core_limits()])


class Lookahead:
    """Starts requests in the order in which their answers will be asked for, `width` at a time.

    A request that is not `shared` runs alone, and only once it is asked for.
    """

    def __init__(
        self, width: int, upcoming: Iterable[tuple[Hashable, Callable[[], Call[Result]] | None, bool]]
    ) -> None:
        self._width = width
        self._waiting = deque(upcoming)
        self._started: dict[Hashable, Call[Result]] = {}

    def wait_for(
        self, key: Hashable, submit: Callable[[], Call[Result]], show: Show | None = None, width: int = 0
    ) -> Call[Result]:
        """The call for `key`, once it has ended. Meanwhile `show` gets its progress, and `width` holds."""
        shared = key in self._started
        if not shared:
            if any(each == key for each, _, _ in self._waiting):
                while (head := self._waiting.popleft())[0] != key:
                    pass  # pytest has passed over it.
                shared = head[2]
            self._started[key] = submit()
        try:
            self._wait(self._started[key], (width or self._width) if shared else 0, show)
        except BaseException:  # Such as pytest-timeout's.
            self._started.pop(key).close()
            raise
        return self._started.pop(key)

    def _wait(self, call: Call[Result], width: int, show: Show | None) -> None:
        while True:
            running = [each for each in self._started.values() if not each.is_done()]
            if len(running) < width and self._can_start():
                other, start, _ = self._waiting.popleft()
                assert start is not None
                self._started[other] = start()
            elif call not in running:
                return
            else:
                poll = select.poll()
                for each in running:
                    poll.register(each, select.POLLIN)
                poll.poll(500)
                if show:
                    show(call.progress)

    def cancel(self, key: Hashable) -> None:
        if call := self._started.pop(key, None):
            call.close()

    def _can_start(self) -> bool:
        return bool(self._waiting) and self._waiting[0][2] and len(self._started) < _MOST_AHEAD

    def close(self) -> None:
        for call in self._started.values():
            call.close()
