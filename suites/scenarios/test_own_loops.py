"""`Route(train=...)`: loops with one mistake each, in resume and interrupt."""

import os

import pytest
import torch

from pytest_ckpt import Route
from suites.subjects import Net, codes, finding


def loop(mistake=None):
    def train(model, path, ctx):
        training, start, updates = ctx.training, 0, 0
        optimizer = torch.optim.AdamW(model.parameters())
        data = torch.Generator().manual_seed(0)
        if training.resuming and mistake != "starts again":
            files = sorted(path.glob("*.pt"))
            state = torch.load(files[0 if mistake == "takes the oldest" else -1])
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["random"])
            start, updates = state["step"], 0 if mistake == "forgets a counter" else state["step"]
            if mistake != "forgets the data":
                data.set_state(state["data"])
            model.train(mistake != "loads in eval mode")
        for step in range(start, training.steps):
            updates += 1
            loss = model(torch.randint(11, (2, 3), generator=data)).mean() * updates
            (loss + training.loss(model, step, optimizer, None)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step + 1) % 2 == 0:
                count = step + 1 - start if mistake == "counts from the restart" else step + 1
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": count}
                state |= {"random": torch.get_rng_state(), "data": data.get_state()}
                torch.save(
                    state, file := path / f"{step + 1}.{'pt' if mistake == 'writes in place' else 'tmp'}"
                )
                os.replace(file, path / f"{step + 1}.pt")
                model.train(mistake != "saves in eval mode")

    return Route("loop", train=train)


@pytest.mark.parametrize(
    ("mistake", "code", "said"),
    [
        ("forgets the data", "resume-diverged", "lost its place in the data"),
        ("forgets a counter", "resume-diverged", "such as a counter"),
        ("loads in eval mode", "resume-diverged", "resumed run trains with the model in eval mode"),
        ("saves in eval mode", "resume-diverged", "uninterrupted run trains with the model in eval mode"),
        ("starts again", "work-lost", "began at step 0"),
        ("takes the oldest", "work-lost", "step 6 was finished, but the restart began at step 2"),
        ("counts from the restart", "work-lost", "began at step 4"),
    ],
)
def test_a_mistake_in_the_loop_gets_its_cause(ckpt_roundtrip, mistake, code, said):
    result = ckpt_roundtrip(Net, route=loop(mistake), scenario="resume", check=False)
    assert codes(result) == [code]
    assert said in f"{result.findings[0].message} {result.findings[0].cause}"


def test_the_sound_loop_is_audited_and_heard_too(ckpt_roundtrip):
    checks = ckpt_roundtrip(Net, route=loop(), scenario="resume").checks
    assert {checks[name] for name in ("files", "warnings", "writers", "tensors", "training")} == {"passed"}


def test_a_loop_that_skips_what_it_has_trained_and_saves_once_passes(ckpt_roundtrip):
    def train(model, path, ctx):
        training, optimizer = ctx.training, torch.optim.SGD(model.parameters(), 0.01)
        if resuming := training.resuming:
            weights, random = torch.load(path / "state.pt")
            model.load_state_dict(weights)
            torch.set_rng_state(random)
        for step in range(training.steps):
            if not (training.resuming and step < training.save_at):
                training.loss(model, step, optimizer, None).backward()
                optimizer.step()
                optimizer.zero_grad()
            if not resuming and step + 1 == training.save_at:
                torch.save([model.state_dict(), torch.get_rng_state()], path / "state.pt")

    result = ckpt_roundtrip(Net, route=Route("once", train=train), scenario="resume")
    assert "not resumed a second time" in result.notes[0]


def test_a_loop_is_interrupted_in_its_save(ckpt_roundtrip):
    assert ckpt_roundtrip(Net, route=loop(), scenario="interrupt").checks["interruption"] == "passed"
    torn = ckpt_roundtrip(Net, route=loop("writes in place"), scenario="interrupt", check=False)
    assert "fails to resume" in finding(torn, "torn-checkpoint").message


def accumulating(mistake):
    """It saves in the middle of four steps whose gradients add up."""

    def train(model, path, ctx):
        training, start, parameters = ctx.training, 0, list(model.parameters())
        optimizer = torch.optim.AdamW(parameters)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        if training.resuming:
            weights, moments, schedule, gradients, random, start = torch.load(path / "state.pt")
            model.load_state_dict(weights, assign=mistake == "assigns")
            optimizer.load_state_dict(moments)
            scheduler.load_state_dict(schedule)
            torch.set_rng_state(random)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if mistake == "drops the gradients" else gradient
        for step in range(start, training.steps):
            loss = training.loss(model, step, optimizer, scheduler)
            (loss + model(torch.randn(3, 4)).mean()).backward()
            if step % 4 == 3 or mistake == "assigns":
                optimizer.step()
                optimizer.zero_grad()
            early = scheduler.state_dict()
            scheduler.step()
            if step + 1 == training.save_at:
                schedule = early if mistake == "saves too early" else scheduler.state_dict()
                gradients, random = [each.grad for each in parameters], torch.get_rng_state()
                state = model.state_dict(), optimizer.state_dict(), schedule, gradients, random, step + 1
                torch.save(state, path / "state.pt")

    return Route("loop", train=train)


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (None, ""),
        ("drops the gradients", "accumulated gradients"),
        ("assigns", "the optimizer still holds the old ones"),
        ("saves too early", "one step behind"),
    ],
)
def test_a_loop_that_accumulates_gradients(ckpt_roundtrip, mistake, said):
    result = ckpt_roundtrip(
        lambda: torch.nn.Linear(4, 4), route=accumulating(mistake), scenario="resume", check=False
    )
    assert [said in each.cause for each in result.findings] == [True] * bool(mistake), result.findings
    assert result.outcome != "skipped"


@pytest.mark.parametrize("restores", [False, True])
def test_a_best_score_has_to_be_restored_and_a_running_loss_need_not(ckpt_roundtrip, restores):
    def train(model, path, ctx):
        training, optimizer = ctx.training, torch.optim.SGD(model.parameters(), 0.01)
        start, best, running = 0, float("inf"), 0.0
        if training.resuming:
            weights, random, start, score = torch.load(path / "state.pt")
            model.load_state_dict(weights)
            torch.set_rng_state(random)
            best = score if restores else best
        for step in range(start, training.steps):
            (loss := training.loss(model, step, optimizer, None)).backward()
            optimizer.step()
            optimizer.zero_grad()
            running += loss.item()
            if step + 1 == training.save_at:
                if 10 - step < best:
                    best = 10 - step
                    torch.save(model.state_dict(), path / "best.pt")
                torch.save([model.state_dict(), torch.get_rng_state(), step + 1, best], path / "state.pt")

    result = ckpt_roundtrip(Net, route=Route("loop", train=train), scenario="resume", check=False)
    assert [finding.names for finding in result.findings] == ([] if restores else [["variable: best"]])
    assert result.restored["variable"] == ("restored" if restores else "lost")
