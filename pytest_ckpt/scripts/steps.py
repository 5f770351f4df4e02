"""Hooks that see a training loop from outside: its batches, its optimizer steps and its models."""

import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.data import get_worker_info

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.held import Holdings
from pytest_ckpt.recording.training import (
    BUFFERS,
    LAYERS,
    LOSS,
    RESULT,
    SKIPPED,
    Batch,
    Fingerprint,
    Part,
    Parts,
    Step,
    fingerprints,
    in_eval_mode,
    plain,
    random_state,
    rates_of_layers,
    read_optimizer,
    tensors_in,
)
from pytest_ckpt.scripts.own_work import is_own_work, own_work
from pytest_ckpt.scripts.trained import Trained
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.state.wrappers import clean_name, sharded_by, unwrap

_NEW_OPTIMIZER = patch("torch.optim:Optimizer.__init__", "One that has yet to step shows what is trained.")
_NEW_MODULES = [
    patch(f"torch.nn:Module.{method}", "A module that is not trained may be an average of one that is.")
    for method in ("__init__", "__setstate__")
]
_GRADIENTS = [
    patch(f"torch.autograd:{function}", "A call of an optimizer is a step only after this.")
    for function in ("backward", "grad")
]
_ZERO_GRAD = [
    patch(f"{owner}.zero_grad", "A pass that only warms up is no part of a step.")
    for owner in ("torch.optim:Optimizer", "torch.nn:Module")
]
_LOADING = patch("torch.nn:Module.load_state_dict", "What comes before or after a load may undo it.")
_SCALER_UPDATE = patch("torch.amp:GradScaler.update", "The scaler may have skipped the step.")
_ENGINE_STEP = patch(
    "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
    "An engine steps its optimizer in several parts, and only afterwards updates the model.",
)
_WRAPPERS_STEP = patch(
    "schedulefree.wrap_schedulefree:ScheduleFreeWrapper.step",
    "While the optimizer inside it steps, the weights are exchanged with that one's state.",
)
_REBUILD_BUCKETS = patch(
    "torch.distributed:Reducer._rebuild_buckets",
    "DDP regroups its gradients after a process's first step. From three ranks on, a sound restart would "
    "therefore sum them in another order than the reference.",
)
_SMALL_BUFFER = 1 << 16


class Listener(Protocol):
    def on_call(self) -> None:
        """The script calls a model, with or without a gradient."""

    def on_load(self, module: nn.Module) -> None:
        """The script has loaded a state dict into the module."""

    def on_training(self) -> None:
        """The script computes towards the next step."""

    def on_other_thread(self) -> None:
        """Before any step, the script computes gradients in a thread whose steps are not followed."""

    def before_step(self, optimizer: Optimizer, state: State) -> None:
        """An optimizer is about to take part in a step. `state` is the live model."""

    def after_step(self, step: Step, state: State) -> None:
        """A step is taken. This is called again for each further optimizer that takes part in it."""


@dataclass
class _Call:
    """An outermost module call. It is part of a step only if a gradient comes back through it."""

    module: nn.Module
    random_state: dict[str, str]
    in_eval_mode: frozenset[str]
    buffers: dict[str, Fingerprint]
    batch: Batch | None = None
    is_trained: bool = False
    is_cleared: bool = False
    """Whether its gradients were thrown away before any step."""
    is_carried: bool = False
    """Whether a step has passed since, as a critic's does between a generator's call and its gradient."""


def _hook(method: Callable[..., None]) -> Callable[..., None]:
    """A trace, as by `torch.export`, `make_fx` or `torch.jit.trace`, would record the hook too.

    Under `torch.func`, even a new tensor is wrapped.
    """

    @functools.wraps(method)
    def plain_hook(*args: Any) -> None:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode()
        if not (is_traced or is_own_work()):
            with torch._C._DisableFuncTorch():
                method(*args)

    return plain_hook


class _ByHand(Optimizer):
    """Stands for the lines by which a script that has no optimizer updates these weights."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.param_groups, self.state = [{"params": weights}], defaultdict(dict)
        self._weights, self._others = weights, list[Tensor]()

    def remember(self) -> None:
        self._others = [weight.detach().clone() for weight in self._weights]

    def forget(self) -> None:
        self._others = []

    def has_stepped(self) -> bool:
        return any(digest(a) != digest(b) for a, b in zip(self._weights, self._others, strict=False))

    def swap(self) -> None:
        """Exchange the weights' values with those that were remembered."""
        others = self._others
        self.remember()
        for weight, other in zip(self._weights, others, strict=True):
            weight.data.copy_(other)


class Steps:
    """A call of an optimizer is a step only if a gradient was computed since the last one.

    In a script that makes no optimizer, a step is any change of the weights after a gradient was computed.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.trained = Trained()
        self.holdings = Holdings(self._modules)
        self.called: set[int] = set()
        """The id of each module that the loop has called, with or without a gradient."""
        self.count = 0
        self.passes = Counter[int]()
        """The backward passes after each step."""
        self.is_shared = False
        """Whether the last step needed every rank's gradients."""
        self._depth = 0
        self._calls: list[_Call] = []
        self._skipped: list[Batch | None] = []
        self._losses: list[Any] = []
        self._random_state: dict[str, str] = {}
        self._entered: dict[Optimizer, Parts] = {}
        self._numbers: dict[Optimizer, int] = {}
        self._made: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """With the count of steps when each was made."""
        self._last_steps: dict[Optimizer, int] = {}
        self._step = Step(0, {})
        self._is_in_an_engine = self._has_optimizer = False
        self._by_hand: _ByHand | None = None

    def install(self) -> None:
        """For the rest of this process."""
        modules.register_module_forward_pre_hook(self._before_call)
        modules.register_module_forward_hook(self._after_call, with_kwargs=True, always_call=True)
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        _NEW_OPTIMIZER.around(self._notice_optimizer)
        for row in _NEW_MODULES:
            row.around(self._notice_module)
        for row in _GRADIENTS:
            row.around(self._notice_gradients)
        for row in _ZERO_GRAD:
            row.around(self._notice_clearing)
        _LOADING.around(self._notice_loading)
        _SCALER_UPDATE.around(self._forget_a_skipped_step)
        _ENGINE_STEP.around(functools.partial(self._step_as_one, "optimizer"))
        _WRAPPERS_STEP.around(self._step_the_wrapper)
        _REBUILD_BUCKETS.replace(lambda _: lambda reducer: False)

    @property
    def lacks_an_optimizer(self) -> bool:
        return bool(self._losses) and not self._has_optimizer

    def is_in_a_pass(self) -> bool:
        """Whether the loop is calling a module, or computing gradients."""
        return self._depth > 0 if is_in_the_loop() else torch._C._current_graph_task_id() != -1

    @_hook
    def notice_a_step_by_hand(self) -> None:
        """Call this before the script goes on to anything that may follow a step."""
        if self._by_hand is None or not is_in_the_loop():
            return
        with own_work():
            if not self._by_hand.has_stepped():
                return
            self._by_hand.swap()
        self._before_step(self._by_hand, (), {})
        with own_work():
            self._by_hand.swap()
            self._by_hand.forget()
        self._after_step(self._by_hand, (), {})

    @_hook
    def _expect_a_step_by_hand(self) -> None:
        modules = [call.module for call in self._calls if call.is_trained]
        weights = {id(each): each for module in modules for each in module.parameters() if each.requires_grad}
        if weights and not any(map(sharded_by, modules)):
            self._by_hand = self._by_hand or _ByHand(list(weights.values()))
            with own_work():
                self._by_hand.remember()

    def _notice_optimizer(self, construct: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        self._has_optimizer, self._by_hand = True, None
        self._made[optimizer] = self.count

    def _notice_module(self, construct: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        construct(module, *args, **kwargs)
        if not is_own_work():
            self._modules[id(module)] = module

    def _notice_gradients(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.count and threading.current_thread() is not threading.main_thread():
            self._listener.on_other_thread()
        if not is_in_the_loop() or any(loss.is_meta for loss in tensors_in(args[:1])):
            return compute(*args, **kwargs)
        self._note_loss(args[:1])
        gradients = compute(*args, **kwargs)
        if not self._has_optimizer:
            self._expect_a_step_by_hand()
        return gradients

    @_hook
    def _note_loss(self, loss: Any) -> None:
        self.passes[self.count] += 1
        self._listener.on_training()
        # Only now, since a loop may also clear its gradients in order to put others in their place.
        if any(call.is_cleared for call in self._calls):
            self._calls = [call for call in self._calls if not call.is_cleared]
            self._losses, self._random_state = [], {}
        with own_work():
            self._random_state = self._random_state or random_state(self.holdings.generators)
            self._losses.append(plain(list(tensors_in(loss))))

    def _notice_clearing(
        self, clear: Any, owner: Optimizer | nn.Module, /, *args: Any, **kwargs: Any
    ) -> None:
        self.notice_a_step_by_hand()
        if (calls := [call for call in self._calls if call.is_trained]) and not self._entered:
            own = _weights_of(owner) if isinstance(owner, Optimizer) else {*map(id, owner.parameters())}
            if all(
                id(each) in own for call in calls for each in call.module.parameters() if each.requires_grad
            ):
                for call in calls:
                    call.is_cleared = True
        clear(owner, *args, **kwargs)

    def _notice_loading(self, load: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Gradients of weights that are then replaced are no part of the step."""
        calls, own = [call for call in self._calls if call.is_trained], {*map(id, module.parameters())}
        if any(id(each) in own for call in calls for each in call.module.parameters()):
            for call in calls:
                call.is_cleared = True
        result = load(module, *args, **kwargs)
        self._listener.on_load(module)
        return result

    def _forget_a_skipped_step(self, update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._skipped += [call.batch for call in self._calls if call.is_trained][:1]
        self._calls = [call for call in self._calls if call.is_carried and not call.is_trained]
        self._losses, self._random_state = [], {}
        update(*args, **kwargs)

    def _step_the_wrapper(self, step: Callable[..., Any], wrapper: Any, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        self._step_as_one("base", step, wrapper)
        return loss

    def _step_as_one(
        self, inner: str, step: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """`inner` is the attribute that has the optimizer."""
        self._before_step(getattr(engine, inner), (), {})
        self._is_in_an_engine = True
        try:
            step(engine, *args, **kwargs)
        finally:
            self._is_in_an_engine = False
        self._after_step(getattr(engine, inner), (), {})

    @_hook
    def _before_call(self, module: nn.Module, args: Any) -> None:
        if not is_in_the_loop():
            return
        self._depth += 1
        if self._depth > 1:
            return
        self.notice_a_step_by_hand()
        self.called.add(id(module))
        # An image's transform is a module too, and is called as a batch is loaded, even for an evaluation.
        if is_model := next(module.parameters(), None) is not None:
            self._listener.on_call()
        if torch.is_grad_enabled():
            if is_model:
                self._listener.on_training()
            with own_work():
                if not (self.count or self._calls):
                    self.holdings.find_generators()
                is_new = all(call.module is not module or call.is_carried for call in self._calls)
                # Before the first step, an earlier call may only have sized lazy layers.
                buffers = _buffers_of(module) if is_new or not self.count else {}
                states = random_state(self.holdings.generators)
                self._calls.append(_Call(module, states, in_eval_mode(module), buffers))

    @_hook
    def _after_call(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if not is_in_the_loop():
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth and torch.is_grad_enabled() and self._calls and self._calls[-1].module is module:
            call, (*kwargs, output) = self._calls[-1], kwargs_and_output
            with own_work():
                call.batch = Batch.of([args, kwargs])
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None and not tensor.is_meta:  # As in a count of operations.
                    tensor.register_hook(lambda _: setattr(call, "is_trained", True))

    @_hook
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_gradients = bool(self._losses or any(args[1:]) or kwargs.get("closure"))
        # A call that only makes the optimizer's state would show its master weights, and no model.
        if self._is_in_an_engine or not (has_gradients or self.count):
            return
        with own_work():
            self.trained.find(optimizer, [call.module for call in self._calls if call.is_trained], self._made)
            number = self._number_of(optimizer)
            state, parameters = self.trained.state(), self.trained.parameters()
            weights = {name: tensor for name, tensor in state.tensors.items() if name in parameters}
            self._entered[optimizer] = {Part.WEIGHTS: fingerprints(weights)}
            prefix = f"#{number + 1} " if number else ""
            self._entered[optimizer] |= read_optimizer(optimizer, self.trained.tensors(), prefix)
        if has_gradients:
            self._listener.before_step(optimizer, state)

    @_hook
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_an_engine:
            return
        entered = self._entered.pop(optimizer, {})  # Empty after the inner call of a subclass's `step`.
        with own_work():
            if self._losses and entered:
                self._step = self._new_step(entered)
            elif not self.count:
                return
            parts = self._step.parts
            for part in entered.keys() - {Part.WEIGHTS}:
                parts[part] = entered[part] | parts[part]
            state = self.trained.state()
            parts[RESULT] = fingerprints(state.without(state.transient).tensors)
        self._listener.after_step(self._step, state)

    def _number_of(self, optimizer: Optimizer) -> int:
        """One that takes over another's weights, as for a new stage, is the only one that a restart uses."""
        if optimizer not in self._numbers:
            made, weights = self._made.get(optimizer, 0), _weights_of(optimizer)
            weights |= {self.trained.forerunners.get(each, each) for each in weights}
            idle = (other for other, step in self._last_steps.items() if step <= made)
            earlier = next((other for other in idle if weights & _weights_of(other)), None)
            self._numbers[optimizer] = self._numbers[earlier] if earlier else len({*self._numbers.values()})
        self._last_steps[optimizer] = self.count + 1
        return self._numbers[optimizer]

    def _new_step(self, entered: Parts) -> Step:
        calls = [call for call in self._calls if call.is_trained]
        models = {id(call.module): call.module for call in calls}.values()
        self.count += 1
        self.is_shared = any(
            isinstance(call.module, DistributedDataParallel) or sharded_by(call.module) for call in calls
        )
        before, now = (
            calls[0].random_state if calls else self._random_state,
            random_state(self.holdings.generators),
        )
        parts: Parts = {
            **entered,
            Part.DATA: {"batches": [call.batch for call in calls]},
            Part.RANDOM: before,
            BUFFERS: {name: buffer for call in reversed(calls) for name, buffer in call.buffers.items()},
            LAYERS: {name: rate for model in models for name, rate in rates_of_layers(model).items()},
            LOSS: {LOSS: self._losses},
            SKIPPED: {"batches": self._skipped},
        }
        self._calls = [call for call in self._calls if not (call.is_trained or call.is_carried)]
        for call in self._calls:
            call.is_carried = True
        self._skipped, self._losses, self._random_state = [], [], {}
        modes = frozenset(name for call in calls for name in call.in_eval_mode)
        drawn = frozenset(name for name in before if now.get(name) != before[name])
        return Step(self.count, parts, modes, drawn, self.trained.trainable())


def is_in_the_loop() -> bool:
    """Gradient checkpointing calls modules in the backward pass too, and so may a loader's workers."""
    is_main = threading.current_thread() is threading.main_thread() and get_worker_info() is None
    return is_main and torch._C._current_graph_task_id() == -1


def _weights_of(optimizer: Optimizer) -> set[int]:
    return {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}


def _buffers_of(module: nn.Module) -> dict[str, Fingerprint]:
    return {
        clean_name(name): Fingerprint.of(buffer)
        for name, buffer in unwrap(module).named_buffers()
        if type(buffer) is Tensor and buffer.numel() < _SMALL_BUFFER
    }
