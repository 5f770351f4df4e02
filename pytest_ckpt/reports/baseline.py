"""An earlier JSON report, whose findings a run accepts."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Job
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, Result
from pytest_ckpt.core.script import ROUTE
from pytest_ckpt.reports.files import SCHEMA

T = TypeVar("T")
Found = dict[str, set[str]]
"""For each finding code, the `marks` of its findings."""


@dataclass(frozen=True)
class Baseline:
    tests: dict[tuple[str, ...], Found]

    @classmethod
    def read(cls, path: Path) -> Self:
        tests: dict[tuple[str, ...], Found] = {}
        try:
            report = json.loads(path.read_bytes())
            if report["schema"] > SCHEMA:
                raise ValueError(f"it has schema {report['schema']}, from a newer pytest-ckpt")
            for result in _of(list, report["results"]):
                found = tests.setdefault(_test(result), {})
                for finding in _of(list, result["findings"]):
                    names = [_of(str, name) for name in _of(list, finding["names"])]
                    code, message = _of(str, finding["code"]), _of(str, finding.get("message", ""))
                    found.setdefault(code, set()).update(
                        Finding(code, names, message, signal=finding.get("signal")).marks
                    )
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"--ckpt-baseline={path} cannot be read as a JSON report: {reason}") from None
        return cls(tests)

    def given_to(self, job: Job, nodeid: str) -> Job:
        return replace(job, accepted=self.tests.get(_test({**vars(job), "nodeid": nodeid}), {}))

    def summary(self, results: Iterable[Result]) -> Iterator[str]:
        """What has been fixed. A test that fails anew, or is skipped, may only hide what it had."""
        now: dict[tuple[str, ...], list[Result]] = {}
        for result in results:
            now.setdefault(_test(vars(result)), []).append(result)
        if now and self.tests and now.keys().isdisjoint(self.tests):
            yield "the baseline has none of these tests; their ids depend on pytest's rootdir"
        for test, ran in now.items():
            if any(result.outcome in ("failed", "skipped") for result in ran):
                continue
            left = {
                (finding.code, name)
                for result in ran
                for finding in result.findings
                for name in finding.marks
            }
            for code, names in self.tests.get(test, {}).items():
                if gone := sorted(name for name in names if (code, name) not in left):
                    yield f"fixed since the baseline: {test[0]}: {code} {listed(gone)}".rstrip()


def _test(fields: Mapping[str, object]) -> tuple[str, ...]:
    """What tells tests apart, and the calls of the fixture in one. Only a script's run shows its topology."""
    names = ["nodeid", "case", "route", "scenario", *["topology"] * (fields.get("route") != ROUTE)]
    return tuple(_of(str, fields[name]) for name in names)


def _of(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not a {kind.__name__}")
    return value
