"""An entry of the fault table excuses its own fault. If the library breaks in another way, the test fails.

Each break is made in the conductor of a test of a built-in case, from which the ranks inherit it.
"""

import dataclasses
import os
import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

from pytest_ckpt.core.result import Finding
from pytest_ckpt.plan.faults import FAULTS
from pytest_ckpt.plugin.runtime import runtime_of
from pytest_ckpt.runner.cases import resolve_models
from pytest_ckpt.runner.execute import execute, plan_one
from suites.subjects import codes

ROWS = {fault.key: fault for fault in FAULTS}


def after(owner, name, then):
    """Make a method call `then(result, *arguments)` before it returns."""
    original = getattr(owner, name)
    is_classmethod = hasattr(original, "__func__")

    def broken(*args, **kwargs):
        result = (original.__func__ if is_classmethod else original)(*args, **kwargs)
        with torch.no_grad():
            then(result, *args)
        return result

    setattr(owner, name, classmethod(broken) if is_classmethod else broken)


def after_the_load(then):
    from transformers import PreTrainedModel

    after(PreTrainedModel, "from_pretrained", lambda loaded, *_: then(loaded[0]))  # With its lists of keys.


def after_resuming(then):
    from transformers import Trainer

    after(Trainer, "_load_optimizer_and_scheduler", lambda _, trainer, *__: then(trainer))


def damaging(suffix):
    def damage(model):
        tensors = [*model.named_parameters(), *model.named_buffers()]
        next(tensor for name, tensor in tensors if name.endswith(suffix)).view(-1)[-2:] += 1

    return lambda: after_the_load(damage)


def warns_too():
    after_the_load(lambda model: warnings.warn("the rotary base was reset", stacklevel=1))


def keeps_an_old_shard():
    from transformers import modeling_utils

    write = modeling_utils.safe_save_file

    def write_unless_there(state, file, **options):
        if not ("00001-of" in str(file) and os.path.exists(file)):
            write(state, file, **options)

    modeling_utils.safe_save_file = write_unless_there


def damages_what_it_loads_from_the_stale_file():
    from transformers import PreTrainedModel

    def damage(loaded, cls, path):
        if Path(path, "model.safetensors").exists():
            loaded[0].model.norm.weight.add_(1)

    after(PreTrainedModel, "from_pretrained", damage)


def clears_the_folder_first():
    from transformers import PreTrainedModel

    save = PreTrainedModel.save_pretrained
    PreTrainedModel.save_pretrained = lambda model, path, **options: (
        shutil.rmtree(path),
        save(model, path, **options),
    )


def removes_the_old_file_first():
    save = torch.save
    torch.save = lambda state, file, **options: (Path(file).unlink(True), save(state, file, **options))


def writes_elsewhere():
    from transformers import Trainer

    after(Trainer, "save_model", lambda *_: torch.save({}, Path(tempfile.mkdtemp(), "model.pt")))


def damages_the_renamed_weights():
    after_resuming(lambda trainer: trainer.model.model.layers[0].mlp.experts.down_proj.add_(1))


def loses_the_optimizer_too():
    after_resuming(lambda trainer: trainer.optimizer.state.clear())


def loses_the_schedule_too():
    from accelerate import accelerator

    accelerator.load_custom_state = lambda *_: None


def drops_the_state_of_a_used_parameter():
    from torch.distributed.checkpoint import state_dict

    def drop(state, *_):
        first = next(iter(state["state"]))
        if state["state"][first]["step"] > 1:  # The load asks too, of a new optimizer.
            del state["state"][first]

    after(state_dict, "get_optimizer_state_dict", drop)


def raises_something_else():
    from accelerate import Accelerator

    Accelerator.prepare = lambda *_: {}["plugin"]


SINGLE = ("pretrained", "single", "roundtrip", None)
HALF = (*SINGLE[:3], "bfloat16")
# For each entry: a test that meets its fault, and other breaks that the same test has to show.
TESTS = {
    "stale-file-shadows-shards": (
        ("llama", "pretrained-sharded", "single", "overwrite", None),
        [keeps_an_old_shard, damages_what_it_loads_from_the_stale_file],
    ),
    "save-pretrained-in-place": (
        ("llama", "pretrained", "single", "interrupt", None),
        [clears_the_folder_first],
    ),
    "torch-in-place": (("llama", "torch", "single", "interrupt", None), [removes_the_old_file_first]),
    "trainer-sharded-writes-nothing": (
        ("llama", "trainer-sharded", "fsdp1", "roundtrip", None),
        [writes_elsewhere],
    ),
    "trainer-resume-loses-renamed": (
        ("mixtral", "trainer", "single", "resume", None),
        [damages_the_renamed_weights, loses_the_optimizer_too],
    ),
    "sharded-optimizer-dropped-fsdp1": (
        ("llama", "accelerate-sharded", "fsdp1", "resume", None),
        [loses_the_schedule_too],
    ),
    "dcp-needs-state-of-unused": (
        ("llava", "dcp", "single", "resume", None),
        [drops_the_state_of_a_used_parameter],
    ),
    "accelerate-fsdp2-needs-embeddings": (
        ("resnet", "accelerate", "fsdp2", "roundtrip", None),
        [raises_something_else],
    ),
    "chinese-clip-padding-row": (("chinese_clip", *SINGLE), [damaging("word_embeddings.weight")]),
    "zaya-balancing-bias": (("zaya", *SINGLE), [damaging("balancing_biases")]),
    "shieldgemma2-renamed-keys": (("shieldgemma2", *SINGLE), [warns_too]),
    "deepseek-v4-sharded-class": (("deepseek_v4", "pretrained", "fsdp2", "roundtrip", None), [warns_too]),
    "borrowed-class": (("internlm3", *SINGLE), [warns_too]),
    "siglip-default-tokens": (("siglip", *SINGLE), [warns_too]),
    "first-parameter-float32": (("xlnet", *HALF), [damaging("word_embedding.weight")]),
    "granite-counter-float32": (("granite_speech5_encoder", *HALF), [damaging("num_batches_tracked")]),
}


def run_broken(settings, machine, scratch, test, key, number):
    model, *axes = test
    case = resolve_models(dataclasses.replace(settings, models=(model,)), machine, scratch)[0]
    if number is not None:
        TESTS[key][1][number]()
    return execute(plan_one(settings, machine, case.spec, *axes), case, None, settings, machine, scratch)


@pytest.mark.parametrize("key", TESTS)
@pytest.mark.sampled
def test_an_entry_excuses_its_fault_and_no_other_break(pytestconfig, key):
    if not ROWS[key].is_installed():
        pytest.skip("not a fault of these versions")
    runtime, (test, breaks) = runtime_of(pytestconfig), TESTS[key]
    run = partial(runtime.server.call, run_broken, runtime.settings, runtime.machine, runtime.server.scratch)
    known = run(test, key, None)
    assert (known.outcome, known.reason) == ("xfailed", str(ROWS[key])), str(known.findings)
    for number, each in enumerate(breaks):
        result = run(test, key, number)
        assert result.outcome == "failed", each.__name__
        # With a new code, the test would show nothing about the entry.
        assert set(codes(result)) <= set(ROWS[key].findings), str(result.findings)


def test_a_pattern_for_names_excuses_no_finding_without_names():
    fault = dataclasses.replace(ROWS["trainer-resume-loses-renamed"], probed=["weight"])
    assert fault.explains(Finding("resume-diverged", ["weight"]))
    assert not fault.explains(Finding("resume-diverged", [], "step 2 was not trained after the load"))
    assert not fault.explains(Finding("resume-diverged", ["weight", "optimizer: weight.step"]))
