"""Hooks that see a training loop from outside: its batches, its optimizer steps and its models."""

import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from pytest_ckpt.compat.cpython import when_imported
from pytest_ckpt.compat.deepspeed_engine import inside_zero
from pytest_ckpt.recording.events import Step
from pytest_ckpt.recording.training import in_eval_mode, random_state, state_for
from pytest_ckpt.scripts.trained import Trained
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.state.wrappers import sharded_by

Parts = dict[str, dict[str, Any]]


@dataclass
class _Call:
    """An outermost module call. It is part of a step only if a gradient comes back through it."""

    module: nn.Module
    random_state: dict[str, str]
    in_eval_mode: frozenset[str]
    data: str = ""
    is_trained: bool = False


def _outside_transforms(hook: Callable[..., None]) -> Callable[..., None]:
    """A trace, as by `torch.export`, has no values. Under `torch.func`, even a new tensor is wrapped."""

    @functools.wraps(hook)
    def plain(*args: Any) -> None:
        if not torch.compiler.is_compiling():
            with torch._C._DisableFuncTorch():
                hook(*args)

    return plain


class Steps:
    """Not every call of an optimizer is a step: that takes a backward pass since the last one.

    Each `Step` has what it started from (`weights`, `optimizer`, `learning rate`, `data`, `random state`)
    and its `result`. It is emitted again for each further optimizer that takes part in it.

    `on_weights` gets the live model before and after each step, with the number of steps behind it.
    `on_training` is called whenever the script computes towards the next step.
    """

    def __init__(
        self,
        emit: Callable[[Step], None],
        on_weights: Callable[[int, State], None],
        on_training: Callable[[], None],
    ) -> None:
        self._emit, self._on_weights, self._on_training = emit, on_weights, on_training
        self.trained = Trained()
        self.count = 0
        self.is_shared = False
        """Whether the last step needed every rank's gradients."""
        self._depth = 0
        self._calls: list[_Call] = []
        self._random_state: dict[str, str] | None = None
        """At the first backward pass since the last step, if there was one."""
        self._entered: dict[Optimizer, Parts] = {}
        self._numbers: dict[Optimizer, int] = {}
        self._made: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._parts: Parts = {}
        self._in_eval_mode: frozenset[str] = frozenset()
        self._is_in_an_engine = False

    def install(self) -> None:
        """For the rest of this process."""
        modules.register_module_forward_pre_hook(self._before_call)
        modules.register_module_forward_hook(self._after_call, with_kwargs=True, always_call=True)
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        backward, update, init = torch.autograd.backward, torch.amp.GradScaler.update, Optimizer.__init__

        @functools.wraps(init)
        def noticed_init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self._made[optimizer] = None

        @functools.wraps(backward)
        def noticed_backward(*args: Any, **kwargs: Any) -> None:
            if _is_in_the_loop():
                self._on_training()
                self._random_state = self._random_state or _random_state()
            backward(*args, **kwargs)

        @functools.wraps(update)
        def update_and_forget(*args: Any, **kwargs: Any) -> None:
            self._calls, self._random_state = [], None  # The scaler may have skipped their step.
            update(*args, **kwargs)

        when_imported("deepspeed.runtime.engine", self._follow_engines)
        torch.autograd.backward = noticed_backward
        Optimizer.__init__ = noticed_init  # type: ignore[assignment, method-assign]
        torch.amp.GradScaler.update = update_and_forget  # type: ignore[method-assign]

    def _follow_engines(self, module: Any) -> None:
        """An engine steps its optimizer in several parts, and only afterwards updates the model."""
        step = module.DeepSpeedEngine._take_model_step

        @functools.wraps(step)
        def step_as_one(engine: Any, *args: Any, **kwargs: Any) -> None:
            self._before_step(engine.optimizer, (), {})
            self._is_in_an_engine = True
            try:
                step(engine, *args, **kwargs)
            finally:
                self._is_in_an_engine = False
            self._after_step(engine.optimizer, (), {})

        module.DeepSpeedEngine._take_model_step = step_as_one

    @_outside_transforms
    def _before_call(self, module: nn.Module, args: Any) -> None:
        if _is_in_the_loop():
            self._depth += 1
            if self._depth == 1 and torch.is_grad_enabled():
                self._on_training()
                self._calls.append(_Call(module, _random_state(), in_eval_mode(module)))

    @_outside_transforms
    def _after_call(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if not _is_in_the_loop():
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth and torch.is_grad_enabled() and self._calls and self._calls[-1].module is module:
            call, (*kwargs, output) = self._calls[-1], kwargs_and_output
            data = [digest(each) for each in _tensors_in([args, kwargs]) if not each.requires_grad]
            call.data = hashlib.sha256("".join(data).encode()).hexdigest()[:16]
            for tensor in _tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: setattr(call, "is_trained", True))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_an_engine:
            return
        number = self._numbers.setdefault(optimizer, len(self._numbers))
        self.trained.find(optimizer, [call.module for call in self._calls if call.is_trained], self._made)
        state = self.trained.state()
        parameters = state.without(state.tensors.keys() - self.trained.parameters())
        self._entered[optimizer] = {"weights": parameters.digests()}
        self._entered[optimizer] |= _read_optimizer(
            optimizer, f"#{number + 1} " * bool(number), self.trained.tensors()
        )
        if self._random_state or any(args[1:]) or kwargs.get("closure"):
            self._on_weights(self.count, state)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_an_engine:
            return
        entered = self._entered.pop(optimizer, {})  # Empty after the inner call of a subclass's `step`.
        if self._random_state and entered:
            calls = [call for call in self._calls if call.is_trained]
            self.count += 1
            self.is_shared = any(
                isinstance(call.module, DistributedDataParallel) or sharded_by(call.module) for call in calls
            )
            self._parts = entered | {
                "data": {"batches": [call.data for call in calls]},
                "random state": calls[0].random_state if calls else self._random_state,
            }
            self._in_eval_mode = frozenset(name for call in calls for name in call.in_eval_mode)
            self._calls, self._random_state = [], None
        elif not self.count:
            return
        for part in ("optimizer", "settings", "learning rate"):
            self._parts[part] = entered.get(part, {}) | self._parts[part]
        state = self.trained.state()
        self._on_weights(self.count, state)
        result = state.without(state.transient).digests()
        self._emit(Step(self.count, self._parts | {"result": result}, self._in_eval_mode))


def _is_in_the_loop() -> bool:
    """Gradient checkpointing calls modules again during the backward pass."""
    return threading.current_thread() is threading.main_thread() and torch._C._current_graph_task_id() == -1


def _tensors_in(value: Any, depth: int = 5) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield torch.func.debug_unwrap(value)
    elif depth and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=str)]
        for each in value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values():
            yield from _tensors_in(each, depth - 1)


def _read_optimizer(optimizer: Optimizer, prefix: str, tensors: Mapping[str, Tensor]) -> Parts:
    names = {id(tensor): name for name, tensor in tensors.items()}
    parts: Parts = {"optimizer": {}, "settings": {}, "learning rate": {}}
    optimizer, flats = inside_zero(optimizer)
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key != "params" and not key.endswith("_lr") and (plain := _plain(value)) is not None:
                parts["learning rate" if key == "lr" else "settings"][
                    f"{prefix}param_groups.{number}.{key}"
                ] = plain
        stepped = (() if number else flats) if flats else group["params"]
        for index, parameter in enumerate(stepped):
            name = prefix + names.get(id(parameter), f"parameter {index} of group {number}")
            if id(parameter) not in names:  # A master copy.
                parts["optimizer"][name] = digest(parameter)
            for key, value in state_for(optimizer, parameter).items():
                parts["optimizer"][f"{name}.{key}"] = _plain(value)
    return parts


def _plain(value: Any) -> Any:
    """A value as it compares across a save, which may turn a tuple into a list or a number into a tensor."""
    if isinstance(value, Tensor):
        return float(local(value).detach()) if value.dim() == 0 else digest(value)
    if isinstance(value, list | tuple):
        return [each for each in map(_plain, value) if each is not None] or None
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _random_state() -> dict[str, str]:
    return random_state(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
