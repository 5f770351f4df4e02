"""Write a report in the format that its name asks for."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_ckpt.core.result import Result
from pytest_ckpt.reports.html import render_html
from pytest_ckpt.reports.markdown import render_markdown

SCHEMA = 1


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
