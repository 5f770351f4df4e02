"""A saved tokenizer and config have to fit the weights, whether or not the load reads them."""

from collections.abc import Iterator

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.inspection.configs import tensors_fit_their_configs
from pytest_ckpt.inspection.tokenizers import Overflow, overflows

_STAND_IN = 8
"""A model whose tokenizer has this many times its rows is a tiny one that stands in for the real one."""


def tokenizers_and_configs_fit(record: Record) -> Iterator[Remark]:
    trips = [trip for trip in record.saves() if trip.folder]
    if not trips:
        yield NotRun("no save finished")
    for trip in trips:
        assert trip.folder
        for each in tokenizers_fit(trip.folder):
            yield trip.labelled(each) if isinstance(each, Finding) else each
        # A built-in route builds from the config that it wrote, and any other failure says more.
        if (
            not record.setup.built_in_route
            and trip.came_back
            and trip.reference
            and not trip.reference.left_out
        ):
            yield from map(trip.labelled, _configs(trip.folder, len(trip.reference.expected.tensors)))


def tokenizers_fit(folder: Folder) -> Iterator[Finding | Note]:
    for each in overflows(folder):
        if isinstance(each, Overflow):
            is_stand_in = each.ids > _STAND_IN * each.rows
            yield Note(each.finding().message) if is_stand_in else each.finding()


def _configs(folder: Folder, tensors: int) -> Iterator[Finding]:
    """Where most names are missing, the config is that of a model inside the saved one."""
    findings = [each for each in tensors_fit_their_configs(folder) if isinstance(each, Finding)]
    if not any(each.code == "tensor-missing" and 2 * len(each.names) > tensors for each in findings):
        yield from findings
