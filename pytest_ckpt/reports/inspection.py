"""The commands `inspect` and `diff`: their arguments, and what they found as text or JSON.

The checks import torch, so they are imported only once one of these commands runs.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pytest_ckpt.core.errors import BadInput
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
    diff = commands.add_parser("diff", help="compare two checkpoints bitwise, across formats", **promises)
    diff.add_argument("a", metavar="A", help="the file or folder to go by")
    diff.add_argument("b", metavar="B", help="the one that should equal it")
    diff.set_defaults(run=_diff)
    for command in (inspect, diff):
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
