"""Which tests the new routes, topologies and nodes make, and what is bad input."""

import sys

import pytest

from pytest_ckpt import Case
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Machine, Settings
from pytest_ckpt.plan.matrix import plan_jobs
from suites.subjects import Net, by


def plan(*users, world_size=None, **settings):
    given = {"world_size": world_size, "is_world_size_given": True} if world_size else {}
    return plan_jobs(Settings(**settings, **given), Machine({}, 0, 1 << 34), [Case("net", Net)], users)


def test_all_means_the_four_basic_topologies_unless_a_route_lists_more():
    def topologies(route, *names):
        return [job.topology for job in plan(route, routes=("mine",), topologies=names) if not job.skip]

    assert topologies(by(), "all") == ["single", "ddp", "fsdp1", "fsdp2"]
    assert topologies(by(topologies=["all"]), "all") == ["single", "ddp", "fsdp1", "fsdp2"]
    assert topologies(by(topologies=["ddp", "zero3"]), "all") == ["ddp", "zero3"]
    assert topologies(by(), "zero3", "tp") == ["zero3", "tp"]


def test_the_default_run_has_none_of_them():
    assert {job.topology for job in plan()} == {"single", "fsdp1", "fsdp2"}
    assert {job.route for job in plan()}.isdisjoint({"deepspeed", "lightning", "dcp-async"})


@pytest.mark.parametrize(
    ("topology", "nodes", "size"), [("tp", 1, 2), ("hsdp", 1, 4), ("fsdp2-tp", 3, 6), ("fsdp2", 3, 3)]
)
def test_the_world_size_is_the_least_that_fits(topology, nodes, size):
    (job,) = plan(routes=("dcp",), topologies=(topology,), nodes=nodes)
    assert (job.placement.world_size, job.placement.nodes) == (size, nodes)


def test_a_world_size_that_does_not_fit_the_mesh_is_bad_input_only_by_name():
    with pytest.raises(BadInput, match="3 does not fit the mesh of topology hsdp; use 4, 6, 8"):
        plan(routes=("dcp",), topologies=("hsdp",), world_size=3)
    jobs = plan(routes=("dcp",), topologies=("all",), world_size=3)
    assert [job.topology for job in jobs if job.skip] == ["hsdp", "fsdp2-tp"]


def test_a_world_size_that_does_not_fit_the_nodes_is_bad_input(run, ckpt_roundtrip):
    done = run("--ckpt-roundtrip", "--ckpt-nodes=2", "--ckpt-world-size=3")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "3 does not divide among 2 nodes; use 2, 4, 6" in done.text
    with pytest.raises(BadInput, match="nodes must be a whole number"):
        ckpt_roundtrip(Net, nodes=0)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ("deepspeed", {"routes": ("deepspeed",)}),
        ("deepspeed", {"topologies": ("zero3",)}),
        ("lightning", {"routes": ("lightning",)}),
    ],
)
def test_a_missing_extra_is_a_skip_unless_it_was_named(monkeypatch, extra, named):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(BadInput, match=rf"pytest-ckpt\[{extra}\]"):
        plan(**named)
    skips = {job.skip for job in plan(routes=("all",), topologies=("all",)) if job.route == extra}
    assert any(f"pytest-ckpt[{extra}]" in skip for skip in skips)
    assert None not in skips
