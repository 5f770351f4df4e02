"""Which checkpoint of a run `inspect` names, and that `--newest` names the same one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pytest_ckpt import inspect_checkpoint
from pytest_ckpt.__main__ import main
from pytest_ckpt.inspection import inspect
from pytest_ckpt.inspection.inspect import newest_checkpoint


def trained(step, lr=0.1):
    """A model's and an optimizer's state after that many steps."""
    torch.manual_seed(step)
    model = torch.nn.Linear(3, 2)
    model(torch.ones(3)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters(), lr)).step()
    for state in optimizer.state.values():
        state["step"].fill_(step)
    return model.state_dict(), optimizer.state_dict()


def whole(step, /, lr=0.1, **extra):
    return dict(zip(("model", "optimizer"), trained(step, lr), strict=True)) | extra


def weights(step):
    return trained(step)[0]


def optimizer(step):
    return trained(step)[1]


def write(folder, files):
    for name, value in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value or whole(1), file)
        if value is TORN:
            file.write_bytes(file.read_bytes()[:999])


TORN = None
RUNS = {
    "a stale last": ({"epoch=0-step=9.ckpt": whole(9), "last.ckpt": whole(5)}, "epoch=0-step=9.ckpt"),
    "a torn last": ({"best.pt": whole(5), "last.pt": TORN}, "best.pt"),
    "names that mislead": ({"step_1.pt": whole(20), "step_2.pt": whole(10)}, "step_1.pt"),
    "files without numbers": ({"a.pt": whole(20), "b.pt": whole(10)}, "a.pt"),
    "folders without numbers": ({"a/state.pt": whole(20), "b/state.pt": whole(10)}, "a"),
    "a best that is newest": ({"step_10/state.pt": whole(10), "best/state.pt": whole(12)}, "best"),
    "steps within an epoch": (
        {"a.pt": whole(1, epoch=2, step=3), "b.pt": whole(1, epoch=1, step=90)},
        "a.pt",
    ),
    "epoch and update": ({f"checkpoint_1_{n}.pt": weights(n) for n in (900, 1000)}, "checkpoint_1_1000.pt"),
    "pairs of files": (
        {f"{kind.__name__}_{n}.pt": kind(n) for kind in (weights, optimizer) for n in (9, 10)},
        "weights_10.pt",
    ),
    "a pair without its optimizer": (
        {"model_step1.pt": weights(1), "optim_step1.pt": optimizer(1), "model_step2.pt": weights(2)},
        "model_step1.pt",
    ),
    "two counters": (
        {"step_1/all.pt": whole(1)}
        | {
            "step_2/a.pt": {"model": weights(2), "step": 2},
            "step_2/b.pt": {"optim": optimizer(1), "step": 1},
        },
        "step_1",
    ),
    "an optimizer left from before": (
        {f"step_{n}/model.pt": weights(n) for n in (1, 2, 3)}
        | {f"step_{n}/optim.pt": optimizer(n) for n in (1, 2)},
        "step_2",
    ),
    "ranks of two steps": (
        {"step_1/rank0.pt": whole(1), "step_1/rank1.pt": whole(1)}
        | {"step_2/rank0.pt": whole(2), "step_2/rank1.pt": whole(1)},
        "step_1",
    ),
    "a compiled model": (
        {
            "iter_1.pt": whole(1),
            "iter_2.pt": whole(2) | {"model": {f"_orig_mod.{k}": v for k, v in weights(2).items()}},
        },
        "iter_2.pt",
    ),
    "results in an early one": (
        {"step_1/a.pt": whole(1), "step_1/pytorch_model.bin": weights(1), "step_2/a.pt": whole(2)},
        "step_2",
    ),
    "a restart's new version": (
        {"version_0/checkpoints/step=5.ckpt": whole(5), "version_1/checkpoints/step=9.ckpt": whole(9)}
        | {"version_2/checkpoints/step=12.ckpt": TORN},
        "version_1/checkpoints/step=9.ckpt",
    ),
    "nothing whole": ({"step_1.pt": TORN}, None),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_checkpoint_to_resume_from(tmp_path, name):
    files, expected = RUNS[name]
    write(run := tmp_path / "run", files)
    if name == "an optimizer left from before":
        shutil.copy(run / "step_1/optim.pt", run / "step_3")
    expected = expected and str(run / expected)
    assert (inspect_checkpoint(run).newest_whole, newest_checkpoint(run)) == (expected, expected)


@pytest.mark.parametrize(
    "paths",
    [
        ["a/checkpoint-2/x.pt", "b/checkpoint-4/x.pt"],
        ["0/checkpoint-2/x.pt", "1/checkpoint-4/x.pt"],
        ["epochs_3/step_2.pt", "epochs_5/step_4.pt"],
        ["version_0/step_2.pt", "version_1/step_4.pt"],
        ["a/x.pt", "b/x.pt"],
    ],
)
def test_each_run_of_a_sweep_gets_its_own_answer(tmp_path, capsys, paths):
    write(sweep := tmp_path / "sweep", {paths[0]: whole(2, lr=0.1), paths[1]: whole(4, lr=0.2)})
    inspection = inspect_checkpoint(sweep)
    assert inspection.newest_whole is None
    assert list(inspection.runs.values()) == [str(sweep / path.removesuffix("/x.pt")) for path in paths]
    assert main(["inspect", "--newest", str(sweep)]) == 2
    assert "several runs" in capsys.readouterr().err


def test_newest_prints_the_path_alone_and_reads_no_older_checkpoint(written, capsys, monkeypatch):
    run, read = written("trainer"), []
    monkeypatch.setattr(
        inspect,
        "CHECKS",
        (*inspect.CHECKS, inspect.FolderCheck(lambda folder: read.append(folder.path.name) or ())),
    )
    (run / "checkpoint-12/optimizer.pt").write_bytes(b"")
    shutil.copytree(written("pretrained"), run / "checkpoint-99-merged")
    capsys.readouterr()
    assert main(["inspect", "--newest", str(run)]) == 0
    out, err = capsys.readouterr()
    assert out == f"{run / 'checkpoint-8'}\n"
    assert "checkpoint-12: optimizer.pt is empty" in err
    assert read == ["checkpoint-99-merged", "checkpoint-12", "checkpoint-8"]
    assert main(["inspect", "--newest", str(run / "checkpoint-99-merged")]) == 1
    assert not capsys.readouterr().out


def test_a_pointer_that_is_behind_gets_a_caution(tmp_path):
    write(run := tmp_path / "run", RUNS["a stale last"][0])
    assert [(caution.code, caution.names) for caution in inspect_checkpoint(run).cautions] == [
        ("work-lost", ["last.ckpt"])
    ]


def test_an_optimizer_may_start_its_count_anew_if_its_rate_is_the_scheduler_s(written):
    state = torch.load(file := written("trainer") / "checkpoint-8/optimizer.pt")
    for moments in state["state"].values():
        moments["step"].fill_(3)
    torch.save(state, file)
    assert inspect_checkpoint(file.parent)


def test_a_parameter_that_is_trained_and_not_saved_is_a_caution(tmp_path):
    """As in a loss with a classifier of its own, beside a layer that gets no gradient."""
    model, loss = torch.nn.ModuleList([torch.nn.Linear(3, 2), torch.nn.Linear(4, 4)]), torch.nn.Linear(2, 5)
    loss(model[0](torch.ones(3))).sum().backward()
    (adam := torch.optim.Adam([*model.parameters(), *loss.parameters()])).step()
    write(tmp_path, {"ckpt.pt": {"model": model.state_dict(), "optimizer": adam.state_dict()}})
    inspection = inspect_checkpoint(tmp_path / "ckpt.pt")
    assert inspection.resumable
    assert [caution.code for caution in inspection.cautions] == ["tensor-missing"]


def test_a_script_s_only_file_is_the_path_to_resume_from(tmp_path):
    write(run := tmp_path / "run", {"ckpt.pt": whole(3, iter_num=2)})
    assert (newest_checkpoint(run), inspect_checkpoint(run).step) == (str(run / "ckpt.pt"), 2)


def test_usable_weights_and_a_resume_are_told_apart(written):
    run = written("trainer")
    (run / "checkpoint-4/optimizer.pt").write_bytes(b"")
    state = load_file(file := run / "checkpoint-12/model.safetensors")
    save_file({f"_orig_mod.{key}": tensor for key, tensor in state.items()}, file)
    shutil.copytree(written("pretrained"), run / "checkpoint-12-merged")
    inspection = inspect_checkpoint(run)
    assert [
        (Path(found.path).name, found.step, found.usable, found.resumable) for found in inspection.checkpoints
    ] == [
        ("checkpoint-4", 4, True, False),
        ("checkpoint-8", 8, True, True),
        ("checkpoint-12", 12, False, True),
        ("checkpoint-12-merged", None, True, False),
    ]
    assert (inspection.newest_whole, inspection.step) == (str(run / "checkpoint-12"), 12)


@pytest.mark.parametrize(("scale", "is_sound"), [(2.0**13, True), (2.0**14, False)])
def test_an_optimizer_may_be_behind_by_the_steps_that_float16_skipped(written, scale, is_sound):
    folder = written("trainer") / "checkpoint-4"
    state = json.loads((file := folder / "trainer_state.json").read_text())
    file.write_text(json.dumps(state | {"global_step": 7}))
    torch.save(torch.amp.GradScaler("cpu", init_scale=scale).state_dict(), folder / "scaler.pt")
    assert bool(inspect_checkpoint(folder)) == is_sound


def test_a_note_is_said_once(tmp_path, capsys):
    write(tmp_path / "run", {f"step_{step}.pt": whole(step) for step in (1, 2, 3)})
    assert main(["inspect", str(tmp_path / "run")]) == 0
    assert capsys.readouterr().out.count("not checked") == 1
