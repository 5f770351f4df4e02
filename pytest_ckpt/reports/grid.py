"""The results arranged for any format: cases against routes and topologies, and failures by cause."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_ckpt.core.result import NOT_APPLICABLE, Outcome, Result
from pytest_ckpt.core.script import ROUTE

# Worst first: a cell with several results shows the first of their outcomes.
MARKS: dict[Outcome, str] = {"failed": "F", "xfailed": "x", "xpassed": "X", "passed": ".", "skipped": "s"}


@dataclass(frozen=True)
class Grid:
    """One scenario. A row is a case, with its dtype if it ran in several; a column, a route and topology."""

    scenario: str
    columns: list[tuple[str, str]]
    rows: dict[str, list[list[Result]]]


@dataclass(frozen=True)
class Cause:
    code: str
    cause: str
    fix: str
    results: list[Result]


def grids(results: Sequence[Result]) -> list[Grid]:
    dtypes: dict[str, set[str | None]] = {}
    for result in results:
        dtypes.setdefault(result.case, set()).add(result.dtype)
    found = []
    for scenario in dict.fromkeys(result.scenario for result in results):
        cells: dict[str, dict[tuple[str, str], list[Result]]] = {}
        for each in (result for result in results if result.scenario == scenario):
            label = (
                f"{each.case} {each.dtype}"
                if each.dtype and len(dtypes[each.case] - {None}) > 1
                else each.case
            )
            cells.setdefault(label, {}).setdefault((each.route, each.topology), []).append(each)
        seen = list(dict.fromkeys(column for row in cells.values() for column in row))
        routes = [route for route, _ in seen]
        columns = sorted(seen, key=lambda column: routes.index(column[0]))
        rows = {label: [row.get(column, []) for column in columns] for label, row in cells.items()}
        found.append(Grid(scenario, columns, rows))
    return found


def worst(results: Iterable[Result]) -> Outcome | None:
    outcomes = {result.outcome for result in results}
    return next((outcome for outcome in MARKS if outcome in outcomes), None)


def by_cause(results: Iterable[Result]) -> list[Cause]:
    """The failures, grouped by their root finding's code and cause. The largest group comes first."""
    groups: dict[tuple[str, str], Cause] = {}
    for result in results:
        if result.outcome == "failed" and result.findings:
            root = result.findings[0]
            groups.setdefault(
                (root.code, root.cause), Cause(root.code, root.cause, root.fix, [])
            ).results.append(result)
    return sorted(groups.values(), key=lambda group: -len(group.results))


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in MARKS if counts[outcome]) or "no tests"


def not_run(results: Iterable[Result]) -> dict[str, Counter[str]]:
    """For each check that some test did not run, how many tests gave each reason.

    A script has its card instead.
    """
    counts: dict[str, Counter[str]] = {}
    for result in results:
        for name, state in result.checks.items():
            if (
                state not in ("passed", "failed", NOT_APPLICABLE)
                and result.outcome != "skipped"
                and result.route != ROUTE
            ):
                counts.setdefault(name, Counter())[state] += 1
    return counts


def reasons(results: Iterable[Result], outcome: Outcome) -> list[tuple[str, int]]:
    return Counter(result.reason for result in results if result.outcome == outcome).most_common()
