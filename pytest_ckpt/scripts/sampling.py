"""Cut short the sampling of a diffusion or flow model, which may call it a thousand times for one picture.

The sampler's loop runs whole, and draws all of its random numbers. Only the model's answer is used again.
Each trajectory is judged by itself, so a restart cuts it as the reference did.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.training import tensors_in
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.steps import is_in_the_loop
from pytest_ckpt.state.tensors import is_dense

_CALL = patch("torch.nn:Module._call_impl", "No hook can answer in a module's place.")
_COMPUTED, _MOST_AT_ONE_TIME = 4, 10


@dataclass
class _Trajectory:
    """Calls of one module on inputs of one shape, at `times` that only rise or only fall."""

    key: object = None
    times: list[float] = field(default_factory=list)
    answer: Any = None

    def takes(self, key: object, time: float) -> bool:
        """A solver may ask twice at one time, and a corrector more often."""
        recent = [*self.times[-_MOST_AT_ONE_TIME:], time]
        is_stuck = recent.count(time) > _MOST_AT_ONE_TIME
        return key == self.key and not is_stuck and recent in (sorted(recent), sorted(recent, reverse=True))

    @property
    def is_evident(self) -> bool:
        return len(self.times) >= _COMPUTED and len({*self.times}) > 2


class Sampling:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._trajectory, self._is_inside = note, _Trajectory(), False

    def install(self) -> None:
        """For the rest of this process."""
        _CALL.around(self._call)

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or not is_in_the_loop() or torch.compiler.is_compiling():
            return call(module, *args, **kwargs)
        state, time = _state_and_time([*args, *kwargs.values()])
        key = id(module), state is not None and state.shape
        if time is None or not self._trajectory.takes(key, time):
            self._trajectory = _Trajectory(key)
        trajectory = self._trajectory
        trajectory.times += [] if time is None else [time]
        if trajectory.answer is not None:
            self._note("in sampling, the model gave one answer for all but its first calls, as a CPU is slow")
            return copy.deepcopy(trajectory.answer)
        self._is_inside = True
        try:
            answer = call(module, *args, **kwargs)
        finally:
            self._is_inside = False
        if trajectory.is_evident and state is not None and _is_like(answer, state):
            trajectory.answer = copy.deepcopy(answer)
        return answer


def _state_and_time(arguments: list[Any]) -> tuple[Tensor | None, float | None]:
    """Of a call such as `model(x, t)` that computes no gradient, and has one time for all of its samples."""
    if torch.is_grad_enabled() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return None, None
    with own_work():
        tensors = [each for each in arguments if type(each) is Tensor and is_dense(each) and not each.is_meta]
        state = next((each for each in tensors if each.dim() > 1), None)
        if state is None:
            return None, None
        times = next(({*each.reshape(-1).tolist()} for each in tensors if each.dim() < 2), None)
    times = times or {*[each for each in arguments if type(each) in (int, float)][:1]}
    return state, times.pop().real if len(times) == 1 else None


def _is_like(answer: Any, state: Tensor) -> bool:
    """It may have twice the channels, the others for a variance."""
    batch, channels, *rest = state.shape
    shapes = [[batch, channels, *rest], [batch, 2 * channels, *rest]]
    return any(is_dense(first) and [*first.shape] in shapes for first in islice(tensors_in(answer), 1))
