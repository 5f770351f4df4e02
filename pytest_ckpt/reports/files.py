"""Write a report in the format that its name asks for: JSON, Markdown or one self-contained page."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from pytest_ckpt.core.result import Result
from pytest_ckpt.reports import grid, text
from pytest_ckpt.reports.card import cards
from pytest_ckpt.reports.grid import by_cause, grids, not_run, reasons, tally, worst
from pytest_ckpt.reports.text import describe, describe_findings, printable

_CELLS = {
    "passed": "✅",
    "failed": "❌ failed",
    "xfailed": "⚠️ xfailed",
    "xpassed": "✅ xpassed",
    "skipped": "skipped",
}
_MOST_FAILURES = 3  # In full, for each cause.
_MOST_BYTES = 900_000  # GitHub drops a summary of more than 1 MiB.

SCHEMA = 1


def render_markdown(environment: Mapping[str, str], results: Sequence[Result]) -> str:
    blocks, size = [], 0
    for block in _blocks(environment, results):
        size += len(block.encode(errors="replace")) + 2
        if size > _MOST_BYTES:
            blocks.append("The rest is left out for its size. The JSON and HTML reports have it all.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _blocks(environment: Mapping[str, str], results: Sequence[Result]) -> Iterator[str]:
    yield f"## Checkpoints: {tally(results)}"
    yield ", ".join(_text(f"{name} {version}") for name, version in environment.items())
    yield from (_code(printable("\n".join(card))) for card in cards(results))
    for group in by_cause(results):
        yield f"### {len(group.results)} failed with {group.code}"
        for result in group.results[:_MOST_FAILURES]:
            yield _code(describe(result))
        if rest := group.results[_MOST_FAILURES:]:
            yield "With the same cause: " + ", ".join(
                _text(f"{r.case}/{r.route}/{r.topology}/{r.scenario}") for r in rest
            )
    for table in grids(results):
        yield f"### {table.scenario}"
        lines = [["case", *(_text(f"{route} {topology}") for route, topology in table.columns)]]
        lines.append(["---"] * len(lines[0]))
        lines += [
            [_text(label), *(_CELLS.get(worst(cell) or "", "") for cell in row)]
            for label, row in table.rows.items()
        ]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    for outcome in ("xfailed", "skipped"):
        if counted := reasons(results, outcome):
            yield "\n".join(f"- {count} {outcome}: {_text(reason)}" for reason, count in counted)
    for caution in {
        (caution.code, caution.cause): caution for result in results for caution in result.cautions
    }.values():
        yield f"### Caution: {caution.code}"
        yield _code(describe_findings([caution]))
    for name, why in not_run(results).items():
        yield "\n".join(f"- {name} was not checked in {n}: {_text(reason)}" for reason, n in why.items())


def _text(text: str) -> str:
    """One line that Markdown shows as it is. Entities are safe in a table, where backslashes are not."""
    line = " ".join(printable(text).split())
    return re.sub(
        r"[\\`*\[\]<>|&~!#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)", lambda match: f"&#{ord(match[0])};", line
    )


def _code(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def render_html(environment: Mapping[str, str], results: Sequence[Result]) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    templates = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    numbers = {id(result): number for number, result in enumerate(results)}
    return templates.from_string(source).render(
        environment=environment,
        results=results,
        grid=grid,
        title=text.title,
        printable=text.printable,
        runs=_runs,
        anchor=lambda result: f"t{numbers[id(result)]}",
    )


def _runs(row: str) -> list[tuple[int, list[int]]]:
    """The stretches of a map's row that differ, each as its level and its columns."""
    stretches = itertools.groupby(range(len(row)), key=row.__getitem__)
    return [(int(level), list(columns)) for level, columns in stretches if level != "0"]


def render_json(environment: Mapping[str, str], results: Sequence[Result]) -> str:
    report = {"schema": SCHEMA, "environment": environment, "results": list(map(dataclasses.asdict, results))}
    return json.dumps(report, indent=1) + "\n"


_FORMATS = {".json": render_json, ".md": render_markdown, ".html": render_html}


def write_report(path: Path, environment: Mapping[str, str], results: Sequence[Result]) -> None:
    """An earlier report is replaced only by a whole one."""
    text = _FORMATS[path.suffix.lower()](environment, results)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
