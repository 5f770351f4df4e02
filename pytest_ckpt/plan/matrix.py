"""From cases, routes, scripts and options to jobs."""

import importlib.util
import itertools
import math
import sys
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import BadInput, CannotRun, canonical, choose
from pytest_ckpt.core.job import Job, Machine, Placement, Settings, place
from pytest_ckpt.core.script import ROUTE, Script, ScriptJob
from pytest_ckpt.plan.limits import check_world_size
from pytest_ckpt.routes import DEFAULTS, EXTRAS, ROUTES, topologies_of
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.scenarios.scripts import SCRIPT_SCENARIOS
from pytest_ckpt.scripts.imports import imported_by
from pytest_ckpt.scripts.launchers import read_command
from pytest_ckpt.topologies import BASIC, TOPOLOGIES
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.zoo.builders import Unbuildable

_USUAL_TOPOLOGIES = ("single", "fsdp2")

_NO_RESUME = (
    "if the script can resume, give its own option for that, "
    'as in --ckpt-resume="--resume {checkpoint}", or '
    "--ckpt-resume=auto if it does so by itself (in a hook, Script(resume=...))"
)


@dataclass(frozen=True)
class Traits:
    """What a look at a case's model showed: why `routes` and `topologies` do not suit it, by their names."""

    routes: Mapping[str, str] = field(default_factory=dict)
    topologies: Mapping[str, str] = field(default_factory=dict)
    has_adapters: bool = False
    """Whether it has adapters that the `peft` route can save."""


def plan_jobs(
    settings: Settings,
    machine: Machine,
    cases: Sequence[Case],
    users: Sequence[Route],
    traits: Mapping[str, Traits] | None = None,
) -> list[Job]:
    """A job for each test that applies, given the `traits` of the cases that were looked at.

    One that does not apply is left out. It stays as a skip, with the reason, only if its route was asked for
    by name, or if the case or a user's route would otherwise have no test of a scenario at all.
    """
    _check_unique("case", [case.name for case in cases])
    _check_unique("route", [*ROUTES, ROUTE, *(route.name for route in users)])
    routes = {**ROUTES, **{route.name: route for route in users}}
    typed = _with_commas(settings.routes, routes)
    named_routes = [name for name in _chosen("route", typed, {**routes, ROUTE: None}) if name != ROUTE]
    topologies = _chosen("topology", settings.topologies, TOPOLOGIES)
    by_name = {canonical(name) for name in (*settings.routes, *settings.topologies)}
    for topology in topologies:
        _obstacle(settings, None, TOPOLOGIES[topology], by_name)
    scenarios = _scenarios(settings)
    jobs: list[Job] = []
    optional: set[tuple[str, ...]] = set()
    for case in cases:
        seen = (traits or {}).get(case.name, Traits())
        own = _chosen(f"route (in case {case.name!r})", case.routes or (), routes)
        asked_for = named_routes or [*own, *(route.name for route in users)]
        insisted = set(map(canonical, [*typed, *own]))
        for scenario, name in itertools.product(
            scenarios, named_routes or dict.fromkeys([*_default_routes(seen), *asked_for])
        ):
            route = routes[name]
            unlisted = None if case.routes is None or name in own else f"the case does not list route {name}"
            if unlisted and canonical(name) not in map(canonical, typed):
                continue
            for topology in topologies or _default_topologies(route):
                # `all` adds a further topology only to the routes that have it.
                if topology not in (*BASIC, *topologies_of(route)) and canonical(topology) not in by_name:
                    continue
                unsuited = _unsuited(route, topology, scenario, settings.nodes)
                if unsuited and name not in asked_for:
                    continue
                # A route that changes the model or wraps it itself may get around a wrapper's refusal.
                keeps_the_model = not route.wrap and (
                    not route.prepare or (name in ROUTES and name != "peft")
                )
                misfit = seen.routes.get(name) or (seen.topologies.get(topology) if keeps_the_model else None)
                for dtype in settings.dtypes or [None]:
                    skip = unlisted or unsuited or misfit
                    jobs.append(
                        make_job(settings, machine, case, route, topology, scenario, dtype, skip, by_name)
                    )
                    if (unsuited or misfit) and canonical(name) not in insisted:
                        optional.add(tuple(jobs[-1].parts))
    jobs = _without_needless_skips(jobs, optional, {route.name for route in users}, by_name)
    if not jobs:
        asked = f"scenario {', '.join(scenarios)} on {', '.join(topologies) or 'its default topologies'}"
        raise BadInput(f"the options select no test: no default route runs {asked}")
    return jobs


def _default_routes(traits: Traits) -> list[str]:
    """A model's adapters are saved by its library's call for adapters, in place of `save_pretrained`."""
    if not traits.has_adapters:
        return list(DEFAULTS)
    return ["peft", *(name for name in DEFAULTS if not name.startswith("pretrained"))]


def _without_needless_skips(
    jobs: Sequence[Job],
    optional: Collection[tuple[str, ...]],
    users: Collection[str],
    by_name: Collection[str],
) -> list[Job]:
    def requests(job: Job) -> set[tuple[str, ...]]:
        """What the user asked for that this job would answer."""
        found: set[tuple[str, ...]] = {("case", job.case, job.scenario)}
        if job.route in users:
            found.add(("route", job.route, job.scenario))
        if canonical(job.topology) in by_name:
            found.add(("topology", job.topology, job.case))
        return found

    answered = {request for job in jobs if tuple(job.parts) not in optional for request in requests(job)}
    return [job for job in jobs if tuple(job.parts) not in optional or not requests(job) <= answered]


def make_job(
    settings: Settings,
    machine: Machine,
    case: Case,
    route: Route,
    topology: str,
    scenario: str,
    dtype: str | None,
    skip: str | None = None,
    by_name: Collection[str] = (),
) -> Job:
    if lacking := SCENARIOS[scenario].unavailable(settings):
        raise BadInput(lacking)
    obstacle = _obstacle(settings, route, TOPOLOGIES[topology], by_name)
    skip = skip or _unsuited(route, topology, scenario, settings.nodes) or obstacle
    world_size = (
        settings.world_size if settings.is_world_size_given else _sizes(settings, TOPOLOGIES[topology])[0]
    )
    check_world_size(world_size, machine)
    if isinstance(case.build, Unbuildable):
        skip = case.build.reason
    if TOPOLOGIES[topology].sharding and world_size == 1:
        skip = skip or f"{topology} shards nothing on one rank; use a world size of 2 or more"
    try:
        placement = place(
            settings.device,
            machine.gpus,
            world_size,
            distributed=TOPOLOGIES[topology].distributed,
            spare=SCENARIOS[scenario].extra_ranks,
        )
    except CannotRun as reason:
        placement, skip = Placement("cuda", "nccl", world_size), skip or str(reason)
    placement = replace(placement, nodes=settings.nodes if placement.backend else 1)
    return Job(case.name, route.name, topology, scenario, dtype, placement, skip)


def _obstacle(
    settings: Settings, route: Route | None, topology: Topology, by_name: Collection[str]
) -> str | None:
    """A missing package or a world size that does not fit. That is bad input if it was asked for by name."""
    found = {
        topology.name: _missing(f"topology {topology.name}", topology.extra) or _misfit(settings, topology)
    }
    if route:
        found = {route.name: _missing(f"route {route.name}", EXTRAS.get(route.name)), **found}
    for name, obstacle in found.items():
        if obstacle and canonical(name) in by_name:
            raise BadInput(obstacle)
    return next(filter(None, found.values()), None)


def _missing(needed_by: str, extra: str | None) -> str | None:
    if extra is None or importlib.util.find_spec(extra):
        return None
    return f"{needed_by} needs the optional package {extra}: pip install 'pytest-ckpt[{extra}]'"


def _sizes(settings: Settings, topology: Topology) -> range:
    """The world sizes that fit the nodes, and give each dimension of the mesh two ranks or more."""
    step = math.lcm(topology.row, settings.nodes)
    return range(math.ceil(2 * topology.row / step) * step, sys.maxsize, step)


def _misfit(settings: Settings, topology: Topology) -> str | None:
    sizes, has_mesh = _sizes(settings, topology), topology.row > 1 or "tp" in topology.dimensions
    if not (settings.is_world_size_given and has_mesh) or settings.world_size in sizes:
        return None
    return (
        f"a world size of {settings.world_size} does not fit the mesh of topology {topology.name}; "
        f"use {sizes[0]}, {sizes[1]}, {sizes[2]} and so on"
    )


def _scenarios(settings: Settings) -> list[str]:
    """`all` stands for those that the options allow. Those that only scripts have are left to them."""
    named = set(map(canonical, settings.scenarios))
    every = _chosen("scenario", settings.scenarios, {**SCENARIOS, **SCRIPT_SCENARIOS})
    if not (chosen := [name for name in every if name in SCENARIOS]):
        raise BadInput(f"only a script can run {' or '.join(every)}: add --ckpt-route=script")
    return [name for name in chosen if name in named or not SCENARIOS[name].unavailable(settings)]


def _with_commas(parts: Sequence[str], known: Iterable[str]) -> list[str]:
    """An option's value is split at its commas, which a user's name may hold. Join those again."""
    names = list(parts)
    for name in known:
        pieces = [piece for piece in dict.fromkeys(map(str.strip, name.split(","))) if piece]
        if "," in name and set(pieces) <= set(parts):
            names = [*(name for name in names if name not in pieces), name]
    return names


def _chosen(kind: str, names: Iterable[str], known: Mapping[str, object]) -> list[str]:
    picked = [choose(kind, name, [*known, "all"]) for name in names]
    return list(known if "all" in picked else dict.fromkeys(picked))


def _default_topologies(route: Route) -> Sequence[str]:
    return DEFAULTS.get(route.name) or (topologies_of(route) if route.topologies else _USUAL_TOPOLOGIES)


def _unsuited(route: Route, topology: str, scenario: str, nodes: int) -> str | None:
    # A user's route that lists no topology runs on any that is asked for by name.
    if (route.topologies or route.name in ROUTES) and topology not in topologies_of(route):
        return f"route {route.name} runs only on {', '.join(topologies_of(route))}"
    if nodes > 1 and not TOPOLOGIES[topology].distributed:
        return "several nodes need a topology with several ranks"
    if nodes > 1 and not SCENARIOS[scenario].runs_on_nodes:
        return f"{scenario} runs on one node only"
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


def plan_script(
    settings: Settings, machine: Machine, script: Script, folders: Sequence[Path], scenarios: Sequence[str]
) -> list[ScriptJob]:
    """The script's paths count from the first of `folders` that has its files."""
    names = [choose("scenario", name, [*SCENARIOS, *SCRIPT_SCENARIOS, "all"]) for name in scenarios]
    most = max(settings.world_size, settings.nodes)
    command = replace(read_command(script, folders, most), gpus=machine.gpus, most_ranks=most)
    imports = imported_by(command)

    def job_for(scenario: str, ranks: int | None) -> Job:
        skip, nodes = _unsuited_to_a_script(script, scenario), settings.nodes
        if nodes > 1:  # The command may be that of one node, and a lone process may start ranks.
            ranks = math.ceil((ranks or most) / nodes) * nodes
        if nodes > 1 and scenario not in ("roundtrip", "resume"):
            skip = skip or f"{scenario} runs on one node only"
        try:
            placement = place(settings.device, machine.gpus, ranks or 1, distributed=ranks is not None)
        except CannotRun as reason:
            placement, skip = Placement("cuda", "nccl", ranks or 1), skip or str(reason)
        return Job(script.name, ROUTE, "", scenario, None, replace(placement, nodes=nodes), skip)

    scenarios = list(SCRIPT_SCENARIOS if "all" in names else dict.fromkeys(names))
    batch = uuid.uuid4().hex[:10]
    return [ScriptJob(job_for(name, command.ranks), script, command, batch, imports) for name in scenarios]


def _unsuited_to_a_script(script: Script, scenario: str) -> str | None:
    if scenario not in SCRIPT_SCENARIOS:
        return f"a script runs only {', '.join(SCRIPT_SCENARIOS)}"
    return _NO_RESUME if script.resume is None and scenario != "roundtrip" else None
