"""A failure, and the run's header, as text."""

import textwrap
from collections.abc import Iterable, Sequence

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.job import Machine, Settings, place
from pytest_ckpt.core.phrasing import without_colour
from pytest_ckpt.core.result import Finding, Result


def header(settings: Settings, machine: Machine) -> list[str]:
    versions = ", ".join(
        f"{name} {machine.environment[name]}" for name in ("torch", "transformers", "accelerate")
    )
    alone = place(settings.device, machine.gpus, 1, distributed=False)
    try:
        group = place(settings.device, machine.gpus, settings.world_size, distributed=True)
        ranks = f"{group.world_size} ranks over {group.backend} on {group.device}"
    except CannotRun as reason:
        ranks = f"tests on several ranks skip: {reason}"
    return [f"ckpt: {versions}", f"ckpt device: single on {alone.device}; {ranks}{_gpus(settings, machine)}"]


def _gpus(settings: Settings, machine: Machine) -> str:
    if machine.gpus:
        unused = machine.gpu_fault and f", and GPU {machine.gpus} cannot be used: {machine.gpu_fault}"
        return f"; found {machine.gpus} x {machine.gpu_name}{unused}"
    if machine.gpu_fault:
        return f"; the GPU cannot be used: {machine.gpu_fault}"
    return "" if settings.device == "cpu" else "; no GPU found"


def title(result: Result) -> str:
    nodes = f" on {result.nodes} nodes" if result.nodes > 1 else ""
    where = (
        f" ({result.world_size} rank{'s' * (result.world_size > 1)}{nodes}, {result.backend})"
        if result.backend
        else ""
    )
    dtype = [result.dtype] if result.dtype not in (None, "float32") else []
    topology = [result.topology + where] if result.topology != "unknown" else []
    return "  ".join([result.case, result.route, *topology, result.scenario, *map(str, dtype)])


def describe(result: Result) -> str:
    said = [("while saving", each) for each in result.while_saving[:5]]
    cautions = [("caution", f"{caution.code}  {caution.message}") for caution in result.cautions]
    closing = [*cautions, *(("note", note) for note in result.notes), ("rerun", result.rerun)]
    return f"{title(result)}\n\n{describe_findings(result.findings, said, closing)}"


def headline(result: Result) -> str:
    """The first line of the first finding, for pytest's short summary."""
    lines = (f"{finding.code}: {finding.message}".partition("\n")[0] for finding in result.findings)
    return printable(next(lines, title(result)))


def describe_findings(
    findings: Sequence[Finding], said: Iterable[tuple[str, str]] = (), closing: Iterable[tuple[str, str]] = ()
) -> str:
    """Every finding, and then the advice. Where causes differ, each stands beside its findings.

    A warning only repeats what another finding has explained.
    """
    telling = [
        finding for finding in findings if finding.code not in ("load-warned", "output-changed")
    ] or findings
    by_advice: dict[tuple[str, str], list[Finding]] = {(each.cause, each.fix): [] for each in telling}
    for finding in findings:
        by_advice.get((finding.cause, finding.fix), next(reversed(by_advice.values()))).append(finding)
    blocks = []
    for number, ((cause, fix), group) in enumerate(by_advice.items(), 1):
        is_last = number == len(by_advice)
        blocks.append(_table([*((each.code, each.message) for each in group), *(said if is_last else ())]))
        blocks.append(_table([("cause", cause), ("fix", fix), *(closing if is_last else ())]))
    return "\n\n".join(filter(None, blocks or [_table([*said, *closing])]))


def _table(rows: Sequence[tuple[str, str]]) -> str:
    width = max((len(label) for label, _ in rows), default=0) + 2
    lines = []
    for label, text in rows:
        first, _, rest = printable(text).partition("\n")
        if first:
            lines.append(label.ljust(width) + first)
        if rest:
            lines.append(textwrap.indent(rest, " " * min(width, 16)))
    return "\n".join(lines)


def printable(text: str) -> str:
    """Control characters in a user's text must not steer the terminal."""
    plain = without_colour(text)
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in plain)
