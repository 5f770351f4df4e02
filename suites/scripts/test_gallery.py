"""Mistakes in plain loops. Each is an edit of a sound loop, which is its twin."""

from pathlib import Path

import pytest

from pytest_ckpt.reports.text import describe

LOOPS = {
    "single": ("python train.py {out}", "auto"),
    "gan": ("python train.py {out}", "auto"),
    "prompt": ("python train.py {out}", "auto"),
    "ddp": ("torchrun --nproc_per_node 8 train.py --out {out}", "--resume {checkpoint}"),
    "fsdp": ("torchrun --standalone --nproc-per-node=gpu train.py {out}", "auto"),
}
ATOMIC_SAVE = """    torch.save(state, out / "unfinished")
    os.replace(out / "unfinished", out / f"step-{step}.pt")
"""
IN_THE_BACKGROUND = """    import threading
    threading.Thread(target=torch.save, args=({}, out / f"copy-{{step}}.pt")).start()
"""
EXPORT = 'torch.save(model.state_dict(), out / "final.pt")'
GATHER = (
    "whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))\nif rank == 0:\n"
)


@pytest.fixture
def loop(play):
    def loop(name, scenario, edits=None):
        source = (Path(__file__).parent / "loops" / f"{name}.py").read_text()
        return play(source, LOOPS[name][0], scenario, edits=edits, resume=LOOPS[name][1])

    return loop


@pytest.mark.parametrize("scenario", ["roundtrip", "resume", "interrupt"])
@pytest.mark.parametrize(
    ("name", "topology"),
    [("single", "single"), ("gan", "single"), ("prompt", "single"), ("ddp", "ddp"), ("fsdp", "fsdp2")],
)
@pytest.mark.sampled
def test_a_sound_loop_passes(loop, name, topology, scenario):
    result = loop(name, scenario)
    assert (result.outcome, result.topology) == ("passed", topology), describe(result)
    ran = {"roundtrip": "tensors", "resume": "training", "interrupt": "interruption"}[scenario]
    assert result.checks[ran] == "passed"


LOST = {
    "optimizer": (
        "single",
        {'    optimizer.load_state_dict(state["optimizer"])\n': ""},
        "optimizer",
        4,
        "no state",
    ),
    "scheduler": (
        "single",
        {'    scheduler.load_state_dict(state["scheduler"])\n': ""},
        "learning rate",
        4,
        "schedule",
    ),
    "dropout": (
        "single",
        {'    torch.set_rng_state(state["torch"])\n': ""},
        "random state",
        4,
        "random state",
    ),
    "python's generator": (
        "single",
        {'    random.setstate(state["python"])\n': ""},
        "random state",
        4,
        "random",
    ),
    "position": ("single", {"index < 2 * done or ": ""}, "data", 4, "the batch that step 1 had"),
    "weights": (
        "single",
        {'    model.load_state_dict(state["model"])\n': ""},
        "weights",
        4,
        "did not get the weights",
    ),
    "half the bits": (
        "single",
        {'"model": model.state_dict()': '"model": copy.deepcopy(model).bfloat16().state_dict()'},
        "weights",
        4,
        "did not get the weights",
    ),
    "buffers": (
        "single",
        {
            'model.load_state_dict(state["model"])': (
                'model.load_state_dict({k: v for k, v in state["model"].items() if "running" not in k}, '
                "strict=False)"
            )
        },
        "weights",
        4,
        "Buffers",
    ),
    "eval mode after the load": (
        "single",
        {'    step = state["step"]\n': '    step = state["step"]\n    model.eval()\n'},
        "weights",
        4,
        "resumed run trains with the model in eval mode",
    ),
    "eval mode after the save": (
        "single",
        {"def save():\n": "def save():\n    model[2].eval()\n"},
        "weights",
        4,
        "uninterrupted run trains with the submodule 2 in eval mode",
    ),
    "average": ("single", {'    ema.load_state_dict(state["ema"])\n': ""}, "average", 4, "EMA"),
    "the second optimizer": ("gan", {', "for_generator": for_generator': ""}, "optimizer", 6, "no state"),
    "accumulated gradients": (
        "single",
        {
            "        if index % 2 == 0:\n": "        if (step, index) == (3, 6):\n            save()\n"
            "        if index % 2 == 0:\n",
            "if step % 3 == 0": "if False",
            "index < 2 * done or ": "index < 2 * done + (resumed and step == 3) or ",
            "if checkpoints():": "if resumed := bool(checkpoints()):",
        },
        "data",
        4,
        "accumulated before the save",
    ),
    "one random state for all ranks": (
        "ddp",
        {'args.resume / f"random-{rank}.pt"': 'args.resume / "random-0.pt"'},
        "random state",
        4,
        "random",
    ),
    "a random state that one rank saves": (
        "ddp",
        {
            'args.resume / f"random-{rank}.pt"': 'args.resume / "random-0.pt"',
            "torch.save(torch.cuda.get_rng": "rank or torch.save(torch.cuda.get_rng",
        },
        "random state",
        4,
        "the restart gives rank 0's to rank 1",
    ),
    "a random state that one rank saves and loads": (
        "ddp",
        {
            "torch.cuda.set_rng": "rank or torch.cuda.set_rng",
            "torch.save(torch.cuda.get_rng": "rank or torch.save(torch.cuda.get_rng",
        },
        "random state",
        4,
        "the save writes no file on rank 1",
    ),
    "epoch": (
        "ddp",
        {
            "sampler.set_epoch(epoch)": (
                "sampler.set_epoch(epoch - state['step'] // 4 if args.resume else epoch)"
            )
        },
        "data",
        7,
        "place in the data",
    ),
    "sharded optimizer": (
        "fsdp",
        {'dcp.load({"model": weights, "optimizer": moments}': 'dcp.load({"model": weights}'},
        "optimizer",
        3,
        "optimizer",
    ),
}


@pytest.mark.parametrize(("name", "edits", "part", "step", "cause"), LOST.values(), ids=LOST)
@pytest.mark.sampled
def test_state_that_a_restart_loses_is_named(loop, name, edits, part, step, cause):
    result = loop(name, "resume", edits)
    (finding,) = result.findings
    assert finding.code == "resume-diverged", describe(result)
    assert {name.partition(":")[0] for name in finding.names} == {part}, describe(result)
    assert f"step {step}" in finding.message.splitlines()[0]
    assert cause in finding.cause


MISTAKES = {
    "an export of the untrained model": (
        "single",
        "roundtrip",
        {"step = 0\n": "step, export = 0, copy.deepcopy(model)\n", EXPORT: EXPORT.replace("model", "export")},
        "bits-changed",
        "{out}/final.pt holds the untrained weights",
    ),
    "an export without buffers": (
        "single",
        "roundtrip",
        {EXPORT: EXPORT.replace("model.state_dict()", "dict(model.named_parameters())")},
        "tensor-missing",
        "written at train.py:",
    ),
    "an export with one tensor clipped": (
        "single",
        "roundtrip",
        {
            EXPORT: EXPORT.replace(
                "model.state_dict()", 'model.state_dict() | {"0.bias": model[0].bias.clamp(min=0)}'
            )
        },
        "bits-changed",
        "0.bias",
    ),
    "a model in no checkpoint": (
        "gan",
        "roundtrip",
        {'"critic": critic, ': ""},
        "tensor-missing",
        "no file holds",
    ),
    "a loose tensor in no checkpoint": (
        "prompt",
        "roundtrip",
        {'"prompt": prompt, ': ""},
        "tensor-missing",
        "outside any module is trained, and no file holds it: its shape is [3, 4]",
    ),
    "a loose tensor as it was before training": (
        "prompt",
        "roundtrip",
        {"done = 0": "done, first = 0, prompt.detach().clone()", '"prompt": prompt': '"prompt": first'},
        "bits-changed",
        "tensor #1 outside any module: 12 of 12 elements differ",
    ),
    "a loose tensor that is not loaded": (
        "prompt",
        "resume",
        {'    prompt.data = state["prompt"]\n': ""},
        "resume-diverged",
        "in the weights: tensor #1 outside any module",
    ),
    "no save": (
        "single",
        "roundtrip",
        {"step % 3 == 0": "step == 100", EXPORT: ""},
        "nothing-written",
        "12 optimizer steps",
    ),
    "a restart that looks elsewhere": (
        "single",
        "resume",
        {"if checkpoints():": 'if list(out.glob("step_*.pt")):'},
        "work-lost",
        "began again",
    ),
    "a restart from the older checkpoint": (
        "single",
        "resume",
        {"torch.load(checkpoints()[-1])": "torch.load(checkpoints()[0])"},
        "work-lost",
        "went on from step 3",
    ),
    "a save in place": (
        "single",
        "interrupt",
        {ATOMIC_SAVE: '    torch.save(state, out / f"step-{step}.pt")\n'},
        "torn-checkpoint",
        "bytes into writing {out}/step-6.pt",
    ),
    "a rename before the close": (
        "single",
        "interrupt",
        {
            ATOMIC_SAVE: "    import io\n    torch.save(state, data := io.BytesIO())\n"
            '    with open(out / "unfinished", "wb", buffering=1 << 20) as file:\n        '
            "file.write(data.getvalue())\n"
            '        os.replace(out / "unfinished", out / f"step-{step}.pt")\n'
        },
        "torn-checkpoint",
        "just after the rename",
    ),
    "the old checkpoint removed first": (
        "single",
        "interrupt",
        {ATOMIC_SAVE: "    for old in checkpoints():\n        old.unlink()\n" + ATOMIC_SAVE},
        "work-lost",
        "began again",
    ),
    "every rank writes": (
        "ddp",
        "roundtrip",
        {"    if rank == 0:\n        state": "    if True:\n        state"},
        "many-writers",
        "rank 1 at train.py:",
    ),
    "a rename without a barrier": (
        "ddp",
        "roundtrip",
        {"    dist.barrier(device_ids=[local_rank])\n": "", "step % 3 == 0": "step == 3"},
        "race",
        "at train.py:",
    ),
    "live tensors in the background": (
        "single",
        "roundtrip",
        {ATOMIC_SAVE: IN_THE_BACKGROUND.format("state")},
        "save-unfinished",
        "started at train.py:",
    ),
    "a wrapper's prefix": (
        "ddp",
        "resume",
        {'"model": net.': '"model": model.'},
        "load-raised",
        "module.0.weight",
    ),
    "a gather on rank 0": (
        "fsdp",
        "roundtrip",
        {GATHER: "if rank == 0:\n    " + GATHER.partition("if rank")[0]},
        "hung",
        "at train.py:",
    ),
    "one rank's shards": (
        "fsdp",
        "roundtrip",
        {
            GATHER: (
                "whole = {name: each.to_local() for name, each in model.state_dict().items()}\nif "
                "rank == 0:\n"
            )
        },
        "shape-changed",
        "[15] was saved as [8]",
    ),
    "an export of what a filter has left": (
        "single",
        "roundtrip",
        {
            EXPORT: EXPORT.replace(
                "model.state_dict()", "{k: v for k, v in model.state_dict().items() if 'lora' in k}"
            )
        },
        "nothing-written",
        "final.pt holds no weights",
    ),
    "an export that was emptied in place": (
        "single",
        "roundtrip",
        {EXPORT: '(state := model.state_dict()).clear()\ntorch.save(state, out / "generator.pt")'},
        "nothing-written",
        "generator.pt holds no weights",
    ),
    "an export with an empty model beside its optimizer": (
        "single",
        "roundtrip",
        {EXPORT: 'torch.save({"model": {}, "optimizer": optimizer.state_dict()}, out / "run.pt")'},
        "nothing-written",
        "run.pt holds no weights",
    ),
    "every rank writes a scaler of its own": (
        "ddp",
        "roundtrip",
        {
            "    if rank == 0:\n        state": """    torch.save({"scale": rank}, args.out / "scaler.pt")
    torch.save({}, args.out / f"random_states_{rank}.pkl")
    if rank == 0:
        state"""
        },
        "many-writers",
        "scaler.pt",
    ),
}


@pytest.mark.parametrize(("name", "scenario", "edits", "code", "text"), MISTAKES.values(), ids=MISTAKES)
@pytest.mark.sampled
def test_a_mistake_gets_its_code(loop, name, scenario, edits, code, text):
    result = loop(name, scenario, edits)
    assert [finding.code for finding in result.findings] == [code], describe(result)
    assert text in result.findings[0].message, describe(result)


HARMLESS = {
    "a best model": (
        {
            "            save()\n": (
                "            save()\n        if step == 2:\n            best = copy.deepcopy(model)\n"
            ),
            EXPORT: EXPORT.replace("model", "best"),
        },
        "holds the weights of step 2",
    ),
    "a best state dict": (
        {
            "            save()\n": "            save()\n        if step == 2:\n"
            "            best = {k: v.clone() for k, v in model.state_dict().items()}\n",
            EXPORT: EXPORT.replace("model.state_dict()", "best"),
        },
        "holds the weights of step 2",
    ),
    "an average": ({EXPORT: EXPORT.replace("model", "ema")}, "holds ema"),
    "files that rightly have no weights": (
        {
            EXPORT: EXPORT
            + """
torch.save(nn.ReLU().state_dict(), out / "pytorch_model.bin")
torch.save(torch.amp.GradScaler(enabled=False).state_dict(), out / "scaler.pt")
torch.save(nn.Sequential(nn.ReLU(), nn.Flatten()).state_dict(), out / "net.pt")
torch.save({}, out / "lora.pt")
torch.save({"step": step, "scores": {}}, out / "last.pt")"""
        },
        "",
    ),
    "a cast": ({EXPORT: EXPORT.replace("model", "copy.deepcopy(model).half()")}, ""),
    "other names": (
        {
            EXPORT: EXPORT.replace(
                "model.state_dict()", "{k.replace('.', '/'): v for k, v in model.state_dict().items()}"
            )
        },
        "",
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("edits", "note"), HARMLESS.values(), ids=HARMLESS)
def test_an_export_that_is_not_the_last_step_as_it_is_passes(loop, edits, note):
    result = loop("single", "roundtrip", edits)
    assert result.outcome == "passed", describe(result)
    about_it = [each for each in result.notes if "final.pt" in each]
    assert [note in each for each in about_it] == [True] * bool(note)


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        ({"if step % 2 == 0": "if False"}, "is trained, and no file holds it"),
        (
            {
                'out / "latest.pt")\n\n': 'out / "latest.pt")\n'
                'nn.utils.parametrize.remove_parametrizations(generator[0], "weight")\n'
            },
            "in another form",
        ),
    ],
    ids=["without the critic", "without its weight norm"],
)
def test_an_export_for_inference_gets_a_note(loop, edits, note):
    result = loop("gan", "roundtrip", edits)
    assert result.outcome == "passed", describe(result)
    assert any(note in each for each in result.notes), result.notes


@pytest.mark.parametrize(
    "call",
    [
        "torch.export.export(model, (x,))",
        "torch.func.grad(lambda row: model(row[None]).sum())(x[0])",
        "torch.vmap(lambda row: model(row[None]))(x)",
    ],
)
def test_a_model_may_be_traced_and_transformed(loop, call):
    edits = {"            save()\n": f"            model.eval(), {call}, model.train()\n            save()\n"}
    result = loop("single", "resume", edits)
    assert result.outcome == "passed", describe(result)


def test_an_optimizer_whose_state_is_shared_out_resumes(loop):
    edits = {
        "optimizer = torch.optim.SGD(model.parameters(),": "from torch.distributed import optim\n"
        "optimizer = optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD,",
        "def save():\n": "def save():\n    optimizer.consolidate_state_dict()\n",
    }
    result = loop("ddp", "resume", edits)
    assert result.outcome == "passed", describe(result)
    (finding,) = loop("ddp", "resume", edits | {'optimizer.load_state_dict(state["optimizer"])': ""}).findings
    assert finding.names[0].startswith("optimizer")


@pytest.mark.parametrize(
    "edits",
    [
        {
            "requires_grad_(False)": "requires_grad_(True)",
            "[prompt, scale]": "[prompt, scale, *model.parameters()]",
            '"step": step': '"step": step, "model": model.state_dict()',
            "    done = state": '    model.load_state_dict(state["model"])\n    done = state',
        },
        {
            "requires_grad_(False)": "requires_grad_(True)",
        },
        {'"scale": scale': '"scale": scale.item()', 'state["scale"]': 'torch.tensor(state["scale"])'},
    ],
    ids=["beside a trained model", "beside a model that is not frozen", "saved as a float"],
)
def test_a_tensor_outside_any_module_resumes(loop, edits):
    result = loop("prompt", "resume", edits)
    assert result.outcome == "passed", describe(result)


def test_master_copies_need_no_place_in_the_checkpoint(play):
    source = """
import sys, torch
model = torch.nn.Linear(4, 2)
masters = [each.detach().double().requires_grad_() for each in model.parameters()]
optimizer = torch.optim.Adam(masters)
model(torch.randn(3, 4)).sum().backward()
for master, each in zip(masters, model.parameters()):
    master.grad = each.grad.double()
optimizer.step()
for master, each in zip(masters, model.parameters()):
    each.data.copy_(master)
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1] + "/last.pt")
"""
    result = play(source, "python train.py {out}", "roundtrip")
    assert result.outcome == "passed", describe(result)


def test_checkpoints_that_training_has_made_nan_fail(loop):
    result = loop("prompt", "resume", {"data = torch.randn(6, 3, 4)": "data = torch.randn(6, 3, 4).log()"})
    assert [finding.code for finding in result.findings] == ["not-finite"], describe(result)


def test_a_restart_may_not_remove_the_best_model(loop):
    best = '    if step == 3:\n        torch.save(model.state_dict(), out / "best.pt")\n'
    clear = '(out / "best.pt").unlink(missing_ok=True)\nif checkpoints():'
    result = loop("single", "resume", {ATOMIC_SAVE: best + ATOMIC_SAVE, "if checkpoints():": clear})
    assert [finding.names for finding in result.findings] == [["{out}/best.pt"]], describe(result)


ROTATION = """    older = set(out.glob("step-*")) - {out / f"step-{step}.pt"}
    for old in sorted(older, key=os.path.getmtime)[:-1]:
        for file in sorted(old.iterdir()):
            file.unlink()
        old.rmdir()
"""
IN_A_FOLDER = """    folder = out / {}
    folder.mkdir(exist_ok=True)
    (folder / "readme").touch()
    torch.save(state, folder / "state.pt")
"""
RENAMED = {
    ATOMIC_SAVE: IN_A_FOLDER.format('"new"')
    + """    os.replace(folder, out / f"step-{step}.pt")
    os.utime(out / f"step-{step}.pt", (step, step))
""",
    "    for old in checkpoints()[:-2]:\n        old.unlink()\n": ROTATION,
}
MARKED = {
    ATOMIC_SAVE: IN_A_FOLDER.format('f"step-{step}.pt"') + "    os.utime(folder, (step, step))\n",
    "    for old in checkpoints()[:-2]:\n        old.unlink()\n": ROTATION
    + """    (folder / "done").touch()
    os.utime(folder, (step, step))
""",
    'sorted(out.glob("step-*.pt"), key': 'sorted((mark.parent for mark in out.glob("*/done")), key',
}


@pytest.mark.parametrize("edits", [RENAMED, MARKED], ids=["renamed", "marked"])
@pytest.mark.slow
def test_a_restart_may_rotate_other_checkpoints_out_than_the_whole_run(loop, edits):
    """As Trainer does, which goes by the time of a folder. One that is half removed looks new."""
    result = loop("single", "interrupt", edits | {"checkpoints()[-1])": 'checkpoints()[-1] / "state.pt")'})
    assert result.outcome == "passed", describe(result)


def test_an_error_of_the_rank_that_loses_a_race_is_that_race(loop):
    edits = {
        "    dist.barrier(device_ids=[local_rank])\n": "",
        "step % 3 == 0": "step == 3",
        "    torch.save(torch.cuda.get": "    __import__('time').sleep(rank)\n    torch.save(torch.cuda.get",
    }
    result = loop("ddp", "roundtrip", edits)
    assert [finding.code for finding in result.findings] == ["race"], describe(result)
    assert "rank 1 lost it in this run, with RuntimeError" in result.findings[0].message


@pytest.mark.parametrize("last", [3, 6], ids=["missing", "stale"])
@pytest.mark.slow
def test_a_best_model_has_to_be_written_before_the_checkpoint(loop, last):
    best = f"""    if step <= {last}:
        torch.save(model.state_dict(), out / "half")
        os.replace(out / "half", out / "best.pt")
"""
    result = loop("single", "interrupt", {ATOMIC_SAVE: ATOMIC_SAVE + best})
    assert ["takes last" in finding.fix for finding in result.findings] == [True], describe(result)
    result = loop("single", "interrupt", {ATOMIC_SAVE: best + ATOMIC_SAVE})
    assert result.outcome == "passed", describe(result)


def test_a_copy_that_is_saved_in_the_background_passes(loop):
    result = loop("single", "roundtrip", {ATOMIC_SAVE: IN_THE_BACKGROUND.format("copy.deepcopy(state)")})
    assert (result.outcome, result.checks["background"]) == ("passed", "passed"), describe(result)


def test_a_shuffle_by_a_lost_generator_names_the_data_and_the_random_state(loop):
    edits = {
        ", generator=torch.Generator().manual_seed(epoch)": "",
        "nn.Dropout(0.2)": "nn.Identity()",
        "step % 3 == 0": "step % 4 == 0",
    }
    assert loop("single", "resume", edits).outcome == "passed"
    (finding,) = loop("single", "resume", edits | {'    torch.set_rng_state(state["torch"])\n': ""}).findings
    assert finding.names == ["data", "random state: torch"]


def test_a_random_state_that_changes_nothing_is_a_note(loop):
    result = loop(
        "single",
        "resume",
        {"nn.Dropout(0.2)": "nn.Identity()", 'torch.set_rng_state(state["torch"])': "torch.rand(1)"},
    )
    assert result.outcome == "passed", describe(result)
    assert any("another random state (torch)" in note for note in result.notes)


def test_a_generator_without_a_seed_is_named_with_its_line(loop):
    (finding,) = loop("single", "resume", {"random.uniform": "random.Random().uniform"}).findings
    assert finding.names == ["random state: random.Random()"]
    assert "at train.py:59" in finding.message


def test_training_that_is_not_deterministic_is_unverified(loop):
    (finding,) = loop("single", "resume", {"random.uniform": "random.SystemRandom().uniform"}).findings
    assert finding.code == "unverified"
    assert "not deterministic" in finding.message
