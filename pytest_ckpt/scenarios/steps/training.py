"""One run of a route's chain of restarts, on its ranks.

It trains briefly, and records the state from which each step starts and the batches that it sees.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.compat.deepspeed_engine import is_engine
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import FileOperation, Note
from pytest_ckpt.recording.events import Loaded, NotFinite, Reference, StepWeights
from pytest_ckpt.recording.extremes import Value
from pytest_ckpt.recording.held import Held, Holdings, Stateful, read_schedule
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.recording.outputs import call, leaves
from pytest_ckpt.recording.training import (
    LOSS,
    RESULT,
    Batch,
    Part,
    Parts,
    Step,
    fingerprints,
    in_eval_mode,
    plain,
    random_state,
    read_optimizer,
)
from pytest_ckpt.scenarios.steps.loading import call_load, fresh_model, loading
from pytest_ckpt.scenarios.steps.saving import log_files, save
from pytest_ckpt.scenarios.steps.subject import FRESH_SEED, SOURCE_SEED, UnderTest, Wrapped
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import flattened
from pytest_ckpt.state.wrappers import bare_tensors, clean_name, unwrap
from pytest_ckpt.topologies.topology import move
from pytest_ckpt.workers.rank import Rank

STEPS = 8
FIRST_SAVE, SECOND_SAVE = 2, 6
"""The second is a multiple of the first, for a loop that saves every `save_at` steps."""
Watch = Callable[[FileOperation], None] | None


@dataclass(frozen=True)
class TrainingSpec:
    """One run of the chain: from the checkpoint of step `start`, if that is not 0, to a save at `save_at`.

    It is stopped before the step `stop_at`. Unless `in_step`, the ranks' generators differ at the save.
    """

    start: int = 0
    save_at: int | None = FIRST_SAVE
    stop_at: int | None = None
    in_step: bool = False
    overwrites: bool = False
    """Whether the save finds the loaded checkpoint still in its folder."""
    variables: Mapping[str, Value] = field(default_factory=dict)
    """The values that a route's own loop is given for these, in its first step."""


class FarEnough(BaseException):
    """Ends a run that has come as far as it should."""


@dataclass
class RouteTraining:
    """Implements `Training`. Without `inputs`, the loss is made from the parameters alone.

    The ranks' generators meet again for each forward pass, or buffers such as running means would differ by
    rank, which no checkpoint holds. `load` is closed when the first step begins.
    """

    subject: UnderTest
    spec: TrainingSpec
    inputs: Any
    before_load: dict[str, str]
    load: ExitStack = field(default_factory=ExitStack)
    steps: int = STEPS
    trained: list[int] = field(default_factory=list)
    _weights: State | None = None
    _batches: list[Batch] = field(default_factory=list)
    _holdings: Holdings = field(default_factory=Holdings)
    _depth: int = 0
    _has_stepped: bool = False

    @property
    def resuming(self) -> bool:
        """Once it has resumed, a run that is to save again looks like a first one."""
        return bool(self.spec.start) and not (self.trained and self.spec.save_at)

    @property
    def save_at(self) -> int:
        return self.spec.start if self.resuming else self.spec.save_at or 0

    def loss(
        self, model: nn.Module, step: int, optimizer: Any, scheduler: Any = None, batch: Any = None
    ) -> Tensor:
        if self.trained[-1:] not in ([], [step]) and not self._has_stepped:  # An optimizer without hooks.
            self._weights = None
        self._has_stepped = False
        subject, weights = self.subject, self._take_weights(model)
        subject.rank.emit(StepWeights(step, weights))
        if not self.trained:
            subject.emit_sharding(model)
            if self.spec.start and step == self.spec.start:
                subject.rank.emit(Loaded(weights, self.before_load))
        self.trained.append(step)
        parameters = {clean_name(name): parameter for name, parameter in unwrap(model).named_parameters()}
        parts: Parts = {Part.WEIGHTS: fingerprints(weights.tensors), Part.RANDOM: random_state()}
        subject.rank.emit(self._held(model, step, scheduler))
        drawn = frozenset(["torch"])  # For the targets of the loss.
        subject.rank.emit(
            Step(step, read_optimizer(optimizer, parameters) | parts, in_eval_mode(model), drawn)
        )
        if self.spec.stop_at is not None and step >= self.spec.stop_at:
            raise FarEnough
        if step == self.spec.save_at and any(
            each.isnan().any() for each in flattened(dict(model.named_parameters())).values()
        ):
            subject.rank.emit(
                NotFinite("training made some weights NaN before the save, so comparing them proves little")
            )
        subject.rank.stage("train")
        self._batches += [] if batch is None else [Batch.described(batch)]
        self._depth += 1  # These inputs are ours, and no batch of the route's.
        try:
            loss = self._compute(model, step)
        finally:
            self._depth -= 1
        subject.rank.emit(Step(step, {part: {LOSS: plain(loss)} for part in (LOSS, RESULT)}))
        return loss

    def _held(self, model: nn.Module, step: int, scheduler: Any) -> Held:
        """The schedule that the loop has named, and in a loop of the user's whatever else that keeps."""
        objects = {"": Stateful(Part.RATE, "", read_schedule(scheduler))}
        if not (self.subject.trial.route.pickled and self.subject.route.train):
            return Held(step, objects)
        held = self._holdings.read(step, bare_tensors(model))
        if self.spec.variables and self.trained == [step]:
            self._holdings.assign(self.spec.variables)
        others = {
            key: state
            for key, state in held.objects.items()
            if scheduler is None or state.part is not Part.RATE
        }
        return replace(held, objects=objects | others)

    def take_step(self, model: Any, step: int) -> None:
        """The plugin's own loop."""
        optimizer, scheduler = self.subject.ctx.optimizer, self.subject.ctx.scheduler
        if is_engine(model):  # It may have made an optimizer and a scheduler of its own.
            model.backward(self.loss(model, step, model.optimizer, model.lr_scheduler or scheduler))
            model.step()
            if model.lr_scheduler is None:
                scheduler.step()
        else:
            self.loss(model, step, optimizer, scheduler).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    def _compute(self, model: nn.Module, step: int) -> Tensor:
        ctx = self.subject.ctx
        lead = 0 if self.spec.in_step else ctx.data_rank
        if step:
            torch.rand(ctx.world_size - lead)
        if self.inputs is None:
            tensors: list[Tensor] = list(model.parameters())
        else:
            tensors = [tensor for _, tensor in leaves(call(model, self.inputs, ctx.device))]
        loss = torch.zeros((), device=ctx.device)
        for tensor in tensors:
            if tensor.requires_grad and tensor.numel():
                # Random targets stand for shuffled data: every run then depends on torch's generator.
                target = torch.randn(tensor.shape).to(ctx.device) + ctx.data_rank
                loss = loss + (tensor.float().nan_to_num(0, 0, 0).clamp(-10, 10) - target).square().mean()
        torch.rand(lead)
        return loss

    def _take_weights(self, model: nn.Module) -> State:
        """As they were before the step's first forward pass, which may change buffers."""
        self.load.close()
        if self._weights is None:
            state = self.subject.state_of(model)
            self._weights = state.without(state.transient)
            self.subject.rank.stage("train")
        return self._weights

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Record what the route's own loop feeds the model: the arguments of each outermost call."""
        own = set(model.modules())

        def enter(module: nn.Module, args: Any) -> None:
            if self._is_fed(module) and self._depth == 0 and model in set(module.modules()):
                self._take_weights(module)
            self._depth += 1

        def leave(module: nn.Module, args: Any, kwargs: Any = None, output: Any = None) -> None:
            self._depth -= 1
            if self._is_fed(module) and self._depth == 0 and not own.isdisjoint(module.modules()):
                self._batches.append(Batch.of([args, kwargs]))

        def after_step(*_: object) -> None:
            if self._batches and self._weights and self.trained:
                self.subject.rank.emit(Step(self.trained[-1], {Part.DATA: {"batches": self._batches}}))
            self._weights, self._batches, self._has_stepped = None, [], True

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, with_kwargs=True, always_call=True),
            register_optimizer_step_post_hook(after_step),
        ):
            yield

    @staticmethod
    def _is_fed(module: nn.Module) -> bool:
        """Not in an evaluation, nor in the backward pass, where checkpointing calls modules again."""
        return module.training and torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1


def new_optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The default eps is zero in float16, and `foreach` refuses DTensors beside plain tensors.
    optimizer = torch.optim.AdamW(trained, lr=0.01, eps=1e-4, foreach=False)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def wrap_with_optimizer(subject: UnderTest, model: nn.Module) -> Wrapped:
    """The optimizer is made before wrapping, for a wrap that prepares both."""
    optimizer, scheduler = new_optimizer(model)
    subject.ctx = replace(subject.ctx, optimizer=optimizer, scheduler=scheduler)
    wrapped = subject.wrap(model)
    if not is_engine(wrapped.model):
        optimizer.param_groups[0]["params"] = [
            parameter for parameter in wrapped.model.parameters() if parameter.requires_grad
        ]
    return wrapped


def run_training(
    trial: Trial, spec: TrainingSpec, source: Reference | None, rank: Rank, before_operation: Watch = None
) -> None:
    """A run that resumes needs the `source`, for what the route leaves out."""
    subject = UnderTest(trial, rank)
    model = move(fresh_model(subject, source), subject.ctx.device) if source else subject.source(trains=True)
    built = subject.state_of(model)
    rank.emit(Reference(built, built, subject.left_out))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CannotRun("the model has nothing to train")
    rank.stage("forward")
    if (inputs := subject.inputs(model)) is None:
        if trial.topology.distributed:
            raise CannotRun("no inputs are known to train this model on several ranks; give Case(inputs=...)")
        rank.emit(Note("no inputs are known for this model, so it was trained without a forward pass"))
    run = RouteTraining(subject, spec, inputs, built.digests() | built.extra_states())
    seed_everything(FRESH_SEED if spec.start else SOURCE_SEED)
    with deterministic_kernels() if subject.ctx.device.type == "cuda" else nullcontext(), suppress(FarEnough):
        with run.watching(model), run.load:
            (_by_route if subject.route.train else _around_route)(subject, model, run, before_operation)
        if not spec.start and sorted(set(run.trained)) != list(range(run.steps)):
            rank.stage("train")
            raise ValueError(f"train must call ctx.training.loss for each of its {run.steps} steps")


def _by_route(subject: UnderTest, model: nn.Module, run: RouteTraining, before_operation: Watch) -> None:
    """Whatever the route does before its first step counts as its load."""
    if refusal := subject.trial.topology.refuses(model):
        raise CannotRun(refusal)
    log_files(subject, before_operation).follow_optimizers()
    if run.resuming:
        run.load.enter_context(loading(subject, model, [], logs=False))
    else:
        subject.rank.stage("begin")
        run.load.enter_context(listening(subject.rank.emit))
    with subject.offloading():
        replace(subject.ctx, training=run).call(
            subject.route.train, model, subject.on_own_node(subject.trial.checkpoint)
        )


def _around_route(subject: UnderTest, model: nn.Module, run: RouteTraining, before_operation: Watch) -> None:
    wrapped, path = wrap_with_optimizer(subject, model), subject.trial.checkpoint
    if run.resuming:
        with loading(subject, model, []):
            if unwrap(call_load(subject, wrapped, path)[0]) is not unwrap(wrapped.model):
                raise ValueError(
                    "in resume, load must fill and return `fresh`, whose parameters ctx.optimizer holds"
                )
        subject.rank.barrier()
        if run.spec.save_at and not run.spec.overwrites and subject.ctx.local_rank == 0:
            shutil.rmtree(own := subject.on_own_node(path))
            own.mkdir()
        subject.rank.barrier()
    wrapped.model.train()
    for step in range(run.spec.start, run.steps):
        run.take_step(wrapped.model, step)
        if step + 1 == run.spec.save_at:
            save(subject, wrapped, before_operation=before_operation)
            subject.rank.barrier()
