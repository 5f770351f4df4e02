"""From the values of `--ckpt-model` to cases, and from cases to the tests that apply to them."""

import importlib.util
import os
import pickle
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

from accelerate import init_empty_weights
from torch import nn

from pytest_ckpt.checks.processes import explain
from pytest_ckpt.compat.hub import relay_downloads
from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import BadInput, CannotRun, canonical
from pytest_ckpt.core.events import Progress, Raised
from pytest_ckpt.core.job import Job, Machine, Placement, Settings
from pytest_ckpt.formats import read_folder
from pytest_ckpt.plan.limits import check_model_size
from pytest_ckpt.plan.matrix import Traits, plan_jobs
from pytest_ckpt.routes import ROUTES, unmet_need
from pytest_ckpt.routes.peft import PEFT, has_adapters
from pytest_ckpt.scenarios.steps.subject import SOURCE_SEED, built
from pytest_ckpt.state.containers import as_module, is_bundle
from pytest_ckpt.topologies import BASIC, TOPOLOGIES
from pytest_ckpt.topologies.environment import prepare_process
from pytest_ckpt.workers.client import usable_cores
from pytest_ckpt.workers.launch import launch
from pytest_ckpt.workers.pickling import Shipped, ship
from pytest_ckpt.workers.rank import Rank
from pytest_ckpt.zoo import catalog, libraries, sources
from pytest_ckpt.zoo.build import blueprints
from pytest_ckpt.zoo.builders import Configured, Tiny, Unbuildable, is_of_transformers

_CALLABLE = re.compile(r"[\w.]+:[\w.]+")
_LONG_WAIT = 3600  # For a download, or for a look at every architecture.


def resolve_models(settings: Settings, machine: Machine, scratch: Path) -> list[Shipped[Case]]:
    architectures: dict[str, str] = {}
    others = []
    for name in settings.models or ("core",):
        if found := _architectures(name):
            architectures |= found
        else:
            others.append(name)
    if settings.real_weights and all(_CALLABLE.fullmatch(name) for name in others):
        raise BadInput(
            "--ckpt-real-weights needs --ckpt-model=<folder or Hub id>, such as openai-community/gpt2"
        )

    def on_ranks(task: Any, what: str, count: int = 1) -> list[Any]:
        """In ranks, since this runs the user's code or imports hundreds of modules."""
        done = launch(
            task, Placement(world_size=count), scratch, max(settings.timeout, _LONG_WAIT), learn=False
        )
        for error in done.events(Raised):
            if error.kind == "BadInput":
                raise BadInput(f"--ckpt-model={what}: {error.text}")
        if not done.ok:
            raise BadInput(f"--ckpt-model={what}: {done.skipped or explain(done)[0].message.splitlines()[0]}")
        return [value for rank in done.ranks for value in rank.value]

    cases = [
        case
        for name in dict.fromkeys(others)
        for case in on_ranks(partial(_named, name, others, settings, machine), name)
    ]
    if architectures:
        count = min(settings.jobs or usable_cores(), 1 + len(architectures) // 8, 8)
        built_in = on_ranks(partial(_built_in, architectures), ",".join(settings.models), count)
        order = {name: index for index, name in enumerate(architectures)}
        cases[:0] = [Shipped(case) for name, case in sorted(built_in, key=lambda pair: order[pair[0]])]
    return cases


@dataclass(frozen=True)
class Seen:
    case: str
    traits: Traits


def plan_tests(
    settings: Settings,
    machine: Machine,
    scratch: Path,
    cases: Sequence[Shipped[Case]],
    users: Sequence[Route],
) -> list[Job]:
    """Build each model once, unless it is known to be of transformers, and plan the tests that suit it.

    A model whose builder fails gets every test, and those report the failure.
    """
    unknown = [case for case in cases if not _is_known(case.spec.build)]
    traits: dict[str, Traits] = {}
    if unknown:
        done = launch(
            partial(_look_at, unknown, users, scratch), Placement(), scratch, settings.timeout * len(unknown)
        )
        traits = {seen.case: seen.traits for seen in done.events(Seen)}
    return plan_jobs(settings, machine, [case.spec for case in cases], users, traits)


def _is_known(build: object) -> bool:
    return is_of_transformers(build) or isinstance(build, Unbuildable)


def _look_at(cases: Sequence[Shipped[Case]], users: Sequence[Route], scratch: Path, rank: Rank) -> None:
    prepare_process(rank.placement, Path(tempfile.mkdtemp(dir=scratch)), note=lambda text: None)
    for case in cases:
        rank.emit(Progress(f"building {case.spec.name}"))
        # pytest's skip is no Exception. Whatever goes wrong, the case's tests meet it again and report it.
        with suppress(BaseException):
            rank.emit(Seen(case.spec.name, _traits(built(case.open().build, None, SOURCE_SEED), users)))


def _traits(value: Any, users: Sequence[Route]) -> Traits:
    if not isinstance(value, nn.Module) and not is_bundle(value):
        return Traits()
    routes = {route.name: unmet_need(route, value) for route in (*ROUTES.values(), *users)}
    is_adapted = has_adapters(value)
    for name, route in ROUTES.items():
        # The peft route would give a model without adapters some, and the other routes must not see those.
        if route.prepare and not routes[name] and (is_adapted or name != PEFT.name):
            try:
                route.prepare(value)
            except SkipTest as reason:
                routes[name] = str(reason)
    topologies = {name: TOPOLOGIES[name].obstacle(as_module(value)) for name in BASIC}
    return Traits(
        {name: reason for name, reason in routes.items() if reason},
        {name: reason for name, reason in topologies.items() if reason},
        is_adapted and not routes[PEFT.name],
    )


def _architectures(name: str) -> dict[str, str]:
    """The architectures that a name stands for, each with its model type. None for another kind of name."""
    if canonical(name) in ("core", "all"):
        known = catalog.model_types()
        return {each: each for each in (known if canonical(name) == "all" else catalog.CORE) if each in known}
    if "/" in name or ":" in name or name.endswith(".json"):
        return {}
    try:
        model_type, class_name = catalog.resolve(name)
    except BadInput as error:
        if os.path.exists(name):
            return {}
        raise BadInput(f"--ckpt-model: {error}") from None
    return {class_name or model_type: model_type}


def _built_in(architectures: dict[str, str], rank: Rank) -> list[tuple[str, Case]]:
    share = list(architectures)[rank.index :: rank.placement.world_size]
    cases = []
    for index, name in enumerate(share):
        rank.emit(Progress(f"sizing architectures, {100 * index // len(share)}%"))
        try:
            cls, configs = blueprints(name)
            for tied, config in configs.items():
                build = Tiny(name, architectures[name], tied, cls.__module__, pickle.dumps((cls, config)))
                cases.append((name, Case(f"{name}-{'tied' if tied else 'untied'}", build)))
        except CannotRun as reason:
            cases.append((name, Case(name, Unbuildable(str(reason)))))
    return cases


def _named(
    name: str, others: list[str], settings: Settings, machine: Machine, rank: Rank
) -> list[Shipped[Case]]:
    if _CALLABLE.fullmatch(name) and not os.path.exists(name):
        return _from_callable(name)
    rank.emit(Progress(f"reading {name}"))
    source, file, adapter = name, sources.config_file(name, whole=True), None
    label = _label(name)
    label = label if sum(_label(other) == label for other in set(others)) == 1 else name
    if file.name == sources.ADAPTER_CONFIG:
        adapter = str(file)
        source, file = sources.base_of(adapter)
    origin = str(file.parent) if os.path.exists(os.path.expanduser(source)) else source
    # A damaged folder is no usage error: it fails its own tests.
    is_folder = os.path.isdir(os.path.expanduser(name)) and not libraries.is_bundle_index(file)
    is_damaged = settings.real_weights and is_folder and _is_damaged(file)
    library = "transformers" if adapter or is_damaged else libraries.library_of(file)
    size = "shrunk" if library == "transformers" else "as configured"
    size = "real weights" if settings.real_weights else size
    spec = Configured(str(file), size, origin if settings.trust_remote_code else None, adapter, library)
    if library != "transformers":
        _check_library_model(spec, machine)
        if settings.real_weights and not libraries.is_bundle_index(file):
            sources.fetch_weights(file, sources.on_hub(origin)[0])
    elif not settings.real_weights:
        _try_building(spec)
    elif not is_damaged:
        with spec.guarded():
            check_model_size(*sources.real_size(*spec.read()), machine)
        with relay_downloads(lambda text: rank.emit(Progress(f"{name}: {text}"))):
            # Once, so that no test waits for a download.
            sources.fetch_weights(file, sources.on_hub(origin)[0])
            if adapter:
                sources.download_weights(name)
    routes = ["peft"] if adapter else None
    return [Shipped(Case(label, spec, fill=not settings.real_weights, routes=routes))]


def _check_library_model(spec: Configured, machine: Machine) -> None:
    """Such a model is never shrunk, so it has to fit the memory."""
    if importlib.util.find_spec(spec.library) is None:
        raise BadInput(f"it needs the package {spec.library.replace('_', '-')}, which is not installed")
    if libraries.is_bundle_index(file := Path(spec.file)):
        count = libraries.stored_parameters(file.parent)
    else:
        with init_empty_weights():
            model = _try_building(replace(spec, size="as configured"))
        count = sum(parameter.numel() for parameter in model.parameters())
    check_model_size(count, 4 * count, machine)
    if libraries.is_bundle_index(file):  # Only a load shows whether its parts need code of their own.
        _try_building(spec)


def _try_building(spec: Configured) -> Any:
    """As a skip, a config that cannot be built would leave the run green."""
    try:
        return spec()
    except (BadInput, CannotRun) as error:
        raise BadInput(str(error)) from None
    except Exception as error:
        raise BadInput(f"it cannot be built: {type(error).__name__}: {error}") from None


def _is_damaged(config: Path) -> bool:
    return bool(read_folder(config.parent, [config.name]).invalid)


def _label(name: str) -> str:
    path = Path(name).expanduser().absolute()
    if not path.exists():
        return name
    path = Path(os.path.normpath(path))
    return (
        path.parent.name
        if path.name
        in ("config.json", sources.ADAPTER_CONFIG, libraries.PIPELINE_INDEX, libraries.SENTENCE_MODULES)
        else path.name.removesuffix(".json")
    )


def _from_callable(name: str) -> list[Shipped[Case]]:
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        raise BadInput(f"the callable cannot be imported: {type(error).__name__}: {error}") from None
    try:
        builder = Case(name.partition(":")[2], function)
        made = function()
    except BadInput:
        raise
    except Exception:
        return [ship(builder)]  # A builder that raises fails its own tests, with its traceback.
    if isinstance(made, nn.Module) or is_bundle(made):
        return [ship(builder)]
    cases = list(made) if isinstance(made, Iterable) and not isinstance(made, str) else [made]
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise BadInput(f"the callable must return a model, a Case or several cases, not {made!r:.100}")
    return [ship(case) for case in cases]
