"""`--ckpt-keep` and its `repro.py`."""

import ast
import subprocess
import sys

import pytest
import transformers

from pytest_ckpt import tiny_model
from pytest_ckpt.reports import standalone
from pytest_ckpt.reports.inline import home_of, inline
from pytest_ckpt.routes import ROUTES
from pytest_ckpt.runner.repro import config_arguments
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.zoo.catalog import model_types
from suites.plugin.projects import CASES, ONE_TEST


def python(script, cwd):
    return subprocess.run([sys.executable, script], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_users_failure_is_kept_beside_what_was_there_and_shows_until_mended(run, pytester, tmp_path):
    conftest = pytester.makeconftest(CASES.replace('"lossy"', '"\'\'\'\\"\\"\\"; import os"'))
    (pytester.mkdir("kept") / "notes.txt").write_text("mine")
    run(*ONE_TEST, "--ckpt-keep=kept").assert_outcomes(passed=1, failed=1)
    (script,) = pytester.path.glob("kept/*/repro.py")
    assert (script.parent / "checkpoint" / "model.pt").exists()
    assert (pytester.path / "kept" / "notes.txt").read_text() == "mine"
    shown = python(script, tmp_path)
    assert (shown.returncode, "bits-changed  bias" in shown.stdout) == (1, True)
    conftest.write_text(conftest.read_text().replace(".bfloat16()", ""))
    assert python(script, tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("route", "topology", "scenario", "shown"),
    [
        ("trainer-sharded", "fsdp1", "roundtrip", "nothing was written"),
        ("torch", "single", "interrupt", "in load_torch"),
    ],
)
def test_a_built_in_failure_shows_without_pytest_or_the_plugin(
    run, pytester, tmp_path, route, topology, scenario, shown
):
    options = f"--ckpt-route={route}", f"--ckpt-topology={topology}", f"--ckpt-scenario={scenario}"
    run("--ckpt-roundtrip", "--ckpt-model=vit", *options, "--ckpt-keep=kept").assert_outcomes(xfailed=1)
    (script,) = pytester.path.glob("kept/*/repro.py")
    for module in ("pytest", "pytest_ckpt"):
        (script.parent / f"{module}.py").write_text("raise ImportError")
    done = python(script, tmp_path)
    assert done.returncode == 1
    assert shown in done.stderr


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_can_be_copied_out_with_every_topology_and_scenario(route):
    wanted = [(standalone.__name__, name) for name in vars(standalone) if name.startswith("show_")]
    wanted += [home_of("pytest_ckpt.topologies", each) for each in TOPOLOGIES.values()]
    home = home_of("pytest_ckpt.routes", ROUTES[route])
    imports, definitions = inline(
        [(standalone.__name__, "Route"), (standalone.__name__, "Topology")], [*wanted, home], ["TEST"]
    )
    assert "pytest" not in imports + definitions
    names = {}
    exec(f"from __future__ import annotations\n{imports}\n{definitions}", names)
    assert names[home[1]].save.__name__ == ROUTES[route].save.__name__


@pytest.mark.parametrize("model_type", ["llava", "t5", "zaya"])
def test_the_config_in_a_script_builds_the_same_model(model_type):
    if model_type not in model_types():
        pytest.skip("not in this transformers")
    model = tiny_model(model_type)
    arguments = ast.literal_eval(repr(config_arguments(model.config)))
    again = type(model)(transformers.AutoConfig.for_model(**arguments))
    assert [each.shape for each in again.parameters()] == [each.shape for each in model.parameters()]
