"""The card with which each script ends: what its tests proved, and what they did not try."""

import re
import string
import textwrap
from collections.abc import Iterator, Sequence

from pytest_ckpt.core.result import ID_MARK, CardRow, Finding, Result
from pytest_ckpt.core.script import ROUTE

OUTPUT_IS_IN = "the script's output is in"
"""Begins a note that belongs to one failure's report, and not on the card."""
_WIDEST = 160
_TITLE_ROWS = ("device", "run")
_TOPICS = {
    "roundtrip": "saved weights",
    "resume": "a restart",
    "interrupt": "killed in a save",
    "preempt": "preempted",
    "disk-full": "a full disk",
    "reshard": "another number of ranks",
}
_TOPICS_OF_CODES = {
    "memory-grew": "memory",
    "slow-restart": "finding its place",
    "config-changed": "saved settings",
    "many-writers": "who writes",
}


def cards(results: Sequence[Result], was_ended: bool = False) -> list[list[str]]:
    """The lines of one card for each script among the results, of a run that `was_ended` before its time."""
    by_script: dict[tuple[str, str], list[Result]] = {}
    for result in (result for result in results if result.route == ROUTE):
        by_script.setdefault((result.nodeid.partition(ID_MARK)[0], result.case), []).append(result)
    return [_card(sorted(group, key=_in_order), was_ended) for group in by_script.values()]


def _in_order(result: Result) -> int:
    return list(_TOPICS).index(result.scenario) if result.scenario in _TOPICS else len(_TOPICS)


def _card(results: Sequence[Result], was_ended: bool) -> list[str]:
    every = _without_repeats([row for result in results for row in _rows(result)])
    latest = {row.topic: row for row in every if row.status == "right"}  # Several scenarios check the files.
    rows = [latest[row.topic] if row.status == "right" else row for row in every]
    rows = list(dict.fromkeys(row for row in rows if row.topic not in _TITLE_ROWS))
    warned = {row.topic for row in rows if row.status == "caution"}  # Only a restart may have shown it.
    rows = [row for row in rows if not (row.status == "fits" and row.topic in warned)]
    wrong = {row.topic for row in rows if row.status in ("FAILED", "UNVERIFIED")}
    rows = [row for row in rows if not (row.status == "right" and row.topic in wrong)]
    rows.sort(key=lambda row: row.topic in ("not tried", "note"))
    failed = [result for result in results[1:] if result.outcome == "failed" and result.scenario in _TOPICS]
    topics = [_TOPICS[each.scenario] for each in failed if not (each.scenario == "resume" and each.restored)]
    if unshown := [topic for topic in topics if all(row.topic != topic for row in rows)]:
        rows.append(CardRow("not tried", "", f"{', '.join(unshown)}: see the failure above"))
    rows += _not_tried(results, {row.topic for row in rows}, was_ended)
    notes = [note for result in results for note in result.notes if note != result.reason]
    rows += [CardRow("note", "", note) for note in dict.fromkeys(notes) if not note.startswith(OUTPUT_IS_IN)]
    left, middle = (
        max(map(len, column)) + 3 for column in ([r.topic for r in rows], [r.status for r in rows])
    )
    lines = [
        f"{row.topic:{left}}{row.status:{middle if row.status else 0}}{row.detail}   {row.line}"
        for row in rows
    ]
    return [_title(results, every), "", *map(str.rstrip, lines)]


def _without_repeats(rows: Sequence[CardRow]) -> list[CardRow]:
    """A fault of the reference is found in every scenario, and stands under the first.

    Its paths may have the time of each scenario's own run in them.
    """
    unique: dict[object, CardRow] = {}
    for row in rows:
        key = re.sub(r"\d+", "", row.detail) if row.status in ("FAILED", "UNVERIFIED", "caution") else row
        unique.setdefault(row.detail.rstrip(string.digits) if row.topic == "not tried" else key, row)
    return list(unique.values())


def _title(results: Sequence[Result], rows: Sequence[CardRow]) -> str:
    ran = next((result for result in results if result.model), None)
    if ran is None:
        return results[0].case
    last = {row.topic: row for row in rows}  # Only `roundtrip` leaves a run with one save as it is.
    device, run = (last.get(topic, CardRow(topic, "")) for topic in _TITLE_ROWS)
    ranks = f"{ran.world_size} ranks" if ran.world_size > 1 else ""
    where = [
        ran.topology,
        ranks,
        (device.status or ran.device.upper()) + f" ({device.detail})" * bool(device.detail),
    ]
    return "   ".join(filter(None, [ran.case, ", ".join(filter(None, where)), run.status]))


def _rows(result: Result) -> Iterator[CardRow]:
    """The checks' own rows, and one for each finding and caution that has none."""
    by_status: dict[str, list[str]] = {}
    detailed = [row for row in result.card if row.status == "restored"]
    for part, status in result.restored.items():
        if all(row.topic != part for row in detailed):
            by_status.setdefault(status, []).append(part)
    for status, parts in by_status.items():
        if status not in ("lost", "unused") and result.scenario == "resume":
            yield CardRow(", ".join(parts), *status.split(", as ", 1))
    untried = _TOPICS.get(result.scenario) if result.outcome == "skipped" else None
    unshown = ["caution"] + ["restored"] * (result.scenario != "resume")
    yield from (row for row in result.card if row.status not in unshown and row.topic != untried)
    is_itemized = any(row.status == "LOST" for row in result.card)
    for finding in result.findings:
        if not (is_itemized and finding.code == "resume-diverged" and result.scenario != "preempt"):
            yield _row(result, finding, "UNVERIFIED" if finding.code == "unverified" else "FAILED")
    yield from (_row(result, caution, "caution") for caution in result.cautions)


def _row(result: Result, finding: Finding, status: str) -> CardRow:
    topic = _TOPICS_OF_CODES.get(finding.code) or _TOPICS.get(result.scenario, result.scenario)
    if result.scenario == "roundtrip" and finding.code in ("raised", "crashed", "hung"):
        topic = "the whole run"
    elif finding.code == "work-lost" and any(
        row.topic == topic and row.status in ("survives", "right") for row in result.card
    ):
        topic = "finished work"
    headline = textwrap.shorten(finding.message.partition("\n")[0], _WIDEST, placeholder=" ...")
    return CardRow(topic, status, headline if status == "UNVERIFIED" else f"{finding.code}: {headline}")


def _not_tried(results: Sequence[Result], shown: set[str], was_ended: bool) -> Iterator[CardRow]:
    """A test that is skipped in the end may have `shown` a caution all the same."""
    by_reason: dict[str, list[str]] = {}
    for result in (result for result in results if result.outcome == "skipped"):
        if (topic := _TOPICS.get(result.scenario, result.scenario)) not in shown:
            by_reason.setdefault(result.reason, []).append(topic)
    yield from (CardRow("not tried", "", f"{', '.join(topics)}: {why}") for why, topics in by_reason.items())
    is_alone = all(result.world_size == 1 for result in results)
    ran = {result.scenario for result in results} | ({"reshard"} if is_alone else set())
    if others := [name for name in _TOPICS if name not in ran and (name != "roundtrip")]:
        topics = ", ".join(_TOPICS[name] for name in others)
        why = ": the run was ended" if was_ended else f" (--ckpt-scenario={','.join(others)})"
        yield CardRow("not tried", "", topics + why)
