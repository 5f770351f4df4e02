"""What `inspect` and `diff` found, as text."""

from collections.abc import Sequence

from pytest_ckpt.core.result import Finding
from pytest_ckpt.inspection.diff import Diff
from pytest_ckpt.inspection.inspect import Inspection
from pytest_ckpt.reports.text import describe_findings, printable


def describe_inspection(inspection: Inspection) -> str:
    """A run's checkpoints each get a section. A note that several have is given once."""
    inner = sum(len(each.findings) for each in inspection.checkpoints)
    own = inspection.findings[: len(inspection.findings) - inner]
    sections, noted = [], set()
    for each, findings in (*((each, each.findings) for each in inspection.checkpoints), (inspection, own)):
        if findings or each.tensors or not each.checkpoints:
            verdict = (
                "damaged"
                if findings
                else f"sound  ({_count(each.tensors, 'tensor')}, {_count(each.files, 'file')})"
            )
            sections.append(
                _section(
                    f"{each.path}  {verdict}", findings, [note for note in each.notes if note not in noted]
                )
            )
            noted.update(each.notes)
    if inspection.checkpoints:
        sections.append(printable(f"newest whole checkpoint: {inspection.newest_whole or 'none'}"))
    return "\n\n".join(sections)


def describe_diff(diff: Diff) -> str:
    verdict = "differ" if diff.findings else "are equal"
    return _section(
        f"{diff.a} and {diff.b} {verdict}  ({_count(diff.tensors, 'tensor')} compared)",
        diff.findings,
        diff.notes,
    )


def _section(title: str, findings: Sequence[Finding], notes: Sequence[str]) -> str:
    body = describe_findings(findings, closing=[("note", note) for note in notes]).strip()
    return f"{printable(title)}\n\n{body}".rstrip()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
