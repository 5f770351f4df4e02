"""Stand-ins for what a Python script sends away. What it would have sent is recorded instead."""

import importlib.metadata
import inspect
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import hf_api

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.declared import texts
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.guard.programs import held_back
from pytest_ckpt.scripts.guard.relay import authority
from pytest_ckpt.scripts.guard.rules import Record, Rules, Stopped, only_reads
from pytest_ckpt.scripts.own_work import own_work

_POPEN = patch("subprocess:Popen.__init__", "A command that uploads is recorded with its files, and not run.")
_SYSTEM = patch("os:system", "A command that uploads is recorded with its files, and not run.")
_HUB_LOGIN = patch("huggingface_hub:login", "It would ask for a token, and store it.")
_S3 = patch("boto3.s3.transfer:S3Transfer.upload_file", "An upload is recorded, and not carried out.")
_GCS = patch(
    "google.cloud.storage.blob:Blob.upload_from_filename", "An upload is recorded, and not carried out."
)
_CHECKED = "A request that sends data is refused at the user's line."
_HTTP_CLIENT = patch("http.client:HTTPConnection.putrequest", _CHECKED)
_HTTPX = [
    patch(f"{name}:{client}.send", _CHECKED)
    for name in ("httpx", "httpx2")
    for client in ("Client", "AsyncClient")
]
_AIOHTTP = patch("aiohttp:ClientSession._request", _CHECKED)
_AUTHORITIES = patch(
    "ssl:SSLContext.load_verify_locations", "A client with authorities of its own has to trust the relay too."
)
_WANDB_INIT = patch("wandb:init", "Its `mode` would override the variable that switches it off.")
_WANDB_FOLDER = patch("wandb.sdk.wandb_run:Run.dir", "A disabled run has none.")
_WANDB_EXTRAS = [
    patch(f"wandb:{name}", "A disabled run leaves it raising, as before any run.")
    for name in ("log_model", "link_model", "mark_preempting")
]
_WANDB_LOGIN = patch("wandb:login", "It would ask for a key, and send it.")
_WANDB_MEDIA = patch(
    "wandb.sdk.data_types._private:MEDIA_TMP.name", "The server may have made it, outside the sandbox."
)
_TRAINERS_TRACKERS = patch(
    "transformers.trainer:get_reporting_integration_callbacks", "Only local trackers run."
)
_ACCELERATES_TRACKERS = patch("accelerate.accelerator:filter_trackers", "Remote trackers get a stand-in.")

# Trackers that send nothing, or whose own offline mode is used, with the packages that they need.
_HARMLESS_TRACKERS = {"tensorboard": ("tensorboard", "tensorboardX"), "wandb": ("wandb",)}
_PLAYED = ("sbatch", "srun")
_BETWEEN_COMMANDS = re.compile(r"[;&|\n]+")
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
_HUB_PATTERNS = {"allow_patterns": "only", "ignore_patterns": "but"}


def hold_back_uploads(rules: Rules, record: Record) -> None:
    """For the rest of this process."""

    def upload_file(_: Any, self: Any, filename: Any, bucket: str, key: str, *__: Any, **___: Any) -> None:
        record(f"s3://{bucket}/{key}", [os.fspath(filename)])

    def upload_from_filename(_: Any, self: Any, filename: Any, *__: Any, **___: Any) -> None:
        record(f"gs://{self.bucket.name}/{self.name}", [os.fspath(filename)])

    _hold_back_commands(rules, record)
    _hold_back_pushes(record)
    _S3.around(upload_file)
    _GCS.around(upload_from_filename)
    _refuse_other_requests(rules)
    _switch_trackers_off()


def _hold_back_commands(rules: Rules, record: Record) -> None:
    """The parts of a longer command are left to the stand-ins on the `PATH`, so that the others run."""

    def is_held(arguments: Any, is_shell: bool) -> bool:
        words = list(map(os.fsdecode, arguments if isinstance(arguments, list | tuple) else [arguments]))
        is_shell = is_shell or (words[1:-1] == ["-c"] and words[0].endswith("sh"))
        commands = [_words(part) for part in _BETWEEN_COMMANDS.split(words[-1])] if is_shell else [words]
        # The launchers that play these are on the `PATH`.
        places = [None if command[0] in _PLAYED else held_back(command) for command in commands if command]
        # A variable's value is only known to the shell, and `scontrol show` has an answer to give.
        if not any(places) or (is_shell and "$" in words[-1]) or commands[0][1:2] == ["show"]:
            return False
        named = [
            word.rpartition("=")[2].lstrip("@").rstrip("*") for command in commands for word in command[1:]
        ]
        sources = [word for word in named if "://" not in word and ("/" in word or os.path.exists(word))]
        for place in filter(None, places):
            record(place, sources)
            with own_work():
                rules.stop(Stopped("hold", place, users_line()))
        return all(places)

    def start(original: Callable[..., None], self: Any, args: Any, *more: Any, **options: Any) -> None:
        if is_held(args, options.get("shell", False)):
            args, options = ["true"], options | {"executable": None, "shell": False}
        original(self, args, *more, **options)

    _POPEN.around(start)
    _SYSTEM.around(lambda original, command: 0 if is_held(command, True) else original(command))


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _hold_back_pushes(record: Record) -> None:
    def stand_in(name: str, signature: inspect.Signature) -> Callable[..., Any]:
        def pretend(*args: Any, run_as_future: bool = False, **kwargs: Any) -> Any:
            given = dict(zip(signature.parameters, args, strict=False)) | kwargs
            repository = str(given.get("repo_id", "repository"))
            repository = repository if "/" in repository else f"user/{repository}"
            sources = [given.get(key) for key in _HUB_SOURCES]
            sources += [getattr(change, "path_or_fileobj", None) for change in given.get("operations", ())]
            if paths := [os.fspath(path) for path in sources if isinstance(path, str | os.PathLike)]:
                patterns = {
                    ours: _patterns(given[key]) for key, ours in _HUB_PATTERNS.items() if given.get(key)
                }
                record(f"hf://{repository}/{given.get('path_in_repo') or ''}".rstrip("/"), paths, **patterns)
            url = f"{huggingface_hub.constants.ENDPOINT}/{repository}"
            with own_work():
                answer = hf_api.RepoUrl(url) if name == "create_repo" else _commit_in(url)
            future: Future[Any] = Future()
            future.set_result(answer)
            return future if run_as_future else answer

        return pretend

    _HUB_LOGIN.replace(lambda _: lambda *_, **__: None)
    # Libraries have imported methods that are already bound, so only their code can be exchanged.
    for name, method in inspect.getmembers(hf_api.HfApi, inspect.isfunction):
        if name.startswith(_HUB_CHANGES):
            setattr(hf_api.HfApi, name, pretend := stand_in(name, inspect.signature(method)))
            _exchange(inspect.unwrap(method), pretend)


def _patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    """To the Hub, one that ends in a slash stands for all in that folder."""
    return tuple(each + "*" * each.endswith("/") for each in texts("patterns", given))


def _commit_in(url: str) -> hf_api.CommitInfo:
    """Before huggingface_hub 1, the address has to be given by name."""
    return hf_api.CommitInfo(commit_url=f"{url}/commit/0", commit_message="", commit_description="", oid="0")


def _exchange(function: Any, other: Callable[..., Any]) -> None:
    if not function.__closure__:
        function.__code__ = (lambda *args, _other=None, **kwargs: _other(*args, **kwargs)).__code__
        function.__defaults__, function.__kwdefaults__ = None, {"_other": other}


def _refuse_other_requests(rules: Rules) -> None:
    """Any other client gets an error, since there is no telling what answer it needs."""

    def checked(request: Callable[..., tuple[str, object]]) -> Callable[..., Any]:
        def check(send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            method, url = request(*args, **kwargs)
            if not only_reads(method, place := str(url).partition("?")[0]):  # A query may hold a signature.
                with own_work():
                    if not rules.is_own_port(urlsplit(place).hostname or "", urlsplit(place).port or 0):
                        raise rules.stop(Stopped("send", place, users_line()))
            return send(*args, **kwargs)

        return check

    def of_connection(connection: Any, method: str, url: str, *_: Any, **__: Any) -> tuple[str, str]:
        scheme = "https" if connection.default_port == 443 else "http"
        return method, f"{scheme}://{connection.host}:{connection.port}{url}" if url.startswith("/") else url

    def trust_relay(load: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
        load(context, *args, **kwargs)
        load(context, authority(rules.sandbox.shared))

    _HTTP_CLIENT.around(checked(of_connection))
    for send in _HTTPX:
        send.around(checked(lambda _, request, **__: (request.method, request.url)))
    _AIOHTTP.around(checked(lambda _, method, str_or_url, **__: (method, str_or_url)))
    if not rules.lack:
        _AUTHORITIES.around(trust_relay)


def _switch_trackers_off() -> None:
    _WANDB_INIT.around(_start_disabled)
    _WANDB_MEDIA.replace(lambda _: tempfile.mkdtemp())
    _WANDB_LOGIN.around(lambda *_, **__: True)
    _TRAINERS_TRACKERS.around(lambda choose, names: choose([name for name in _listed(names) if _runs(name)]))
    _ACCELERATES_TRACKERS.around(_with_stand_ins)


def _start_disabled(init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Scripts save into the run's folder, or name one after the run."""
    name = kwargs.get("name") or os.environ.get("WANDB_NAME") or f"dummy-run-{os.getpid()}"
    root = Path(kwargs.get("dir") or os.environ.get("WANDB_DIR", "")).absolute()
    folder = root / "wandb" / time.strftime(f"run-%Y%m%d_%H%M%S-{os.getpid()}") / "files"

    def made(run: object) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    _WANDB_FOLDER.replace(lambda _: property(made))
    run = init(*args, **kwargs | {"mode": "disabled", "name": name})
    for extra in _WANDB_EXTRAS:
        extra.replace(lambda _: lambda *_, **__: None)
    return run


def _with_stand_ins(choose: Callable[..., list[Any]], wanted: Any, logging_dir: Any = None) -> list[Any]:
    """A tracker of the user's own class runs, and a switched off one accepts every call."""
    from accelerate.tracking import GeneralTracker

    class SwitchedOff(GeneralTracker):
        requires_logging_directory = False

        def __init__(self, name: str) -> None:
            self.name, self.tracker = name, MagicMock(name=name)
            self.store_init_configuration = self.log = self.finish = lambda *_, **__: None

        def __getattr__(self, name: str) -> Any:
            return getattr(self.tracker, name)

    trackers = [
        tracker if isinstance(tracker, GeneralTracker) or _runs(str(tracker)) else SwitchedOff(str(tracker))
        for tracker in _listed(wanted)
    ]
    return choose(trackers, logging_dir)


def _listed(trackers: Any) -> list[Any]:
    listed = list(trackers) if isinstance(trackers, list | tuple) else [trackers] if trackers else []
    if "all" in map(str, listed):
        return [*filter(_runs, _HARMLESS_TRACKERS), *(tracker for tracker in listed if str(tracker) != "all")]
    return listed


def _runs(tracker: str) -> bool:
    packages = _HARMLESS_TRACKERS.get(tracker, ())
    return any(next(iter(importlib.metadata.distributions(name=name)), None) for name in packages)
