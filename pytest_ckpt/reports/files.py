"""Write a report in the format that its name asks for: JSON, Markdown or one self-contained page."""

import dataclasses
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from pytest_ckpt.core.result import Result
from pytest_ckpt.reports import grid, text
from pytest_ckpt.reports.markdown import render_markdown

SCHEMA = 1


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
