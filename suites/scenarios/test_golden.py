"""Golden checkpoints."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_ckpt import goldens as golden
from pytest_ckpt.core.job import Job, Placement
from pytest_ckpt.scenarios.golden import read_reference, write_reference
from suites.projects import outcomes

STORED = Path(__file__).with_name("goldens")
GOLDEN = ("--ckpt-roundtrip", "--ckpt-route=torch", "--ckpt-scenario=golden", "--ckpt-golden=goldens")
PROJECT = """
import os, torch
from pytest_ckpt import Case

LATER = "LATER" in os.environ

class Model(torch.nn.Module):
    def __init__(self, name="layer", scale=1):
        super().__init__()
        self.add_module(name, torch.nn.Embedding(9, 3))
        self.scale = scale
    def forward(self, input_ids):
        return next(self.children())(input_ids) * self.scale

def pytest_ckpt_cases():
    builders = {
        "same/../model": Model,
        "renamed": lambda: Model("new" if LATER else "layer"),
        "rescaled": lambda: Model(scale=1 + LATER),
        "rescaled-elsewhere": lambda: Model(scale=1 + LATER),
        **dict.fromkeys(["damaged", "garbled", "future", "added" if LATER else "removed"], Model),
    }
    return [Case(name, build) for name, build in builders.items()]
"""


def edit(entry, **fields):
    manifest = entry / "torch" / "single" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_later_code_is_held_against_stored_checkpoints(run, pytester, monkeypatch):
    pytester.makeconftest(PROJECT)
    root = pytester.path / "goldens"
    run(*GOLDEN, "--ckpt-golden-update").assert_outcomes(passed=8)
    next((root / "damaged").rglob("model.pt")).write_bytes(b"other")
    next((root / "garbled").rglob("manifest.json")).write_text("{")
    edit(root / "future", format=golden.FORMAT + 1)
    edit(root / "rescaled-elsewhere", environment={"torch": "1.0"})
    before = contents(root)

    monkeypatch.setenv("LATER", "1")
    done = run(*GOLDEN)
    assert {result["case"]: [each["code"] for each in result["findings"]] for result in done.results} == {
        "same/../model": [],
        "renamed": ["load-raised"],
        "rescaled": ["output-changed"],
        "rescaled-elsewhere": [],
        "damaged": ["file-invalid"],
        "garbled": ["file-invalid"],
        "future": ["file-invalid"],
        "added": ["golden-missing"],
    }
    assert "outputs were not compared: torch was 1.0" in done.results[3]["notes"][0]
    done.stdout.fnmatch_lines(
        [
            "*checkpoint/model.pt",
            "*from a newer pytest-ckpt*",
            "*--ckpt-golden-update*",
            "unused golden: *removed*",
        ]
    )
    assert contents(root) == before

    updated = outcomes(run(*GOLDEN, "--ckpt-golden-update"))
    assert [case for case, outcome in updated.items() if outcome != "passed"] == ["future"]
    assert len(list((root / "renamed").rglob("model.pt"))) == 1


def test_goldens_of_format_1_from_older_libraries_still_load(run, pytester):
    shutil.copytree(STORED, pytester.path / "goldens")
    done = run(
        "--ckpt-roundtrip",
        "--ckpt-model=llama,mixtral",
        "-k",
        "untied",
        *GOLDEN[2:],
        "--ckpt-route=pretrained",
        "--ckpt-topology=single",
    )
    assert outcomes(done) == {"llama-untied": "passed", "mixtral-untied": "passed"}


def test_a_golden_stores_the_digests_that_earlier_releases_compare(tmp_path):
    folders = [file.parent for file in STORED.rglob("truth/expected/snapshot.json")]
    write_reference(read_reference(folders[0].parent, []), tmp_path)
    old, new = (
        json.loads((each / "snapshot.json").read_bytes()) for each in (folders[0], tmp_path / "expected")
    )
    assert new["tensors"] == old["tensors"] != {}


def test_a_golden_that_was_written_through_the_wrapper_of_compile_still_loads(run, pytester):
    pytest.importorskip("lightning")
    shutil.copytree(STORED / "compiled", pytester.path / "goldens" / "compiled")
    pytester.makeconftest(
        """
        import torch
        from pytest_ckpt import Case

        def pytest_ckpt_cases():
            return [Case("compiled", lambda: torch.compile(torch.nn.Sequential(torch.nn.Linear(2, 2))))]
        """
    )
    done = run("--ckpt-roundtrip", *GOLDEN[2:], "--ckpt-route=lightning", "--ckpt-topology=single")
    assert outcomes(done) == {"compiled": "passed"}


def test_an_update_that_is_killed_at_any_point_leaves_a_whole_golden(ckpt_run, tmp_path):
    def update(text, kill_at=None):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data" / "weights").write_text(text)
        events = []

        def count(event, arguments):
            if event == "open" or event.startswith("os.r"):
                events.append(event)
                if len(events) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        golden.store(tmp_path / "entry", tmp_path / "data", {}, 1, [])

    seen = []
    for kill_at in range(1, 100):
        ckpt_run(update, "old")
        is_killed = ckpt_run(update, "new", kill_at, check=False).findings
        manifest = golden.Manifest.read(tmp_path / "entry")
        assert manifest.damaged_files(tmp_path / "entry") == []
        seen.append((tmp_path / "entry" / manifest.data / "weights").read_text())
        if not is_killed:
            break
    assert seen == sorted(seen, reverse=True)
    assert seen.count("old") > 3
    assert seen.count("new") > 1


@pytest.mark.parametrize("name", ["..", "../x", "a/b", ".hidden", "é", "x" * 300])
def test_a_name_stays_one_folder_inside_the_root(name):
    assert golden.slug(name) not in (name, golden.slug(name + "_"))
    assert Path(golden.slug(name)).name == golden.slug(name)


def test_no_two_tests_share_a_golden(run, pytester):
    pytester.makepyfile(
        """
        import pytest, torch
        from pytest_ckpt import Case

        @pytest.mark.parametrize("width", [2, 3])
        def test_one(ckpt_roundtrip, width):
            for height in (1, 2):
                ckpt_roundtrip(torch.nn.Linear(width, height), route="torch", scenario="golden")
        """
    )
    run("--ckpt-golden=goldens", "--ckpt-golden-update").assert_outcomes(passed=2)
    done = run("--ckpt-golden=goldens")
    done.assert_outcomes(passed=2)
    assert len(golden.entries(pytester.path / "goldens")) == 4
    assert "unused golden" not in done.text


def test_folders_differ_by_world_size_and_letter_case_and_released_ones_are_found(tmp_path):
    jobs = [
        Job(case, "dcp", "fsdp2", "golden", None, Placement("cpu", "gloo", ranks))
        for case in ("net", "Net")
        for ranks in (2, 3)
    ]
    folders = [golden.entry_folder(tmp_path, job) for job in jobs]
    assert len({str(folder).lower() for folder in folders}) == 4
    shutil.copytree(STORED / "llama-untied/pretrained/single", tmp_path / "Net/dcp/fsdp2")
    assert golden.find(folders[3], jobs[3]) == tmp_path / "Net/dcp/fsdp2"
    golden.store(folders[0], tmp_path / "Net", {}, 2, [])
    assert golden.find(folders[1], jobs[1]) == folders[1]


def test_updates_at_once_leave_a_whole_golden_with_its_links(ckpt_run, tmp_path):
    def update():
        data = Path(tempfile.mkdtemp())
        (data / "latest").symlink_to("weights")
        for step in range(20):
            (data / "weights").write_text(f"{os.getpid()} {step}")
            golden.store(tmp_path / "entry", data, {}, 1, [])
            golden.fetch(tmp_path / "entry", copy := Path(tempfile.mkdtemp(), "copy"))
        return os.readlink(copy / "latest")

    assert ckpt_run(update, world_size=2).values == ["weights"] * 2


MIGRATIONS = """
import os, torch
from pytest_ckpt import Case, Route

LATER = "LATER" in os.environ
NAMES = ("query", "key") if LATER else ("q", "k")

class Model(torch.nn.ModuleDict):
    def forward(self, x):
        return self[NAMES[0]](x) * self[NAMES[1]](x).exp()

def migrating(name, order, **options):
    def load(fresh, path):
        for old, layer in zip(order if LATER else "qk", fresh.values()):
            layer.weight.data = torch.load(path / "model.pt")[f"{old}.weight"]
        return fresh

    save = lambda model, path: torch.save(model.state_dict(), path / "model.pt")
    return Route(name, save, load, topologies="single", **options)

def pytest_ckpt_cases():
    build = lambda: Model({name: torch.nn.Linear(3, 3, bias=False) for name in NAMES})
    routes = ["sound", "crossed", "declared", "declared-crossed"]
    inputs = lambda model: (torch.ones(3) / 50,)
    return [Case("computes", build, inputs=inputs, routes=routes), Case("blind", build, routes=routes)]

def pytest_ckpt_routes():
    renames = {"q": "query", "k": "key"}
    return [
        *(migrating("sound", "qk"), migrating("crossed", "kq")),
        *(migrating("declared", "qk", renames=renames), migrating("declared-crossed", "kq", renames=renames)),
    ]
"""


def test_a_key_migration_passes_only_if_it_is_proved_or_declared(run, pytester, monkeypatch):
    pytester.makeconftest(MIGRATIONS)
    options = (
        "--ckpt-roundtrip",
        "--ckpt-route=sound,crossed,declared,declared-crossed",
        "--ckpt-golden=goldens",
    )
    run(*options, "--ckpt-golden-update").assert_outcomes(passed=8)
    for manifest in pytester.path.rglob("manifest.json"):  # No plain module depends on that library.
        fields = json.loads(manifest.read_text())
        fields["environment"]["transformers"] = "4.0.0"
        manifest.write_text(json.dumps(fields))
    monkeypatch.setenv("LATER", "1")
    done = run(*options)
    passed = [test for test, outcome in outcomes(done, "case", "route").items() if outcome == "passed"]
    assert passed == ["computes/sound", "computes/declared", "blind/declared"]
    assert "and transformers 4.0.0." in done.text


def test_weights_that_a_load_crosses_are_not_excused_by_the_librarys_renaming(run, pytester):
    shutil.copytree(STORED / "mixtral-untied" / "pretrained", pytester.path / "goldens/mixtral-untied/mine")
    pytester.makeconftest(
        """
        from pytest_ckpt import Route

        def load(fresh, path):
            model = type(fresh).from_pretrained(path)
            first, second = [each for name, each in model.named_parameters() if name.endswith("gate.weight")]
            first.data, second.data = second.data, first.data
            return model

        def pytest_ckpt_routes():
            return [Route("mine", lambda model, path: None, load, topologies="single")]
        """
    )
    done = run("--ckpt-roundtrip", "--ckpt-model=mixtral", "-k", "untied", "--ckpt-route=mine", *GOLDEN[2:])
    assert done.results[0]["findings"][0]["code"] in ("tensor-missing", "bits-changed")
