"""Whatever a file holds, a reader gives values or raises `Invalid`, quickly and in little memory."""

import contextlib
import io
import json
import pickle
import random
import resource
import zipfile

import numpy as np
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from pytest_ckpt.formats import Invalid, read_file, read_folder
from pytest_ckpt.formats.readers import blocks

ROUNDS = 400


def cap_memory():
    limit = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def read_everything(folder):
    listing = read_folder(folder)
    for contents in listing.contents.values():
        for tensor in contents.tensors.values():
            with contextlib.suppress(Invalid):
                next(blocks(tensor), None)
    return bool(listing.invalid)


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(min(len(data), chance.choice([1500, len(data)])))
        patch = chance.choice([chance.randbytes(1), bytes([data[at] ^ 1]), b"\xff" * 4, b"\0", b"9"])
        data[at : at + len(patch)] = patch
    return data[: chance.choice([None] * 9 + [chance.randrange(len(data))])]


def test_mutated_files_are_read_or_refused(ckpt_run, written, tmp_path):
    plain = {"w": torch.arange(6.0).view(2, 3), "b": torch.ones(2, dtype=torch.bfloat16)}
    quantized = torch.quantize_per_channel(plain["w"], torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
    odd = {
        "sparse": plain["w"].to_sparse(),
        "quantized": quantized,
        "array": np.ones(2),
        "view": plain["w"].T,
    }
    for name in ("safetensors", "zip", "legacy", "text"):
        (tmp_path / name).mkdir()
    save_file(plain, tmp_path / "safetensors" / "a.safetensors")
    torch.save(odd | {"inner": [plain]}, tmp_path / "zip" / "a.pt")
    torch.save(odd, tmp_path / "legacy" / "a.pt", _use_new_zipfile_serialization=False)
    dcp.save(plain | {"step": 1}, checkpoint_id=tmp_path / "dcp")
    (tmp_path / "text" / "spiece.model").write_bytes(b"\n\x03\n\x01a" * 9 + b"\x12\0\x1a\0")
    (tmp_path / "text" / "model.bin.index.json").write_text(json.dumps({"weight_map": {"w": "spiece.model"}}))
    files = [file for file in sorted(tmp_path.rglob("*")) if file.is_file()]
    rounds = dict.fromkeys(files, ROUNDS) | {
        min(written("zero").glob("stage3/*/*model_states.pt")): ROUNDS // 10
    }

    def fuzz():
        cap_memory()
        chance, refused = random.Random(0), dict.fromkeys(rounds, 0)
        for file, count in rounds.items():
            whole = file.read_bytes()
            for _ in range(count):
                file.write_bytes(mutated(whole, chance))
                refused[file] += read_everything(file.parent)
            file.write_bytes(whole)
        return refused

    done = ckpt_run(fuzz)
    assert not done.findings
    assert all(done.values[0].values())


def archive(pickled):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as opened:
        opened.writestr("a/data.pkl", pickled)
    return data.getvalue()


def saved(value):
    torch.save(value, data := io.BytesIO())
    return data.getvalue()


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def doubled(times):
    value = [None, []]
    for _ in range(times):
        value = [value, value]
    return value


ABSURD = {
    "length.safetensors": (1 << 60).to_bytes(8, "little") + b"{}",
    "shape.safetensors": header('{"w": {"dtype": "F32", "shape": [1099511627776], "data_offsets": [0, 0]}}'),
    "nested.safetensors": header('{"w":' + "[" * 100_000),
    "memo.pt": archive(b"\x80\x02Nr\xff\xff\xff\x7f."),
    "bytes.pt": archive(b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b"."),
    "key.pt": archive(b"\x80\x02}N" + b"\x85" * 1_000_000 + b"Ns."),
    "lists.pt": archive(b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b"."),
    "doubled.pt": archive(pickle.dumps(doubled(60))),
    "expanded.pt": saved({"w": torch.ones(1).expand(1 << 40)}),
}


def test_absurd_sizes_and_nesting_are_refused_under_a_memory_cap(ckpt_run, tmp_path):
    for name, data in ABSURD.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "config.json").write_text("[" * 100_000)

    def refused():
        cap_memory()
        return set(read_folder(tmp_path).invalid)

    assert ckpt_run(refused).values == [{*ABSURD, "config.json"}]
    with pytest.raises(Invalid, match="claims the shape"):
        read_file(tmp_path / "expanded.pt")
