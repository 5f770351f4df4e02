"""Checks on records that are made by hand, with no process."""

import pytest
import torch
from torch import nn

from pytest_ckpt.checks.record import Record, ResumeTrial, RoundTrip, Setup
from pytest_ckpt.checks.table import CHECKS, judge
from pytest_ckpt.core.events import (
    Built,
    FileOperation,
    Finished,
    Launch,
    Raised,
    RankLog,
    Sharded,
    Skipped,
    Stage,
    Warned,
)
from pytest_ckpt.formats import Contents, Folder
from pytest_ckpt.recording.events import Loaded, Reference
from pytest_ckpt.recording.training import Step, fingerprints
from pytest_ckpt.state.matching import Elements
from pytest_ckpt.state.state import State, assemble, lazily, read_module
from pytest_ckpt.state.wrappers import Region

SOURCE, OTHER = torch.tensor([1.1, 2.3]), torch.tensor([5.0, 7.0])


def launch(*ranks, ending=Finished()):  # noqa: B008
    return Launch([RankLog(index, [*events, ending]) for index, events in enumerate(ranks)])


def state(**tensors):
    return State(lazily(tensors))


def record_of(tmp_path, in_file, loaded, *said):
    folder = Folder(tmp_path, ["model.pt"], {"model.pt": Contents(lazily(in_file))}, {}, [])
    load = launch([Stage("load"), *said, Loaded(state(a=SOURCE + 1, w=loaded), state(w=OTHER).digests())])
    trip = RoundTrip(Reference(state(a=SOURCE + 1, w=SOURCE)), launch([]), folder, load)
    return Record(launches=[trip.save, load], trips=[trip])


@pytest.mark.parametrize(
    ("in_file", "loaded", "code", "cause"),
    [
        ({"w": SOURCE}, SOURCE * 2, "bits-changed", "The load changes"),
        ({"w": SOURCE * 2}, SOURCE * 2, "bits-changed", "The save changes"),
        ({"w": SOURCE}, OTHER, "bits-changed", "model.pt holds the right values, but the load never set it"),
        ({"v": SOURCE}, OTHER, "tensor-missing", "holds the right values as v"),
        ({}, OTHER, "tensor-missing", "The save left it out"),
        ({"w": SOURCE.half()}, SOURCE.half(), "dtype-changed", "The save casts"),
        ({"w": SOURCE}, SOURCE.half(), "dtype-changed", "The load casts"),
        ({"w": SOURCE.half()}, SOURCE.half().float(), "bits-changed", "In the save, the values are rounded"),
        ({"w": SOURCE * 2}, SOURCE * 3, "bits-changed", "neither the source's nor the loaded model's"),
    ],
)
def test_three_states_name_the_side_at_fault(tmp_path, in_file, loaded, code, cause):
    (finding,) = judge(record_of(tmp_path, {"a": SOURCE + 1, **in_file}, loaded)).findings
    assert (finding.code, finding.names) == (code, ["w"])
    assert cause in finding.cause


def test_every_check_passes_fails_or_says_why_not(tmp_path):
    checks = judge(record_of(tmp_path, {"a": SOURCE + 1, "w": SOURCE}, SOURCE, Warned("odd"))).checks
    assert list(checks) == list(CHECKS)
    assert (checks["tensors"], checks["warnings"]) == ("passed", "failed")
    assert checks["training"] == "no training was resumed"


def test_no_check_passes_on_an_empty_record():
    assert {"passed", "failed"}.isdisjoint(judge(Record()).checks.values())


def test_a_skip_keeps_the_findings_before_it():
    whole = launch(*[[Built("net", 10, False, None), Sharded(None, 10)]] * 2)
    setup = Setup(sharding="FSDP2", route_wraps=True)
    judgement = judge(Record(setup, [whole, launch([], ending=Skipped("no loader"))]))
    assert ([each.code for each in judgement.findings], judgement.skip) == (["not-sharded"], "no loader")


@pytest.mark.parametrize(
    ("stage", "route", "users_line", "cause"),
    [
        ("fill", None, "", "pytest-ckpt's own fill"),
        ("record", None, "", "pytest-ckpt raised"),
        ("save", "torch", "", "The built-in route torch"),
        ("save", "torch", "model.py:3", "Your code raised, at model.py:3"),
    ],
)
def test_an_error_is_blamed_on_whose_code_it_was(stage, route, users_line, cause):
    failed = launch([Stage(stage)], ending=Raised("KeyError", "x", "", "library.py:1", users_line))
    assert cause in judge(Record(Setup(built_in_route=route), [failed])).findings[0].cause


@pytest.mark.parametrize(
    ("restored", "cause"),
    [
        ({}, "has no state after the load"),
        ({"w.exp_avg": SOURCE.bfloat16()}, "cast to bfloat16"),
        ({"w.exp_avg": SOURCE.half().float()}, "cast to float16"),
        ({"w.exp_avg": OTHER}, "other values"),
    ],
)
def test_each_difference_in_an_optimizer_has_its_own_cause(restored, cause):
    states = (fingerprints(lazily(each)) for each in ({"w.exp_avg": SOURCE}, restored))
    whole, resumed = (launch([Step(2, {"optimizer": state})]) for state in states)
    (finding,) = judge(Record(trainings=[ResumeTrial(whole, resumed, 2)])).findings
    assert cause in finding.cause


def test_each_rank_sees_its_own_copy_of_a_replicated_piece():
    def share(values, start):
        return State(
            lazily({"w": torch.tensor(values)}),
            regions={"w": Region([3], (range(start, start + len(values)),))},
        )

    wholes = assemble([share([1.0, 2.0], 0), share([3.0], 2), share([1.0, 9.0], 0)])
    assert [wholes[rank].tensors["w"].read().tolist() for rank in (0, 2)] == [[1, 2, 3], [1, 9, 3]]


def test_wrappers_leave_the_names_alone():
    model = nn.Sequential(nn.Linear(2, 2))
    wrapped = torch.compile(nn.DataParallel(nn.Sequential(torch.compile(model[0]))))
    assert read_module(wrapped).digests() == read_module(model).digests()


def test_an_error_that_only_mentions_dtensor_is_not_blamed_on_the_gather():
    def cause(*functions):
        error = Raised("RuntimeError", "got mixed Tensor and DTensor", "", "x.py:1", "train.py:3", functions)
        return judge(Record(launches=[launch([Stage("save")], ending=error)])).findings[0].cause

    assert "shards" in cause("save", "save_file")
    assert "train.py:3" in cause("save", "average")


def test_ranks_that_make_one_folder_are_told_of_their_race():
    make = FileOperation("make the folder", "/out/step-2", "train.py:3")
    error = Raised("FileExistsError", "File exists", "", "os.py:1", "train.py:3")
    ranks = [RankLog(0, [make, Finished()]), RankLog(1, [make, error])]
    (finding,) = judge(Record(launches=[Launch(ranks)])).findings
    assert (finding.code, finding.fix, finding.ranks) == ("race", "Pass exist_ok=True.", [0, 1])


def test_a_tensor_is_found_among_others_only_with_every_one_of_its_values():
    weight = torch.randn(30, 20)
    saved = Elements(lazily({"top": weight[:9].T.half(), "rest": weight[9:].half()}).values())
    others = {
        value: weight.flatten().index_fill(0, torch.tensor(599), value) for value in (-99, 99, torch.nan)
    }
    assert [saved.has(each) for each in lazily({"same": weight, **others}).values()] == [True, *[False] * 3]
