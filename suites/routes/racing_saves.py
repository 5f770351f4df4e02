"""Saves whose order is in doubt, each with the finding that it has to get on every run, if any."""

import atexit
import copy
import multiprocessing
import os
import queue
import shutil
import subprocess
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from time import sleep

import filelock
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from pytest_ckpt import Route
from suites.subjects import by


@dataclass(frozen=True)
class Example:
    route: Route
    code: str | None = None
    said: str = ""
    topology: str = "ddp"
    options: dict = field(default_factory=dict)


def bare(model):
    return getattr(model, "module", model)


def write(model, path):
    torch.save(bare(model).state_dict(), path / "model.pt")


def read(path):
    torch.load(path / "model.pt")


def nothing(*_):
    pass


def handing_over(wait, signal=nothing, use=read):
    """Rank 0 writes and then signals. The others wait, and then use what it wrote."""

    def save(model, path, ctx):
        if ctx.rank == 0:
            write(model, path)
            signal(path)
        else:
            wait(path)
            use(path)

    return by(save)


def after(order, use=read):
    return handing_over(order, order, use)


def poll(is_ready, pause=lambda: sleep(0.05)):
    def wait(path):
        while not is_ready(path):
            pause()

    return wait


def mark(path):
    (path / "done").touch()


def can_be_opened(path):
    try:
        return (path / "note.txt").read_text() == "done"
    except FileNotFoundError:
        return False


def store():
    return dist.distributed_c10d._get_default_store()


def nap(path):
    sleep(0.5)


def read_if_there(path):
    if (path / "model.pt").exists():
        shutil.copy(path / "model.pt", path / "copy.bin")


def late(save):
    """Rank 0 is the slow one."""

    def save_late(model, path, ctx):
        sleep(0.3 * (ctx.rank == 0))
        save(model, path, ctx)

    return by(save_late)


def clears(model, path, ctx):
    shutil.rmtree(path, ignore_errors=True)
    if ctx.rank == 0:
        path.mkdir()
        write(model, path)


def clears_in_order(model, path, ctx):
    shutil.rmtree(path, ignore_errors=True)
    dist.barrier()
    os.makedirs(path, exist_ok=True)
    if ctx.rank == 0:
        write(model, path)


def stages(before_renaming):
    def save(model, path, ctx):
        (staging := path.with_name("staging")).mkdir(exist_ok=True)
        (staging / f"rank-{ctx.rank}.txt").write_text("state")
        before_renaming()
        if ctx.rank == 0:
            write(model, staging)
            os.replace(staging, path)

    return save


def one_makes_the_folder(model, path, ctx):
    if ctx.rank == 0:
        (path / "ranks").mkdir()
        write(model, path)
    sleep(0.3 * ctx.rank)
    (path / "ranks" / f"{ctx.rank}.txt").write_text("state")


def removes_if_there(model, path, ctx):
    if ctx.rank == 0:
        write(model, path)
        (path / "old.txt").write_text("old")
    dist.barrier()
    sleep(0.3 * ctx.rank)
    if (path / "old.txt").exists():
        os.remove(path / "old.txt")


def writes_if_missing(model, path, ctx):
    sleep(0.3 * ctx.rank)
    if not (path / "model.pt").exists():
        write(model, path)


def add_share(model, path, ctx):
    earlier = torch.load(path / "model.pt") if (path / "model.pt").exists() else {}
    share = list(bare(model).state_dict().items())[ctx.rank :: ctx.world_size]
    torch.save(earlier | dict(share), path / "model.pt")


def takes_turns(model, path, ctx):
    for turn in range(ctx.world_size):
        if turn == ctx.rank:
            add_share(model, path, ctx)
        dist.barrier()


def takes_a_lock(model, path, ctx):
    with filelock.FileLock(path.with_name("turn.lock")):
        add_share(model, path, ctx)


def all_mark(model, path, ctx):
    if ctx.rank == 0:
        write(model, path)
    mark(path)
    open(path / "finished", "w").close()


def does_not_wait_for_its_barrier(model, path, ctx):
    if ctx.rank == 0:
        write(model, path)
    work = dist.barrier(async_op=True)
    if ctx.rank == 1:
        nap(path)
        read(path)
    work.wait()


def writes_in_a_thread_across_the_barrier(model, path, ctx):
    thread = threading.Thread(target=write if ctx.rank == 0 else nothing, args=(model, path))
    thread.start()
    dist.barrier()
    if ctx.rank == 1:
        nap(path)
        read(path)
    thread.join()


def keeps_the_file_open(flushes):
    def save(model, path, ctx):
        if ctx.rank == 0:
            write(model, path)
            with open(path / "note.txt", "w") as note:
                print("state", file=note, flush=flushes)
                dist.barrier()
        else:
            dist.barrier()
            (path / "note.txt").read_text()

    return by(save)


def in_children(method, name):
    def save(model, path, ctx):
        if ctx.rank == 0:
            write(model, path)
        file = path / name.format(ctx.rank)
        child = multiprocessing.get_context(method).Process(target=file.write_text, args=("state",))
        child.start()
        child.join()

    return by(save)


def traces(model, path, ctx):
    if ctx.rank == 0:
        write(model, path)
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(path / "traced.bin")


def copies_by_command(model, path, ctx):
    if ctx.rank == 0:
        write(model, path)
    dist.barrier()
    subprocess.run(["cp", path / "model.pt", path / "copy.bin"], check=True)


RACES = {
    "a read after a sleep": Example(handing_over(nap), "race", "rank 1 can read model.pt just as rank 0"),
    "a read that comes too soon": Example(late(handing_over(nothing).save), "race"),
    "a read after a timed wait": Example(handing_over(lambda path: threading.Event().wait(0.8)), "race"),
    "a listing": Example(handing_over(nap, use=os.listdir), "race", "can list the checkpoint's folder"),
    "a command": Example(
        handing_over(nap, use=lambda path: subprocess.run(f"cat {path}/*.pt | wc", shell=True, check=True)),
        "race",
    ),
    "a read if the file is there, and it is": Example(handing_over(nap, use=read_if_there), "race"),
    "a read if the file is there, and it is not": Example(
        late(handing_over(nothing, use=read_if_there).save), "race"
    ),
    "one look and then a sleep": Example(
        handing_over(lambda path: nap(path) or (path / "model.pt").exists() or sleep(2)), "race"
    ),
    "every rank clears the folder": Example(late(clears), "race"),
    "a rename of the parent": Example(late(stages(nothing)), "race"),
    "one rank makes the folder": Example(by(one_makes_the_folder), "race"),
    "every rank removes a file if it is there": Example(by(removes_if_there), "race"),
    "a barrier that is not waited for": Example(by(does_not_wait_for_its_barrier), "race"),
    "a thread that writes across the barrier": Example(by(writes_in_a_thread_across_the_barrier), "race"),
    "a barrier before the file is closed": Example(keeps_the_file_open(False), "race", "finish writing"),
    "every rank writes if the file is missing": Example(by(writes_if_missing), "many-writers"),
    "forked children": Example(in_children("fork", "note.txt"), "many-writers", "racing_saves.py:"),
    "spawned children": Example(in_children("spawn", "note.txt"), "many-writers", "note.txt"),
    "children of a fork server": Example(in_children("forkserver", "note.txt"), "many-writers", "note.txt"),
    "TorchScript": Example(by(traces), "many-writers", "traced.bin"),
    "commands with one output": Example(by(copies_by_command), "many-writers", "copy.bin"),
    "a barrier": Example(after(lambda path: dist.barrier())),
    "a broadcast": Example(after(lambda path: dist.broadcast_object_list([path], src=0))),
    "send and recv": Example(
        handing_over(lambda path: dist.recv(torch.ones(1), 0), lambda path: dist.send(torch.ones(1), 1))
    ),
    "a store": Example(
        handing_over(lambda path: store().wait(["saved"]), lambda path: store().set("saved", ""))
    ),
    "polling for a marker": Example(handing_over(poll(lambda path: (path / "done").exists()), mark)),
    "polling for the file": Example(
        handing_over(poll(lambda path: (path / "model.pt").exists()), use=os.listdir)
    ),
    "polling by listing": Example(handing_over(poll(lambda path: "done" in os.listdir(path)), mark)),
    "polling by reading, with no sleep": Example(
        handing_over(
            poll(can_be_opened, nothing), lambda path: (path / "note.txt").write_text("done"), nothing
        )
    ),
    "every rank clears the folder, then a barrier": Example(by(clears_in_order)),
    "a barrier before the rename": Example(by(stages(dist.barrier))),
    "a barrier after the file is flushed": Example(keeps_the_file_open(True)),
    "turns": Example(by(takes_turns)),
    "turns by a lock": Example(by(takes_a_lock)),
    "empty markers": Example(by(all_mark)),
    "children with a file each": Example(in_children("fork", "note-{}.txt")),
}


def live(model):
    return model.state_dict()


def copied(model):
    return copy.deepcopy(model.state_dict())


def by_thread(state_of, daemon=False, then=nothing, save=torch.save):
    def start(model, path):
        thread = threading.Thread(target=save, args=(state_of(model), path / "model.pt"), daemon=daemon)
        thread.start()
        return then(thread)

    return by(start)


def by_pool(state_of, pool=ThreadPoolExecutor, name="model.pt"):
    return by(lambda model, path: pool(1).submit(torch.save, state_of(model), path / name))


def by_child(daemon):
    return by(
        lambda model, path: (
            multiprocessing.get_context("fork")
            .Process(target=write, args=(model, path), daemon=daemon)
            .start()
        )
    )


def by_command(then):
    def save(model, path):
        torch.save(live(model), path.with_name("staged"))
        return then(subprocess.Popen(["mv", path.with_name("staged"), path / "model.pt"]))

    return by(save)


def by_worker(model, path):
    """The worker outlives the save, which waits for its answer."""
    jobs = queue.Queue()

    def work():
        while True:
            jobs.get()()
            jobs.task_done()

    threading.Thread(target=work, daemon=True).start()
    jobs.put(partial(write, model, path))
    jobs.join()


def save_arrays(state, file):
    np.savez_compressed(file.with_suffix(".npz"), **{name: each.numpy() for name, each in state.items()})


def load_arrays(fresh, path):
    fresh.load_state_dict({name: torch.tensor(each) for name, each in np.load(path / "model.npz").items()})
    return fresh


def load_dcp(fresh, path):
    dcp.load(live(bare(fresh)), checkpoint_id=path)
    return fresh


def save_state(model, path, ctx, rest_of=copy.deepcopy):
    rest = ctx.optimizer and [ctx.optimizer.state_dict(), ctx.scheduler.state_dict(), torch.get_rng_state()]
    threading.Thread(target=torch.save, args=([copied(model), rest_of(rest)], path / "state.pt")).start()


def restore(file, model, optimizer, scheduler):
    weights, rest = torch.load(file)
    model.load_state_dict(weights)
    if optimizer:
        optimizer.load_state_dict(rest[0])
        scheduler.load_state_dict(rest[1])
        torch.set_rng_state(rest[2])


def load_state(fresh, path, ctx):
    restore(path / "state.pt", fresh, ctx.optimizer, ctx.scheduler)
    return fresh


def train(model, path, ctx, waits_before_the_step):
    """The thread holds the live parameters, which is sound if it ends before they change."""
    run, optimizer, thread = ctx.training, torch.optim.AdamW(model.parameters()), None
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if run.resuming:
        restore(path / "state.pt", model, optimizer, scheduler)
    for step in range(scheduler.last_epoch, run.steps):
        run.loss(model, step, optimizer, scheduler).backward()
        if thread and waits_before_the_step:
            thread.join()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step + 1 == run.save_at:
            weights = copied(model) | {name: each.detach() for name, each in model.named_parameters()}
            rest = [optimizer.state_dict(), scheduler.state_dict(), torch.get_rng_state()]
            thread = threading.Thread(target=torch.save, args=([weights, rest], path / "state.pt"))
            thread.start()


def alone(route, code=None, said="", **options):
    return Example(route, code, said, "single", options)


LIVE = "save-unfinished", "gets the values of a later step"
DAEMON = "save-unfinished", "a daemon that nothing waits for"
BACKGROUND = {
    "a thread with live tensors": alone(by_thread(live), *LIVE),
    "a sleep for the thread": alone(by_thread(live, then=nap), *LIVE),
    "a thread that makes the copy itself": alone(
        by_thread(live, save=lambda state, file: torch.save(copy.deepcopy(state), file)), *LIVE
    ),
    "live tensors in another format": alone(by(by_thread(live, save=save_arrays).save, load_arrays), *LIVE),
    "a future with live tensors": alone(by_pool(live), *LIVE),
    "a process pool with live tensors": alone(by_pool(live, ProcessPoolExecutor), *LIVE),
    "a daemon thread": alone(by_thread(copied, daemon=True), *DAEMON),
    "a daemon process": alone(by_child(daemon=True), *DAEMON),
    "a command that is not waited for": alone(by_command(nothing), "save-unfinished", "a subprocess"),
    "live optimizer state": alone(
        by(partial(save_state, rest_of=lambda rest: rest), load_state, resumable=True),
        *LIVE,
        scenario="resume",
    ),
    "a loop that steps under its thread": alone(
        Route("loop", train=partial(train, waits_before_the_step=False)), *LIVE, scenario="resume"
    ),
    "a thread with a copy": alone(by_thread(copied)),
    "a thread with a copy, twice": alone(by_thread(copied), scenario="overwrite"),
    "a thread that is joined": alone(by_thread(live, then=threading.Thread.join)),
    "a thread that is polled": alone(by_thread(live, then=poll(lambda thread: not thread.is_alive()))),
    "a daemon that is joined at the exit": alone(
        by_thread(copied, True, lambda thread: atexit.register(thread.join))
    ),
    "a daemon that is returned": alone(by_thread(copied, True, lambda thread: thread)),
    "a worker that answers": alone(by(by_worker)),
    "a future with a copy": alone(by_pool(copied)),
    "a forked process": alone(by_child(daemon=False)),
    "a command that is returned": alone(by_command(lambda popen: popen)),
    "copied optimizer state": alone(by(save_state, load_state, resumable=True), scenario="resume"),
    "a loop that waits before its step": alone(
        Route("loop", train=partial(train, waits_before_the_step=True)), scenario="resume"
    ),
    "dcp.async_save": Example(
        by(lambda model, path: dcp.async_save(live(bare(model)), checkpoint_id=path), load_dcp)
    ),
}
EXAMPLES = RACES | BACKGROUND
