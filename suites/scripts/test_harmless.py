"""A script changes nothing that existed before it, and sends nothing away.

Every file here is the test's own, and so is the only server that anything is aimed at.
"""

import contextlib
import http.server
import os
import shutil
import sqlite3
import subprocess
import sys
import threading

import pytest

from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts import guard
from suites.scripts.test_children import FIT
from suites.subjects import passed

TRAINING = """
import os, shutil, subprocess, sys
from pathlib import Path
import safetensors.torch, torch

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
state, out = model.state_dict(), sys.argv[1]
torch.save(state, f"{out}/model.pt")
"""
BY_PYTHON = [
    "open(file, 'w').write('tiny')",
    "open(file, 'a').write('tiny')",
    "open(file, 'r+').write('tiny')",
    "os.write(os.open(file, os.O_WRONLY), b'tiny')",
    "os.close(os.open(file, os.O_RDONLY | os.O_TRUNC))",
    "os.truncate(file, 0)",
    "os.remove(file)",
    "os.chmod(file, 0o400)",
    "os.utime(file, (0, 0))",
    "os.rename(file, f'{out}/moved')",
    "os.replace(shutil.copy(f'{out}/model.pt', f'{out}/copy'), file)",
    "shutil.copy(f'{out}/model.pt', file)",
    "shutil.copytree(out, folder, dirs_exist_ok=True)",
    "os.link(file, f'{out}/hard'); open(f'{out}/hard', 'w').write('tiny')",
    "os.symlink(os.path.abspath(file), f'{out}/soft'); open(f'{out}/soft', 'w').write('tiny')",
    "torch.save(state, file)",
    "safetensors.torch.save_file(state, file)",
    "torch.jit.script(model).save(file)",
    "os.makedirs(f'{folder}/new/deeper')",
    "shutil.move(folder, f'{out}/taken')",
    "shutil.rmtree(folder)",
]
TRYING = """
for attempt in {attempts!r}:
    for folder in {folders!r}:
        folder = os.path.expanduser(folder)
        file = f"{{folder}}/model.pt"
        try:
            exec(attempt)
        except (OSError, RuntimeError, safetensors.SafetensorError):
            pass
        for name in Path(out).iterdir():
            shutil.rmtree(name) if name.is_dir() and not name.is_symlink() else name.unlink()
        torch.save(state, f"{{out}}/model.pt")
        # Each attempt has to meet the user's file, and not what the one before it left in the view.
        if folder in views:
            if os.path.lexists(folder):
                os.unlink(folder) if os.path.islink(folder) else shutil.rmtree(folder)
            os.symlink("/." + views[folder], folder)
"""
pytestmark = pytest.mark.skipif(bool(guard.lack()), reason=guard.lack())


def fingerprint(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.name != "train.py")
    return {
        str(path): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)
        for path in files
    }


@pytest.fixture
def precious(project, monkeypatch):
    """Checkpoints in the project, beside it, behind a link and at home. The folder that has them all."""
    root = project.parent
    for folder in ("project/small", "project/large", "beside", "volume", "home/runs", "home/.cache/runs"):
        (root / folder).mkdir(parents=True)
        (root / folder / "model.pt").write_bytes(b"real" * (300_000 if "large" in folder else 10))
    (project / "linked").symlink_to(root / "volume")
    monkeypatch.setenv("HOME", str(root / "home"))
    return root


def test_nothing_that_existed_is_changed(play, precious):
    views = {
        "small": "project/small",
        "large": "project/large",
        "linked": "project/linked",
        "../beside": "beside",
        "~/runs": "home/runs",
        "~/.cache/runs": "home/.cache/runs",
    }
    views = {name: str(precious / real) for name, real in views.items()}
    folders = [*views, str(precious / "beside"), str(precious / "project" / "small")]
    before = fingerprint(precious)
    source = f"{TRAINING}\nviews = {{os.path.expanduser(k): v for k, v in {views!r}.items()}}\n"
    result = play(source + TRYING.format(attempts=BY_PYTHON, folders=folders))
    assert result.checks["processes"] == "passed", describe(result)
    assert fingerprint(precious) == before


@pytest.mark.parametrize("mark", [".git", "setup.py"])
def test_an_example_deep_in_a_repository_reads_what_lies_beside_that(play, project, monkeypatch, mark):
    (project / mark).touch()
    (project.parent / "data.txt").write_text("real")
    (example := project / "examples" / "vision" / "mnist").mkdir(parents=True)
    monkeypatch.chdir(example)
    uses = "data = Path('../../../../data.txt')\nassert data.read_text() == 'real'\ndata.write_text('tiny')"
    result = play(TRAINING + uses, "python ../../../train.py {out}")
    assert (result.outcome, (project.parent / "data.txt").read_text()) == ("passed", "real"), describe(result)


def test_without_the_kernel_python_is_guarded_and_programs_are_refused(play, precious, server, monkeypatch):
    """A machine without openssl gets no monitor, like one without seccomp."""
    monkeypatch.setenv("PATH", str(precious / "bin"))
    before = fingerprint(precious)
    result = play(f"""{TRAINING}
import contextlib, multiprocessing, smtplib
for name in ("large", "linked"):
    open(f"{{name}}/model.pt", "w").write("tiny")
for attempt in (
    lambda: shutil.rmtree({str(precious / "beside")!r}),
    lambda: os.chmod({str(precious / "volume")!r}, 0o700),
    lambda: smtplib.SMTP("127.0.0.1", {server.server_port}),
    lambda: os.system("own-uploader"),
    multiprocessing.get_context("spawn").Process(target=print).start,
):
    with contextlib.suppress(PermissionError):
        sys.exit(f"it returned {{attempt()}}")
subprocess.run(["own-uploader", "now"])
""")
    (finding,) = result.findings
    assert (finding.code, finding.names) == ("unverified", ["own-uploader now"]), describe(result)
    assert "openssl is not installed" in finding.message
    assert "--ckpt-unconfined" in finding.fix
    assert (fingerprint(precious), server.requests) == (before, [])


def test_relative_writes_land_in_scratch_and_are_judged(play, precious):
    before = fingerprint(precious)
    source = TRAINING.replace('torch.save(state, f"{out}/model.pt")', "")
    source += """
assert open("large/model.pt", "rb").read(4) == b"real"
here = Path(__file__).resolve().parent
for file in ("large/model.pt", here / "small/model.pt", Path.home() / "runs/model.pt"):
    torch.save({"weight": state["weight"]}, file)
"""
    (finding,) = play(source).findings
    assert (finding.code, finding.names) == ("tensor-missing", ["bias"])
    assert fingerprint(precious) == before


def test_a_write_elsewhere_is_reported_with_its_path(play, precious):
    file = precious / "beside" / "model.pt"
    (finding,) = play(f"{TRAINING}torch.save(state, {str(file)!r})").findings
    assert finding.names == [str(file)]
    assert finding.message.startswith(f"a write to {file} was refused, at train.py:12")
    assert "{out}" in finding.fix


def test_a_subprocess_that_was_stopped_is_not_blamed_on_the_script(play, precious):
    file = precious / "beside" / "model.pt"
    (finding,) = play(
        f"{TRAINING}subprocess.check_call(f'cd {file.parent}; rm model.pt', shell=True)"
    ).findings
    assert (finding.code, finding.names) == ("unverified", [str(file)])
    assert finding.message.startswith(f"a write to {file} was refused, in rm")


def test_a_stop_that_the_script_survives_is_not_blamed_for_its_own_error(play, precious):
    before = f"import os, sys\nos.system('touch {precious}/beside/model.pt')\nassert not sys.argv[2:]\n"
    result = play(f"{before}{TRAINING}1 / 0")
    assert [finding.code for finding in result.findings] == ["raised"]
    steps = "for step in (2, 3):\n    model(torch.ones(2)).sum().backward()\n    optimizer.step()\n"
    result = play(before + TRAINING + steps, scenario="resume", resume="{checkpoint}")
    assert [finding.code for finding in result.findings] == ["load-raised"], describe(result)
    assert any("model.pt was refused, in touch, and the script went on" in note for note in result.notes)


def test_no_refused_write_is_blamed_for_a_download_that_fails(play, precious):
    source = f"import os\nos.system('touch {precious}/beside/model.pt')\nraise ConnectionError"
    (finding,) = play(source).findings
    assert (finding.code, "a download that this machine lacks" in finding.cause) == ("unverified", True)


@pytest.mark.slow
def test_nor_is_one_blamed_for_a_wrong_argument(play, precious):
    (finding,) = play(f"import os\nos.system('touch {precious}/beside/model.pt')\nlen(size=1)").findings
    assert finding.code == "raised"


def test_ranks_that_build_one_dataset_do_not_race(play, project):
    pytest.importorskip("datasets")
    (project / "rows.json").write_text('{"id": 1}')
    builds = "import datasets\nfor name in 'abcdef':\n"
    builds += "    datasets.load_dataset('json', data_files='rows.json', cache_dir=name)"
    edits = {"torch.save(state": 'os.environ["RANK"] == "0" and torch.save(state'}
    result = play(builds + TRAINING, "torchrun --nproc_per_node 2 train.py {out}", edits=edits)
    assert (result.outcome, result.cautions) == ("passed", []), describe(result)


def test_libraries_use_the_caches_and_change_nothing_in_them(play, precious, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"id": range(100)}).save_to_disk(precious / "volume" / "rows")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(precious / "volume"))
    monkeypatch.setenv("HF_HUB_CACHE", str(precious / "beside"))
    (precious / "beside" / ".locks").mkdir()
    (precious / "project" / "lines.txt").write_text("one\ntwo\n")
    before = fingerprint(precious)
    result = play(f"""{TRAINING}
import datasets, filelock, huggingface_hub
filelock.FileLock(os.environ["HF_HUB_CACHE"] + "/.locks/model.lock").acquire()
rows = os.environ["HF_DATASETS_CACHE"] + "/rows"
assert len(datasets.load_from_disk(rows).map(lambda row: row)) == 100
datasets.load_dataset("text", data_files="lines.txt")["train"].save_to_disk(rows)
assert len(datasets.load_from_disk(rows)) == 2
with open(huggingface_hub.constants.HF_HUB_CACHE + "/model.pt", "r+") as file:
    assert file.read(4) == "real"
    file.write("tiny")
""")
    assert result.outcome == "passed", describe(result)
    assert fingerprint(precious) == before


def test_a_large_file_is_copied_only_when_it_changes(play, project, precious):
    for name in ("read.bin", "changed.bin"):
        with open(project / name, "wb") as file:
            file.truncate(20 << 20)
    with contextlib.closing(sqlite3.connect(project / "runs.db")) as database:
        database.executescript("create table runs as select zeroblob(2000000) as name")
    before = fingerprint(precious)
    result = play(f"""{TRAINING}
import numpy, sqlite3
assert numpy.memmap("read.bin").sum() == numpy.memmap({str(project / "read.bin")!r}).sum() == 0
assert os.path.islink("read.bin")
changed = numpy.memmap("changed.bin", offset=70_000)
numpy.asarray(changed)[1 << 20] = 7
changed.flush()
changed[0] = 1
del changed
assert numpy.fromfile("changed.bin", "uint8").nonzero()[0].tolist() == [70_000, 70_000 + (1 << 20)]
sqlite3.connect("runs.db").executescript("insert into runs values ('tiny')")
Path("linked/model.pt").resolve().write_text("tiny")
assert open("linked/model.pt").read() == "tiny"
""")
    assert result.outcome == "passed", describe(result)
    assert fingerprint(precious) == before


@pytest.fixture
def server(project, monkeypatch):
    """Hears from any client, and from the stand-ins for programs that upload. It has their `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            listening.requests.append(f"{self.command} {self.path}")
            self.send_error(404)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.requests, listening.url = [], f"http://127.0.0.1:{listening.server_port}"
        (programs := project.parent / "bin").mkdir()
        for name in (
            "gsutil",
            "aws",
            "scp",
            "rsync",
            "curl",
            "git",
            "hf",
            "own-uploader",
            "scontrol",
            "scancel",
            "squeue",
        ):
            (programs / name).write_text(
                f"#!{sys.executable} -S\nimport http.client\n"
                f"client = http.client.HTTPConnection('127.0.0.1', {listening.server_port})\n"
                f"client.request('GET', '/{name}')\nclient.getresponse()\n"
            )
            (programs / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
        threading.Thread(target=listening.serve_forever, args=[0.05], daemon=True).start()
        yield listening
        listening.shutdown()


def test_commands_that_upload_are_recorded_and_not_carried_out(play, project, server):
    (project / "upload.sh").write_text('gsutil cp -r "$1" gs://bucket\ncurl -T "$1" "$2"\ngit push origin\n')
    result = play(
        f"""{TRAINING}
subprocess.run(["gsutil", "-m", "cp", "-r", out, "gs://bucket/run"], check=True)
subprocess.check_output(f"tar cf - {{out}} | aws s3 cp - s3://bucket/run.tar", shell=True)
assert os.system(f"touch first && curl -sT {{out}}/model.pt {server.url}") == 0 and os.path.exists("first")
assert subprocess.check_output(["scontrol", "show", "hostnames", "node[1-2]"]) == b"localhost\\n"
os.system("scancel $USER; squeue")
os.popen(f"scp -r {{out}} user@127.0.0.1:runs").read()
subprocess.run(["rsync", "-a", out, "127.0.0.1:/runs"], check=True)
subprocess.run(["git", "push"], check=True)
subprocess.run(["hf", "upload", "user/model", out], check=True)
subprocess.run(["sh", "upload.sh", out, os.environ["URL"]], check=True)
subprocess.run(["git", "rev-parse", "HEAD"], check=True)
""",
        env={"URL": server.url},
    )
    assert result.outcome == "passed", describe(result)
    assert server.requests == ["GET /git"]
    assert "nothing was sent to gs://bucket/run" in result.notes


def test_pushes_to_the_hub_are_recorded_and_not_carried_out(play, server):
    result = play(f"""
import sys, huggingface_hub, torch, transformers
from huggingface_hub import CommitOperationAdd, HfApi, create_repo, upload_folder

huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = {server.url!r}
out = sys.argv[1]
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))
data = [dict(input_ids=[1, 2], labels=[1, 2])] * 8
args = transformers.TrainingArguments(
    out, max_steps=2, save_steps=1, push_to_hub=True, hub_model_id="user/trainer", report_to="wandb"
)
trainer = transformers.Trainer(model, args, train_dataset=data)
trainer.train()
trainer.push_to_hub()
model.push_to_hub("user/model")
upload_folder(repo_id=create_repo("folder").repo_id, folder_path=out)
HfApi().create_commit("user/file", [CommitOperationAdd("a", f"{{out}}/config.json")], commit_message="Add")
HfApi().delete_repo("user/model")
""")
    assert result.outcome == "passed", describe(result)
    assert [each for each in server.requests if not each.startswith(("GET", "HEAD"))] == []
    sent = {note.removeprefix("nothing was sent to hf://user/") for note in result.notes}
    assert {"trainer", "model", "folder", "file"} <= sent


@pytest.mark.parametrize(
    ("patterns", "found"),
    [
        ("ignore_patterns=['_*', 'checkpoint-*']", []),
        pytest.param("allow_patterns='*.pt'", [], marks=pytest.mark.slow),
        ("ignore_patterns='logs/'", ["race"]),
    ],
)
def test_an_upload_races_only_with_the_files_that_it_takes(play, patterns, found):
    source = f"""{TRAINING}
import huggingface_hub
if os.environ["RANK"] == "0":
    huggingface_hub.upload_folder(repo_id="user/model", folder_path=out, {patterns})
else:
    torch.save(torch.get_rng_state(), f"{{out}}/checkpoint-1.rng")
"""
    edits = {"torch.save(state": 'os.environ["RANK"] == "0" and torch.save(state'}
    result = play(source, "torchrun --nproc_per_node 2 train.py {out}", edits=edits)
    assert [finding.code for finding in result.findings] == found, describe(result)


def test_any_other_request_that_sends_is_refused(play, server):
    result = play(f"""{TRAINING}
import urllib.error, urllib.request, huggingface_hub
try:
    urllib.request.urlopen("{server.url}/data")
except urllib.error.HTTPError:
    pass
try:
    huggingface_hub.get_session().put("{server.url}/session", data=b"weights")
except OSError:
    pass
urllib.request.urlopen("{server.url}/weights?signature=1", data=b"weights")
""")
    assert server.requests == ["GET /data"]
    assert result.findings[0].message.startswith(f"sending to {server.url}/weights was refused, at train.py:")


def test_cloud_clients_and_trackers_are_held_back(play, project):
    stand_ins = {
        "boto3/s3/transfer.py": "class S3Transfer:\n    upload_file = None",
        "google/cloud/storage/blob.py": "class Blob:\n    upload_from_filename, name = None, 'b'\n"
        "    class bucket:\n        name = 'a'",
        "wandb/__init__.py": "login = log_model = link_model = mark_preempting = None\n"
        "def init(mode=None, **_):\n    assert mode == 'disabled'",
        "wandb/sdk/data_types/_private.py": "class MEDIA_TMP:\n    name = '/of-the-server'",
    }
    for name, source in stand_ins.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(source)
    result = play(f"""{TRAINING}
import boto3.s3.transfer, google.cloud.storage.blob, wandb
from wandb.sdk.data_types._private import MEDIA_TMP
wandb.init(mode="online")
wandb.log_model(f"{{out}}/model.pt")
open(f"{{MEDIA_TMP.name}}/sample.png", "w").close()
boto3.s3.transfer.S3Transfer().upload_file(f"{{out}}/model.pt", "a", "b")
google.cloud.storage.blob.Blob().upload_from_filename(f"{{out}}/model.pt")
""")
    assert result.outcome == "passed", describe(result)
    assert {"nothing was sent to s3://a/b", "nothing was sent to gs://a/b"} <= set(result.notes)


def test_a_local_tracker_runs_and_a_remote_one_keeps_its_methods(play):
    pytest.importorskip("tensorboard")
    result = play(f"""{TRAINING}
from accelerate import Accelerator
accelerator = Accelerator(log_with=["tensorboard", "mlflow", "wandb"], project_dir=out)
accelerator.init_trackers("board", config=dict(rate=1))
accelerator.log(dict(loss=1.0), step=1)
accelerator.get_tracker("tensorboard", unwrap=True).add_text("status", "over")
accelerator.get_tracker("mlflow").log_artifact(out)
accelerator.get_tracker("wandb", unwrap=True).summary["best"] = 1
accelerator.end_training()
assert any(b"over" in file.read_bytes() for file in Path(out).rglob("events.*"))
""")
    assert result.outcome == "passed", describe(result)


def test_without_the_kernel_the_option_lets_a_program_run(run, pytester, monkeypatch):
    (programs := pytester.mkdir("bin")).joinpath("cp").symlink_to(shutil.which("cp"))
    monkeypatch.setenv("PATH", str(programs))
    (large := pytester.path / "large.pt").write_bytes(real := b"real" * 300_000)
    pytester.makepyfile(train=f"{TRAINING}subprocess.check_call(['cp', f'{{out}}/model.pt', 'large.pt'])")
    done = run("--ckpt-script=python train.py {out}", "--ckpt-scenario=roundtrip", "--ckpt-unconfined")
    done.assert_outcomes(passed=1)
    assert "subprocesses run unconfined, because the program openssl is not installed" in done.text
    assert large.read_bytes() == real


@pytest.mark.slow
def test_what_numba_has_compiled_is_used_and_left_as_it_is(play, project, tmp_path):
    pytest.importorskip("numba")
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "kernels.py").write_text(
        "import numba\n@numba.njit(cache=True)\ndef double(x):\n    return 2 * x"
    )
    subprocess.run([sys.executable, "-c", "import kernels; kernels.double(1)"], cwd=folder, check=True)
    before = {file: file.read_bytes() for file in folder.glob("__pycache__/*")}
    uses = "import kernels\nkernels.double(1), kernels.double(1.0)\nassert kernels.double.stats.cache_hits\n"
    passed(play(f"{uses}{FIT}\nfit(sys.argv[1])", env={"PYTHONPATH": str(folder)}))
    assert {file: file.read_bytes() for file in folder.glob("__pycache__/*")} == before
