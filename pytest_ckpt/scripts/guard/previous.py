"""Keep a script from changing any file outside its sandbox.

Landlock does the enforcing, for native code and subprocesses too. The audit hook names what was refused,
covers what Landlock does not (modes, times, the caches), and stands in for it on other kernels.
"""

import errno
import os
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckpt.compat import landlock
from pytest_ckpt.scripts.own_work import is_own_work, own_work
from pytest_ckpt.scripts.sandbox import Sandbox


class _Change(NamedTuple):
    """The positions of a path and of its folder's descriptor among an audit event's arguments."""

    path: int
    folder: int | None = None
    follows_link: bool = False


_CHANGES = {
    "os.mkdir": [_Change(0, 2)],
    "os.remove": [_Change(0, 1)],
    "os.rmdir": [_Change(0, 1)],
    "os.rename": [_Change(0, 2), _Change(1, 3)],
    "os.symlink": [_Change(1, 2)],
    "os.link": [_Change(0, 2, True), _Change(1, 3)],  # The new name would lead to the old file's bytes.
    "os.truncate": [_Change(0, None, True)],
    "os.chmod": [_Change(0, 2, True)],
    "os.chown": [_Change(0, 3, True)],
    "os.utime": [_Change(0, 3, True)],
    "os.setxattr": [_Change(0, None, True)],
    "os.removexattr": [_Change(0, None, True)],
    "shutil.rmtree": [_Change(0, 1, True)],
}
_SHARED_MEMORY = Path("/dev/shm")
# The code that fills the caches. No other may write there.
_CACHE_OWNERS = (
    "/huggingface_hub/file_download.py",
    "/huggingface_hub/_snapshot_download.py",
    "/huggingface_hub/utils/",
    "/huggingface_hub/hf_api.py",
    "/datasets/",
    "/evaluate/",
    "/filelock/",
    "/transformers/dynamic_module_utils.py",
    "/transformers/utils/hub.py",
    "/torch/hub.py",
)

_READ_AT_IMPORT = (
    "huggingface_hub.constants",
    "datasets.config",
    "transformers.utils.hub",
    "transformers.dynamic_module_utils",
)


def _use_caches(spare: Path) -> list[Path]:
    """Point the libraries at the user's caches of downloads. One that does not exist is made in `spare`."""
    from huggingface_hub import constants as hub

    home, torch_home = Path(hub.HF_HOME), Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    defaults = {
        "HF_HUB_CACHE": Path(hub.HF_HUB_CACHE),
        "HF_DATASETS_CACHE": home / "datasets",
        "HF_MODULES_CACHE": home / "modules",
        "HF_XET_CACHE": home / "xet",
        "TORCH_HOME": torch_home,
    }
    for name, default in defaults.items():
        cache = Path(os.environ.get(name, default)).expanduser()
        if not (cache.is_dir() and os.access(cache, os.R_OK)):
            cache = spare / name
            cache.mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(cache)
        for module in filter(None, map(sys.modules.get, _READ_AT_IMPORT)):
            for key, value in list(vars(module).items()):
                if key.isupper() and isinstance(value, str | Path) and Path(value).is_relative_to(default):
                    setattr(module, key, type(value)(cache / Path(value).relative_to(default)))
    return [Path(os.environ[name]).resolve() for name in defaults]


class Guard:
    """`refused` is told each path, before the `PermissionError` that the script gets."""

    def __init__(self, sandbox: Sandbox, refused: Callable[[str], None]) -> None:
        self._sandbox, self._refused = sandbox, refused
        self._caches: list[Path] = []
        self._in_shared_memory = set(_SHARED_MEMORY.glob("*"))

    def enter(self) -> None:
        """Move this process into the sandbox, for good."""
        sandbox = self._sandbox
        self._caches = _use_caches(sandbox.folder.parent / "caches")
        for name in (
            "XDG_CACHE_HOME",
            "XDG_CONFIG_HOME",
            "XDG_DATA_HOME",
            "XDG_STATE_HOME",
            "TRITON_CACHE_DIR",
        ):
            os.environ.pop(name, None)
        os.environ.update(
            HOME=str(sandbox.home),
            PWD=str(sandbox.work),
            PYTHONDONTWRITEBYTECODE="1",
            TORCHINDUCTOR_CACHE_DIR=str(sandbox.temporary / "inductor"),
        )
        sys.dont_write_bytecode = True
        os.chdir(sandbox.work)
        if landlock.version():
            devices = [
                each for each in Path("/dev").iterdir() if each.is_char_device() and not each.is_symlink()
            ]
            drivers = [Path("/dev", name) for name in ("pts", "dri", "infiniband", "nvidia-caps")]
            folders = [sandbox.folder, sandbox.caches, _SHARED_MEMORY, *self._caches]
            landlock.restrict(folders, [*devices, *drivers, Path("/proc")])
        sys.addaudithook(self._hear)

    def before_opening(self, verb: str, path: Any) -> None:
        """For native code. What writes replaces the file's whole content."""
        if verb == "write" and not is_own_work():
            with own_work():
                self._check(_absolute(path), follows_link=True, content=False)

    def before_command(self, command: str) -> None:
        """Make the view's own whatever small file a subprocess names, in case it writes there."""
        with own_work(), suppress(ValueError, OSError):
            for word in shlex.split(command.replace(">", " ").replace("=", " ")):
                path = _absolute(os.path.expanduser(word))
                self._sandbox.make_own(str(path), itself=path.is_dir() or not path.exists())

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if not (event in _CHANGES or event in ("open", "sqlite3.connect")) or is_own_work():
            return
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) and not isinstance(args[0], int):
                with own_work():
                    self._check(_absolute(args[0]), follows_link=True, content=not args[2] & os.O_TRUNC)
            return
        with own_work():
            if event == "sqlite3.connect":  # It may only read, so what lies outside is left to Landlock.
                self._sandbox.make_own(str(_absolute(args[0])), itself=True)
            for change in _CHANGES.get(event, ()):
                path = _absolute(args[change.path], None if change.folder is None else args[change.folder])
                if not (event == "os.mkdir" and path.exists()):
                    self._check(path, change.follows_link)

    def _check(self, path: Path, follows_link: bool, content: bool = True) -> None:
        self._sandbox.make_own(os.path.normpath(path), itself=follows_link, content=content)
        real = path.resolve() if follows_link else path.parent.resolve() / path.name
        if not self._may_change(Path(os.path.normpath(real))):
            self._refused(str(real))
            raise PermissionError(errno.EACCES, "pytest-ckpt refuses a write outside its sandbox", str(real))

    def _may_change(self, path: Path) -> bool:
        if path.is_relative_to(self._sandbox.folder) or path.is_relative_to("/proc") or path.is_char_device():
            return True
        if path.is_relative_to(_SHARED_MEMORY):
            return self._in_shared_memory.isdisjoint([path, *path.parents])
        if any(map(path.is_relative_to, self._caches)):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
            return any(f"-packages{owner}" in file for file in files for owner in _CACHE_OWNERS)
        return False


def _absolute(path: Any, folder: int | None = None) -> Path:
    if isinstance(path, int):
        return Path(f"/proc/self/fd/{path}").resolve()
    base = Path(f"/proc/self/fd/{folder}").resolve() if folder is not None and folder >= 0 else Path.cwd()
    return base / os.fsdecode(path)
