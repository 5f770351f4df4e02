"""What only a GPU can show. With just one, ranks share it by `suites.one_gpu`."""

import os

import pytest
import torch
from torch import nn

from pytest_ckpt import Case
from suites.projects import outcomes
from suites.subjects import Net, by, finding, save, tied_llama

pytestmark = pytest.mark.cuda(1)


def test_single_runs_on_a_gpu(ckpt_roundtrip):
    result = ckpt_roundtrip(tied_llama)
    assert (result.device, result.outputs_compared) == ("cuda", True)


def test_views_and_shared_buffers_reach_the_gpu_as_they_were_built(ckpt_roundtrip):
    def build():
        model = Net()
        model.rows = nn.Parameter(model.layers[0].weight.data[1:3])
        model.register_buffer("mean", model.norm.running_mean)
        return model

    def check_and_save(model, path, ctx):
        assert model.rows.is_cuda
        assert model.rows.data_ptr() == model.layers[0].weight[1].data_ptr()
        assert model.mean is model.norm.running_mean
        save(model, path, ctx)

    assert ckpt_roundtrip(build, route=by(check_and_save)).outputs_compared


def test_a_model_that_works_only_on_cpu_is_told_the_option(ckpt_roundtrip):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.ones(2)

    case = Case("masked", lambda: Masked(2, 2), inputs=lambda model: (torch.ones(2),))
    assert "--ckpt-device=cpu" in finding(ckpt_roundtrip(case, route="torch", check=False), "raised").fix


def test_a_module_that_initializes_cuda_is_kept_out_of_the_server(run, pytester):
    pytester.makepyfile(
        eager="import torch; torch.cuda.init()",
        test_forks="""
        import sys

        def test_forks(ckpt_run):
            def look():
                return "eager" in sys.modules, "this" in sys.modules, "torch.distributed.fsdp" in sys.modules

            assert ckpt_run(look).values == [(False, True, True)]
        """,
    )
    run("--ckpt-preload=eager,this", cold=True).assert_outcomes(passed=1)


def test_the_cpu_is_used_alone_when_it_is_asked_for(run, pytester):
    pytester.makepyfile("""
        import torch

        def test_hidden(ckpt_run):
            assert ckpt_run(torch.cuda.is_available).values == [False]
    """)
    options = "--ckpt-model=llama", "--ckpt-route=trainer,accelerate", "--ckpt-device=cpu"
    done = run("--ckpt-roundtrip", *options)
    done.assert_outcomes(passed=9)
    assert {result["device"] for result in done.results} == {"cpu"}


def test_a_gpu_that_cannot_be_used_is_named_and_left_alone(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.0000001")
    options = "--ckpt-roundtrip", "--ckpt-model=gpt2", "--ckpt-route=torch"
    done = run(*options, cold=True)
    assert "the GPU cannot be used: CUDA out of memory" in done.text
    assert set(outcomes(done, "device").items()) == {("cpu", "passed")}
    refused = run(*options, "--ckpt-device=cuda", cold=True)
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    assert "cannot use the GPU: CUDA out of memory" in refused.text


@pytest.fixture
def run_over_nccl(run, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    sharing = ["--ckpt-preload=suites.one_gpu"] if torch.cuda.device_count() < 2 else []
    return lambda *arguments: run(*sharing, "--ckpt-device=cuda", *arguments, cold=True)


def test_ranks_run_over_nccl(run_over_nccl):
    options = "--ckpt-model=llama", "--ckpt-route=pretrained,dcp", "--ckpt-topology=ddp,fsdp1,fsdp2"
    done = run_over_nccl("--ckpt-roundtrip", *options)
    done.assert_outcomes(passed=12)
    assert {result["backend"] for result in done.results} == {"nccl"}


def test_a_deadlock_and_a_crash_over_nccl_are_explained(run_over_nccl, pytester):
    pytester.makepyfile("""
        import pytest
        from suites.routes.wrong_saves import MISTAKES
        from suites.subjects import llama

        @pytest.mark.parametrize("name", ["gathers on rank 0", "barrier on rank 0", "segfault"])
        def test_explained(ckpt_roundtrip, name):
            mistake = MISTAKES[name]
            result = ckpt_roundtrip(llama, route=mistake.wrong, topology=mistake.topology, check=False)
            [found] = result.findings
            assert (result.backend, found.code, found.ranks) == ("nccl", mistake.code, list(mistake.ranks))
            assert "no end after" not in found.message
    """)
    run_over_nccl("--ckpt-timeout=60").assert_outcomes(passed=3)
