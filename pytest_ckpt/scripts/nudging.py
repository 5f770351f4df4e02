"""Give a gradient to a training that has none, as when a tiny model never earns a reward.

Without one the weights would stay as they began, and a save of the untrained model would pass.
"""

from collections.abc import Callable

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.state.tensors import local

_SIZE = 0.01


def nudge_gradients(note: Callable[[str], None]) -> None:
    """For the rest of this process. The same numbers are added in every step, so no state is needed."""

    def nudge(optimizer: Optimizer, *_: object) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        with own_work(), torch.no_grad():
            for number, weight in enumerate(weights):
                if weight.grad is not None and not weight.grad.is_sparse:
                    gradient, generator = local(weight.grad), torch.Generator().manual_seed(number)
                    gradient.add_(torch.randn(gradient.shape, generator=generator).to(gradient), alpha=_SIZE)
        note("the loss changed no weight, so fixed numbers were added to its gradients")

    register_optimizer_step_pre_hook(nudge)
