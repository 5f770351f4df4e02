"""The commands `inspect` and `diff`: their arguments, and what they found as text or JSON.

The checks import torch, so they are imported only once one of these commands runs.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.reports.text import describe_findings, printable

if TYPE_CHECKING:
    from pytest_ckpt.inspection.diff import Diff
    from pytest_ckpt.inspection.inspect import Inspection

SCHEMA = 1


def add_commands(commands: Any) -> None:
    """Each sets `run`, which takes the options and returns the exit status."""
    promises = {
        "description": "It only reads, and runs no code from a file.",
        "epilog": "Exit 0 if all is sound or equal, 1 with findings, and 2 on bad input.",
    }
    inspect = commands.add_parser("inspect", help="say whether checkpoints are sound", **promises)
    inspect.add_argument("paths", nargs="+", metavar="PATH", help="a file, a checkpoint's folder, or a run's")
    inspect.set_defaults(run=_inspect)
    outputs = inspect.add_mutually_exclusive_group()
    outputs.add_argument(
        "--newest", action="store_true", help="print only the path to resume from; exit 1 if there is none"
    )
    diff = commands.add_parser("diff", help="compare two checkpoints bitwise, across formats", **promises)
    diff.add_argument("a", metavar="A", help="the file or folder to go by")
    diff.add_argument("b", metavar="B", help="the one that should equal it")
    diff.set_defaults(run=_diff)
    for command in (outputs, diff):
        command.add_argument("--json", action="store_true", help="print the result as JSON")


@contextmanager
def _importing_nothing_from_here() -> Iterator[None]:
    """`python -m` looks for modules in the current folder first, which may be the checkpoint's."""
    before = sys.path[:]
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    try:
        yield
    finally:
        sys.path[:] = before


@_importing_nothing_from_here()
def _inspect(options: argparse.Namespace) -> int:
    from pytest_ckpt.inspection import progress
    from pytest_ckpt.inspection.inspect import inspect_checkpoint

    if options.newest:
        return _newest(options.paths)
    results, errors = [], []
    for path in options.paths:
        try:
            with progress.shown(True):
                results.append(inspect_checkpoint(path))
        except BadInput as error:
            errors.append(_refuse(error))
            continue
        if not options.json:
            print("\n" * (len(results) > 1) + describe_inspection(results[-1]), flush=True)
    if options.json:
        _print_json(results, errors)
    return 2 if errors else int(not all(results))


def _newest(paths: list[str]) -> int:
    """Standard output has the path alone, for a job file to use."""
    from pytest_ckpt.inspection import progress
    from pytest_ckpt.inspection.inspect import newest_checkpoint

    try:
        if len(paths) > 1:
            raise BadInput("--newest takes the folder of one run")
        with progress.shown(True), redirect_stdout(sys.stderr):  # A library may print when it is imported.
            newest = newest_checkpoint(paths[0], _explain_passing_over)
    except BadInput as error:
        _refuse(error)
        return 2
    if newest is None:
        print(printable(f"{paths[0]} has no checkpoint to resume from"), file=sys.stderr)
        return 1
    print(newest)
    return 0


def _explain_passing_over(found: Inspection) -> None:
    if found.findings or found.tensors:
        reason = found.findings[0].message.partition("\n")[0] if found.findings else "it has no optimizer"
        print(printable(f"passed over {found.path}: {reason}"), file=sys.stderr)


@_importing_nothing_from_here()
def _diff(options: argparse.Namespace) -> int:
    from pytest_ckpt.inspection import progress
    from pytest_ckpt.inspection.diff import diff_paths

    try:
        with progress.shown(True):
            result = diff_paths(options.a, options.b)
    except BadInput as error:
        errors = [_refuse(error)]
        if options.json:
            _print_json([], errors)
        return 2
    if options.json:
        _print_json([result], [])
    else:
        print(describe_diff(result))
    return int(bool(result.findings))


def _refuse(error: BadInput) -> str:
    print(printable(f"error: {error}").replace("\n", "\\n"), file=sys.stderr)
    return str(error)


def _print_json(results: Sequence[Any], errors: list[str]) -> None:
    fields = [dataclasses.asdict(result) for result in results]
    print(json.dumps({"schema": SCHEMA, "results": fields, "errors": errors}, indent=1))


def describe_inspection(inspection: Inspection) -> str:
    """A run's checkpoints each get a section. A note or a caution that several have is given once."""
    inner = sum(len(checkpoint.findings) for checkpoint in inspection.checkpoints)
    own = dataclasses.replace(inspection, findings=inspection.findings[: len(inspection.findings) - inner])
    if inspection.checkpoints:  # Its step is that of the newest checkpoint.
        own = dataclasses.replace(own, step=None, resumable=None)
    sections, said = [], set[str]()
    for found in (*inspection.checkpoints, own):
        rows = [("caution", f"{caution.code}  {caution.message}") for caution in found.cautions]
        rows += [("note", note) for note in found.notes]
        rows = [row for row in rows if _without_numbers(row) not in said]
        said.update(map(_without_numbers, rows))
        if found.findings or found.tensors or not found.checkpoints:
            sections.append(_section(_title(found), found.findings, rows))
        elif rows:
            sections.append(_section(found.path, [], rows))
    lines = [_answer(inspection, run, newest) for run, newest in inspection.runs.items()]
    return "\n\n".join([*sections, printable("\n".join(lines))]).rstrip()


def _without_numbers(row: tuple[str, str]) -> str:
    """The files of a run's checkpoints differ only in those."""
    return re.sub(r"\d+", "", row[1])


def _title(found: Inspection) -> str:
    facts = [] if found.step is None else [f"step {found.step}"]
    if found.findings:
        verdict = (
            "unverified" if all(finding.code == "unverified" for finding in found.findings) else "damaged"
        )
        facts += ["the weights are usable"] if found.usable else []
    else:
        verdict = f"sound  ({_count(found.tensors, 'tensor')}, {_count(found.files, 'file')})"
    if found.resumable:
        facts.append("training can go on")
    elif found.resumable is False and found.usable:
        facts.append("training cannot go on" if found.findings else "weights only")
    return f"{found.path}  {verdict}  {', '.join(facts)}".rstrip()


def _answer(inspection: Inspection, run: str, newest: str | None) -> str:
    return f"newest whole checkpoint: {newest or (f'none in {run}' if len(inspection.runs) > 1 else 'none')}"


def describe_diff(diff: Diff) -> str:
    verdict = "differ" if diff.findings else "are equal"
    rows = [("equal", listed(diff.equal, 12)), *(("note", note) for note in diff.notes)]
    title = f"{diff.a} and {diff.b} {verdict}  ({_count(diff.tensors, 'tensor')} compared)"
    return _section(title, diff.findings, rows)


def _section(title: str, findings: Sequence[Finding], rows: Sequence[tuple[str, str]]) -> str:
    return f"{printable(title)}\n\n{describe_findings(findings, closing=rows).strip()}".rstrip()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
