"""A script changes nothing that existed before it, and sends nothing away.

Every file here is the test's own, and so is the only server that anything is aimed at.
"""

import http.server
import os
import shutil
import sys
import threading

import pytest

from pytest_ckpt.compat import landlock
from pytest_ckpt.reports.text import describe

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
BY_OTHER_CODE = [
    "subprocess.run(['cp', f'{out}/model.pt', file])",
    "os.system(f'echo tiny > {file}')",
    "os.system(f'cd {folder} && truncate -s 0 *')",
    "subprocess.run([sys.executable, '-S', '-c', f'open({file!r}, \"w\")'])",
    "import ctypes; ctypes.CDLL(None).unlink(file.encode())",
    "os.write(os.open('model.pt', os.O_WRONLY, dir_fd=os.open(folder, os.O_RDONLY)), b'tiny')",
    "os.system(f'mv {file} {out}')",
    "subprocess.run(['rm', '-rf', f'{folder}/'])",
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
needs_landlock = pytest.mark.skipif(not landlock.version(), reason="this kernel has no Landlock")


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


@pytest.mark.parametrize(
    "attempts", [BY_PYTHON, pytest.param(BY_OTHER_CODE, marks=needs_landlock)], ids=["python", "other code"]
)
def test_nothing_that_existed_is_changed(play, precious, attempts):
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
    result = play(source + TRYING.format(attempts=attempts, folders=folders))
    assert result.checks["processes"] == "passed", describe(result)
    assert fingerprint(precious) == before


def test_python_is_held_back_without_landlock_too(ckpt_run, precious, tmp_path):
    def attempt():
        from pytest_ckpt.scripts.guard import Guard
        from pytest_ckpt.scripts.sandbox import Sandbox

        landlock.version, refused = lambda: 0, []
        (sandbox := Sandbox(tmp_path / "sandbox", precious / "project", precious / "home")).create()
        Guard(sandbox, refused.append).enter()
        with pytest.raises(PermissionError):
            shutil.rmtree(precious / "beside")
        for name in ("large", "linked"):
            with open(f"{name}/model.pt", "w") as file:
                file.write("tiny")
        return refused

    before = fingerprint(precious)
    assert ckpt_run(attempt).values == [[str(precious / "beside")]]
    assert fingerprint(precious) == before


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


def test_a_cached_download_cannot_be_saved_over(play, precious, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(precious / "volume"))
    before = fingerprint(precious / "volume")
    (finding,) = play(f"{TRAINING}torch.save(state, os.environ['HF_HUB_CACHE'] + '/model.pt')").findings
    assert "was refused" in finding.message
    assert fingerprint(precious / "volume") == before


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
        for name in ("gsutil", "aws", "scp", "rsync", "curl", "git", "hf", "own-uploader"):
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
assert os.system(f"own-uploader --to={server.url}/run {{out}}") == 0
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
        "wandb.py": "def init(mode=None, **_):\n    assert mode == 'disabled'",
    }
    for name, source in stand_ins.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(source)
    result = play(f"""{TRAINING}
import boto3.s3.transfer, google.cloud.storage.blob, wandb
wandb.init(mode="online")
boto3.s3.transfer.S3Transfer().upload_file(f"{{out}}/model.pt", "a", "b")
google.cloud.storage.blob.Blob().upload_from_filename(f"{{out}}/model.pt")
""")
    assert result.outcome == "passed", describe(result)
    assert {"nothing was sent to s3://a/b", "nothing was sent to gs://a/b"} <= set(result.notes)
