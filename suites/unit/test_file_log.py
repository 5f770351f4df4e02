"""What the file log hears."""

import importlib
import os
import shutil

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from pytest_ckpt.recording.file_log import logging_writes

STATE = {"weight": torch.ones(2)}


def heard(action, path):
    log = []
    with logging_writes(log.append):
        action(path)
    return [(each.verb, os.path.relpath(each.path, path.parent)) for each in log]


def save_traced(path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda path: path.write_text("text"), lambda path: path.read_text()),
        (lambda path: torch.save(STATE, path), lambda path: torch.load(path, mmap=True)),
        (lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False), torch.load),
        (lambda path: safetensors.torch.save_file(STATE, path), safetensors.torch.load_file),
        (
            lambda path: safetensors.torch.save_file(STATE, path),
            lambda path: safe_open(filename=path, framework="pt"),
        ),
        (save_traced, torch.jit.load),
        (lambda path: torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), path), torch.jit.load),
    ],
    ids=["text", "mmap", "legacy", "safetensors", "safe_open", "traced", "scripted"],
)
def test_writes_and_reads_are_heard(write, read, tmp_path):
    assert heard(write, tmp_path / "file") == [("write", "file")]
    assert heard(read, tmp_path / "file")[-1:] == [("read", "file")]
    read(tmp_path / "file")


def test_a_folder_is_removed_from_the_inside(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    assert heard(shutil.rmtree, tmp_path / "a") == [
        ("remove the folder", "a"),
        ("remove", "a/b"),
        ("remove", "a"),
    ]


def test_an_import_is_not_heard(tmp_path, monkeypatch):
    (tmp_path / "imported_while_logging.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        heard(lambda path: importlib.import_module(path.stem), tmp_path / "imported_while_logging.py") == []
    )
