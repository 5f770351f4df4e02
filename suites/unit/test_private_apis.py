"""Each private API that is replaced or read still exists, and each adjustment for CPU is still needed."""

import graphlib
import importlib.metadata
import inspect
import pkgutil
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.fsdp import _flat_param, _init_utils, _optim_utils

import pytest_ckpt
from pytest_ckpt import tiny_model
from pytest_ckpt.compat import bookkeeping, native_writers
from pytest_ckpt.compat.hub import relay_downloads
from pytest_ckpt.compat.patches import PATCHES, Patch, TargetGone, when_imported
from pytest_ckpt.compat.torch_distributed import position
from pytest_ckpt.recording.listening import listening, listening_to_loaders


@pytest.mark.parametrize(
    ("function", "last"),
    [
        (_optim_utils._unflatten_orig_param_states, "cpu_offload"),
        (_init_utils._check_module_states_for_sync_module_states, "module_states"),
        (_flat_param.FlatParamHandle.flat_param_to, "kwargs"),
    ],
)
def test_what_is_replaced_in_fsdp_has_the_signature_of_its_replacement(function, last):
    assert list(inspect.signature(function).parameters)[-1] == last


def test_fully_shard_still_asks_for_the_accelerator():
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    assert "torch._C._get_accelerator()" in inspect.getsource(_fsdp_init)


@pytest.mark.skipif(torch.cuda.is_available(), reason="concerns machines without a GPU")
def test_accelerate_still_refuses_sync_module_states_on_cpu():
    from accelerate import FullyShardedDataParallelPlugin

    with pytest.raises(RuntimeError, match=r"not supported on cpu|no available devices"):
        FullyShardedDataParallelPlugin(sync_module_states=True)


def test_the_flight_recorder_counts_collectives(ckpt_run):
    def count():
        for _ in range(3):
            dist.barrier()
        # It is read from another thread, once the main one waits.
        answers = (position().issued for _ in range(1000) if time.sleep(0.01) is None)
        return list(ThreadPoolExecutor().submit(next, filter(None, answers), {}).result().values())

    assert ckpt_run(count, world_size=2).values == [[3], [3]]


def test_native_writers_are_announced(tmp_path):
    seen = []
    with native_writers.announcing(lambda verb, path: seen.append(str(path))):
        torch.save({}, tmp_path / "a")
        safetensors.torch.save_file({}, tmp_path / "b")
    torch.save({}, tmp_path / "c")
    assert seen == [str(tmp_path / "a"), str(tmp_path / "b")]


def test_a_warning_that_was_given_once_is_heard_again():
    logger = transformers.utils.logging.get_logger("transformers.any")
    logger.warning_once("once")
    with listening([].append) as heard:
        logger.warning_once("once")
    assert heard == {"once"}


def test_the_loaders_lists_are_heard_though_its_log_is_turned_down(tmp_path, monkeypatch):
    model = tiny_model("gpt2", tied=False)
    model.save_pretrained(
        tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "ln_f.bias" not in k}
    )
    monkeypatch.setattr(transformers.utils.logging.get_logger("transformers"), "level", 50)
    events = []
    with listening_to_loaders(events.append):
        assert isinstance(type(model).from_pretrained(tmp_path), type(model))
    assert events[-1].missing == {"transformer.ln_f.bias"}


def test_download_progress_is_relayed_from_a_bar_that_is_switched_off():
    from huggingface_hub.utils import tqdm

    shown = []
    with relay_downloads(shown.append):
        tqdm(disable=True).update(3 << 20)
    assert shown == ["downloaded 3 MB"]


def test_a_module_is_adapted_when_it_is_imported_or_at_once(ckpt_run, tmp_path):
    (tmp_path / "late.py").write_text("value = 1")

    def seen():
        sys.path.insert(0, str(tmp_path))
        values = []
        when_imported("late", lambda module: values.append(module.value))
        before = list(values)
        importlib.import_module("late")
        when_imported("late", lambda module: values.append(module.value + 1))
        return before, values

    assert ckpt_run(seen).values == [([], [1, 2])]


def test_every_patch_finds_its_target():
    for module in pkgutil.walk_packages(pytest_ckpt.__path__, "pytest_ckpt."):
        if ".outside" not in module.name and not module.name.endswith("lightning_module"):
            importlib.import_module(module.name)
    libraries = {*sys.stdlib_module_names, *importlib.metadata.packages_distributions()} - {"google"}
    installed = [row for row in PATCHES if row.library in libraries and row.applies]
    assert len(installed) > 100
    assert [row.target for row in PATCHES if not row.reason] == []
    for row in installed:
        row.locate()


@pytest.mark.parametrize("speaker", bookkeeping.NOTICES)
def test_each_function_whose_notice_is_harmless_still_gives_one(speaker):
    pytest.importorskip(speaker.partition(".")[0])
    function = pkgutil.resolve_name(speaker.replace(".__", "._ModelCheckpoint__"))
    assert "warn" in inspect.getsource(function)


def test_a_notice_is_known_by_who_gives_it_and_not_by_its_words(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    words = "assuming the intent is to load in a single process"
    with listening(lambda _: None) as heard:
        dcp.load({"w": torch.zeros(1)}, checkpoint_id=tmp_path)
        warnings.warn(words, stacklevel=1)
    assert heard == {f"UserWarning: {words}"}


def test_no_modules_import_each_other_in_a_circle():
    graph = pytest.importorskip("grimp").build_graph("pytest_ckpt", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_a_patch_whose_target_is_gone_raises():
    with pytest.raises(TargetGone, match=r"torch:no_such_function.* It is needed\."):
        Patch("torch:no_such_function", "It is needed.").around(print)
