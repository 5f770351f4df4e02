"""The probe of the faults that a parameter without a gradient brings on."""

import copy

import torch
from torch import nn

from pytest_ckpt.recording.outputs import call, leaves
from pytest_ckpt.zoo.inputs import infer_inputs


def unused_parameters(model: nn.Module) -> list[str]:
    """The trainable parameters that no output depends on."""
    with torch.random.fork_rng(devices=[]):
        model = copy.deepcopy(model).train()
        outputs = dict(leaves(call(model, infer_inputs(model), torch.device("cpu")))).values()
        torch.stack([each.float().sum() for each in outputs if each.requires_grad]).sum().backward()
    return [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]
