"""`ckpt_isolated`, `ckpt_run` and `ckpt_minimize`."""

import ctypes
import os
import shutil
import signal
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from pytest_ckpt import ABSENT
from suites.subjects import codes

WAYS_TO_DIE = """
import ctypes, mmap, os, signal, sys, threading, time, warnings
import pytest

isolated = pytest.mark.ckpt_isolated

@pytest.fixture(scope="module")
def owner():
    yield os.getpid()

def test_here(owner):
    import torch
    torch.set_num_threads(4)
    torch.ones(500, 500) @ torch.ones(500, 500)

@isolated
def test_segv():
    threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
    print("last words")
    ctypes.string_at(0)

@isolated
def test_bus(tmp_path):
    (tmp_path / "file").write_bytes(bytes(8192))
    with open(tmp_path / "file", "r+b") as file:
        view = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        view[5000]

@isolated
def test_abort():
    os.abort()

@isolated
def test_kill():
    os.kill(os.getpid(), signal.SIGKILL)

@isolated(timeout=5)
def test_hang():
    threading.Lock().acquire() and time.sleep(600)

@isolated
def test_exit():
    os._exit(0)

@isolated
def test_flood():
    while True:
        os.write(1, bytes(b"spam " * 200 + b"\\n") * 100)

@pytest.fixture
def dies_in_teardown():
    yield
    os.abort()

@isolated
def test_teardown(dies_in_teardown):
    pass

@isolated
def test_assertion():
    print("captured words")
    assert [1, 2] == [1, 3]

@isolated
class TestOrdinary:
    @pytest.mark.parametrize("text", ["a::b", "c[d]"])
    def test_fixtures(self, text, owner, tmp_path, monkeypatch, capsys, tiny_model):
        import torch
        monkeypatch.setenv("WORD", text)
        print(os.environ["WORD"])
        assert capsys.readouterr().out == text + "\\n"
        assert owner == os.getpid() and tmp_path.is_dir()
        assert (torch.ones(500, 500) @ torch.ones(500, 500)).mean() == 500
        assert tiny_model("gpt2").config.model_type == "gpt2"
        warnings.warn("from the child")

    def test_skip(self):
        pytest.skip("not today")

    @pytest.mark.xfail(reason="known")
    def test_xfail(self):
        assert False

    @pytest.mark.xfail(reason="known")
    def test_xfail_by_crash(self):
        os.abort()
"""
EXPLAINED = {
    "test_segv": ["SIGSEGV", "in test_segv", "in <lambda>", "last words"],
    "test_bus": ["SIGBUS", "in test_bus"],
    "test_abort": ["SIGABRT", "in test_abort"],
    "test_kill": ["SIGKILL", "out-of-memory"],
    "test_hang": ["hung", "in test_hang"],
    "test_exit": ["exited early with status 0"],
    "test_flood": ["flooded its output", "spam"],
    "test_teardown": ["SIGABRT", "in dies_in_teardown"],
    "test_assertion": ["At index 1 diff: 2 != 3"],
}


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_each_way_of_dying_fails_its_own_test_and_is_explained(run, pytester, options):
    pytester.makepyfile(test_a=WAYS_TO_DIE, test_b="def test_after(): pass")
    done = run("--junitxml=junit.xml", *options)
    done.assert_outcomes(failed=len(EXPLAINED), passed=4, skipped=1, xfailed=2)
    failures = {
        case.get("name"): case.findtext("failure") for case in ElementTree.parse("junit.xml").iter("testcase")
    }
    assert {
        name: [each for each in said if each not in failures[name]] for name, said in EXPLAINED.items()
    } == {name: [] for name in EXPLAINED}
    done.stdout.fnmatch_lines(["*Captured stdout call*", "captured words", "*from the child*"])


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_the_native_stack_comes_from_gdb(run, pytester):
    pytester.makepyfile(
        "import ctypes, pytest\n@pytest.mark.ckpt_isolated\ndef test_segv(): ctypes.string_at(0)"
    )
    run("--ckpt-native-stack").stdout.fnmatch_lines(
        ["*SIGSEGV*", "*in test_segv*", "*native stack:", "*#* in ffi_call*"]
    )


@pytest.mark.ckpt_isolated
def test_our_fixtures_work_in_an_isolated_test(ckpt_roundtrip, tiny_model):
    assert ckpt_roundtrip(tiny_model("gpt2")).outcome == "passed"


@pytest.mark.cuda(1)
def test_a_worker_can_use_cuda_after_pytest_has(ckpt_run):
    torch.ones(1, device="cuda")
    assert ckpt_run(lambda: torch.ones(1, device="cuda").item()).values == [1.0]


def test_ckpt_run_returns_each_ranks_value(ckpt_run):
    def add_up(offset):
        total = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(total)
        return dist.get_rank(), total

    assert ckpt_run(add_up, 10, world_size=3).values == [(0, 33), (1, 33), (2, 33)]
    assert ckpt_run(dist.is_initialized).values == [False]


def test_ckpt_run_lets_a_test_assert_how_something_crashes(ckpt_run):
    result = ckpt_run(
        lambda: (dist.get_rank() == 2 and os.abort()) or dist.barrier(), world_size=3, check=False
    )
    assert [(each.code, each.signal, each.ranks) for each in result.findings] == [("crashed", "SIGABRT", [2])]
    assert codes(ckpt_run(lambda: 1 / 0, check=False)) == ["raised"]
    with pytest.raises(AssertionError, match="SIGSEGV"):
        ckpt_run(ctypes.string_at, 0)


def test_minimize_finds_two_of_twelve_differences_in_at_most_forty_runs(ckpt_minimize, tmp_path):
    def train(guard=False, **settings):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(".")
        if settings["s1"] != settings["s8"]:
            raise ValueError("these two go together")
        if settings["s3"] and not guard:
            os.kill(os.getpid(), signal.SIGSEGV)
        if settings["s5"]:
            os.abort()

    good = {"same": 1, "guard": True, **{f"s{index}": 0 for index in range(11)}}
    bad = {"same": 1, **{f"s{index}": 1 for index in range(11)}}
    assert ckpt_minimize(train, good, bad) == {"guard": ABSENT, "s3": 1}
    assert len((tmp_path / "runs").read_text()) <= 40


def test_minimize_repeats_a_crash_that_comes_only_sometimes(ckpt_minimize, tmp_path):
    def flaky(a, b):
        if b:
            with open(tmp_path / "runs", "a") as runs:
                runs.write(".")
            if len((tmp_path / "runs").read_text()) % 3 == 0:
                os.abort()

    assert ckpt_minimize(flaky, {"a": 0, "b": 0}, {"a": 1, "b": 1}, repeats=3) == {"b": 1}


@pytest.mark.parametrize(("good", "said"), [(0, "good settings must work"), (2, "bad settings do not fail")])
def test_minimize_refuses_settings_that_are_not_as_claimed(ckpt_minimize, good, said):
    with pytest.raises(ValueError, match=said):
        ckpt_minimize(lambda x: 1 / x, {"x": good}, {"x": 1})


def test_an_assert_in_a_nested_function_gives_its_message(ckpt_run):
    def work():
        assert len("ab") == 3, "too short"

    assert "AssertionError: too short" in ckpt_run(work, check=False).findings[0].message.splitlines()[0]
