"""One rank's view of a trial: it opens the user's code, and builds and wraps models."""

import dataclasses
import traceback
import uuid
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pytest_ckpt.compat.deepspeed_engine import gathers_on_save
from pytest_ckpt.compat.offloading import CopyingOffload
from pytest_ckpt.compat.transformers import model_type
from pytest_ckpt.core import declared
from pytest_ckpt.core.declared import Context
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Built, Note, Probed, Sharded
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.recording.listening import watched_load
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.routes import unmet_need
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.containers import (
    Bundle,
    as_built,
    as_module,
    holder_of,
    is_bundle,
    map_modules,
    members,
    unregistered_parameters,
)
from pytest_ckpt.state.fill import (
    Fallback,
    Fallbacks,
    disturb_extra_state,
    disturb_integers,
    fill,
    fill_counters,
    seed_everything,
)
from pytest_ckpt.state.parts import read_parts
from pytest_ckpt.state.state import State, read_module
from pytest_ckpt.state.tensors import (
    LazyTensor,
    dtype_name,
    extra_state,
    flattened,
    named_tensors,
    transient_names,
)
from pytest_ckpt.state.wrappers import bare_tensors, held_parameters, modules_in, sharded_by, unwrap
from pytest_ckpt.topologies.environment import prepare_process
from pytest_ckpt.topologies.nodes import enter_node, node_folders
from pytest_ckpt.topologies.topology import SINGLE, move
from pytest_ckpt.workers.rank import Rank
from pytest_ckpt.zoo.build import is_tied
from pytest_ckpt.zoo.builders import Configured, Tiny, is_of_transformers
from pytest_ckpt.zoo.inputs import infer_inputs

SOURCE_SEED, FRESH_SEED = 1, 2

_cache: dict[tuple[object, str | None, int, frozenset[str]], nn.Module] = {}


def cache_models(build: Tiny, dtype: str | None) -> None:
    """Keep this case's two models, and those of no other case."""
    for key in [key for key in _cache if key[0] != build]:
        del _cache[key]
    avoid: frozenset[str] = frozenset()
    for seed in (SOURCE_SEED, FRESH_SEED):
        _cache[build, dtype, seed, avoid] = model = built(build, dtype, seed)
        fill(model, seed, avoid)
        # Reading it also fills Python's caches for the model's classes, which each fork would have to.
        avoid = frozenset(read_module(model).digests().values())


def take_filled(build: object, dtype: str | None, seed: int, avoid: Collection[str]) -> nn.Module | None:
    """The model that `built` and `fill` would give, if it is cached. It is handed out once."""
    return _cache.pop((build, dtype, seed, frozenset(avoid)), None) if isinstance(build, Tiny) else None


def built(build: Callable[[], nn.Module], dtype: str | None, seed: int) -> nn.Module:
    """What `build` returns from this seed and in this dtype."""
    seed_everything(seed)
    if dtype is None:
        return build()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        return build()
    finally:
        torch.set_default_dtype(torch.float32)


class NotInitialized(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """`handle` is what the route's functions get, and `built` the model that went in."""

    handle: Any
    built: nn.Module

    @property
    def model(self) -> nn.Module:
        """The outermost wrapper in the handle. Wrappers change a model in place, so else `built`."""
        found = [] if isinstance(self.built, Bundle) else modules_in(self.handle)
        return next(
            (each for each in found if self.built in set(each.modules())), found[0] if found else self.built
        )


class UnderTest:
    """The case and route under test, as one rank holds them."""

    def __init__(self, trial: Trial, rank: Rank) -> None:
        placement = rank.placement
        prepare_process(placement, trial.folder / "tmp", note=lambda text: rank.emit(Note(text)))
        rank.stage("build")
        self.trial, self.rank = trial, rank
        self.case, self.route = trial.case.open(), trial.route.open()
        is_gpu = placement.device == "cuda"
        device = torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")
        topology = trial.topology if placement.backend else SINGLE
        self.ctx = Context(
            rank.index,
            placement.world_size,
            topology.name,
            device,
            sharding=topology.sharding,
            mesh=topology.mesh(device.type, placement.world_size),
            local_rank=placement.local_rank_of(rank.index),
            node=placement.node_of(rank.index) if placement.backend else trial.lone_node,
            nodes=placement.nodes,
        )
        if placement.nodes > 1:
            enter_node(trial.checkpoint, self.ctx.node, placement.nodes)
        self.values = trial.folder / f"values-{uuid.uuid4().hex}"
        """The file that holds the values of the tensors in this rank's events."""
        self.watch: Watch | None = None
        self.on_disk: list[LazyTensor] = []
        self.left_out: frozenset[str] = frozenset()
        """The tensors that the route does not mean to save. They keep their values, as a frozen base does."""

    @property
    def fallbacks(self) -> Fallbacks:
        return {**self.trial.fallbacks, **dict.fromkeys(self.left_out, Fallback.BUILT)}

    def on_own_node(self, checkpoint: Path) -> Path:
        """The folder that the route gets."""
        return node_folders(checkpoint, self.trial.job.placement.nodes)[self.ctx.node]

    def source(self, trains: bool = False) -> nn.Module:
        """The model to save, the same on every rank."""
        model = self._build(SOURCE_SEED, cached := self._cached(SOURCE_SEED))
        for key, probe in self.trial.probes.items():
            with suppress(Exception):  # The fault then excuses nothing.
                self.rank.emit(Probed(key, sorted(probe(model))))
        self.rank.stage("fill")
        if self.case.fill:
            if model is not cached:
                fill(model, SOURCE_SEED, fallbacks=self.fallbacks)
            fill(self._hidden(model), SOURCE_SEED)
            if self.trial.route.pickled and not trains:
                fill_counters(model, self.fallbacks)
        return move(model, self.ctx.device)

    def fresh(self, source: State, avoid: Collection[str] = ()) -> nn.Module:
        """A model to load into, unlike the source in every tensor that a checkpoint should hold."""
        model = self._build(FRESH_SEED, cached := self._cached(FRESH_SEED, avoid))
        self.rank.stage("fill")
        if model is not cached:
            fill(model, FRESH_SEED, avoid, self.trial.fallbacks)
        fill(self._hidden(model, source.unregistered), FRESH_SEED)
        disturb_integers(model)
        if ignored := disturb_extra_state(model, self.left_out):
            self.rank.emit(Note(f"set_extra_state ignores {listed(ignored)}, so no load can restore that"))
        return model

    def _hidden(self, model: nn.Module, among: Collection[str] | None = None) -> nn.Module:
        """The trainable layers in plain containers that the route has to save."""
        found = unregistered_parameters(model)
        chosen = set(found if among is None else among) - self.left_out
        return holder_of({name: parameter for name, parameter in found.items() if name in chosen})

    def _cached(self, seed: int, avoid: Collection[str] = ()) -> nn.Module | None:
        """The server's filled model, unless the route could change it or some tensors must not be filled."""
        if self.trial.route.pickled or self.route.saves or self.trial.fallbacks:
            return None
        seed_everything(seed)
        return take_filled(self.case.build, self.trial.job.dtype, seed, avoid)

    def _build(self, seed: int, cached: nn.Module | None) -> nn.Module:
        self.rank.stage("build")
        dtype = self.trial.job.dtype
        build = self.case.build
        if isinstance(build, Configured) and build.size == "real weights":
            is_cast = dtype not in (None, "float32")
            build = partial(watched_load, build, is_cast, self.rank.emit)
        value = built(build, dtype, seed) if cached is None else cached
        if not isinstance(value, nn.Module) and not is_bundle(value):
            kind = type(value).__name__
            raise TypeError(
                f"build() must return an nn.Module, or a dict of parts with one in it, not {kind}"
            )
        model = as_module(value)
        if lazy := [name for name, each in named_tensors(model).items() if nn.parameter.is_lazy(each)]:
            raise NotInitialized(f"{lazy[0]} has no shape yet")
        if dtype and not is_of_transformers(self.case.build):
            _cast_saved_tensors(model, getattr(torch, dtype))
        if lacking := unmet_need(self.route, value):
            raise CannotRun(lacking)
        self.rank.stage("prepare")
        if self.route.prepare:
            prepared = self.ctx.call(self.route.prepare, value)
            model = as_module(value if prepared is None else prepared)
        if self.route.saves:
            every = bare_tensors(model) | unregistered_parameters(model)
            unsaved = {name: each for name, each in every.items() if not self.saves(name, each)}
            extra = (name for name in extra_state(model) if not self.saves(name))
            self.left_out = frozenset([*unsaved, *flattened(unsaved), *extra])
        count = sum(parameter.numel() for parameter in model.parameters())
        built_in = next(
            (dtype_name(parameter) for parameter in model.parameters() if parameter.is_floating_point()), None
        )
        self.rank.emit(Built(model_type(model), count, is_tied(model), built_in))
        return model

    def inputs(self, model: nn.Module) -> Any:
        seed_everything(SOURCE_SEED)
        if self.case.inputs is None:
            return _inferred(model)
        inputs = self.case.inputs(as_built(model))
        return model.by_module(inputs) if isinstance(model, Bundle) and inputs is not None else inputs

    def wrap(self, model: nn.Module) -> Wrapped:
        self.rank.stage("wrap")
        topology, wrap = self.trial.topology, self.route.wrap
        move(model, self.ctx.device)
        refusal = topology.obstacle(model) if self.rank.placement.backend else None
        if refusal and wrap is None:
            raise CannotRun(refusal)
        try:
            if wrap is None:
                handle = self._wrap_by_topology(model) if self.rank.placement.backend else None
            else:
                handle = self.ctx.call(wrap, as_built(model))
        except Exception as error:
            # A route's wrap may get around what FSDP is known to refuse, so it was tried. Any other
            # exception is a finding, unless a tensor subclass does not implement what our wrap calls.
            if refusal and _is_fsdps(error):
                raise CannotRun(refusal) from None
            is_ours = wrap is None or self.trial.route.pickled is None
            if is_ours and isinstance(error, NotImplementedError):
                for kind in read_module(model).subclasses.values():
                    raise CannotRun(f"{kind} lacks an operation that {topology.name} needs") from None
            raise
        handle = as_built(model) if handle is None else handle
        is_same_bundle = isinstance(model, Bundle) and members(handle).keys() >= model._modules.keys()
        return Wrapped(handle, Bundle(handle) if is_same_bundle else model)

    def _wrap_by_topology(self, model: nn.Module) -> Any:
        """Each module of a bundle is wrapped by itself, except one that cannot be, such as a frozen one."""
        topology = self.trial.topology
        return map_modules(
            as_built(model), lambda each: each if topology.refuses(each) else topology.wrap(each, self.ctx)
        )

    def offloading(self) -> AbstractContextManager[object]:
        """For the user's code that saves, in which `.cpu()` has to copy as it does from a GPU."""
        is_users = self.trial.route.pickled is not None
        return CopyingOffload() if is_users and self.ctx.device.type == "cpu" else nullcontext()

    def emit_sharding(self, model: nn.Module) -> None:
        if self.ctx.sharding:
            self.rank.emit(Sharded(sharded_by(model), held_parameters(model), gathers_on_save(model)))

    def saves(self, name: str, tensor: torch.Tensor | None = None) -> bool:
        """Whether the route means to save a tensor or a part. One that goes by tensors saves no part."""
        saves = self.route.saves
        if saves and declared.takes(saves, "tensor"):
            return tensor is not None and bool(self.ctx.call(saves, name, tensor))
        return saves is None or bool(self.ctx.call(saves, name))

    def state_of(self, model: nn.Module) -> State:
        """This rank's share of the model by value. No value is written to disk twice."""
        self.rank.stage("record")
        state = read_module(model).stored(self.values, self.on_disk)
        self.on_disk += state.tensors.values()
        return dataclasses.replace(state, parts=read_parts(unwrap(model)))


def _inferred(model: nn.Module) -> dict[str, Any] | None:
    if not isinstance(model, Bundle):
        return infer_inputs(model)
    return {name: inputs for name, each in model.named_children() if (inputs := _inferred(each))} or None


def _is_fsdps(error: Exception) -> bool:
    return "/torch/distributed/fsdp/" in traceback.extract_tb(error.__traceback__)[-1].filename


def _cast_saved_tensors(model: nn.Module, dtype: torch.dtype) -> None:
    """For a builder that names float32 itself. `model.to` would also cast what a load rebuilds."""
    transient = transient_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype == torch.float32 and name not in transient:
            tensor.data = tensor.data.to(dtype)
