"""The body of a built-in test's `repro.py`. `inline` copies from here, so this uses plain torch.

Each function `show_<scenario>` raises or exits with status 1 while the failure stands.
"""

import copy
import inspect
import logging
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers

from pytest_ckpt.compat.accelerate_cpu import adapt_accelerate_to_cpu
from pytest_ckpt.compat.cuda import hide_gpus
from pytest_ckpt.compat.torch_fsdp import adapt_torch_to_cpu
from pytest_ckpt.compat.transformers_models import DTYPE_ARGUMENT
from pytest_ckpt.state.fill import fill
from pytest_ckpt.topologies.wrapped import gather, live_model, modules_in, unwrap

TEST: Any = None
"""The script defines this: the model, the route, the topology and what was found."""


def Route(name: str, save: Any, load: Any, **options: Any) -> Any:
    unset = dict.fromkeys(("prepare", "wrap", "saves", "train", "sharded_load"))
    return SimpleNamespace(save=save, load=load, **{**unset, "earlier": (), **options})


def Topology(name: str, wrap: Any, **options: Any) -> Any:
    return SimpleNamespace(name=name, wrap=wrap)


def call(function: Any, ctx: Any, *args: Any) -> Any:
    return function(*args, ctx=ctx) if "ctx" in inspect.signature(function).parameters else function(*args)


def build(seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(TEST.model_type, **copy.deepcopy(TEST.config))
    model = TEST.model_class._from_config(config, **{DTYPE_ARGUMENT: TEST.dtype})
    model = TEST.route.prepare(model) if TEST.route.prepare else model
    fill(model, seed)
    return model.eval()


def wrap(model: Any, ctx: Any) -> Any:
    own = TEST.route.wrap or (TEST.topology.wrap if dist.is_initialized() else None)
    return call(own, ctx, model.to(ctx.device)) if own else model.to(ctx.device)


def on_ranks(count: int, function: Any, *args: Any) -> None:
    """Run `function(ctx, *args)` in new processes. A count of 0 is one process with no group."""
    if TEST.device == "cpu" or not count:
        hide_gpus(keep=int(TEST.device == "cuda"))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (count, f"{folder}/store", function, args), max(count, 1))


def rank_main(rank: int, count: int, store: str, function: Any, args: Any) -> None:
    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()
    device = torch.device("cuda", rank) if TEST.device == "cuda" else torch.device("cpu")
    if count:
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
        )
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            adapt_torch_to_cpu()
            adapt_accelerate_to_cpu()
        backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=count)
    place = {"rank": rank, "world_size": max(count, 1), "topology": TEST.topology.name if count else "single"}
    function(SimpleNamespace(**place, device=device, optimizer=None, scheduler=None, training=None), *args)
    if count:
        dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo can abort while the interpreter shuts down.


def save_step(ctx: Any, folder: Path, seed: int, earlier: int | None = None) -> None:
    call(
        TEST.route.save if earlier is None else TEST.route.earlier[earlier],
        ctx,
        wrap(build(seed), ctx),
        folder,
    )


def load_models(ctx: Any, folder: Path, source: dict[str, Any]) -> list[Any]:
    print("files:", sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()))
    assert any(folder.iterdir()), "nothing was written"
    fresh = build(0)
    if TEST.route.saves:
        fresh.load_state_dict(
            {name: source[name] for name in source if not TEST.route.saves(name)}, strict=False
        )
    is_wrapped = dist.is_initialized() or TEST.route.sharded_load is True
    return modules_in(call(TEST.route.load, ctx, wrap(fresh, ctx) if is_wrapped else fresh, folder))


def differences(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    def bits(tensor: Any) -> object:
        return (
            tensor.dtype,
            tensor.shape,
            tensor.detach().cpu().flatten().contiguous().view(torch.uint8).tolist(),
        )

    both = [name for name in expected if name in actual]
    found = [f"{name} is in only one of the models" for name in sorted(set(actual) ^ set(expected))]
    return found + [f"{name} differs" for name in both if bits(actual[name]) != bits(expected[name])]


def setting(model: Any, path: str) -> object:
    for name in path.split("."):
        model = model.get(name) if isinstance(model, dict) else getattr(model, name, None)
    return list(model) if isinstance(model, tuple) else model


def load_step(ctx: Any, folder: Path, seed: int) -> None:
    source, heard = build(seed), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())  # type: ignore[method-assign]
    logging.captureWarnings(True)
    for logger in ("", "transformers"):
        logging.getLogger(logger).addHandler(handler)
    expected, problems = gather(source), []
    for model in load_models(ctx, folder, expected):
        actual = gather(model)
        problems += differences(actual, expected)
        tied = [name for name in TEST.names if name in actual and name in expected]
        pairs = [(a, b) for a in tied for b in tied if a < b]
        problems += [
            f"the tie of {a} and {b} changed"
            for a, b in pairs
            if (actual[a] is actual[b]) != (expected[a] is expected[b])
        ]
        for path in (name for name in TEST.names if "config." in name):
            if (was := setting(source, path)) != (now := setting(unwrap(model), path)):
                problems.append(f"{path}: {was!r} became {now!r}")
        if "output-changed" in TEST.codes:
            inputs = torch.load(TEST.here / "inputs.pt")
            outputs = [each.cpu().eval()(**inputs).items() for each in (model, source)]
            problems += differences(*({k: v for k, v in each if torch.is_tensor(v)} for each in outputs))
    if "load-warned" in TEST.codes:
        problems += [f"the load warned: {message}" for message in heard]
    assert not problems, "\n".join(problems)


def loading_ranks() -> int:
    return int(TEST.ranks) if TEST.route.sharded_load is True else 0


def show_roundtrip(folder: Path) -> None:
    on_ranks(TEST.ranks, save_step, folder, 1)
    on_ranks(loading_ranks(), load_step, folder, 1)


def show_reshard(folder: Path) -> None:
    on_ranks(TEST.ranks, save_step, folder, 1)
    for count in sorted({1, max(TEST.ranks - 1, 1), TEST.ranks + 1}):
        on_ranks(count, load_step, folder, 1)


def show_overwrite(folder: Path) -> None:
    for earlier in (*reversed(range(len(TEST.route.earlier))), None):
        target = Path(tempfile.mkdtemp(dir=folder))
        on_ranks(TEST.ranks, save_step, target, 2, earlier)
        show_roundtrip(target)


def load_kept(ctx: Any) -> None:
    candidates = {file.stem: torch.load(file) for file in sorted(TEST.here.glob("*-model.pt"))}
    for model in load_models(ctx, TEST.here / "checkpoint", next(iter(candidates.values()))):
        found = {name: differences(gather(model), expected) for name, expected in candidates.items()}
        assert not all(found.values()), "\n".join(
            f"against the {name}: {each}" for name, each in found.items()
        )


def show_kept(folder: Path) -> None:
    """The checkpoint beside this script has to load as one of the models beside it."""
    on_ranks(loading_ranks(), load_kept)


def train_step(ctx: Any, folder: Path, resuming: bool) -> None:
    inputs = {
        name: value.to(ctx.device) if torch.is_tensor(value) else value
        for name, value in torch.load(TEST.here / "inputs.pt").items()
    }
    losses = {}

    def loss(model: Any, step: int, *_: Any) -> Any:
        outputs = (each for each in model(**inputs).values() if torch.is_tensor(each) and each.requires_grad)
        total = torch.stack([(each - torch.randn_like(each)).square().mean() for each in outputs]).sum()
        losses[step] = total.item()
        return total

    model = build(0 if resuming else 1).train()
    ctx.training = SimpleNamespace(steps=5, save_at=2, resuming=resuming, loss=loss)
    if TEST.route.train:
        call(TEST.route.train, ctx, model, folder)
    else:
        ctx.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        ctx.scheduler = torch.optim.lr_scheduler.LambdaLR(ctx.optimizer, lambda step: 1 / (1 + step))
        handle = wrap(model, ctx)
        model = live_model(handle, model)
        ctx.optimizer.param_groups[0]["params"] = list(model.parameters())
        for step in range(2 if resuming else 0, 5):
            if step == 2:
                call(TEST.route.load if resuming else TEST.route.save, ctx, handle, folder)
            loss(model, step).backward()
            for each in (ctx.optimizer.step, ctx.scheduler.step, ctx.optimizer.zero_grad):
                each()
    record = folder / f"losses-{ctx.rank}.pt"
    if resuming:
        uninterrupted = {step: value for step, value in torch.load(record).items() if step >= 2}
        assert losses == uninterrupted, f"losses by step: {uninterrupted} uninterrupted, {losses} resumed"
    torch.save(losses, record)


def show_resume(folder: Path) -> None:
    on_ranks(TEST.ranks, train_step, folder, False)
    on_ranks(TEST.ranks, train_step, folder, True)
