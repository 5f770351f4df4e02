"""One mistake gets one verdict, as a route, as a script and on disk, and more damage never earns a pass."""

import inspect
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_ckpt import inspect_checkpoint
from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.runs import Run, Save, ScriptRuns
from pytest_ckpt.checks.table import judge
from pytest_ckpt.core.events import Finished, Launch, RankLog
from pytest_ckpt.formats import Contents, Folder
from pytest_ckpt.recording.training import Step, fingerprints
from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts.events import Weights
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Entry
from pytest_ckpt.state.state import State, lazily
from suites.subjects import by, codes


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))


def write(state, path, mistake):
    """Each subject saves by this function."""
    import torch
    from safetensors.torch import save_file

    spoil = {
        "zeros": lambda index, tensor: torch.zeros_like(tensor) if index >= 2 else tensor,
        "NaN": lambda index, tensor: tensor * torch.nan,
        "one tensor changed": lambda index, tensor: tensor + (index == 0),
        "one tensor flat": lambda index, tensor: tensor.flatten() if index == 0 else tensor,
    }.get(mistake, lambda index, tensor: tensor)
    state = {name: spoil(index, tensor) for index, (name, tensor) in enumerate(state.items())}
    state.pop("1.bias" if mistake == "one tensor missing" else "", None)
    save_file(state, file := path / "bert-base-finetuned.safetensors")
    if mistake == "a cut-off file":
        file.write_bytes(file.read_bytes()[:-100])
    (path / "labels.json").write_text('{"cat": 0' + "}" * (mistake != "cut-off labels"))


def load(fresh, path):
    from safetensors.torch import load_file

    fresh.load_state_dict(load_file(path / "bert-base-finetuned.safetensors"))
    return fresh


SCRIPT = f"""
import pathlib, sys, torch
{inspect.getsource(build)}
{inspect.getsource(write)}
model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(2, 64)).sum().backward()
optimizer.step()
write(model.state_dict(), pathlib.Path(sys.argv[1]), sys.argv[2])
"""
# The code of each subject. On disk there is no model to compare with, so some mistakes leave no trace.
MISTAKES = {
    "none": (None, None, None),
    "zeros": ("bits-changed", "bits-changed", "unverified"),
    "NaN": ("bits-changed", "not-finite", "not-finite"),
    "one tensor changed": ("bits-changed", "bits-changed", None),
    "one tensor flat": ("shape-changed", "shape-changed", None),
    "one tensor missing": ("tensor-missing", "tensor-missing", None),
    "a cut-off file": ("file-invalid", "file-invalid", "file-invalid"),
    "cut-off labels": ("file-invalid", "file-invalid", "file-invalid"),
}


@pytest.mark.parametrize(("mistake", "expected"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_found_in_every_subject(ckpt_roundtrip, play, tmp_path, mistake, expected):
    route = by(lambda model, path: write(model.state_dict(), path, mistake), load)
    results = [
        ckpt_roundtrip(build, route=route, check=False),
        play(SCRIPT, ["python", "train.py", "{out}", mistake]),
    ]
    (folder := tmp_path / "saved").mkdir()
    write(build().state_dict(), folder, mistake)
    found = [next(iter(codes(each)), None) for each in (*results, inspect_checkpoint(folder))]
    assert tuple(found) == expected, [describe(result) for result in results]
    assert "skipped" not in [result.outcome for result in results]


NAMES = [f"{layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")]
BEFORE, AFTER = (
    {name: torch.randn(4, 4)[: None if "weight" in name else 1].squeeze() for name in NAMES} for _ in range(2)
)
DAMAGE = {
    "zeros": lambda name: AFTER[name] * 0,
    "NaN": lambda name: AFTER[name] * torch.nan,
    "untrained": lambda name: BEFORE[name],
    "shifted": lambda name: AFTER[name] + 0.5,
    "cut": lambda name: AFTER[name][:2],
    "integers": lambda name: AFTER[name].to(torch.int8),
}


def export_passes(damage, file):
    """Judge the record of a script that saves a sound checkpoint, and exports the model with this damage."""
    export = {name: DAMAGE[damage[name]](name) if name in damage else AFTER[name] for name in NAMES}
    contents = {"out/last.pt": Contents(lazily(AFTER)), f"out/{file}": Contents(lazily(export))}
    save = Save(
        1,
        dict.fromkeys(contents, Entry("file")),
        list(contents),
        lambda: Folder(Path("nowhere"), list(contents), contents, {}, []),
    )
    parts = {"weights": fingerprints(lazily(BEFORE)), "result": fingerprints(lazily(AFTER))}
    weights = [
        Weights(step, State(lazily(each)), frozenset(NAMES)) for step, each in enumerate([BEFORE, AFTER])
    ]
    launch = Launch([RankLog(0, [*weights, Step(1, parts), Finished()])])
    runs = ScriptRuns(Sandbox(Path("/scratch"), Path("/project"), Path("/home")), Run(launch, [save]))
    judgement = judge(Record(launches=[launch], script=runs))
    return not (judgement.findings or judgement.skip)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(list(DAMAGE)), min_size=1),
    st.sampled_from(["final.pt", "base.pt", "ema.pt", "teacher-init.pt"]),
)
def test_more_damage_never_turns_a_failure_into_a_pass(damage, file):
    steps = [dict(list(damage.items())[:count]) for count in range(len(damage) + 1)]
    assert [export_passes(each, file) for each in steps] == [True] + [False] * len(damage)


@pytest.mark.parametrize("kind", DAMAGE)
def test_an_export_that_is_wholly_damaged_fails(kind):
    assert not export_passes(dict.fromkeys(NAMES, kind), "bert-base-finetuned.pt")
