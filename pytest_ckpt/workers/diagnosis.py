"""From how the ranks ended to findings: who is at fault, why, and what to do."""

import re
import signal
import textwrap
from dataclasses import dataclass

from pytest_ckpt.core.result import Finding
from pytest_ckpt.workers import causes
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import PACKAGE
from pytest_ckpt.workers.rank_process import RankProcess

_RAISED_CODES = {
    "build": "build-raised",
    "wrap": "build-raised",
    "save": "save-raised",
    "load": "load-raised",
}
_DURING = {
    "build": " while building the model",
    "wrap": " while wrapping the model",
    "save": " while saving",
    "load": " while loading",
    "forward": " in the forward pass",
    "train": " while training",
    "saved": " after the save",
    "exit": " on exit, after its work was done",
}
# What gloo and NCCL say to the survivors of a rank that has died.
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Read error|ncclRemoteError")
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


@dataclass(frozen=True)
class Stall:
    """Why `ranks` were stopped by their supervisor."""

    reason: str
    ranks: list[int]
    deadlock: bool
    flooding: list[int]


def explain(ranks: list[RankProcess], stall: Stall | None) -> list[Finding]:
    dead = [rank for rank in ranks if rank.exit_code is not None]
    raised = [rank for rank in ranks if rank.raised]
    if dead:
        raised = [rank for rank in raised if rank.raised and not _PEER_LOST.search(rank.raised.text)]
    findings = _raised(raised, len(ranks))
    if dead:
        first = min(dead, key=lambda rank: (bool(_PEER_LOST.search(rank.decoded("stderr"))), rank.ended_at))
        findings.append(_crashed(first, ranks))
    elif stall:
        findings.append(_flooded(ranks, stall) if stall.flooding else _hung(ranks, stall))
    return findings


def name_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


def _raised(ranks: list[RankProcess], world_size: int) -> list[Finding]:
    groups: dict[tuple[str, str, str], list[RankProcess]] = {}
    for rank in ranks:
        assert rank.raised
        groups.setdefault((rank.stage, rank.raised.kind, rank.raised.where), []).append(rank)
    findings = []
    for (stage, kind, _), group in groups.items():
        error, indexes = group[0].raised, [rank.index for rank in group]
        assert error
        who = f"{name_ranks(indexes)}: " if world_size > 1 else ""
        headline = textwrap.shorten(error.text, 400, placeholder=" ...")
        code = _RAISED_CODES.get(stage, "raised")
        cause, fix = causes.of_error(f"{kind}: {error.text}\n{error.where}", stage)
        message = f"{who}{kind}: {headline}".removesuffix(": ") + f"\n{_shorten(error.trace)}"
        findings.append(Finding(code, causes.names_in(error.text), message, cause, fix, indexes))
    return findings


def _crashed(rank: RankProcess, ranks: list[RankProcess]) -> Finding:
    assert rank.exit_code is not None
    name = _signal_name(-rank.exit_code) if rank.exit_code < 0 else None
    how = f"was killed by {name}" if name else f"exited early with status {rank.exit_code}"
    cause, fix = causes.of_death(name, rank.decoded("stderr"))
    message = f"rank {rank.index} {how}{_DURING.get(rank.stage, '')}{_users_line(rank)}{_evidence(rank)}"
    if len(ranks) > 1:
        message += "\nIt was the first to die; the other ranks cannot go on without it."
    return Finding("crashed", [], message, cause, fix, [rank.index], name)


def _flooded(ranks: list[RankProcess], stall: Stall) -> Finding:
    rank = ranks[stall.flooding[0]]
    message = f"rank {rank.index} flooded its output: it {stall.reason} and was stopped{_users_line(rank)}"
    cause = "A loop prints without end, or prints whole tensors."
    return Finding(
        "hung", [], message + _evidence(rank), cause, "Print less, or end the loop.", stall.flooding
    )


def _hung(ranks: list[RankProcess], stall: Stall) -> Finding:
    states, evidence, waiting = [], "", []
    for rank in ranks:
        collective = rank.position and rank.position.waits_in
        if rank.index not in stall.ranks:
            states.append(f"rank {rank.index} has returned and calls no further collective")
            continue
        if collective:
            waiting.append(rank.index)
        doing = f"waits in {collective.name}" if collective else "is still running"
        states.append(f"rank {rank.index} {doing}{_DURING.get(rank.stage, '')}{_users_line(rank)}")
        evidence += _evidence(rank, f" of rank {rank.index}")
    late = [index for index in stall.ranks if index not in waiting]
    cause, fix = causes.DEADLOCK if stall.deadlock else causes.SLOW
    headline = f"deadlock: {stall.reason}" if stall.deadlock else stall.reason
    return Finding("hung", [], f"{headline}; {'; '.join(states)}{evidence}", cause, fix, late or stall.ranks)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _users_line(rank: RankProcess) -> str:
    stacks = rank.decoded("stacks")
    for file, line, function in _FRAME.findall(stacks[max(stacks.find("Current thread"), 0) :] + stacks):
        if not is_library_file(file) and not file.startswith("<"):
            return f", at {file}:{line} in {function}"
    return ""


def _evidence(rank: RankProcess, whose: str = "") -> str:
    output = (rank.decoded("stdout") + rank.decoded("stderr")).splitlines()
    sections = {
        "Python stacks": _tidy_stacks(rank.decoded("stacks")),
        "native stack": rank.native_stack,
        "last output": "\n".join(line[:300] for line in output[-20:]),
    }
    return "".join(
        f"\n{title}{whose}:\n{textwrap.indent(text, '  ')}"
        for title, text in sections.items()
        if text.strip()
    )


def _tidy_stacks(dump: str) -> str:
    """faulthandler's dump, less our own listening thread and the frames that only started the task."""
    threads = []
    for thread in dump.split("\n\n"):
        if thread.startswith(("Fatal Python error", "Extension modules")) or " in _listen\n" in thread:
            continue
        ours = (
            *(f"{PACKAGE}{each}/" for each in ("core", "plan", "plugin", "scenarios", "workers")),
            "/_pytest/",
            "/pluggy/",
        )
        lines = [
            line for line in thread.splitlines() if not any(each in line for each in (*ours, '"<string>"'))
        ]
        threads.append("\n".join(lines))
    return "\n".join(threads).strip()


def _shorten(trace: str, most: int = 60) -> str:
    lines = [line[:1000] for line in trace.rstrip().splitlines()]
    if len(lines) > most:
        lines[most // 3 : -2 * most // 3] = ["  ..."]
    return "\n".join(lines)
