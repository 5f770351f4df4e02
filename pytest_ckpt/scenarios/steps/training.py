"""A short training run that records the state from which each step starts."""

import hashlib
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.checks.outputs import call, leaves
from pytest_ckpt.compat.torch_fsdp import clean_name
from pytest_ckpt.core.route import Context
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.tensors import digest, digests, local, transient_names
from pytest_ckpt.topologies.wrapped import settle, unwrap

# The parts of the state, in the order in which one's difference brings on the next's.
PARTS = ("weights", "optimizer", "scheduler", "random state", "loss")
State = dict[str, dict[str, Any]]


@dataclass
class Run:
    """Implements `Training`. Without `inputs`, the loss is made from the parameters alone.

    Unless `in_step`, the ranks' generators differ between two steps, where the save is. They meet again for
    the forward pass, or buffers such as running means would differ by rank, which no checkpoint holds.
    """

    inputs: Any
    device: torch.device
    rank: int
    world_size: int
    resuming: bool
    in_step: bool
    steps: int = 5
    save_at: int = 2
    states: dict[int, State] = field(default_factory=dict)
    model: nn.Module | None = None
    saves_nan: bool = False

    def loss(self, model: nn.Module, step: int, optimizer: Any, scheduler: Any) -> Tensor:
        self.model = model
        state = self.states[step] = training_state(model, optimizer, scheduler, self.device)
        if step == self.save_at:
            self.saves_nan = any(
                local(each).isnan().any() for each in model.parameters() if each.requires_grad
            )
        lead = 0 if self.in_step else self.rank
        if step:
            torch.rand(self.world_size - lead)
        if self.inputs is None:
            tensors: list[Tensor] = list(model.parameters())
        else:
            tensors = [tensor for _, tensor in leaves(call(model, self.inputs, self.device))]
        loss = torch.zeros((), device=self.device)
        for tensor in tensors:
            if tensor.requires_grad and tensor.numel():
                # Random targets stand for shuffled data: every run then depends on torch's generator.
                target = torch.randn(tensor.shape).to(self.device) + self.rank
                loss = loss + (tensor.float().nan_to_num(0, 0, 0).clamp(-10, 10) - target).square().mean()
        state["loss"] = {"loss": digest(loss)}
        torch.rand(lead)
        return loss


def training_state(model: nn.Module, optimizer: Any, scheduler: Any, device: torch.device) -> State:
    """This rank's part of it. Comparing shards is enough, as both runs shard alike."""
    inner = unwrap(settle(model))
    transient = transient_names(inner)
    names = {id(parameter): clean_name(name) for name, parameter in inner.named_parameters()}
    moments: dict[str, Any] = {}
    for index, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        moments.update(settings_in(f"param_groups[{index}]", settings))
        for parameter in (each for each in group["params"] if local(each).numel()):
            for key, value in optimizer.state.get(parameter, {}).items():
                is_number = not isinstance(value, Tensor) or value.dim() == 0
                moments[f"{names.get(id(parameter))}.{key}"] = float(value) if is_number else digest(value)
    generators = {"torch": digest(torch.get_rng_state()), "python": _hash(random.getstate())}
    generators["numpy"] = _hash([np.asarray(part).tolist() for part in np.random.get_state()])
    if device.type == "cuda":
        generators["cuda"] = digest(torch.cuda.get_rng_state())
    return {
        "weights": {
            clean_name(name): value for name, value in digests(inner).items() if name not in transient
        },
        "optimizer": moments,
        "scheduler": {"last_epoch": scheduler.last_epoch, "last_lr": list(scheduler.get_last_lr())},
        "random state": generators,
    }


def _hash(value: object) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def new_optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01, eps=1e-4)  # The default eps is zero in float16.
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def train(model: nn.Module, ctx: Context, run: Run, after_step: Callable[[int], None]) -> None:
    model.train()
    for step in range(run.save_at if run.resuming else 0, run.steps):
        run.loss(model, step, ctx.optimizer, ctx.scheduler).backward()
        for parameter in ctx.optimizer.param_groups[0]["params"]:
            # DCP cannot load an optimizer in which only some parameters have state.
            if parameter.grad is None and local(parameter).numel():
                parameter.grad = torch.zeros_like(parameter)
        ctx.optimizer.step()
        ctx.scheduler.step()
        ctx.optimizer.zero_grad()
        after_step(step + 1)
