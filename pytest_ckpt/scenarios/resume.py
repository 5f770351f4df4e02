"""Train, save and go on. A new process that loads the checkpoint has to go on in the same way."""

from contextlib import nullcontext
from dataclasses import replace

from torch import nn

from pytest_ckpt.checks.audit import files_in
from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.route import Route
from pytest_ckpt.scenarios.steps.loading import returned_models
from pytest_ckpt.scenarios.steps.model_cache import FRESH_SEED, SOURCE_SEED
from pytest_ckpt.scenarios.steps.saving import judge_save, save
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.steps.training import PARTS, Run, State, new_optimizer, train
from pytest_ckpt.scenarios.steps.verifying import nothing_written
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.topologies.devices import move
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.topologies.wrapped import unwrap
from pytest_ckpt.workers.launch import Launched
from pytest_ckpt.workers.rank import Rank

_ADVICE = {
    "weights": (
        "The load did not restore these weights.",
        "Load every tensor, under the name that the model uses.",
    ),
    "optimizer": (
        "The optimizer's state was not restored. A new optimizer has no state, so a load that fills only "
        "the keys that it finds there loads nothing.",
        "Save optimizer.state_dict() and load it. Under FSDP use get_optimizer_state_dict on both sides.",
    ),
    "scheduler": (
        "The schedule starts again.",
        "Save scheduler.state_dict(), and load it after the optimizer's.",
    ),
    "random state": (
        "Dropout and shuffling draw other numbers from here on.",
        "Save each rank's torch.get_rng_state(), on a GPU torch.cuda.get_rng_state() too, and numpy's and "
        "Python's if used. Restore them last.",
    ),
    "loss": (
        "The recorded state is equal, so the model keeps state that no checkpoint holds.",
        "Keep it in a persistent buffer, or in get_extra_state().",
    ),
}


_ONE_RANDOM_STATE = (
    "every rank resumes with one rank's random state, which is right only while all ranks draw alike; "
    "to be safe, save each rank's own"
)


def run(trial: Trial, in_step: bool = False) -> list[Finding]:
    first = trial.launch(_train, False, in_step)
    findings = judge_save(trial, first)
    if first.findings:
        return findings
    if not files_in(trial.checkpoint):
        return [*findings, nothing_written(trial, [], {})]
    resumed = trial.launch(_train, True, in_step)
    if resumed.findings:
        return findings + resumed.findings
    if (diverged := _first_difference(resumed, first)) is None:
        return findings
    trial.empty_checkpoint()
    if not in_step and _share_one_random_state(resumed, first):
        trial.note(_ONE_RANDOM_STATE)
        return run(trial, in_step=True)
    # Had the runs agreed, that would have proved them deterministic. Now it has to be checked.
    again = trial.launch(_train, False, in_step)
    if again.findings:
        return findings + again.findings
    if noise := _first_difference(again, first):
        raise CannotRun(f"training is not deterministic: two uninterrupted runs differ, {noise.message}")
    return [*findings, diverged]


def _share_one_random_state(resumed: Launched, first: Launched) -> bool:
    restored, saved = (
        {rank.value.get(Run.save_at, {}).get("random state", {}).get("torch") for rank in each.ranks}
        for each in (resumed, first)
    )
    return len(restored) == 1 and restored < saved


def _first_difference(second: Launched, first: Launched) -> Finding | None:
    runs: list[tuple[dict[int, State], dict[int, State]]] = [
        (ours.value, theirs.value) for ours, theirs in zip(second.ranks, first.ranks, strict=True)
    ]
    for step in range(min([Run.save_at, *runs[0][0]]), Run.steps):
        if any(step not in ours for ours, _ in runs):
            return Finding(
                "resume-diverged", [], f"step {step} was not trained after the load", *_ADVICE["scheduler"]
            )
        for part in PARTS:
            differing = {
                rank: names for rank, pair in enumerate(runs) if (names := _differing(*pair, step, part))
            }
            if differing:
                names = list(dict.fromkeys(name for names in differing.values() for name in names))
                when = (
                    "right after the load"
                    if step == Run.save_at
                    else f"the save was before step {Run.save_at}"
                )
                shown = listed([name.removeprefix(f"{part}: ") for name in names])
                message = f"first difference at step {step} ({when}), in the {part}: {shown}"
                return Finding("resume-diverged", names, message, *_ADVICE[part], list(differing))
    return None


def _differing(ours: dict[int, State], theirs: dict[int, State], step: int, part: str) -> list[str]:
    actual, expected = ours[step][part], theirs[step][part]
    names = [name for name in {**expected, **actual} if actual.get(name) != expected.get(name)]
    if part == "random state":  # A generator that training never draws from need not be saved.
        names = [name for name in names if theirs[0][part][name] != theirs[max(theirs)][part][name]]
    return [name if part in ("weights", "loss") else f"{part}: {name}" for name in names]


def _train(trial: Trial, resuming: bool, in_step: bool, rank: Rank) -> dict[int, State]:
    subject = Subject(trial, rank)
    model = move(subject.fresh(), subject.ctx.device) if resuming else subject.source()
    if resuming and subject.route.saves:
        _keep_left_out(subject, model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CannotRun("the model has nothing to train")
    inputs = subject.inputs(model)
    if inputs is None:
        if trial.topology.distributed:
            raise CannotRun("no inputs are known to train this model on several ranks; give Case(inputs=...)")
        subject.note("no inputs are known for this model, so it was trained without a forward pass")
    training = Run(inputs, subject.ctx.device, rank.index, subject.ctx.world_size, resuming, in_step)
    seed_everything(FRESH_SEED if resuming else SOURCE_SEED)
    with deterministic_kernels() if subject.ctx.device.type == "cuda" else nullcontext():
        (_train_by_route if subject.route.train else _train_around_route)(subject, model, training)
    if training.saves_nan:
        subject.note("training made some weights NaN before the save, so comparing them proves little")
    return training.states


def _train_by_route(subject: Subject, model: nn.Module, training: Run) -> None:
    assert subject.route.train
    if refusal := subject.trial.topology.refuses(model):
        raise CannotRun(refusal)
    subject.rank.stage("train")
    replace(subject.ctx, training=training).call(subject.route.train, model, subject.trial.checkpoint)
    if not training.resuming and sorted(training.states) != list(range(training.steps)):
        raise ValueError(f"train must call ctx.training.loss for each of its {training.steps} steps")
    subject.tell_sharding(training.model or model)


def _train_around_route(subject: Subject, model: nn.Module, training: Run) -> None:
    optimizer, scheduler = new_optimizer(model)  # Before wrapping, for a wrap that prepares both.
    subject.ctx = replace(subject.ctx, optimizer=optimizer, scheduler=scheduler)
    wrapped = subject.wrap(model)
    optimizer.param_groups[0]["params"] = [each for each in wrapped.model.parameters() if each.requires_grad]
    if training.resuming:
        subject.rank.stage("load")
        loaded = returned_models(
            subject.ctx.call(subject.route.load, wrapped.handle, subject.trial.checkpoint)
        )
        if unwrap(loaded[0]) is not unwrap(wrapped.model):
            raise ValueError(
                "in resume, load must fill and return `fresh`, whose parameters ctx.optimizer holds"
            )
        subject.rank.barrier()

    def after_step(done: int) -> None:
        if done == training.save_at and not training.resuming:
            save(subject, wrapped)
            subject.rank.barrier()
            subject.rank.stage("train")

    subject.rank.stage("train")
    train(wrapped.model, subject.ctx, training, after_step)


def _keep_left_out(subject: Subject, fresh: nn.Module) -> None:
    assert subject.route.saves
    state = subject.source().state_dict()
    fresh.load_state_dict(
        {name: state[name] for name in state if not subject.ctx.call(subject.route.saves, name)}, strict=False
    )


def unsuited(route: Route, topology: Topology) -> str | None:
    return (
        None
        if route.resumable
        else f"route {route.name} does not save training state; resume needs resumable=True"
    )


RESUME = Scenario("resume", run, unsuited)
