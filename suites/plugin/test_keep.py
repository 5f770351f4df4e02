"""`--ckpt-keep` and its `repro.py`."""

import ast
import pickle
import shlex
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import transformers

from pytest_ckpt import Case, Finding, tiny_model
from pytest_ckpt.core.job import Job, Placement
from pytest_ckpt.routes import ROUTES
from pytest_ckpt.runner.repro import config_arguments, plain_script
from pytest_ckpt.workers.pickling import Shipped
from pytest_ckpt.zoo.build import blueprints
from pytest_ckpt.zoo.builders import Tiny
from pytest_ckpt.zoo.catalog import model_types
from suites.projects import CASES, ONE_TEST

ALONE = [name for name, route in ROUTES.items() if "single" in (route.topologies or ["single"])]


def python(script, cwd):
    return subprocess.run([sys.executable, script], cwd=cwd, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_users_failure_shows_wherever_it_is_moved_until_it_is_mended(run, pytester, tmp_path):
    project = pytester.mkdir("project")
    (project / "pytest.ini").touch()
    (project / "conftest.py").write_text(CASES.replace('"lossy"', '"\'\'\'\\"\\"\\"; import os"'))
    (project / "kept").mkdir()
    (project / "kept" / "notes.txt").write_text("mine")
    run(*ONE_TEST, "--ckpt-keep=project/kept", "project").assert_outcomes(passed=1, failed=1)
    assert (project / "kept" / "notes.txt").read_text() == "mine"
    assert "kept" not in run(*ONE_TEST, "--collect-only", "project").text
    moved = project.rename(tmp_path / "moved")
    (script,) = moved.glob("kept/*/repro.py")
    assert (script.parent / "checkpoint" / "model.pt").exists()
    (moved / "conftest.py").write_text(CASES.replace(".bfloat16()", ""))
    assert python(script, pytester.path).returncode == 0
    shown = python(script.parent.rename(tmp_path / "alone") / "repro.py", pytester.path)
    assert (shown.returncode, "bits-changed  bias" in shown.stdout) == (1, True)


def test_a_built_in_failure_shows_without_pytest_or_the_plugin(run, pytester, tmp_path):
    options = "--ckpt-model=vit", "--ckpt-route=pretrained-sharded", "--ckpt-scenario=overwrite", "--runxfail"
    (result,) = run("--ckpt-roundtrip", *options, "--ckpt-keep=kept").results
    assert {*options} < {*shlex.split(result["rerun"])}
    (script,) = pytester.path.glob("kept/*/repro.py")
    for module in ("pytest", "pytest_ckpt"):
        (script.parent / f"{module}.py").write_text("raise ImportError")
    done = python(script, tmp_path)
    assert (done.returncode, "did not come back: ['embeddings." in done.stderr) == (1, True)


def script_for(folder, route, scenario, findings, model_type="llama"):
    cls, configs = blueprints(model_type)
    tied, config = next(iter(configs.items()))
    build = Tiny(model_type, model_type, tied, cls.__module__, pickle.dumps((cls, config)))
    trial = SimpleNamespace(
        job=Job(model_type, route, "single", scenario, None, Placement()),
        case=Shipped(Case(model_type, build)),
        route=Shipped(ROUTES[route]),
        machine=SimpleNamespace(environment={"torch": "2", "transformers": "5"}),
    )
    script = plain_script(trial, findings, folder)
    assert len(script.splitlines()) <= 60
    return script, {"__file__": str(folder / "repro.py")}


@pytest.mark.parametrize("route", ALONE)
def test_a_routes_script_passes_on_sound_libraries_and_names_what_a_save_damages(ckpt_run, tmp_path, route):
    if route in ("lightning", "peft") and not find_spec(route):
        pytest.skip(f"needs {route}")
    scenario = "roundtrip" if route == "pretrained-sharded" else "overwrite"
    script, names = script_for(tmp_path, route, scenario, [Finding("bits-changed"), Finding("tie-lost")])
    ckpt_run(exec, script, names)
    damage = "; [each.data.neg_() for each in model.parameters() if each.requires_grad]"
    broken = script.replace("copy.deepcopy(model)", "copy.deepcopy(model)" + damage)
    assert "q_proj" in ckpt_run(exec, broken, names, check=False).findings[0].message


@pytest.mark.parametrize(
    ("model_type", "finding", "said"),
    [
        ("chinese_clip", Finding("bits-changed"), "word_embeddings.weight"),
        ("levit", Finding("config-changed", ["config.down_ops"]), "config.down_ops: "),
        ("siglip", Finding("load-warned"), "bos_token_id"),
    ],
)
def test_a_known_fault_shows_in_its_script_and_not_on_a_sound_model(
    ckpt_run, tmp_path, model_type, finding, said
):
    if transformers.__version__ < "5":
        pytest.skip("these are faults of transformers 5")
    shown = ckpt_run(
        exec, *script_for(tmp_path, "pretrained", "roundtrip", [finding], model_type), check=False
    )
    assert said in shown.findings[0].message.splitlines()[0]
    ckpt_run(exec, *script_for(tmp_path, "pretrained", "roundtrip", [finding, Finding("output-changed")]))


@pytest.mark.parametrize("model_type", ["llava", "t5", "zaya"])
def test_the_config_in_a_script_builds_the_same_model(model_type):
    if model_type not in model_types():
        pytest.skip("not in this transformers")
    model = tiny_model(model_type)
    arguments = ast.literal_eval(repr(config_arguments(model.config)))
    again = type(model)(transformers.AutoConfig.for_model(**arguments))
    assert [each.shape for each in again.parameters()] == [each.shape for each in model.parameters()]
