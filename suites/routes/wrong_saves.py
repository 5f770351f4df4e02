"""Save functions as people write them by mistake, each with its correction. A benchmark repeats some."""

import atexit
import ctypes
import os
import signal
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from pytest_ckpt import Route
from suites.subjects import by, gathered, load, save


@dataclass(frozen=True)
class Mistake:
    topology: str
    wrong: Route
    code: str
    said: str
    right: Route = by()  # noqa: RUF009
    ranks: tuple = ()


def gathers_on_rank_zero(model, path, ctx):
    if ctx.rank == 0:
        torch.save(gathered(model), path / "model.pt")


def waits_on_rank_zero(model, path, ctx):
    save(model, path, ctx)
    if ctx.rank == 0:
        dist.barrier()


def saves_local_shards(model, path, ctx):
    if ctx.rank == 0:
        torch.save(
            {name: tensor.to_local().clone() for name, tensor in model.state_dict().items()},
            path / "model.pt",
        )


def saves_dtensors(model, path, ctx):
    if ctx.rank == 0:
        torch.save(model.state_dict(), path / "model.pt")


def saves_flat_parameters(model, path, ctx):
    state = {
        name.replace("_fsdp_wrapped_module.", ""): each.detach().clone()
        for name, each in model.named_parameters()
    }
    if ctx.rank == 0:
        torch.save(state, path / "model.pt")


def every_rank_saves(model, path):
    torch.save(gathered(model), path / "model.pt")


def every_rank_saves_natively(model, path):
    save_file(gathered(model), path / "model.safetensors")


def one_rank_saves_natively(model, path, ctx):
    state = gathered(model)
    if ctx.rank == 0:
        save_file(state, path / "model.safetensors")


def load_natively(fresh, path):
    fresh.load_state_dict(load_file(path / "model.safetensors"))
    return fresh


def every_rank_writes_a_marker_elsewhere(model, path, ctx):
    save(model, path, ctx)
    (path.parent / "latest").write_text(path.name)


def saves_on_the_rank_without_the_state(model, path, ctx):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if ctx.rank == ctx.world_size - 1:
        torch.save(state, path / "model.pt")


def compares_the_rank_with_text(model, path):
    state = gathered(model)
    if os.environ["RANK"] == 0:
        torch.save(state, path / "model.pt")


def saves_beside_the_folder(model, path, ctx):
    state = gathered(model)
    if ctx.rank == 0:
        torch.save(state, f"{path}model.pt")


def keeps_a_broken_copy_in_a_subfolder(model, path, ctx):
    save(model, path, ctx)
    (path / "best").mkdir(exist_ok=True)
    saves_local_shards(model, path / "best", ctx)


def segfaults_on_rank_one(model, path, ctx):
    if ctx.rank == 1:
        ctypes.string_at(0)
    save(model, path, ctx)


def segfaults_after_the_save(model, path, ctx):
    save(model, path, ctx)
    if ctx.rank == 1:
        atexit.register(lambda: time.sleep(0.1) or ctypes.string_at(0))


def is_killed_on_rank_one(model, path, ctx):
    if ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    save(model, path, ctx)


def raises_on_rank_one(model, path, ctx):
    if ctx.rank == 1:
        raise KeyError("no such run")
    save(model, path, ctx)


def load_leniently(fresh, path):
    return load(fresh, path, strict=False)


MISTAKES = {
    "gathers on rank 0": Mistake(
        "fsdp2", by(gathers_on_rank_zero), "hung", "rank 0 waits in all_gather", ranks=(0,)
    ),
    "gathers on rank 0, FSDP1": Mistake("fsdp1", by(gathers_on_rank_zero), "hung", "in gathered", ranks=(0,)),
    "barrier on rank 0": Mistake(
        "ddp", by(waits_on_rank_zero), "hung", "rank 0 waits in barrier", ranks=(0,)
    ),
    "local shards": Mistake(
        "fsdp2", by(saves_local_shards), "shape-changed", "[99, 32] was saved as [50, 32]"
    ),
    "DTensors": Mistake("fsdp2", by(saves_dtensors), "shape-changed", "was saved as [50, 32]"),
    "flat parameters": Mistake("fsdp1", by(saves_flat_parameters), "shape-changed", "flat tensors"),
    "module prefix": Mistake(
        "ddp", by(saves_dtensors, load_leniently), "tensor-unexpected", "module.lm_head.weight"
    ),
    "every rank": Mistake("fsdp2", by(every_rank_saves), "many-writers", "wrong_saves.py:", ranks=(0, 1)),
    "every rank, natively": Mistake(
        "ddp",
        by(every_rank_saves_natively, load_natively),
        "many-writers",
        "model.safetensors is written by ranks 0, 1",
        by(one_rank_saves_natively, load_natively),
    ),
    "every rank, elsewhere": Mistake(
        "ddp", by(every_rank_writes_a_marker_elsewhere), "many-writers", "latest"
    ),
    "wrong rank": Mistake("fsdp2", by(saves_on_the_rank_without_the_state), "nothing-written", "no weights"),
    "rank as text": Mistake("ddp", by(compares_the_rank_with_text), "nothing-written", "wrote nothing"),
    "missing slash": Mistake("ddp", by(saves_beside_the_folder), "nothing-written", "checkpointmodel.pt"),
    "broken second copy": Mistake(
        "fsdp2", by(keeps_a_broken_copy_in_a_subfolder), "shape-changed", "best/model.pt"
    ),
    "segfault": Mistake(
        "fsdp2", by(segfaults_on_rank_one), "crashed", "rank 1 was killed by SIGSEGV", ranks=(1,)
    ),
    "segfault on exit": Mistake(
        "fsdp2", by(segfaults_after_the_save), "crashed", "SIGSEGV on exit", ranks=(1,)
    ),
    "killed": Mistake("fsdp1", by(is_killed_on_rank_one), "crashed", "out-of-memory", ranks=(1,)),
    "raises": Mistake("fsdp2", by(raises_on_rank_one), "save-raised", "rank 1: KeyError", ranks=(1,)),
}
