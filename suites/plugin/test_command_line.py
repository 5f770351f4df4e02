"""The options, driven from outside."""

import json
import sys

import pytest
import torch

from suites.projects import CASES, ONE_TEST, outcomes


def test_an_empty_folder_plans_the_default_matrix_over_the_core(run):
    done = run("--ckpt-roundtrip", "--collect-only", "-q")
    tests = {tuple(line.partition("[")[2][:-1].split("/")) for line in done.outlines if "::ckpt[" in line}
    assert len(tests) >= 150
    assert {test[1:3] for test in tests} == {
        *((route, "single") for route in ("pretrained", "pretrained-sharded", "safetensors", "torch")),
        *(("pretrained", "fsdp1"), ("pretrained", "fsdp2"), ("dcp", "fsdp2")),
    }
    cases = {test[0] for test in tests}
    assert {"llama-tied", "llama-untied", "t5-tied", "vit-untied"} <= cases
    assert "vit-tied" not in cases


def test_the_report_has_the_documented_fields_and_nothing_is_left_behind(run, pytester, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(pytester.mkdir("temporary")))
    options = ["--ckpt-model= GPT2 , LlamaForCausalLM", "--ckpt-route=DCP", "--ckpt-dtype=bf16,float16"]
    done = run(
        "--ckpt-roundtrip",
        *options,
        "--ckpt-world-size=3",
        "--ckpt-device=cpu",
        "-p",
        "no:cacheprovider",
        "-W",
        "error",
        cold=True,
    )
    done.assert_outcomes(passed=8)
    done.stdout.fnmatch_lines(["ckpt device: single on cpu; 3 ranks over gloo on cpu*"])
    assert done.report["schema"] == 1
    assert done.report["environment"]["torch"] == torch.__version__
    first = done.results[0]
    assert first["nodeid"] == "pytest-ckpt::ckpt[gpt2-tied/dcp/fsdp2/roundtrip/bfloat16]"
    assert [first[key] for key in ("device", "backend", "world_size", "dtype", "findings")] == [
        "cpu",
        "gloo",
        3,
        "bfloat16",
        [],
    ]
    assert (first["model"]["type"], first["model"]["tied"]) == ("gpt2", True)
    assert [file for file in (pytester.path / "temporary").rglob("*") if file.is_file()] == []


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--ckpt-model=lama", "Did you mean 'llama'"),
        ("--ckpt-route=pretraind", "Did you mean 'pretrained'"),
        ("--ckpt-world-size=0", "at least 1, not 0"),
        ("--ckpt-world-size=100000", "the limit for this machine"),
        ("--ckpt-timeout=soon", "a number above 0"),
        ("--ckpt-dtype=flaot16", "Did you mean 'float16'"),
        ("--ckpt-topology=,", "selects no test"),
        ("--ckpt-allow-warning=(", "not a regular expression"),
        ("--ckpt-report=test_any.py/report.json", "cannot be written"),
        ("--ckpt-report=report.txt", "must end in .json"),
        ("--ckpt-golden-update", "needs --ckpt-golden=DIR"),
        pytest.param(
            "--ckpt-device=cuda",
            "finds no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_bad_input_is_a_usage_error_before_any_test(run, pytester, option, said):
    pytester.makepyfile(test_any="def test_any(): open('ran', 'w').close()")
    done = run("--ckpt-roundtrip", option)
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert said in done.text
    assert "Traceback" not in done.text
    assert not (pytester.path / "ran").exists()


def test_two_cases_with_one_name_are_a_usage_error_under_xdist_too(run, pytester):
    pytester.makepyfile(**{"a/conftest": CASES, "b/conftest": CASES})
    done = run(*ONE_TEST, "-n", "1")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "two cases are named 'sound'" in done.text


def test_a_selecting_flag_without_any_test_to_select_is_an_error(run):
    done = run("--ckpt-route=torch")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "without --ckpt-roundtrip" in done.text


def test_users_cases_replace_the_core_and_their_routes_join_the_defaults(run, pytester):
    pytester.makeconftest(
        """
        import ctypes, time, torch
        from pytest_ckpt import Case, Route

        def pytest_ckpt_cases(config):
            assert config.rootpath
            yield Case("linear", lambda: torch.nn.Linear(2, 3), routes=["torch", "mine"])
            yield Case("raises", lambda: 1 / 0, routes=["torch"])
            yield Case("dies", lambda: ctypes.string_at(0), routes=["torch"])
            yield Case("hangs", lambda: time.sleep(600), routes=["torch"])

        def pytest_ckpt_routes():
            return [Route("mine", lambda model, path: None, lambda fresh, path: fresh)]
        """
    )
    done = run("--ckpt-roundtrip", "--ckpt-timeout=8")
    done.stdout.fnmatch_lines(["ckpt cases: 4 of your own, which replace the built-in ones*"])
    ran = {
        key: outcome
        for key, outcome in outcomes(done, "case", "route", "topology").items()
        if outcome != "skipped"
    }
    failed = [
        "linear/mine/single",
        "linear/mine/fsdp2",
        *(f"{case}/torch/single" for case in ("raises", "dies", "hangs")),
    ]
    assert ran == {"linear/torch/single": "passed", **dict.fromkeys(failed, "failed")}
    done.stdout.fnmatch_lines(
        [
            "linear  mine  fsdp2 (2 ranks, *)  roundtrip",
            "nothing-written  the save wrote nothing*",
            "cause  *",
            "fix    *",
            "rerun  pytest --ckpt-roundtrip --ckpt-route=mine --ckpt-topology=fsdp2 *",
            "crashed  rank 0 was killed by SIGSEGV while building the model, at *conftest.py:8*",
            "hung  no end after 8 s*conftest.py:9*",
            "*= checkpoints =*",
            "2 failed with nothing-written: linear/mine/single/roundtrip, linear/mine/fsdp2/roundtrip",
        ]
    )


INI = """
[pytest]
ckpt_model = gpt2, vit
ckpt_route =
    torch
    dcp
ckpt_topology = ddp
ckpt_world_size = 3
ckpt_native_stack = no
"""
TOML = """
ckpt_model = "gpt2,vit"
ckpt_route = ["torch", "dcp"]
ckpt_topology = ["ddp"]
ckpt_world_size = 3
ckpt_timeout = 60.5
"""


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", INI),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TOML}"),
        pytest.param(
            "pyproject.toml",
            f"[tool.pytest]\n{TOML}",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9"),
        ),
    ],
    ids=["ini", "ini_options", "native TOML"],
)
def test_settings_work_in_ini_and_toml_and_the_command_line_wins(run, pytester, file, text):
    (pytester.path / file).write_text(text)
    done = run("--ckpt-roundtrip", "--ckpt-topology=fsdp2", "-k", "vit")
    done.assert_outcomes(passed=2, deselected=4)
    assert {(each["route"], each["topology"], each["world_size"]) for each in done.results} == {
        ("torch", "fsdp2", 3),
        ("dcp", "fsdp2", 3),
    }


def test_ckpt_case_gives_each_selected_case(run, pytester):
    pytester.makeconftest(CASES)
    pytester.makepyfile("def test_mine(ckpt_case, ckpt_roundtrip): ckpt_roundtrip(ckpt_case, route='torch')")
    done = run("--ckpt-model=vit")
    assert outcomes(done) == {"sound": "passed", "lossy": "failed", "vit-untied": "passed"}
    done.stdout.fnmatch_lines(["FAILED *test_mine?lossy?*"])


@pytest.mark.parametrize(("options", "outcome"), [((), "xfailed"), (("--runxfail",), "failed")])
def test_a_known_fault_is_an_expected_failure_that_keeps_its_findings(run, options, outcome):
    done = run(
        "--ckpt-roundtrip",
        "--ckpt-model=vit",
        "--ckpt-route=trainer-sharded",
        "--ckpt-topology=fsdp1",
        *options,
    )
    done.assert_outcomes(**{outcome: 1})
    assert (done.results[0]["outcome"], done.results[0]["findings"][0]["code"]) == (
        outcome,
        "nothing-written",
    )


def test_an_expected_failure_that_is_gone_and_an_allowed_warning_fail_nothing(run, pytester):
    pytester.makeconftest(
        """
        import torch, warnings
        from pytest_ckpt import Case

        def warns():
            model = torch.nn.Linear(2, 3)
            model.register_load_state_dict_post_hook(lambda *_: warnings.warn("one, two"))
            return model

        def pytest_ckpt_cases():
            yield Case("mended", lambda: torch.nn.Linear(2, 3), xfail={"tie-lost": "ours"})
            yield Case("warns", warns)
        """
    )
    done = run(*ONE_TEST, "--ckpt-allow-warning=one, two")
    done.assert_outcomes(xpassed=1, passed=1)
    assert outcomes(done) == {"mended": "xpassed", "warns": "passed"}


def test_without_a_flag_or_fixture_nothing_heavy_is_imported(pytester):
    pytester.makepyfile(
        """
        import json, sys
        def test_modules():
            watched = ("torch", "transformers", "pytest_ckpt")
            json.dump([name for name in sys.modules if name.startswith(watched)], open("seen", "w"))
        """
    )
    assert pytester.run(sys.executable, "-m", "pytest").ret == 0
    seen = {name.removeprefix("pytest_ckpt") for name in json.loads((pytester.path / "seen").read_text())}
    assert seen == {"", ".plugin", ".plugin.fixtures", ".plugin.hookspecs", ".plugin.options"}


def test_the_pytest_process_does_not_import_torch_for_the_main_job(run, pytester):
    pytester.makeconftest(
        "import sys\ndef pytest_unconfigure(): print('torch here:', 'torch' in sys.modules)"
    )
    done = run(*ONE_TEST, "--ckpt-model=vit", "--ckpt-keep=kept", "--ckpt-report=a.html", cold=True)
    done.assert_outcomes(passed=1)
    assert "torch here: False" in done.text
