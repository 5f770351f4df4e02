"""Real signals, dead servers and full disks."""

import contextlib
import operator
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from pytest_ckpt.workers.client import Server
from suites.projects import ONE_TEST, outcomes
from suites.subjects import Net, by, finding

HANGS = """
import os, signal, subprocess, time, torch
from pytest_ckpt import Case, Route

def hang(model, path, ctx):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    open(f"hanging-{ctx.rank}", "w").close()
    time.sleep(600)

def pytest_ckpt_cases():
    return [Case("linear", lambda: torch.nn.Linear(2, 3))]

def pytest_ckpt_routes():
    return [Route("hangs", hang, lambda fresh, path: fresh, topologies=["ddp"])]
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_no_worker_and_no_file_outlives_pytest(pytester, monkeypatch, number):
    pytester.makeconftest(HANGS)
    temporary = pytester.mkdir("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    command = [sys.executable, "-m", "pytest", "--ckpt-roundtrip", "--ckpt-route=hangs"]
    # A shell that runs CI in the background leaves SIGINT ignored.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as running:
        assert wait_until(lambda: len(list(pytester.path.glob("hanging-*"))) == 2, 300)
        workers = psutil.Process(running.pid).children(recursive=True)
        running.send_signal(number)
    assert len(workers) >= 6  # The server, a conductor, two ranks and their children.
    assert wait_until(lambda: not any(map(is_alive, workers)), 10)
    assert not list(temporary.glob("pytest-ckpt-*"))


@pytest.mark.slow
def test_a_scripts_finished_tests_are_reported_when_pytest_is_terminated(pytester):
    pytester.makepyfile(
        train="""
        import sys, time, torch
        time.sleep(600 * len(sys.argv[1:]))
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            model(torch.ones(1)).backward()
            optimizer.step()
            torch.save(model.state_dict(), "last.pt")
        """
    )
    options = "-v", "--ckpt-report=report.json", "--ckpt-script=python train.py", "--ckpt-resume={checkpoint}"
    command = [sys.executable, "-u", "-m", "pytest", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        assert any("PASSED" in line for line in running.stdout)
        running.terminate()
        card = running.stdout.read()
    assert "saved weights" in card
    assert "a full disk: the run was ended" in card
    assert running.returncode == pytest.ExitCode.INTERRUPTED
    assert "roundtrip" in (pytester.path / "report.json").read_text()


@pytest.mark.slow
def test_a_server_that_dies_is_restarted_and_costs_one_test_at_most(run, pytester):
    pytester.makeconftest(
        """
        import psutil, torch
        from pytest_ckpt import Case

        class KillsItsAncestors(torch.nn.Linear):
            def forward(self, input):
                conductor, server = psutil.Process().parents()[:2]
                server.kill()
                conductor.kill()

        def pytest_ckpt_cases():
            killer = Case("killer", lambda: KillsItsAncestors(2, 3), inputs=lambda model: (torch.ones(2),))
            return [killer, Case("next", lambda: torch.nn.Linear(2, 3))]
        """
    )
    done = run(*ONE_TEST, "--ckpt-jobs=1", cold=True)
    assert outcomes(done) == {"killer": "failed", "next": "passed"}
    assert done.results[0]["findings"][0]["code"] == "crashed"


def test_requests_in_the_queue_of_a_server_that_dies_are_sent_again():
    before = set(psutil.Process().children())
    with contextlib.closing(Server(warm_up="signal:pause")) as server:
        calls = [server.submit(partial(operator.neg, number)) for number in range(3)]
        (process,) = set(psutil.Process().children()) - before
        server._warm_up = "os:getpid"
        process.kill()
        assert [call.result() for call in calls] == [0, -1, -2]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_as_the_cause(ckpt_roundtrip):
    def save(model, path):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"weights")

    assert "folder is full" in finding(ckpt_roundtrip(Net, route=by(save), check=False), "save-raised").cause


@pytest.mark.slow
def test_where_a_fork_is_unsafe_workers_are_spawned(run, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_CKPT_START", "spawn")
    pytester.makepyfile(
        """
        import sys, torch.distributed as dist
        def test_spawned(ckpt_run):
            warm_up = "pytest_ckpt.runner.warm_up"
            run = ckpt_run(lambda: (dist.get_rank(), warm_up in sys.modules), world_size=2)
            assert run.values == [(0, False), (1, False)]
        """
    )
    assert pytester.runpytest_subprocess().ret == 0
