"""From how the ranks ended to findings: who is at fault, why, and what to do."""

import re
import signal
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from pytest_ckpt.checks import blame, errors, order
from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.events import Died, Launch, LoaderKeys, Raised, RankLog, Stalled, Warned
from pytest_ckpt.core.phrasing import more, name_ranks
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.recording.events import FirstLoad
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import PACKAGE

_RAISED_CODES = {"save": "save-raised", "load": "load-raised"} | dict.fromkeys(
    ("build", "prepare", "fill", "wrap"), "build-raised"
)
_DURING = {
    "build": " while building the model",
    "wrap": " while wrapping the model",
    "save": " while saving",
    "load": " while loading",
    "observe": " in observe",
    "forward": " in the forward pass",
    "train": " while training",
    "saved": " after the save",
    "exit": " on exit, after its work was done",
}
# What gloo and NCCL say to the survivors of a rank that has died.
_WORKERS_TRACEBACK = re.compile(r"\nOriginal Traceback .*(\n .*)*\n")
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Read error|ncclRemoteError")
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


def processes_end_well(record: Record) -> Iterator[Remark]:
    if not record.launches:
        yield NotRun("no process was started")
    for launch in record.launches:
        trip = next((trip for trip in record.trips if launch in (trip.save, trip.load)), None)
        for finding in explain(launch, record.setup.built_in_route):
            if finding.code == "build-raised" and launch.events(FirstLoad) and not _is_recognized(launch):
                finding = replace(finding, cause=errors.FIRST_LOAD[0], fix=errors.FIRST_LOAD[1])
            elif trip and launch is trip.load:
                finding = blame.failed_load(trip, finding, is_explained=_is_recognized(launch))
            elif trip:
                finding = blame.failed_save(trip, finding, is_sharded=bool(record.setup.sharding))
            yield trip.labelled(finding) if trip else finding


def exports_can_be_loaded(record: Record) -> Iterator[Remark]:
    """A script's trips are the folders that it wrote for `from_pretrained`."""
    if not record.trips:
        yield NotRun("the script exported no model of a known library")
    for trip in record.trips:
        yield from map(trip.labelled, explain(trip.load) if trip.load else ())


def explain(launch: Launch, built_in_route: str | None = None) -> list[Finding]:
    """The findings on how the ranks ended: an exception, a death or a stall."""
    dead = [(rank, death) for rank in launch.ranks for death in rank.of(Died)]
    groups: dict[tuple[str, str, str], list[RankLog]] = {}
    for rank in launch.ranks:
        if (error := rank.last(Raised)) and not (dead and _PEER_LOST.search(error.text)):
            groups.setdefault((rank.stage, error.kind, error.where), []).append(rank)
    findings = [
        (launch.proof and order.lost_race(launch.proof, group[0].index, *group[0].of(Raised)))
        or order.made_twice(launch, group[0])
        or _raised(group, len(launch.ranks) > 1, built_in_route)
        for group in groups.values()
    ]
    if dead:
        first = min(dead, key=lambda pair: (bool(_PEER_LOST.search(_text(pair[0], "stderr"))), pair[1].at))
        findings.append(_crashed(*first, is_alone=len(launch.ranks) == 1))
    elif stalls := {rank.index: stall for rank in launch.ranks for stall in rank.of(Stalled)}:
        findings.append(_hung(launch.ranks, stalls))
    return findings


def _known_cause(error: Raised) -> errors.Advice | None:
    return errors.recognized(f"{error.kind}: {error.text}\n{' '.join(error.functions)}\n{error.where}")


def _is_recognized(launch: Launch) -> bool:
    return not all(_known_cause(error) is None for error in launch.events(Raised)) or not launch.events(
        Raised
    )


def _raised(group: list[RankLog], is_group: bool, built_in_route: str | None) -> Finding:
    rank, indexes = group[0], [rank.index for rank in group]
    (error,) = rank.of(Raised)
    who = f"{name_ranks(indexes)}: " if is_group else ""
    text = _WORKERS_TRACEBACK.sub(" ", error.text)
    headline = f"{who}{error.kind}: {textwrap.shorten(text, 400, placeholder=' ...')}".removesuffix(": ")
    names, advice = errors.names_in(error.text), _known_cause(error)
    keys = rank.last(LoaderKeys) or LoaderKeys()
    mismatched = {name: shapes for name, shapes in keys.mismatched.items() if shapes}
    if mismatched and rank.stage == "load":
        names = sorted(mismatched)
        saved, built = mismatched[names[0]]
        headline = (
            f"{who}{names[0]} is {saved} in the checkpoint, and {built} in the model that the load built"
        )
        headline += more(len(names) - 1)
    said = [
        f"the load said: {event.text[:3000]}" for event in rank.of(Warned, "load") if "above" in error.text
    ]
    message = "\n".join([headline, *said[-3:], _shorten(error.trace)])
    advice = advice or errors.of_stage(error, rank.stage, built_in_route)
    return Finding(_RAISED_CODES.get(rank.stage, "raised"), names, message, *advice, indexes)


def _crashed(rank: RankLog, death: Died, is_alone: bool) -> Finding:
    name = _signal_name(-death.exit_code) if death.exit_code < 0 else None
    how = f"was killed by {name}" if name else f"exited early with status {death.exit_code}"
    message = f"rank {rank.index} {how}{_DURING.get(rank.stage, '')}{_users_line(rank)}{_evidence(rank)}"
    if not is_alone:
        message += "\nIt was the first to die; the other ranks cannot go on without it."
    return Finding("crashed", [], message, *errors.of_death(name, _text(rank, "stderr")), [rank.index], name)


def _hung(ranks: list[RankLog], stalls: dict[int, Stalled]) -> Finding:
    first = next(iter(stalls.values()))
    if flooding := [index for index, stall in stalls.items() if stall.flooding]:
        rank = ranks[flooding[0]]
        message = (
            f"rank {rank.index} flooded its output: it {first.reason} and was stopped{_users_line(rank)}"
        )
        return Finding("hung", [], message + _evidence(rank), *errors.FLOOD, flooding)
    states, evidence = [f"deadlock: {first.reason}" if first.deadlock else first.reason], ""
    for rank in ranks:
        if stall := stalls.get(rank.index):
            doing = f"waits in {stall.waits_in}" if stall.waits_in else "is still running"
            states.append(f"rank {rank.index} {doing}{_DURING.get(rank.stage, '')}{_users_line(rank)}")
            evidence += _evidence(rank, f" of rank {rank.index}")
        else:
            states.append(f"rank {rank.index} has returned and calls no further collective")
    late = [index for index, stall in stalls.items() if not stall.waits_in]
    advice = errors.DEADLOCK if first.deadlock else errors.SLOW
    return Finding("hung", [], "; ".join(states) + evidence, *advice, late or list(stalls))


def _text(rank: RankLog, name: str) -> str:
    return rank.text.get(name, "")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _users_line(rank: RankLog) -> str:
    stacks = _text(rank, "stacks")
    for file, line, function in _FRAME.findall(stacks[max(stacks.find("Current thread"), 0) :] + stacks):
        if not is_library_file(file) and not file.startswith("<"):
            return f", at {file}:{line} in {function}"
    return ""


def _evidence(rank: RankLog, whose: str = "") -> str:
    output = (_text(rank, "stdout") + _text(rank, "stderr")).splitlines()
    sections = {
        "Python stacks": _tidy_stacks(_text(rank, "stacks")),
        "native stack": _text(rank, "native stack"),
        "last output": "\n".join(line[:300] for line in output[-20:]),
    }
    return "".join(
        f"\n{title}{whose}:\n{textwrap.indent(text, '  ')}"
        for title, text in sections.items()
        if text.strip()
    )


def _tidy_stacks(dump: str) -> str:
    """faulthandler's dump, less idle threads and the frames that only started the task.

    The current thread comes first. Of threads that stand at one place, such as a loader's, one is shown.
    """
    threads: dict[str, str] = {}
    for thread in sorted(dump.split("\n\n"), key=lambda each: "Current thread" not in each):
        if thread.startswith(("Fatal Python error", "Extension modules")) or _is_idle(thread):
            continue
        ours = (
            *(f"{PACKAGE}{each}/" for each in ("core", "runner", "plugin", "scenarios", "workers")),
            "/_pytest/",
            "/pluggy/",
        )
        lines = [
            line for line in thread.splitlines() if not any(each in line for each in (*ours, '"<string>"'))
        ]
        threads.setdefault("\n".join(lines[1:]), "\n".join(lines))
    return "\n".join(threads.values()).strip()


def _is_idle(thread: str) -> bool:
    """As our own is while it listens, and a library's that waits for a socket or for something to send."""
    frames = _FRAME.findall(thread)
    functions = [function for *_, function in frames]
    is_a_librarys = all(is_library_file(file) for file, *_ in frames)
    is_waiting = functions[:1] == ["select"] or functions[:2] == ["wait", "_feed"]
    return "_listen" in functions or (is_waiting and is_a_librarys and "_bootstrap_inner" in functions)


def _shorten(trace: str, most: int = 60) -> str:
    lines = [line[:1000] for line in trace.rstrip().splitlines()]
    if len(lines) > most:
        lines[most // 3 : -2 * most // 3] = ["  ..."]
    return "\n".join(lines)
