"""One self-contained page."""

import itertools
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2

from pytest_ckpt.core.result import Result
from pytest_ckpt.reports import grid, text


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
