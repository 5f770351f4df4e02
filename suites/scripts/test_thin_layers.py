"""Layers that are too wide for a CPU take only some of their inputs, unless that would change the verdict."""

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import passed

THINNED = "wide layers were thinned to some of their inputs, as whole ones are slow on a CPU"
WIDE = """
import os, torch
from torch import nn

torch.manual_seed(0)
model, step, shape = nn.Linear(3072, 3072).cuda(), 0, (4096, 3072)
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
for step in range(step + 1, 4):
    batch = torch.full(shape, 1 / step).cuda()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.pt")
"""
LAYER = "nn.Linear(3072, 3072).cuda(), 0, (4096, 3072)"


def test_a_sound_restart_passes_with_thin_layers(play):
    assert THINNED in passed(play(WIDE, "python train.py", "resume", resume="auto")).notes


@pytest.mark.slow
def test_a_lost_weight_is_found_though_no_output_depends_on_it(play):
    edits = {'    step = state["step"]': '    step, model.weight.data[5, 1] = state["step"], 0'}
    result = play(WIDE, "python train.py", "resume", edits=edits, resume="auto")
    assert (result.restored["weights"], THINNED in result.notes) == ("lost", True), describe(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Conv1d(960, 512, 7, stride=2)", (2, 960, 12000)),
        ("Conv2d(960, 512, 3)", (2, 960, 66, 66)),
        ("ConvTranspose2d(960, 512, 3, stride=2)", (2, 960, 66, 66)),
    ],
)
def test_a_thin_convolution_gets_its_true_gradients(play, layer, shape):
    """The loss is quadratic in the weight and in the batch, so it says what each gradient adds up to."""
    check = """loss.backward()
    for each in (batch, model.weight):
        assert torch.isclose((each * each.grad).sum(), 2 * loss, rtol=0.01)"""
    edits = {LAYER: f"nn.{layer[:-1]}, bias=False).cuda(), 0, {shape}", "loss.backward()": check}
    edits |= {"step).cuda()": "step).cuda().requires_grad_()", "0.1, 0.9": "1e-4"}
    assert THINNED in passed(play(WIDE, "python train.py", edits=edits)).notes


@pytest.mark.slow
def test_a_recomputed_and_sharded_layer_in_half_precision_is_thinned(play):
    edits = {
        "torch.manual_seed(0)": "from torch.distributed.fsdp import fully_shard\n"
        "from torch.utils.checkpoint import checkpoint\n"
        "torch.distributed.init_process_group()\n"
        "torch.cuda.set_device(torch.distributed.get_rank())\ntorch.manual_seed(0)",
        "optimizer = ": "fully_shard(model)\noptimizer = ",
        "    loss = model(batch)": "    with torch.autocast('cuda', torch.bfloat16):\n"
        "        loss = checkpoint(model, batch, use_reentrant=False)",
        "torch.save({": "torch.distributed.checkpoint.save({",
        'step}, "last.pt")': 'step}, checkpoint_id="last")',
        "import os, torch": "import os, torch.distributed.checkpoint",
    }
    assert THINNED in passed(play(WIDE, "torchrun --nproc_per_node 2 train.py", edits=edits)).notes


@pytest.mark.slow
def test_a_product_of_the_scripts_own_stays_exact(play):
    edits = {"    loss =": "    assert (batch[:1] @ batch[:1].T * step**2).round() == 3072\n    loss ="}
    assert THINNED in passed(play(WIDE, "python train.py", edits=edits)).notes


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits",
    [
        pytest.param({"(4096, 3072)": "(256, 3072)"}, id="light enough"),
        pytest.param(
            {"    loss =": "    assert model(torch.eye(3072)[1:2].cuda()).ne(model.bias).any()\n    loss ="},
            id="an input that is needed",
        ),
    ],
)
def test_layers_stay_whole(play, edits):
    assert THINNED not in passed(play(WIDE, "python train.py", edits=edits)).notes
