"""Races between ranks and saves in the background, each beside a sound twin."""

import pytest
import torch
from accelerate import Accelerator

from suites.routes.racing_saves import EXAMPLES, by_pool, copied, handing_over, poll, write
from suites.subjects import Net, by, codes, finding, llama, load_pretrained

CHECKS = ("writers", "races", "background")


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sampled
def test_the_verdict(ckpt_roundtrip, name):
    each = EXAMPLES[name]
    result = ckpt_roundtrip(Net, route=each.route, topology=each.topology, check=False, **each.options)
    checks = [result.checks[name] for name in CHECKS]
    if each.code:
        assert codes(result)[:1] == [each.code], result.findings
        assert each.said in result.findings[0].message
        assert "failed" in checks
    else:
        assert (result.outcome, checks) == ("passed", ["passed"] * 3), result.findings


def test_the_error_of_a_returned_future_is_the_saves(ckpt_roundtrip):
    result = ckpt_roundtrip(Net, route=by_pool(copied, name="missing/model.pt"), check=False)
    assert "does not exist" in finding(result, "save-raised").message


def test_a_marker_elsewhere_does_not_outlast_its_run(ckpt_roundtrip, tmp_path):
    marker = tmp_path / "new" / "done"

    def mark(path):
        marker.parent.mkdir()
        marker.write_text("done")

    ckpt_roundtrip(Net, route=handing_over(poll(lambda path: marker.exists()), mark), topology="ddp")
    assert marker.read_text() == "done"


def test_a_library_that_lists_on_every_rank_and_writes_on_one(ckpt_roundtrip):
    def save(model, path):
        Accelerator().save_model(model, path)
        if torch.distributed.get_rank() == 0:
            model.module.config.save_pretrained(path)
            model.module.generation_config.save_pretrained(path)

    ckpt_roundtrip(llama, route=by(save, load_pretrained), topology="ddp")


def test_a_legacy_file_is_audited(ckpt_roundtrip):
    def save(model, path):
        write(model, path)
        torch.save(model.state_dict(), path / "legacy.pt", _use_new_zipfile_serialization=False)
        (path / "legacy.pt").write_bytes((path / "legacy.pt").read_bytes()[:-9])

    assert finding(ckpt_roundtrip(Net, route=by(save), check=False), "file-invalid").names == ["legacy.pt"]


def test_the_built_in_routes_are_run_once(run):
    options = "--ckpt-model=gpt2 --ckpt-route=dcp,accelerate,trainer --ckpt-topology=fsdp2 --ckpt-debug"
    results = run("--ckpt-roundtrip", "--ckpt-scenario=roundtrip", "-k", "untied", *options.split()).results
    assert {result["checks"][name] for result in results for name in CHECKS} == {"passed"}
    assert [line for result in results for line in result["events"] if line.startswith("experiment")] == []
