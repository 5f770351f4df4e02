"""A checkpoint that works only where it was written, and its twins that work anywhere."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from suites.subjects import Net, by, codes


def pointing(place, spell=str):
    def save(model, path):
        torch.save(model.state_dict(), file := place(path) / "weights.pt")
        (path / "latest.json").write_text(json.dumps(spell(file)))

    def load_pointed(fresh, path):
        fresh.load_state_dict(torch.load(path / json.loads((path / "latest.json").read_text())))
        return fresh

    return by(save, load_pointed)


def linking(target):
    def save(model, path):
        torch.save(model.state_dict(), path / target(path))
        (path / "model.pt").symlink_to(target(path))

    return by(save)


@pytest.mark.parametrize(
    "route",
    [
        lambda outside: pointing(lambda path: path),
        lambda outside: pointing(lambda path: Path(tempfile.mkdtemp())),
        lambda outside: pointing(lambda path: outside),
        lambda outside: linking(lambda path: path / "weights.pt"),
        lambda outside: linking(lambda path: "../weights.pt"),
        lambda outside: linking(lambda path: outside / "weights.pt"),
    ],
    ids=["absolute path", "temporary file", "fixed folder", "absolute link", "link beside", "link out"],
)
def test_a_checkpoint_that_needs_its_old_place_is_not_portable(ckpt_roundtrip, tmp_path, route):
    assert codes(ckpt_roundtrip(Net, route=route(tmp_path), check=False)) == ["not-portable"]


def stages_in_a_temporary_folder(model, path):
    torch.save(model.state_dict(), file := os.path.join(tempfile.mkdtemp(), "model.pt"))
    shutil.copy(file, path)
    (path / "origin.txt").write_text(f"{file} -> {path}")


@pytest.mark.parametrize(
    "route",
    [
        pointing(lambda path: path, os.path.basename),
        linking(lambda path: "weights.pt"),
        by(stages_in_a_temporary_folder),
    ],
    ids=["relative path", "relative link", "paths that are only mentioned"],
)
def test_one_that_holds_all_it_needs_passes(ckpt_roundtrip, route):
    assert ckpt_roundtrip(Net, route=route).checks["portability"] == "passed"


@pytest.mark.parametrize(("order", "outcome"), [(set, "failed"), (sorted, "passed")])
def test_the_load_has_another_hash_seed(ckpt_roundtrip, order, outcome):
    def save_list(model, path):
        torch.save([model.state_dict()[key] for key in order(model.state_dict())], path / "model.pt")

    def load_list(fresh, path):
        fresh.load_state_dict(
            dict(zip(order(fresh.state_dict()), torch.load(path / "model.pt"), strict=True))
        )
        return fresh

    result = ckpt_roundtrip(Net, route=by(save_list, load_list), check=False)
    assert result.outcome == outcome
    assert all("hash seed" in each.cause for each in result.findings)
