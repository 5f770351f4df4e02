"""From findings to an outcome, given what the user and the table of known faults expect."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_ckpt.core.job import Job
from pytest_ckpt.core.result import Finding, Outcome
from pytest_ckpt.plan.faults.fault import Fault


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    hints: Sequence[str] = ()


def possible(faults: Iterable[Fault], job: Job) -> list[Fault]:
    """The faults that the job may meet, depending on its model."""

    def applies(fault: Fault) -> bool:
        axes = (
            (fault.routes, job.route),
            (fault.topologies, job.topology),
            (fault.scenarios, job.scenario),
            (fault.dtypes, job.dtype or "float32"),
        )
        if fault.needs_nodes and job.placement.nodes == 1:
            return False
        return all(not listed or value in listed for listed, value in axes) and fault.is_installed()

    return [fault for fault in faults if applies(fault)]


def applicable(
    faults: Iterable[Fault], model: Mapping[str, Any], probed: Mapping[str, Collection[str]]
) -> list[Fault]:
    """Those of the faults that hold for this model. `probed` has what each one's probe found in it."""
    return [
        replace(fault, probed=probed.get(fault.key, ()))
        for fault in faults
        if not fault.models or model.get("type") in fault.models
        if fault.form in (None, "tied" if model.get("tied") else "untied")
        if fault.probe is None or probed.get(fault.key)
    ]


def decide(
    findings: Sequence[Finding],
    xfail: Mapping[str, str],
    faults: Sequence[Fault],
    *,
    built_in: bool,
    accepted: Mapping[str, Collection[str]] | None = None,
) -> Verdict:
    """The table excuses a finding only on a built-in case. On a user's it gives a hint.

    `accepted` has the baseline's names for each code.
    """
    excusing = faults if built_in else ()
    if not findings:
        expected = [*xfail.values(), *map(str, excusing)]
        return Verdict("xpassed", "; ".join(expected)) if expected else Verdict("passed")
    reasons = [
        reason for finding in findings for reason in _excuses(finding, xfail, excusing, accepted or {})
    ]
    if None not in reasons:
        return Verdict("xfailed", "; ".join(dict.fromkeys(map(str, reasons))))
    hints = [f"a known fault of {fault}" for fault in faults if any(map(fault.explains, findings))]
    return Verdict("failed", hints=hints)


def _excuses(
    finding: Finding,
    xfail: Mapping[str, str],
    faults: Sequence[Fault],
    accepted: Mapping[str, Collection[str]],
) -> list[str | None]:
    """Why each of the finding's names is expected, or None for one that is not."""
    entries = [(*key.partition(":")[::2], reason) for key, reason in xfail.items()]
    known = next((str(fault) for fault in faults if fault.explains(finding)), None)

    def excuse(mark: str) -> str | None:
        for code, pattern, reason in entries:
            if code == finding.code and re.search(pattern, mark if finding.names else finding.message):
                return reason
        return known or ("the baseline has it too" if mark in accepted.get(finding.code, ()) else None)

    return list(map(excuse, finding.marks))
