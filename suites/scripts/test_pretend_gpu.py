"""The faults of a GPU job are found without a GPU, and a real one is the reference."""

import importlib.util
from pathlib import Path

import pytest
import torch

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.gpu import memory_does_not_grow
from pytest_ckpt.core.events import Launch, RankLog, Stage
from pytest_ckpt.core.result import Caution
from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts.events import HOST, Footprint, Peak
from suites.subjects import codes, passed

FACTS, FP16, FSDP = (
    (Path(__file__).parent / "loops" / f"{name}.py").read_text() for name in ("cuda_facts", "fp16", "fsdp")
)
ALONE, ON_TWO = "python train.py {out}", "torchrun --nproc_per_node 2 train.py {out}"
LOAD = 'torch.load(path, map_location="cpu")'
TO_THE_HOST = "state['model'] = {name: x.to('cpu', non_blocking=True) for name, x in weights.items()}"
# By mistake: its edits of the fp16 loop, its finding, and words of that finding.
MISTAKES = {
    "the scaler is not loaded": (
        {'    scaler.load_state_dict(saved["scaler"])\n': ""},
        "resume-diverged",
        "loss scale",
    ),
    "the GPU's random state is not loaded": (
        {'    torch.cuda.set_rng_state(saved["cuda"].cpu())\n': ""},
        "resume-diverged",
        "random state",
    ),
    "a random state is loaded onto the GPU": (
        {LOAD: "torch.load(path, map_location=device)", '["cpu"].cpu()': '["cpu"]'},
        "load-raised",
        "ByteTensor",
    ),
    "the optimizer is loaded before the model moves": (
        {"net.to(device)\n": "", 'if "RANK" in': 'net.to(device)\nif "RANK" in'},
        "load-raised",
        "on the same device",
    ),
    "the weights are in float16": (
        {"net.to(device)": "net.to(device, torch.float16)"},
        "raised",
        "in float32",
    ),
}

pretends = pytest.mark.skipif(torch.cuda.is_available(), reason="scripts run on the real GPU")


def growth(result):
    return [caution.message for caution in passed(result).cautions if caution.code == "memory-grew"]


@pytest.mark.parametrize("command", [ALONE, ON_TWO], ids=["alone", "on two"])
def test_the_facts_of_cuda_hold(play, command):
    passed(play(FACTS, command))


@pytest.mark.parametrize("command", [ALONE, ON_TWO], ids=["alone", "on two"])
def test_the_sound_loop_passes_without_a_caution(play, command):
    assert growth(play(FP16, command, "resume", resume="auto")) == []


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_fault_that_needs_a_gpu_is_found(play, mistake):
    edits, code, words = MISTAKES[mistake]
    result = play(FP16, ALONE, "resume", resume="auto", edits=edits)
    assert codes(result) == [code], describe(result)
    assert words in describe(result)


@pytest.mark.parametrize(
    ("batch", "data"), [("step - 1", "restored"), ("(step - 1) * (step != 4 or not start)", "lost")]
)
def test_the_order_of_batches_is_compared_past_a_lost_loss_scale(play, batch, data):
    edits = MISTAKES["the scaler is not loaded"][0] | {"batches[step - 1,": f"batches[{batch},"}
    result = play(FP16, ALONE, "resume", resume="auto", edits=edits)
    assert (result.restored["loss scale"], result.restored["data"]) == ("lost", data), describe(result)


@pretends
@pytest.mark.parametrize(("then", "found"), [("", ["save-unfinished"]), ("; torch.cuda.synchronize()", [])])
def test_a_copy_to_the_host_is_saved_only_after_a_synchronize(play, then, found):
    result = play(FP16, edits={"torch.save(": f"{TO_THE_HOST}{then}; torch.save("})
    assert codes(result) == found, describe(result)


@pretends
@pytest.mark.parametrize(
    ("command", "edits", "words"),
    [
        (ON_TWO, {LOAD: "torch.load(path)"}, "onto GPU 0, at train.py:22"),
        (ALONE, {"    del saved\n": ""}, "on the host while it trains, at train.py:22"),
        (
            ALONE,
            {"    del saved\n": "", LOAD: "torch.load(path)"},
            "on GPU 0 while it trains, at train.py:22",
        ),
        (
            ALONE,
            {LOAD: "torch.load(path); again = torch.load(path)", "del saved": "del saved, again"},
            "the restart needs 3.0 copies of its rank's weights more",
        ),
    ],
    ids=["no map_location", "kept on the host", "kept on the GPU", "loaded twice"],
)
def test_a_restart_that_needs_more_memory_is_a_caution(play, command, edits, words):
    (message,) = growth(play(FP16, command, "resume", resume="auto", edits=edits))
    assert words in message


@pretends
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kept", "cautions"),
    [
        ("torch.zeros(1 << 20)", 0),
        ("[torch.zeros(32, device=device) for _ in range(500)]", 0),
        ("nn.utils.parameters_to_vector(net.parameters())", 1),
    ],
    ids=["one buffer", "a buffer of many tensors", "flat weights"],
)
def test_of_what_a_restart_keeps_only_weights_are_a_caution(play, kept, cautions):
    edits = {"    del saved\n": "    del saved\n    kept = torch.load(path + '.kept')\n"}
    edits["torch.save(state"] = f"torch.save({kept}, path + '.kept'); torch.save(state"
    assert len(growth(play(FP16, ALONE, "resume", resume="auto", edits=edits))) == cautions


@pretends
@pytest.mark.slow
def test_a_corpus_from_a_cache_is_no_checkpoint(play):
    edits = {LOAD: "torch.load(path); corpus = torch.load(path + '.ids').to(device)"}
    edits["torch.save(state"] = "torch.save(torch.arange(1 << 20), path + '.ids'); torch.save(state"
    assert growth(play(FP16, ALONE, "resume", resume="auto", edits=edits)) == []


@pretends
@pytest.mark.parametrize(("offloads", "cautions"), [(False, 1), (True, 0)])
def test_a_save_that_gathers_on_the_gpu_is_a_caution(play, offloads, cautions):
    edits = {"full_state_dict=True": f"full_state_dict=True, cpu_offload={offloads}"}
    assert len(growth(play(FSDP, ON_TWO, edits=edits))) == cautions


KEPT_COPIES = "copies = [weight.clone() for weight in [*net.parameters()] * 2]"
COPIES = f"{KEPT_COPIES}; del copies"


@pretends
@pytest.mark.parametrize(
    ("ending", "cautions"),
    [
        (f"{COPIES}; torch.save(net.state_dict(), path + '.final')", 1),
        (f"torch.save(net.state_dict(), path + '.final'); {COPIES}", 0),
        (f"{KEPT_COPIES}; torch.save(net.state_dict(), path + '.final')", 0),
        (f"{KEPT_COPIES}; torch.save([each.cpu() for each in copies], path + '.final')", 1),
    ],
    ids=["before the save", "after it", "kept for another use", "kept and written"],
)
def test_a_save_is_blamed_only_for_its_own_memory(play, ending, cautions):
    assert len(growth(play(f"{FP16}\n{ending}"))) == cautions


@pretends
def test_a_command_that_hides_the_gpus_sees_none(play):
    source = FP16.replace("path, rank =", "assert not torch.cuda.is_available()\npath, rank =")
    edits = {"torch.accelerator.current_accelerator().type": "'cpu'", "torch.cuda.set_device(device)\n": ""}
    edits |= {', "cuda": torch.cuda.get_rng_state()': ""}
    result = passed(play(source, f"CUDA_VISIBLE_DEVICES= {ALONE}", edits=edits))
    assert [row.status for row in result.card if row.topic == "device"] == ["CPU"]


@pretends
@pytest.mark.slow
def test_an_extension_for_cuda_is_named_as_the_obstacle(play):
    build = "from torch.utils.cpp_extension import load_inline\nload_inline('op', '', '#error no kernel')"
    (found,) = play(f"{build}\n{FP16}").findings
    assert (found.code, "CUDA_VISIBLE_DEVICES=" in found.fix) == ("unverified", True), found


@pytest.mark.slow
def test_ranks_that_have_drifted_apart_are_named(play):
    edits = {"    scaler.update()\n": "    scaler.update()\n    net[0].bias.data += rank\n"}
    result = play(FP16, ON_TWO, "resume", resume="auto", edits=edits)
    assert "rank 1 had other weights than rank 0's" in " ".join(describe(result).split())


@pytest.mark.slow
def test_optimizers_that_have_drifted_apart_are_named(play):
    drift = "    optimizer.state[net[0].bias]['exp_avg'] += rank\n"
    edits = {"    scaler.update()\n": f"    scaler.update()\n    if optimizer.state:\n    {drift}"}
    result = play(FP16, ON_TWO, "resume", resume="auto", edits=edits)
    assert "rank 1 had other state in the optimizer than rank 0's" in " ".join(describe(result).split())


TRAINING = Footprint(place=0, weights=100, tensors=10, sizes={0: 400})


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("whole", "restart", "is_caution"),
    [
        ([TRAINING, Peak(0, 500, 10, "", is_save=True)], [TRAINING], True),
        # In a tiny model one gathered tensor can be as large as all the others.
        ([TRAINING, Peak(0, 600, 2, "", is_save=True)], [TRAINING], False),
        # The copy takes the place of the gradients.
        ([TRAINING, Peak(0, 400, 10, "", is_save=True)], [TRAINING], False),
        ([TRAINING], [Peak(0, 500, 10, ""), TRAINING], True),
        # A new run needs as much, to shard its model.
        ([Peak(0, 500, 10, ""), TRAINING], [Peak(0, 500, 10, ""), TRAINING], False),
        ([TRAINING], [Footprint(0, 100, 10, {0: 400, HOST: 100}, {HOST: (100, 10, "")})], True),
        # A replay buffer is a few large tensors.
        ([TRAINING], [Footprint(0, 100, 10, {0: 400, HOST: 100}, {HOST: (100, 1, "")})], False),
        # An average of the weights, which the whole run holds too.
        ([Footprint(0, 100, 10, {0: 500})], [Footprint(0, 100, 10, {0: 500}, {0: (100, 10, "")})], False),
    ],
)
def test_only_a_whole_copy_more_than_training_holds_is_growth(whole, restart, is_caution):
    launches = [Launch([RankLog(0, events)]) for events in (whole, [Stage("load"), *restart])]
    remarks = memory_does_not_grow(Record(launches=launches[:1], experiments=launches[1:]))
    assert any(isinstance(remark, Caution) for remark in remarks) == is_caution


@pytest.mark.parametrize(
    ("source", "command", "edits"),
    [
        pytest.param(FACTS, ALONE, {}, marks=pytest.mark.cuda(1), id="facts"),
        pytest.param(FACTS, ON_TWO, {}, marks=pytest.mark.cuda(2), id="facts of NCCL"),
        pytest.param(FP16, ALONE, {}, marks=pytest.mark.cuda(1), id="sound"),
        pytest.param(FP16, ON_TWO, {}, marks=pytest.mark.cuda(2), id="sound on two"),
        *(
            pytest.param(FP16, ALONE, edits, marks=pytest.mark.cuda(1), id=mistake)
            for mistake, (edits, _, _) in MISTAKES.items()
        ),
    ],
)
def test_a_real_gpu_gives_the_same_findings(run, pytester, source, command, edits):
    """The facts include the memory in use, to a tenth of a copy of the weights."""
    options = (
        ["--ckpt-scenario=roundtrip"] if source is FACTS else ["--ckpt-scenario=resume", "--ckpt-resume=auto"]
    )
    for old, new in edits.items():
        source = source.replace(old, new)
    pytester.makepyfile(train=source)
    verdicts = []
    for device in ("cpu", "cuda"):
        (result,) = run(f"--ckpt-script={command}", f"--ckpt-device={device}", *options).results
        assert result["device"] == device
        verdicts.append(
            (result["outcome"], [(found["code"], found["names"]) for found in result["findings"]])
        )
    assert verdicts[0] == verdicts[1]
    assert verdicts[0][0] == ("failed" if edits else "passed")


FLEX = """
import sys, torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
model = torch.nn.Linear(16, 16).cuda()
optimizer = torch.optim.AdamW(model.parameters())
documents = torch.zeros(128, device="cuda")
mask = create_block_mask(lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), 1, None, 128, 128)
x = model(torch.randn(1, 2, 128, 16, device="cuda"))
output = torch.compile(flex_attention)(x, x[:, :1], x[:, :1], block_mask=mask, enable_gqa=True)
shared = x[:, :1].expand_as(x)
expected = torch.nn.functional.scaled_dot_product_attention(x, shared, shared, is_causal=True)
torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)
output.sum().backward()
optimizer.step()
torch.save(model.state_dict(), sys.argv[1] + "/model.pt")
"""


@pytest.mark.parametrize("scores", ["None", "lambda score, b, h, q, k: score + h"])
def test_flex_attention_trains(play, scores):
    passed(play(FLEX, edits={"block_mask=mask": f"{scores}, mask"}))


@pytest.mark.parametrize("gpus", [None, pytest.param([0, 1], marks=pretends)])
def test_a_gradient_passes_from_one_data_parallel_module_to_another(play, gpus):
    source = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.DataParallel(torch.nn.Linear(4, 4)) for _ in range(2))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(2, 4)).sum().backward()
assert model[0].module.weight.grad.any()
optimizer.step()
torch.save(model.state_dict(), sys.argv[1] + "/model.pt")
"""
    passed(play(source, edits={"Linear(4, 4))": f"Linear(4, 4), {gpus})"}))


TRITON = """
import sys, torch, triton, triton.language as tl
from triton.language.extra.libdevice import pow

@triton.jit
def raised(x, power):
    return pow(x, power.to(x.dtype))

@triton.autotune([triton.Config({"WIDTH": 8}), triton.Config({"WIDTH": 16})], key=[])
@triton.jit
def norms(rows, out, stride, power, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(out + row, tl.sum(raised(tl.load(rows + row * stride + columns, columns < 4, 0), power)))

model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for dtype in (torch.float32, torch.bfloat16):
    rows = torch.arange(15, device="cuda").view(3, 5).to(dtype)[:, 1:]
    out = rows.new_empty(3)
    norms[lambda _: (3,)](rows, out, 5, 2.0)
    assert out.is_cuda and out.equal(rows.float().square().sum(1).to(dtype))
model(rows.float()).sum().backward()
optimizer.step()
torch.save(model.state_dict(), sys.argv[1] + "/model.pt")
"""
has_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pretends
@has_triton
def test_a_triton_kernel_is_interpreted(play):
    assert "Triton's kernels were run by its interpreter" in passed(play(TRITON)).notes


@pretends
@has_triton
def test_a_triton_kernel_that_would_take_long_is_a_skip(play):
    result = play(TRITON, edits={"(3,)": "(5000,)"})
    assert result.outcome == "skipped"
    assert "norms (its grid has over 4,096 programs)" in result.reason
