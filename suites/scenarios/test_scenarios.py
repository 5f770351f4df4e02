"""Resume, overwrite and interrupt, on users' routes that are broken on purpose and on their twins."""

import os
import pickle
import random
import shutil

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from suites.subjects import Net, by, codes, finding, gathered, llama, load, save

WHOLE = StateDictOptions(full_state_dict=True)


def resumable(forgets=None, whose=lambda ctx: ctx.rank):
    def save_all(model, path, ctx):
        weights, moments = get_state_dict(model, ctx.optimizer, options=WHOLE)
        if ctx.rank == 0:
            torch.save([weights, moments, ctx.scheduler.state_dict()], path / "all.pt")
        on_gpu = torch.cuda.get_rng_state() if ctx.device.type == "cuda" else None
        torch.save([torch.get_rng_state(), on_gpu], path / f"random-{ctx.rank}.pt")

    def load_all(fresh, path, ctx):
        weights, moments, schedule = torch.load(path / "all.pt")
        generator, on_gpu = torch.load(path / f"random-{whose(ctx)}.pt")
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)
        if forgets == "weights":
            weights["norm.running_mean"].zero_()
        if forgets == "optimizer":
            moments["state"]["layers.1.bias"]["exp_avg"].zero_()
        set_state_dict(
            fresh, ctx.optimizer, model_state_dict=weights, optim_state_dict=moments, options=WHOLE
        )
        if forgets != "scheduler":
            ctx.scheduler.load_state_dict(schedule)
        if forgets != "random state":
            torch.set_rng_state(generator)
        return fresh

    return by(save_all, load_all, resumable=True)


@pytest.mark.parametrize("topology", ["single", "fsdp2"])
@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("weights", "norm.running_mean"),
        ("optimizer", "layers.1.bias.exp_avg"),
        ("scheduler", "last_epoch"),
        ("random state", "torch"),
    ],
)
def test_resume_names_the_first_part_and_step_that_differ(ckpt_roundtrip, topology, part, name):
    result = ckpt_roundtrip(Net, route=resumable(part), topology=topology, scenario="resume", check=False)
    assert codes(result) == ["resume-diverged"]
    assert f"step 2 (right after the load), in the {part}: {name}" in result.findings[0].message


@pytest.mark.parametrize("topology", ["single", "ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(
    "route",
    [resumable(), "torch", "dcp", "trainer", "accelerate"],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.sampled
def test_a_whole_training_state_resumes(ckpt_roundtrip, route, topology):
    result = ckpt_roundtrip(llama, route=route, topology=topology, scenario="resume")
    assert result.outcome == "passed"
    assert {result.restored[part] for part in ("weights", "optimizer", "learning rate", "random state")} == {
        "restored"
    }


def test_each_rank_has_a_random_state_of_its_own(ckpt_roundtrip):
    def resume(**options):
        return ckpt_roundtrip(Net, route=resumable(**options), topology="ddp", scenario="resume", check=False)

    swapped = resume(whose=lambda ctx: 1 - ctx.rank)
    assert finding(swapped, "resume-diverged").names == ["random state: torch"]
    shared = resume(whose=lambda ctx: 0)
    assert shared.outcome == "passed"
    assert "one rank's random state" in shared.cautions[0].message
    assert codes(resume(whose=lambda ctx: 0, forgets="scheduler")) == ["resume-diverged"]


class Jittery(Net):
    def forward(self, input_ids):
        return super().forward(input_ids) * random.SystemRandom().random()


class Augmenting(Net):
    def forward(self, input_ids):
        return super().forward(input_ids) * random.random()


class Warming(Net):
    calls = 0

    def forward(self, input_ids):
        self.calls += 1
        return super().forward(input_ids) / self.calls


def test_non_determinism_is_not_blamed_on_the_checkpoint(ckpt_roundtrip):
    result = ckpt_roundtrip(Jittery, route="torch", scenario="resume", check=False)
    assert (result.outcome, codes(result)) == ("failed", ["unverified"])
    assert "not deterministic" in result.findings[0].message


def test_a_generator_must_be_saved_only_if_training_draws_from_it(ckpt_roundtrip):
    assert ckpt_roundtrip(Net, route=resumable(), scenario="resume").outcome == "passed"
    assert ckpt_roundtrip(Augmenting, route="torch", scenario="resume").outcome == "passed"
    result = ckpt_roundtrip(Augmenting, route=resumable(), scenario="resume", check=False)
    assert finding(result, "resume-diverged").names == ["random state: python"]


def test_state_outside_the_checkpoint_shows_in_the_loss(ckpt_roundtrip):
    assert finding(
        ckpt_roundtrip(Warming, route="torch", scenario="resume", check=False), "resume-diverged"
    ).names == ["loss"]


def test_resume_is_opt_in(ckpt_roundtrip):
    assert "resumable=True" in ckpt_roundtrip(Net, route=by(), scenario="resume", check=False).reason


def keeps_what_exists(model, path, ctx):
    state = gathered(model)
    if ctx.rank == 0 and not (path / "model.pt").exists():
        torch.save(state, path / "model.pt")


def caches_the_state(model, path, ctx):
    state = vars(model).setdefault("cached", {name: each.clone() for name, each in gathered(model).items()})
    if ctx.rank == 0:
        torch.save(state, path / "model.pt")


@pytest.mark.parametrize("topology", ["single", "fsdp1", "fsdp2"])
def test_overwrite_finds_the_first_model_coming_back(ckpt_roundtrip, topology):
    assert ckpt_roundtrip(Net, route=by(), topology=topology, scenario="overwrite").outcome == "passed"
    stale = ckpt_roundtrip(
        Net, route=by(keeps_what_exists), topology=topology, scenario="overwrite", check=False
    )
    assert "stale: model.pt" in finding(stale, "bits-changed").message
    cached = ckpt_roundtrip(
        Net, route=by(caches_the_state), topology=topology, scenario="overwrite", check=False
    )
    assert codes(cached) == ["bits-changed"]


def test_overwrite_names_stale_shards_and_indexes(ckpt_roundtrip):
    harmless = ckpt_roundtrip(llama, route="pretrained", scenario="overwrite")
    assert any("model.safetensors.index.json" in note for note in harmless.notes)
    shadowed = ckpt_roundtrip(llama, route="pretrained-sharded", scenario="overwrite", check=False)
    assert codes(shadowed) == ["file-invalid", "bits-changed"]
    assert shadowed.findings[0].names == ["model.safetensors"]


def test_overwrite_can_save_a_loaded_model_over_its_source(ckpt_roundtrip):
    route = by(
        load=lambda fresh, path: (
            fresh.load_state_dict(torch.load(path / "model.pt", mmap=True), assign=True) and fresh
        ),
        resave=True,
    )
    result = ckpt_roundtrip(llama, route=route, scenario="overwrite", check=False)
    assert finding(result, "crashed").signal == "SIGBUS"


def save_atomically(model, path, ctx):
    state = gathered(model)
    if ctx.rank == 0:
        torch.save(state, path / "model.tmp")
        os.replace(path / "model.tmp", path / "model.pt")


def save_in_two(model, path):
    items = list(model.state_dict().items())
    for index, half in enumerate((items[:3], items[3:])):
        torch.save(dict(half), path / "half.tmp")
        os.replace(path / "half.tmp", path / f"{index}.pt")


def load_two(fresh, path):
    fresh.load_state_dict(torch.load(path / "0.pt") | torch.load(path / "1.pt"))
    return fresh


def save_in_two_and_switch(model, path):
    folder = path / str(len(list(path.iterdir())))
    folder.mkdir()
    save_in_two(model, folder)
    (path / "next").symlink_to(folder.name)
    os.replace(path / "next", path / "latest")


def deletes_then_renames(model, path, ctx):
    staging = path.with_name("staging")
    staging.mkdir()
    save(model, staging, ctx)
    shutil.rmtree(path)
    staging.rename(path)


def ignores_errors_and_renames(model, path):
    try:
        torch.save(model.state_dict(), path / "model.tmp")
    finally:
        os.replace(path / "model.tmp", path / "model.pt")


@pytest.mark.parametrize(
    ("route", "topology", "point", "verdict"),
    [
        (by(), "single", "bytes into writing model.pt", "fails to load"),
        (by(), "fsdp2", "bytes into writing model.pt", "fails to load"),
        (by(save_in_two, load_two), "single", "after the rename to 0.pt", "silently mixes the two models"),
        (by(deletes_then_renames), "single", "about to remove", "fails to load"),
        (by(ignores_errors_and_renames), "single", "the disk fills", "fails to load"),
    ],
)
def test_interrupt_names_the_kill_point_and_what_the_folder_does(
    ckpt_roundtrip, route, topology, point, verdict
):
    result = ckpt_roundtrip(Net, route=route, topology=topology, scenario="interrupt", check=False)
    assert codes(result) == ["torn-checkpoint"]
    headline = result.findings[0].message.splitlines()[0]
    assert point in headline
    assert verdict in headline


@pytest.mark.parametrize(
    ("route", "topology"),
    [
        (by(save_atomically), "single"),
        (by(save_atomically), "fsdp2"),
        (by(save_in_two_and_switch, lambda fresh, path: load_two(fresh, path / "latest")), "single"),
    ],
)
def test_write_then_rename_survives_every_interruption(ckpt_roundtrip, route, topology):
    assert (
        "loss of power is not tested"
        in ckpt_roundtrip(Net, route=route, topology=topology, scenario="interrupt").notes[-1]
    )


def test_a_plain_round_trip_misses_what_these_scenarios_find(ckpt_roundtrip):
    for route in (by(keeps_what_exists), by(save_in_two, load_two), by(save, load)):
        assert ckpt_roundtrip(Net, route=route).outcome == "passed"


@pytest.mark.parametrize("route", ["torch", "trainer"])
def test_resume_trains_float16_without_nan(ckpt_roundtrip, route):
    result = ckpt_roundtrip(llama, route=route, scenario="resume", dtype="float16")
    assert (result.outcome, result.notes) == ("passed", [])


def test_a_resume_of_weights_that_became_nan_says_that_it_proves_little(ckpt_roundtrip):
    class Unstable(Net):
        def forward(self, input_ids):
            return (super().forward(input_ids) * 0).sqrt()

    assert "NaN" in ckpt_roundtrip(Unstable, route="torch", scenario="resume").notes[0]


def test_noise_does_not_excuse_the_state_right_after_the_load(ckpt_roundtrip):
    result = ckpt_roundtrip(Jittery, route=resumable("optimizer"), scenario="resume", check=False)
    assert codes(result) == ["resume-diverged"]


def replacing(value, file):
    torch.save(value, f"{file}.tmp")
    os.replace(f"{file}.tmp", file)


def renames_before_the_close(model, path):
    with open(path / "model.tmp", "wb", buffering=1 << 20) as file:
        pickle.dump({name: each.numpy() for name, each in model.state_dict().items()}, file)
        os.replace(path / "model.tmp", path / "model.pkl")
    (path / "done").touch()


def load_pickled(fresh, path):
    arrays = pickle.loads((path / "model.pkl").read_bytes())
    fresh.load_state_dict({name: torch.tensor(each) for name, each in arrays.items()})
    return fresh


def writes_settings_in_place(model, path):
    replacing(model.state_dict(), path / "model.pt")
    (path / "config.json").write_text('{"width": 6}')


def training_state(is_one_file):
    def save_state(model, path, ctx):
        rest = ctx.optimizer and [ctx.optimizer.state_dict(), ctx.scheduler.state_dict()]
        replacing([model.state_dict(), rest], path / "model.pt")
        if not is_one_file:
            replacing([None, rest], path / "rest.pt")

    def load_state(fresh, path, ctx):
        fresh.load_state_dict(torch.load(path / "model.pt")[0])
        rest = torch.load(path / ("model.pt" if is_one_file else "rest.pt"))[1]
        for part, state in zip((ctx.optimizer, ctx.scheduler), rest, strict=True) if rest else ():
            part.load_state_dict(state)
        return fresh

    return by(save_state, load_state, resumable=True)


@pytest.mark.parametrize(
    ("route", "said"),
    [
        (by(renames_before_the_close, load_pickled), "right after the rename"),
        (by(writes_settings_in_place), "cut off: config.json"),
        (training_state(is_one_file=False), "resumes from a mixed state"),
        (training_state(is_one_file=True), None),
    ],
)
def test_interrupt_covers_open_files_settings_and_training_state(ckpt_roundtrip, route, said):
    result = ckpt_roundtrip(Net, route=route, scenario="interrupt", check=False)
    assert said in finding(result, "torn-checkpoint").message if said else result.outcome == "passed"


@pytest.mark.parametrize(("pattern", "expected"), [("model*.pt", ["file-invalid"]), ("model.pt", [])])
def test_overwrite_finds_a_save_that_destroys_a_sibling_variant(ckpt_roundtrip, pattern, expected):
    def cleans_up(model, path, ctx):
        for file in path.glob(pattern):
            file.unlink()
        save(model, path, ctx)

    route = by(cleans_up, earlier=[lambda model, path: torch.save(model.state_dict(), path / "model.ema.pt")])
    result = ckpt_roundtrip(Net, route=route, scenario="overwrite", check=False)
    assert (codes(result), result.notes) == (expected, [])


def test_overwrite_changes_the_format_for_diffusers(ckpt_roundtrip):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    result = ckpt_roundtrip(
        lambda: diffusers.UNet2DModel(
            8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **blocks
        ),
        scenario="overwrite",
        check=False,
    )
    assert "stale: diffusion_pytorch_model.safetensors" in finding(result, "bits-changed").message
