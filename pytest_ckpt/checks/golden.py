"""A stored golden has to be there, whole and in a format that this release knows."""

from collections.abc import Iterator

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.goldens.store import MANIFEST, Damaged, TooNew

_UPDATE = "Run again with --ckpt-golden-update, and commit what it writes."


def the_golden_can_be_read(record: Record) -> Iterator[Remark]:
    if record.golden is None:
        yield NotRun("only the golden scenario reads one")
        return
    entry, error = record.golden.entry, record.golden.error
    if isinstance(error, TooNew):
        advice = "A newer release wrote it.", "Upgrade pytest-ckpt."
        yield Finding("file-invalid", [MANIFEST], f"{entry / MANIFEST} {error}", *advice)
    elif isinstance(error, Damaged):
        cause = "The golden was edited, or changed by line-ending conversion or a missing Git LFS download."
        message = f"the golden in {entry} is damaged: {error.args[0]}"
        yield Finding(
            "file-invalid",
            list(error.args[1:]),
            message,
            cause,
            f"Restore it from version control. Or: {_UPDATE}",
        )
    elif error:
        message = f"there is no golden in {entry}: store one with --ckpt-golden-update"
        yield Finding(
            "golden-missing", [], message, "The test is new, or its case or route was renamed.", _UPDATE
        )
