"""What the fixtures `ckpt_roundtrip`, `ckpt_run` and `ckpt_minimize` do."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal

import pytest

from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import BadInput, CannotRun, canonical
from pytest_ckpt.core.events import Died, Launch, Raised
from pytest_ckpt.core.job import Settings
from pytest_ckpt.core.result import ABSENT, Finding, Result, RunResult
from pytest_ckpt.core.script import Script
from pytest_ckpt.plan import limits
from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.options import CALLS, CURRENT_ITEM
from pytest_ckpt.plugin.runtime import Failed, conclude, runtime_of, say
from pytest_ckpt.plugin.settings import dtype_name, positive, rerun_line
from pytest_ckpt.reports.text import describe_findings
from pytest_ckpt.runner import remote
from pytest_ckpt.workers.pickling import ModelCopier, pack, ship
from pytest_ckpt.workers.process import filtered

Verdict = Literal["same failure", "works", "other failure"]
_MOST_BOUND = 6  # Changes that are valid only together are searched in every subset, up to this many.


def fewest(changes: Sequence[str], run: Callable[[frozenset[str]], Verdict]) -> list[str]:
    """A smallest subset of `changes` for which `run` gives the same failure as for all of them."""
    verdict = cache(run)
    best = _reduce(list(changes), verdict)
    # A smaller, independent cause lacks one of these changes, so it survives that change's removal.
    for change in best if len(best) > 1 else ():
        rest = [each for each in changes if each != change]
        if verdict(frozenset(rest)) == "same failure":
            best = min(best, _reduce(rest, verdict), key=len)
    return best


def _reduce(kept: list[str], verdict: Callable[[frozenset[str]], Verdict]) -> list[str]:
    def without(dropped: Sequence[str]) -> Verdict:
        rest = frozenset(kept) - set(dropped)
        return verdict(rest) if rest else "works"

    size = len(kept)
    while True:
        size = (size + 1) // 2
        before = kept
        for start in range(0, len(before), size):
            if without(chunk := before[start : start + size]) == "same failure":
                kept = [each for each in kept if each not in chunk]
        if size > 1 or kept != before:
            continue
        # No single change can go. Those whose removal makes the mixture invalid may go together.
        bound = [each for each in kept if without([each]) == "other failure"]
        largest = len(bound) if len(bound) <= _MOST_BOUND else 2
        groups = (group for count in range(2, largest + 1) for group in itertools.combinations(bound, count))
        group = next((group for group in groups if without(group) == "same failure"), None)
        if group is None:
            return kept
        kept = [each for each in kept if each not in group]


class Calls:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._runtime = config, runtime_of(config)

    def _settings(self, world_size: int | None, timeout: float | None) -> Settings:
        self._runtime.remember_conftests()
        settings = self._runtime.settings
        if world_size is not None:
            settings = dataclasses.replace(
                settings, world_size=positive("world_size", world_size, int), is_world_size_given=True
            )
        if timeout is not None:
            settings = dataclasses.replace(settings, timeout=positive("timeout", timeout, float))
        limits.check_world_size(settings.world_size, self._runtime.machine)
        return settings

    def roundtrip(
        self,
        case: Any,
        *,
        route: Route | str = "pretrained",
        topology: str = "single",
        scenario: str = "roundtrip",
        world_size: int | None = None,
        nodes: int | None = None,
        dtype: Any = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        """Run one test. With `check`, a finding fails the calling test, and what cannot run skips it."""
        __tracebackhide__ = True
        runtime, item = self._runtime, self._config.stash[CURRENT_ITEM]
        if isinstance(route, Route):
            runtime.server.second()  # It warms up beside the first.
        settings = self._settings(world_size, timeout)
        if nodes is not None:
            settings = dataclasses.replace(settings, nodes=positive("nodes", nodes, int))
        limits.check_nodes(settings)
        if isinstance(case, Script):
            unused = {
                "route": route != "pretrained",
                "topology": topology != "single",
                "dtype": dtype is not None,
            }
            if names := [name for name, is_given in unused.items() if is_given]:
                raise BadInput(
                    f"a Script's command decides its {names[0]}, so ckpt_roundtrip cannot take one"
                )
            return self._script(case, scenario, settings, check)
        filters = private.warning_filters(self._config, item)
        shipped = ship(_as_case(case, item), filters)
        if isinstance(route, str):
            declared = {canonical(each.value.name): each.value for each in runtime.declared.routes()}
            route = declared.get(canonical(route), route)
        elif not isinstance(route, Route):
            raise BadInput(f"route must be a Route or the name of one, not {route!r}")
        own = ship(route, filters) if isinstance(route, Route) else None
        axes = shipped.spec, own.spec if own else route, topology, scenario, dtype and dtype_name(dtype)
        job = runtime.server.call(remote.plan_one, settings, runtime.machine, *axes)
        job = dataclasses.replace(job, caller=_numbered(item, item.nodeid, *job.parts, job.placement))
        models = runtime.settings.models if "ckpt_case" in getattr(item, "fixturenames", ()) else ()
        rerun = rerun_line(item, runtime.settings, [("model", model) for model in models])
        result = runtime.result(item, job, runtime.submit(item, job, shipped, own, settings), rerun)
        if check:
            conclude(item, result)
        return result

    def _script(self, script: Script, scenario: str, settings: Settings, check: bool) -> Result:
        __tracebackhide__ = True
        runtime, item = self._runtime, self._config.stash[CURRENT_ITEM]
        planned, *others = runtime.plan_script(script, item.path, [scenario], settings)
        if others:
            raise BadInput(f"ckpt_roundtrip runs one scenario at a time, not {scenario!r}")
        call = runtime.submit_script(item, planned, settings)
        result = runtime.result(item, planned.job, call, rerun_line(item, runtime.settings, []))
        if check:
            conclude(item, result)
        return result

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        world_size: int = 1,
        timeout: float | None = None,
        check: bool = True,
    ) -> RunResult:
        """Call `function(*args)` on each rank. With several, a process group is up."""
        __tracebackhide__ = True
        done, findings = self._launch(partial(function, *args), world_size, timeout)
        if check and findings:
            raise Failed(describe_findings(findings))
        return RunResult([rank.value and rank.value.open() for rank in done.ranks], findings)

    def _launch(
        self, call: Callable[[], Any], world_size: int, timeout: float | None
    ) -> tuple[Launch, list[Finding]]:
        runtime, settings = self._runtime, self._settings(world_size, timeout)
        call = filtered(call, private.warning_filters(self._config, self._config.stash[CURRENT_ITEM]))
        answer = runtime.server.call(
            remote.run_function, pack(call), settings, runtime.machine, runtime.server.scratch
        )
        if isinstance(answer, CannotRun):
            pytest.skip(str(answer))
        return answer

    def minimize(
        self,
        function: Callable[..., Any],
        good: Mapping[str, Any],
        bad: Mapping[str, Any],
        *,
        world_size: int = 1,
        timeout: float | None = None,
        repeats: int = 1,
    ) -> dict[str, Any]:
        """The fewest changes to `good` that make `function(**settings)` fail as `bad` does.

        A mixture counts as working only once it has worked `repeats` times.
        """
        changes = {key: bad.get(key, ABSENT) for key in {**good, **bad} if _differs(good, bad, key)}
        runs = 0
        say(self._config, "")  # Below pytest's own line of progress.

        def attempt(keys: frozenset[str]) -> tuple[Finding, object] | None:
            nonlocal runs
            mixed = {**good, **{key: changes[key] for key in changes if key in keys}}
            call = partial(function, **{key: value for key, value in mixed.items() if value is not ABSENT})
            for _ in range(positive("repeats", repeats, int)):
                runs += 1
                done, findings = self._launch(partial(_discard, call), world_size, timeout)
                ending = (findings[0].signal or findings[0].code) if findings else "works"
                say(
                    self._config,
                    f"ckpt_minimize: run {runs}, {len(keys)} of {len(changes)} changes: {ending}",
                )
                if findings:
                    return findings[0], _kind(findings[0], done)
            return None

        if failure := attempt(frozenset()):
            raise BadInput(f"the good settings must work, but they fail:\n{describe_findings([failure[0]])}")
        if (target := attempt(frozenset(changes))) is None:
            raise BadInput(
                "the bad settings do not fail. If the failure comes only sometimes, raise `repeats`."
            )

        def verdict(keys: frozenset[str]) -> Verdict:
            found = attempt(keys)
            return "works" if found is None else "same failure" if found[1] == target[1] else "other failure"

        return {key: changes[key] for key in fewest(list(changes), verdict)}


def _numbered(item: pytest.Item, name: str, *details: object) -> str:
    """The name, with a number if the test has asked for it before with the same details."""
    counts = item.stash.setdefault(CALLS, Counter())
    counts[name, details] += 1
    return name if counts[name, details] == 1 else f"{name}-{counts[name, details]}"


def _as_case(value: Any, item: pytest.Item) -> Case:
    if isinstance(value, Case):
        return value
    is_built = isinstance(value, dict) or any(
        hasattr(value, name) for name in ("named_parameters", "save_pretrained")
    )
    if is_built and not isinstance(value, type):
        try:
            return Case(type(value).__name__, ModelCopier.of(value), fill=False)
        except Exception as error:
            raise BadInput(
                f"the model cannot be sent to a worker ({error}); pass a function that builds it"
            ) from None
    if not callable(value):
        raise BadInput(f"expected a Case, a function that builds a model, or a model, not {value!r:.100}")
    name = getattr(value, "__name__", "model")
    return Case(_numbered(item, f"lambda-{item.name}") if name == "<lambda>" else name, value)


def _discard(call: Callable[[], Any]) -> None:
    call()  # Its value need not be one that can be sent back.


def _differs(good: Mapping[str, Any], bad: Mapping[str, Any], key: str) -> bool:
    first, second = good.get(key, ABSENT), bad.get(key, ABSENT)
    try:
        return first is not second and (type(first) is not type(second) or bool(first != second))
    except (ValueError, RuntimeError):  # Arrays and tensors have no single truth value.
        return True


def _kind(finding: Finding, done: Launch) -> object:
    """What makes two failures the same: the signal, the exit status, or the exception and its line."""
    rank = done.ranks[finding.ranks[0]]
    return (
        finding.code,
        [event.exit_code for event in rank.of(Died)],
        [(event.kind, event.where) for event in rank.of(Raised)],
    )
