"""Each reader gives the values that the real library wrote, and refuses a file that is not whole."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from pytest_ckpt import tiny_model
from pytest_ckpt.formats import Invalid, read_file, read_folder
from pytest_ckpt.state.tensors import digest, dtype_name

legacy_save = partial(torch.save, _use_new_zipfile_serialization=False)
WRITERS = {"a.safetensors": save_file, "a.pt": torch.save, "legacy.bin": legacy_save}


def plain():
    dtypes = (torch.bfloat16, torch.float64, torch.bool, torch.int16, torch.uint8, torch.float16)
    tensors = {str(dtype): (torch.rand(3, 4) * 9).to(dtype) for dtype in dtypes}
    return tensors | {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}


def assert_holds(contents, expected):
    tensors = pickle.loads(pickle.dumps(contents)).tensors
    assert {key: (each.dtype, each.shape, each.digest) for key, each in tensors.items()} == {
        key: (dtype_name(each), list(each.shape), digest(each)) for key, each in expected.items()
    }
    assert not contents.is_opaque


@pytest.mark.parametrize("name", WRITERS)
def test_values_come_back_and_a_cut_off_file_is_invalid(tmp_path, name):
    file, tensors = tmp_path / name, plain()
    if name != "legacy.bin":
        tensors["float8"] = torch.rand(5).to(torch.float8_e4m3fn)
    WRITERS[name](tensors, file)
    assert_holds(read_file(file), tensors)
    whole = file.read_bytes()
    for length in (40, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(Invalid, match="is not a whole"):
            read_file(file)


@pytest.mark.parametrize("save", [torch.save, legacy_save])
def test_views_and_sparse_and_quantized_tensors_keep_their_values(tmp_path, save):
    base = torch.rand(4, 6)
    tensors = {
        "view": base[1:, ::2].T,
        "expanded": base[0].expand(3, 6),
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "parameter": nn.Parameter(base),
        "meta": base.to("meta"),
        "coo": base.to_sparse(),
        "csr": base.to_sparse_csr(),
        "per-tensor": torch.quantize_per_tensor(base, 0.1, 3, torch.quint8),
        "per-channel": torch.quantize_per_channel(base, base[:, 0], torch.arange(4), 0, torch.qint8),
    }
    save(tensors, tmp_path / "any-name")
    assert_holds(read_file(tmp_path / "any-name"), tensors)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("code from a file was run",)


def test_containers_are_flattened_and_no_code_is_run(tmp_path):
    a, b = torch.rand(2, 3), torch.rand(2, 3)
    state = {"model": {"w": a}, "list": [b], "two": TwoTensor(a, b), "array": np.asfortranarray(a.numpy())}
    torch.save(state | {"trap": Trap(), "betas": (0.9, 0.99)}, tmp_path / "a.pt")
    contents = read_file(tmp_path / "a.pt")
    assert_holds(contents, {"model.w": a, "list.0": b, "two.a": a, "two.b": b, "array": a})
    assert contents.others == {"trap", "betas"}


def test_whole_modules_are_read_and_another_object_with_tensors_is_opaque(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3))
    torch.jit.script(model).save(tmp_path / "script.pt")
    torch.save(torch.optim.SGD(model.parameters()), tmp_path / "object.pt")
    torch.save(model, tmp_path / "module.pt")
    assert_holds(read_file(tmp_path / "script.pt"), model.state_dict())
    assert_holds(read_file(tmp_path / "module.pt"), model.state_dict())
    assert read_file(tmp_path / "object.pt").is_opaque


def test_sharded_tensors_are_whole_in_dcp_and_local_in_a_pickle(ckpt_run, tmp_path):
    whole = torch.arange(15.0).view(5, 3)

    def save():
        from torch.distributed._shard import _shard_tensor, sharding_spec
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        state = {
            "d": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)]),
            "s": _shard_tensor(whole.clone(), spec),
        }
        dcp.save(state | {"step": 3}, checkpoint_id=tmp_path)
        torch.save(state, tmp_path / f"{dist.get_rank()}.pt")

    ckpt_run(save, world_size=2)
    folder = read_folder(tmp_path)
    assert_holds(folder.contents[".metadata"], {"d": whole, "s": whole})
    assert_holds(folder.contents["1.pt"], {"d": whole[:, 2:], "s": whole[3:]})
    assert (folder.contents[".metadata"].others, folder.invalid, folder.unknown) == ({"step"}, {}, [])
    (tmp_path / "__1_0.distcp").unlink()
    assert read_folder(tmp_path).invalid == {".metadata": "lists __1_0.distcp, which is missing or cut off"}


@pytest.mark.parametrize("variant", ["non-ema", "v1.5"])
def test_each_variant_has_its_own_index(tmp_path, variant):
    model = tiny_model("llama", tied=False)
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    model.save_pretrained(tmp_path, max_shard_size="8KB", variant=variant)
    (tmp_path / "weights.npz").write_bytes(b"?")
    folder = read_folder(tmp_path)
    assert (folder.invalid, folder.unknown) == ({}, ["weights.npz"])
    stale = f"model.{variant}-00099-of-00099.safetensors"
    save_file({}, tmp_path / stale)
    assert read_folder(tmp_path).invalid == {stale: "is a stale shard: the index does not list it"}
