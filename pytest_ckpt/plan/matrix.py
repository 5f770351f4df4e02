"""From cases, routes and options to jobs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.errors import BadInput, CannotRun, canonical, choose
from pytest_ckpt.core.job import Job, Machine, Placement, Settings
from pytest_ckpt.core.placement import place
from pytest_ckpt.core.route import Route
from pytest_ckpt.core.script import ROUTE
from pytest_ckpt.routes import DEFAULTS, ROUTES
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.zoo.builders import Unbuildable

_USUAL_TOPOLOGIES = ("single", "fsdp2")


def plan_jobs(
    settings: Settings, machine: Machine, cases: Sequence[Case], users: Sequence[Route]
) -> list[Job]:
    _check_unique("case", [case.name for case in cases])
    _check_unique("route", [*ROUTES, ROUTE, *(route.name for route in users)])
    routes = {**ROUTES, **{route.name: route for route in users}}
    typed = _with_commas(settings.routes, routes)
    named_routes = [name for name in _chosen("route", typed, {**routes, ROUTE: None}) if name != ROUTE]
    topologies = _chosen("topology", settings.topologies, TOPOLOGIES)
    scenarios = _scenarios(settings)
    jobs = []
    for case in cases:
        own = _chosen(f"route (in case {case.name!r})", case.routes or (), routes)
        asked_for = named_routes or [*own, *(route.name for route in users)]
        for scenario, name in itertools.product(
            scenarios, named_routes or dict.fromkeys([*DEFAULTS, *asked_for])
        ):
            route = routes[name]
            skip = None if case.routes is None or name in own else f"the case does not list route {name}"
            if skip and canonical(name) not in map(canonical, typed):
                continue
            jobs += [
                make_job(settings, machine, case, route, topology, scenario, dtype, skip)
                for topology in topologies or _default_topologies(route)
                # What cannot run is left out if it is only a default, and a skip if it was asked for.
                if name in asked_for or not _unsuited(route, topology, scenario)
                for dtype in settings.dtypes or [None]
            ]
    if not jobs:
        asked = f"scenario {', '.join(scenarios)} on {', '.join(topologies) or 'its default topologies'}"
        raise BadInput(f"the options select no test: no default route runs {asked}")
    return jobs


def make_job(
    settings: Settings,
    machine: Machine,
    case: Case,
    route: Route,
    topology: str,
    scenario: str,
    dtype: str | None,
    skip: str | None = None,
) -> Job:
    if lacking := SCENARIOS[scenario].unavailable(settings):
        raise BadInput(lacking)
    skip = skip or _unsuited(route, topology, scenario)
    if isinstance(case.build, Unbuildable):
        skip = case.build.reason
    if TOPOLOGIES[topology].sharding and settings.world_size == 1:
        skip = skip or "FSDP shards nothing on one rank; use a world size of 2 or more"
    try:
        placement = place(
            settings.device,
            machine.gpus,
            settings.world_size,
            distributed=TOPOLOGIES[topology].distributed,
            spare=SCENARIOS[scenario].extra_ranks,
        )
    except CannotRun as reason:
        placement, skip = Placement("cuda", "nccl", settings.world_size), skip or str(reason)
    return Job(case.name, route.name, topology, scenario, dtype, placement, skip)


def _scenarios(settings: Settings) -> list[str]:
    """`all` stands for those that the options allow."""
    named = set(map(canonical, settings.scenarios))
    chosen = _chosen("scenario", settings.scenarios, SCENARIOS)
    return [name for name in chosen if name in named or not SCENARIOS[name].unavailable(settings)]


def _with_commas(parts: Sequence[str], known: Iterable[str]) -> list[str]:
    """An option's value is split at its commas, which a user's name may hold. Join those again."""
    names = list(parts)
    for name in known:
        pieces = [piece for piece in dict.fromkeys(map(str.strip, name.split(","))) if piece]
        if "," in name and set(pieces) <= set(parts):
            names = [*(each for each in names if each not in pieces), name]
    return names


def _chosen(kind: str, names: Iterable[str], known: Mapping[str, object]) -> list[str]:
    picked = [choose(kind, name, [*known, "all"]) for name in names]
    return list(known if "all" in picked else dict.fromkeys(picked))


def _supported(route: Route) -> list[str]:
    return _chosen(f"topology (in route {route.name!r})", route.topologies or ["all"], TOPOLOGIES)


def _default_topologies(route: Route) -> Sequence[str]:
    return DEFAULTS.get(route.name) or (_supported(route) if route.topologies else _USUAL_TOPOLOGIES)


def _unsuited(route: Route, topology: str, scenario: str) -> str | None:
    if topology not in _supported(route):
        return f"route {route.name} runs only on {', '.join(_supported(route))}"
    if route.save is None and not SCENARIOS[scenario].trains:
        return f"route {route.name} has only `train`, which runs with --ckpt-scenario=resume"
    return SCENARIOS[scenario].unsuited(route, TOPOLOGIES[topology])


def _check_unique(kind: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            owner = (
                "a built-in route has it"
                if kind == "route" and name in (*ROUTES, ROUTE)
                else "names must be unique"
            )
            raise BadInput(f"duplicate {kind} name: two {kind}s are named {name!r}, and {owner}")
        seen.add(name)
