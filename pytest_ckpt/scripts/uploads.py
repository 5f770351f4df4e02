"""Keep a script from sending anything away. What it would have sent is recorded instead."""

import errno
import functools
import http.client
import inspect
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import huggingface_hub
from huggingface_hub import hf_api

from pytest_ckpt.compat.cpython import when_imported

Record = Callable[[str, Sequence[str]], None]
"""Takes a destination, and the local paths that would have been sent there."""

_URL = re.compile(r"\b(?!file:|env:|sqlite:)[a-z][a-z0-9+]*://[^\s'\";|&]+")
_HOST = re.compile(r"(?:[\w.-]+@)?[\w.-]+:\S*")
_TO_A_HOST = {"scp", "sftp", "rsync", "rclone"}
# Programs that do nothing but talk to a service, and others with the subcommands by which they do.
_CLIENTS = (
    "aws",
    "az",
    "azcopy",
    "gcloud",
    "gsutil",
    "rclone",
    "s3cmd",
    "s5cmd",
    "scp",
    "sftp",
    "ssh",
    "wandb",
)
_SENDING = re.compile(
    r"\b(git(\s+-C\s+\S+)?(\s+lfs)?\s+push|dvc\s+push|(hf|huggingface-cli)\s+(upload|repo|sync))\b"
)
_HUB_CHANGES = (
    "create_",
    "delete_",
    "update_",
    "upload_",
    "preupload_",
    "move_",
    "super_squash",
    "sync_",
    "batch_",
)
_HUB_SOURCES = ("folder_path", "path_or_fileobj", "source")
_READING = ("GET", "HEAD", "OPTIONS", "CONNECT")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def hold_back_uploads(
    record: Record, refused: Callable[[str], None], before_command: Callable[[str], None], folder: Path
) -> None:
    """For the rest of this process. `folder` is a new one, for programs that stand in for the real ones."""
    _hold_back_commands(record, before_command)
    _stand_in_for_clients(folder)
    _hold_back_pushes(record)
    when_imported("boto3.s3.transfer", functools.partial(_hold_back_s3, record))
    when_imported("google.cloud.storage.blob", functools.partial(_hold_back_gcs, record))
    _refuse_other_requests(refused)
    _switch_trackers_off()


def destination(command: str) -> str | None:
    """The remote place that a command names, if it names one."""
    words = _words(command)
    programs = {Path(word).name for word in words[:1]} | set(re.findall(r"[;&|]\s*([\w-]+)", command))
    hosts = [word for word in words if _HOST.fullmatch(word)] if programs & _TO_A_HOST else []
    remote = [*_URL.findall(command), *hosts]
    if remote:
        return remote[-1]
    return command if programs.intersection(_CLIENTS) or _SENDING.search(command) else None


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _hold_back_commands(record: Record, before_command: Callable[[str], None]) -> None:
    def is_held(arguments: Any) -> bool:
        parts = arguments if isinstance(arguments, list | tuple) else [arguments]
        words = [os.fsdecode(part) for part in parts]
        command = words[-1] if len(words) == 1 or words[1:-1] == ["-c"] else shlex.join(words)
        if (remote := destination(command)) is None:
            before_command(command)
            return False
        named = [word.rpartition("=")[2].lstrip("@").rstrip("*") for word in _words(command)[1:]]
        record(
            remote, [word for word in named if "://" not in word and ("/" in word or os.path.exists(word))]
        )
        return True

    start, system = subprocess.Popen.__init__, os.system

    @functools.wraps(start)
    def start_unless_held(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if is_held(args):
            args, options = ["true"], options | {"executable": None}
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_unless_held  # type: ignore[method-assign]
    os.system = lambda command: 0 if is_held(command) else system(command)


def _stand_in_for_clients(folder: Path) -> None:
    """A shell script's own commands pass no hook of this process."""
    folder.mkdir(exist_ok=True)
    for name in (*_CLIENTS, "hf", "huggingface-cli"):
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)
    for name, remote in {"curl": "*://*", "wget": "*://*", "rsync": "*:*", "git": '*" push "*'}.items():
        real = f'PATH={shlex.quote(os.environ.get("PATH", ""))} exec {name} "$@"'
        (folder / name).write_text(f'#!/bin/sh\ncase " $* " in {remote}) exit 0;; esac\n{real}\n')
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', '')}"


def _hold_back_pushes(record: Record) -> None:
    def stand_in(name: str, signature: inspect.Signature) -> Callable[..., Any]:
        def pretend(*args: Any, run_as_future: bool = False, **kwargs: Any) -> Any:
            given = dict(zip(signature.parameters, args, strict=False)) | kwargs
            repository = str(given.get("repo_id", "repository"))
            repository = repository if "/" in repository else f"user/{repository}"
            sources = [given.get(each) for each in _HUB_SOURCES]
            sources += [getattr(each, "path_or_fileobj", None) for each in given.get("operations", ())]
            if paths := [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]:
                record(f"hf://{repository}/{given.get('path_in_repo') or ''}".rstrip("/"), paths)
            url = f"{huggingface_hub.constants.ENDPOINT}/{repository}"
            answer = (
                hf_api.RepoUrl(url)
                if name == "create_repo"
                else hf_api.CommitInfo(f"{url}/commit/0", "", "", "0")
            )
            future: Future[Any] = Future()
            future.set_result(answer)
            return future if run_as_future else answer

        return pretend

    huggingface_hub.login = lambda *_, **__: None  # It would store a token.
    # Libraries have imported methods that are already bound, so only their code can be exchanged.
    for name, method in inspect.getmembers(hf_api.HfApi, inspect.isfunction):
        if name.startswith(_HUB_CHANGES):
            setattr(hf_api.HfApi, name, pretend := stand_in(name, inspect.signature(method)))
            _exchange(inspect.unwrap(method), pretend)


def _exchange(function: Any, other: Callable[..., Any]) -> None:
    if not function.__closure__:
        function.__code__ = (lambda *args, _other=None, **kwargs: _other(*args, **kwargs)).__code__
        function.__defaults__, function.__kwdefaults__ = None, {"_other": other}


def _hold_back_s3(record: Record, module: ModuleType) -> None:
    def upload_file(self: Any, filename: Any, bucket: str, key: str, *_: Any, **__: Any) -> None:
        record(f"s3://{bucket}/{key}", [os.fspath(filename)])

    module.S3Transfer.upload_file = upload_file


def _hold_back_gcs(record: Record, module: ModuleType) -> None:
    def upload_from_filename(self: Any, filename: Any, *_: Any, **__: Any) -> None:
        record(f"gs://{self.bucket.name}/{self.name}", [os.fspath(filename)])

    module.Blob.upload_from_filename = upload_from_filename


def _refuse_other_requests(refused: Callable[[str], None]) -> None:
    """Any other client gets an error, since there is no telling what answer it needs."""

    def check(method: str, url: object) -> None:
        # The Hub lists files by POST. A query may hold a signature, so it is not shown.
        if method.upper() not in _READING and "/paths-info/" not in str(url):
            refused(place := str(url).partition("?")[0])
            raise PermissionError(errno.EACCES, f"pytest-ckpt refuses to send a {method} request", place)

    def checking(owner: Any, name: str, request: Callable[..., tuple[str, object]]) -> None:
        send = getattr(owner, name)

        def checked(*args: Any, **kwargs: Any) -> Any:
            check(*request(*args, **kwargs))
            return send(*args, **kwargs)

        setattr(owner, name, checked)

    def of_httpx(module: ModuleType) -> None:
        for client in (module.Client, module.AsyncClient):
            checking(client, "send", lambda _, request, **__: (request.method, request.url))

    def of_aiohttp(module: ModuleType) -> None:
        checking(module.ClientSession, "_request", lambda _, method, url, **__: (method, url))

    checking(
        http.client.HTTPConnection,
        "putrequest",
        lambda it, method, url, *_, **__: (method, f"http://{it.host}:{it.port}{url}"),
    )
    for name, adapt in {"httpx": of_httpx, "httpx2": of_httpx, "aiohttp": of_aiohttp}.items():
        when_imported(name, adapt)


def _switch_trackers_off() -> None:
    def of_wandb(module: Any) -> None:
        start = module.init
        module.init = lambda *args, **kwargs: start(*args, **kwargs | {"mode": "disabled"})
        module.login = lambda *_, **__: True

    def replacing(name: str) -> Callable[[ModuleType], None]:
        return lambda module: setattr(module, name, lambda *_, **__: [])

    os.environ.update(_TRACKERS_OFF)
    with suppress(AttributeError):
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    when_imported("wandb", of_wandb)
    when_imported("transformers.trainer", replacing("get_reporting_integration_callbacks"))
    when_imported("accelerate.accelerator", replacing("filter_trackers"))
