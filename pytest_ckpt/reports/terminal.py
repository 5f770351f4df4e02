"""The summary that ends the terminal output."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import ID_MARK, Finding, Result
from pytest_ckpt.core.script import ROUTE
from pytest_ckpt.reports.card import cards
from pytest_ckpt.reports.grid import MARKS, Grid, by_cause, grids, not_run, reasons, worst
from pytest_ckpt.reports.text import describe_findings, printable

_MOST_ROWS = 40
_MOST_REASONS = 5
_NO_BREAK = "\N{NO-BREAK SPACE}"


def summary(results: Sequence[Result], width: int, *, verbose: bool, was_ended: bool = False) -> list[str]:
    """The routes' generated tests as a grid, each script's card, and the notes and cautions."""
    routes = [result for result in results if result.route != ROUTE]
    generated = [result for result in routes if ID_MARK in result.nodeid]
    blocks = [
        _overview(generated, width, verbose) if generated else [],
        _unchecked(routes, width, verbose),
        _notes(routes, verbose),
        *cards(results, was_ended),
        *_cautions(results),
    ]
    return [printable(line) for block in filter(None, blocks) for line in ("", *block)][1:]


def _notes(results: Sequence[Result], verbose: bool) -> list[str]:
    """Those of a failed test stand in its own report."""
    passed = (result for result in results if result.outcome in ("passed", "xpassed"))
    counted = Counter(
        note for result in passed for note in result.notes if note != result.reason
    ).most_common()
    lines = [f"note ({count}): {note}" for note, count in counted[: None if verbose else _MOST_REASONS]]
    return lines + [f"and {len(counted) - len(lines)} more notes (-v shows them)"] * (
        len(counted) > len(lines)
    )


def _cautions(results: Sequence[Result]) -> Iterator[list[str]]:
    groups: dict[tuple[str, str], list[tuple[Result, Finding]]] = {}
    for result in results:
        for caution in result.cautions:
            groups.setdefault((caution.code, caution.cause), []).append((result, caution))
    for group in groups.values():
        tests = listed([f"{result.case}/{result.route}/{result.scenario}" for result, _ in group])
        yield [
            f"caution for {tests} (--ckpt-strict fails on it)",
            *describe_findings([group[0][1]]).split("\n"),
        ]


def _overview(results: Sequence[Result], width: int, verbose: bool) -> list[str]:
    lines = [line for grid in grids(results) for line in _grid(grid, width, verbose)]
    seen = {result.outcome for result in results}
    lines.append("  ".join(f"{mark} {outcome}" for outcome, mark in MARKS.items() if outcome in seen))
    for outcome in ("skipped", "xfailed"):
        counted = reasons(results, outcome)
        lines += [
            f"{count} {outcome}: {reason}" for reason, count in counted[: None if verbose else _MOST_REASONS]
        ]
        if not verbose and len(counted) > _MOST_REASONS:
            lines.append(f"and {len(counted) - _MOST_REASONS} more reasons (-v shows them)")
    for group in by_cause(results):
        tests = [
            f"{result.case}/{result.route}/{result.topology}/{result.scenario}" for result in group.results
        ]
        rest = f" and {len(tests) - 4} more" if len(tests) > 4 else ""
        lines += ["", f"{len(tests)} failed with {group.code}: {', '.join(tests[:4])}{rest}"]
        lines += [
            f"  {label}  {text}" for label, text in (("cause", group.cause), ("fix  ", group.fix)) if text
        ]
    return lines


def _unchecked(results: Sequence[Result], width: int, verbose: bool) -> list[str]:
    counts = not_run(results)
    totals = ", ".join(f"{name} ({why.total()})".replace(" ", _NO_BREAK) for name, why in counts.items())
    wrapped = textwrap.wrap(totals and f"checks that did not run (-v says why): {totals}", width)
    lines = [line.replace(_NO_BREAK, " ") for line in wrapped]
    if verbose:
        lines += [f"  {name} ({n}): {reason}" for name, why in counts.items() for reason, n in why.items()]
    passed = (result for result in results if result.outcome in ("passed", "xpassed"))
    # Resumed training compares losses, which says more than outputs do.
    if blind := not_run(each for each in passed if each.checks.get("training") != "passed").get("outputs"):
        lines.append(f"{blind.total()} passed on weights alone: their outputs were not compared")
    return lines


def _grid(grid: Grid, width: int, verbose: bool) -> Iterator[str]:
    rows = grid.rows
    if len(rows) > _MOST_ROWS and not verbose:
        rows = {
            label: row
            for label, row in rows.items()
            if worst(itertools.chain(*row)) not in ("passed", "skipped")
        }
    left = max(map(len, [grid.scenario, *rows])) + 2
    # A route is a block of columns. Blocks that do not fit the terminal go into a further table.
    tables: list[list[tuple[str, list[int], int]]] = [[]]
    for route, group in itertools.groupby(range(len(grid.columns)), key=lambda index: grid.columns[index][0]):
        indexes = list(group)
        size = max(len(route), sum(len(grid.columns[index][1]) + 1 for index in indexes) - 1) + 2
        if tables[-1] and left + sum(block[2] for block in tables[-1]) + size - 2 > width:
            tables.append([])
        tables[-1].append((route, indexes, size))

    def line(label: str, texts: Sequence[str], blocks: list[tuple[str, list[int], int]]) -> str:
        parts = (
            " ".join(texts[i].ljust(len(grid.columns[i][1])) for i in indexes).ljust(size)
            for _, indexes, size in blocks
        )
        return (label.ljust(left) + "".join(parts)).rstrip()

    for blocks in tables:
        yield (grid.scenario.ljust(left) + "".join(route.ljust(size) for route, _, size in blocks)).rstrip()
        yield line("", [topology for _, topology in grid.columns], blocks)
        for label, row in rows.items():
            yield line(label, [MARKS[outcome] if (outcome := worst(cell)) else "" for cell in row], blocks)
        if hidden := len(grid.rows) - len(rows):
            yield f"{hidden} more cases passed or were skipped (-v shows them)"
        yield ""
