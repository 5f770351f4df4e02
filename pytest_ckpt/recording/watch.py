"""The inside of a rank that saves: log its files and their order, and play the step after a save."""

import multiprocessing
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pytest_ckpt.compat.collectives import reporting_collectives
from pytest_ckpt.core.events import FileOperation, Note, Settled, WentOn, this_thread
from pytest_ckpt.core.order import FINISH
from pytest_ckpt.recording.background import Background
from pytest_ckpt.recording.file_log import logging_writes, size_of
from pytest_ckpt.recording.holds import Stepped, Until, until
from pytest_ckpt.state.kinds import flattened, kind_of
from pytest_ckpt.workers.rank import Rank

# What a save may return in place of waiting, and how to wait for each.
_WAITS: list[tuple[type | tuple[type, ...], str]] = [
    (Future, "result"),
    ((torch.Future, subprocess.Popen), "wait"),
    ((threading.Thread, BaseProcess), "join"),
]


class Watch:
    """Lasts until the rank ends, as a save may go on in the background. `log` has to emit what it gets."""

    def __init__(self, rank: Rank, log: Callable[[FileOperation], None]) -> None:
        self.log, self._rank, self._until = log, rank, until(rank.hold)
        self._background = Background(rank, self._hear)
        self._opened: list[FileOperation] = []
        is_group = rank.placement.world_size > 1
        if multiprocessing.active_children():
            rank.emit(
                Note(
                    f"rank {rank.index} has a child process from before the save, whose writes cannot be seen"
                )
            )
        rank.until_exit.enter_context(logging_writes(self._hear, looks=is_group))
        rank.until_exit.enter_context(self._background.following())
        rank.until_exit.enter_context(
            reporting_collectives(rank.emit, self._log_open_files) if is_group else nullcontext()
        )
        rank.until_exit.callback(self._finish)
        rank.emit(Settled())

    def after_save(self, returned: object, model: nn.Module, optimizer: Any) -> None:
        """See the save to its end. In a proof, the model meanwhile has other values, as after a step."""
        _wait_for(getattr(returned, "staging_completion", None))
        self._rank.emit(WentOn())
        is_changed = self._until is Until.AFTER_THE_STEP
        with _zeroed(_trained(model, optimizer) if is_changed else ()):
            self._let_go()
            _wait_for(getattr(returned, "upload_completion", returned))
            self._settle()

    def follow_optimizers(self) -> None:
        """For a loop that is the user's own: there each real step plays that part."""
        self._rank.until_exit.enter_context(register_optimizer_step_pre_hook(self.before_step))
        self._rank.until_exit.enter_context(register_optimizer_step_post_hook(self.after_step))

    def before_step(self, *_: object) -> None:
        self._rank.emit(WentOn())
        if self._until is not Until.AFTER_THE_STEP:
            self._let_go()
            self._settle()

    def after_step(self, *_: object) -> None:
        if self._until is Until.AFTER_THE_STEP:
            self._let_go()
            self._settle()

    def _hear(self, operation: FileOperation) -> None:
        if not self._background.is_followed(operation):
            operation = self._background.noticed(operation)
            self._opened += [operation] * (operation.verb in ("write", "create") and not operation.thread)
            self.log(operation)

    def _log_open_files(self) -> None:
        """A barrier inside `with open(...)` does not order what is still in the file's buffer."""
        if self._opened and not this_thread():
            opened, self._opened = self._opened, []
            still_open = {file.path for file in psutil.Process().open_files()}
            for each in (each for each in opened if each.path in still_open):
                self.log(FileOperation(FINISH, each.path, each.line, size=size_of(each.path)))

    def _let_go(self) -> None:
        if self._until in (Until.BEFORE_THE_STEP, Until.AFTER_THE_STEP):
            self._rank.emit(Stepped())

    def _settle(self) -> None:
        if self._until is not Until.THE_EXIT:
            self._background.settle()

    def _finish(self) -> None:
        self._rank.emit(WentOn())
        self._let_go()
        self._settle()
        for each in self._background.abandoned():
            self._rank.emit(each)


def _wait_for(returned: object) -> None:
    """Raises what the work raised."""
    for each in returned if isinstance(returned, list | tuple) else [returned]:
        for kinds, method in _WAITS:
            if isinstance(each, kinds):
                getattr(each, method)()
        if status := getattr(each, "returncode", None) or getattr(each, "exitcode", None):
            raise ChildProcessError(f"the process that the save returned ended with status {status}")


def _trained(model: nn.Module, optimizer: Any) -> list[Tensor]:
    """What a step changes. A model that is frozen as a whole is taken to be trained later."""
    tensors = [parameter for parameter in model.parameters() if parameter.requires_grad] or [
        *model.parameters()
    ]
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    moments = [value for state in getattr(optimizer, "state", {}).values() for value in state.values()]
    others = [*(buffer for norm in norms for buffer in norm.buffers()), *moments]
    return [*tensors, *(other for other in others if isinstance(other, Tensor))]


@contextmanager
def _zeroed(tensors: Iterable[Tensor]) -> Iterator[None]:
    parts = flattened({str(index): each.data for index, each in enumerate(tensors)}).values()
    views = [view for part in parts if (view := kind_of(part).writable(part)) is not None]
    with ExitStack() as stack:
        for view in views:
            stack.callback(view.copy_, view.clone())
            view.zero_()
        yield
