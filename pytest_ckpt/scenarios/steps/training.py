"""A short training run that records the state from which each step starts."""

import hashlib
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.recording.events import NotFinite, Step
from pytest_ckpt.recording.outputs import call, leaves
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.state import lazily, read_module, store
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.state.wrappers import clean_name, unwrap


@dataclass
class Run:
    """Implements `Training`. Without `inputs`, the loss is made from the parameters alone.

    Unless `in_step`, the ranks' generators differ between two steps, where the save is. They meet again for
    the forward pass, or buffers such as running means would differ by rank, which no checkpoint holds.
    """

    subject: Subject
    inputs: Any
    resuming: bool
    in_step: bool
    before_step: Callable[[nn.Module, int], None]
    steps: int = 5
    save_at: int = 2

    def loss(self, model: nn.Module, step: int, optimizer: Any, scheduler: Any) -> Tensor:
        self.before_step(model, step)
        ctx, rank = self.subject.ctx, self.subject.rank
        parts = _parts(self.subject, model, optimizer, scheduler)
        rank.stage("train")
        trained = (local(each) for each in model.parameters() if each.requires_grad)
        if step == self.save_at and any(each.isnan().any() for each in trained):
            rank.emit(
                NotFinite("training made some weights NaN before the save, so comparing them proves little")
            )
        lead = 0 if self.in_step else ctx.rank
        if step:
            torch.rand(ctx.world_size - lead)
        if self.inputs is None:
            tensors: list[Tensor] = list(model.parameters())
        else:
            tensors = [tensor for _, tensor in leaves(call(model, self.inputs, ctx.device))]
        loss = torch.zeros((), device=ctx.device)
        for tensor in tensors:
            if tensor.requires_grad and tensor.numel():
                # Random targets stand for shuffled data: every run then depends on torch's generator.
                target = torch.randn(tensor.shape).to(ctx.device) + ctx.rank
                loss = loss + (tensor.float().nan_to_num(0, 0, 0).clamp(-10, 10) - target).square().mean()
        rank.emit(Step(step, parts | {"loss": {"loss": digest(loss)}}))
        torch.rand(lead)
        return loss


def _parts(subject: Subject, model: nn.Module, optimizer: Any, scheduler: Any) -> dict[str, dict[str, Any]]:
    """This rank's share is enough, as both runs shard alike."""
    state = read_module(model)
    names = {id(parameter): clean_name(name) for name, parameter in unwrap(model).named_parameters()}
    moments: dict[str, Any] = {}
    for index, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        moments.update(settings_in(f"param_groups[{index}]", settings))
        for parameter in (each for each in group["params"] if local(each).numel()):
            for key, value in optimizer.state.get(parameter, {}).items():
                is_number = not isinstance(value, Tensor) or value.dim() == 0
                moments[f"{names.get(id(parameter))}.{key}"] = (
                    float(value) if is_number else store(lazily({"": value}), subject.values)[""]
                )
    generators = {"torch": digest(torch.get_rng_state()), "python": _hash(random.getstate())}
    generators["numpy"] = _hash([np.asarray(part).tolist() for part in np.random.get_state()])
    if subject.ctx.device.type == "cuda":
        generators["cuda"] = digest(torch.cuda.get_rng_state())
    return {
        "weights": state.without(state.transient).digests(),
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
