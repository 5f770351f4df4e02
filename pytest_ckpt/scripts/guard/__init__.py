"""Keep a script, and every process that it starts, from changing or sending anything.

The process that starts a run does so inside `supervising`. Each process that it starts calls `confine`, which
holds for all descendants. Each Python process that is watched adds `guarding_python`.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pytest_ckpt.compat import landlock, seccomp
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.scripts.guard import monitor, programs, relay
from pytest_ckpt.scripts.guard.rules import Record, Rules, Stopped
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.workers.scratch import shortest

__all__ = ["Stopped", "confine", "guarding_python", "header", "supervising"]

# Each cache of downloads, with its place below the user's folder of caches unless a variable names another.
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
_OTHER_CACHES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE"),
    *("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_EVALUATE_CACHE", "HF_METRICS_CACHE"),
    *("SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR", "NLTK_DATA", "TORCH_EXTENSIONS_DIR"),
)
# Without these, programs use the home folder, which is scratch.
_BELOW_HOME = (
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "TRITON_CACHE_DIR"),
    *("MPLCONFIGDIR", "CUDA_CACHE_PATH", "PIP_CACHE_DIR", "UV_CACHE_DIR"),
    *("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"),
)
_READ_AT_IMPORT = (
    "huggingface_hub.constants",
    "datasets.config",
    "evaluate.config",
    "diffusers.utils.dynamic_modules_utils",
    "transformers.utils",
    "transformers.utils.hub",
    "transformers.dynamic_module_utils",
)
_NUMBAS_FOLDER = patch(
    "numba.core.caching:UserProvidedCacheLocator.__init__", "A script's own runs have left a cache elsewhere."
)
_HUB_SWITCHES = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET")
_OFFLINE = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def lack() -> str:
    """Why subprocesses and native code cannot be confined here, or nothing if they can."""
    return seccomp.lack() or ("" if shutil.which("openssl") else "the program openssl is not installed")


def header(unconfined: bool) -> str:
    """The line by which pytest's header says how far scripts are confined."""
    if not (reason := lack()):
        return "ckpt scripts: confined to a scratch folder by seccomp" + " and Landlock" * bool(
            landlock.version()
        )
    fate = "run unconfined" if unconfined else "are refused (see --ckpt-unconfined)"
    return f"ckpt scripts: only Python code is confined, and subprocesses {fate}, because {reason}"


@contextmanager
def supervising(sandbox: Sandbox, unconfined: bool = False) -> Iterator[list[Stopped]]:
    """Answer for one run, whose processes have to descend from this one.

    The list is filled when the block ends. With `unconfined`, what cannot be judged is allowed.
    """
    rules = Rules.begin(sandbox, lack(), unconfined)
    if not (rules.folder / "bin").exists():
        programs.write_stand_ins(str(rules.folder / "bin"), str(rules.folder / "stopped"))
    if not rules.lack:
        relay.create_authority(sandbox.shared)
    stopped: list[Stopped] = []
    with nullcontext() if rules.lack else monitor.monitoring(rules):
        yield stopped
    stopped += rules.stopped()


def confine(sandbox: Sandbox) -> None:
    """Move this process into the sandbox for good, with all that it starts or becomes."""
    rules = Rules.of(sandbox)
    _use_views_of_caches(sandbox)
    sandbox.make_own(f"{os.environ['HF_HOME']}/hub")  # The Hub's client resolves this path.
    for name in _BELOW_HOME:
        os.environ.pop(name, None)
    path = [entry for entry in os.get_exec_path() if entry != str(rules.folder / "bin")]
    os.environ.update(
        _OFFLINE,
        HOME=str(sandbox.home),
        PWD=str(sandbox.work),
        TMPDIR=str(shortest(sandbox.temporary)),
        PATH=os.pathsep.join([str(rules.folder / "bin"), *path]),
        PYTHONDONTWRITEBYTECODE="1",
        NUMBA_CACHE_DIR=str(sandbox.caches / "numba"),  # librosa would compile for a minute in each run.
        TORCHINDUCTOR_CACHE_DIR=str(sandbox.temporary / "inductor"),
    )
    sys.dont_write_bytecode = True
    os.chdir(sandbox.work)
    if not rules.lack:
        os.environ.update(relay.variables(sandbox.shared))
        monitor.submit(rules)
    if landlock.version():
        devices = [path for path in Path("/dev").iterdir() if path.is_char_device() and not path.is_symlink()]
        drivers = [Path("/dev", name) for name in ("pts", "dri", "infiniband", "nvidia-caps")]
        folders = [sandbox.folder, sandbox.caches, Path("/dev/shm")]
        landlock.restrict(folders, [*devices, *drivers, Path("/proc")])


@contextmanager
def guarding_python(sandbox: Sandbox, uploaded: Record) -> Iterator[None]:
    """Add the hooks and stand-ins of a confined Python process. They stay for the rest of its life."""
    # These import torch, and pytest's own process imports this module for the header.
    from pytest_ckpt.scripts.guard.hooks import Hooks
    from pytest_ckpt.scripts.guard.uploads import hold_back_uploads

    rules = Rules.of(sandbox)
    _use_views_of_caches(sandbox)  # A shell file may have exported others since.
    _NUMBAS_FOLDER.around(_link_what_is_compiled)
    hold_back_uploads(rules, uploaded)
    with Hooks(rules).installed():
        yield


def _use_views_of_caches(sandbox: Sandbox) -> None:
    """Point the libraries at views of the user's caches, even those that have read their variables."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or sandbox.real_home / ".cache")
    caches = {name: os.environ.get(name) or str(usual / folder) for name, folder in _CACHES.items()}
    caches |= {name: value for name in _OTHER_CACHES if (value := os.environ.get(name)) and ":" not in value}
    for name, cache in caches.items():
        real = sandbox.real_home / cache[2:] if cache.startswith("~/") else sandbox.project / cache
        os.environ[name] = str(sandbox.view_of_cache(real))
    if hub := sys.modules.get("huggingface_hub.constants"):
        home = os.environ["HF_HOME"]
        # For each variable: what the libraries took it to be when they were imported, and what it is now.
        moves = {hub.HF_HOME: home, hub.HF_HUB_CACHE: os.environ.get("HF_HUB_CACHE", f"{home}/hub")}
        for module in filter(None, map(sys.modules.get, _READ_AT_IMPORT)):
            for name in _OTHER_CACHES:
                if name in os.environ and getattr(module, name, None):
                    moves[str(getattr(module, name))] = os.environ[name]
        for module in filter(None, map(sys.modules.get, _READ_AT_IMPORT)):
            _move_constants(vars(module), moves, sandbox)
        vars(hub).update({name: True for name in _HUB_SWITCHES if os.environ.get(name) == "1"})


def _link_what_is_compiled(locate: Callable[..., None], locator: Any, function: Any, file: str) -> None:
    """Numba renames each new file into place, so it never writes through a link."""
    locate(locator, function, file)
    folder = Path(locator.get_cache_path())
    for compiled in Path(file).parent.glob(f"__pycache__/{Path(file).stem}.*{function.__name__}-*.nb[ic]"):
        with suppress(OSError):  # It is there already, or Numba will look for another folder.
            folder.mkdir(parents=True, exist_ok=True)
            (folder / compiled.name).symlink_to(compiled)


def _move_constants(constants: dict[str, object], moves: dict[str, str], sandbox: Sandbox) -> None:
    for name, value in list(constants.items()):
        if name.isupper() and isinstance(value, str | Path) and os.path.isabs(value):
            if old := max(filter(Path(value).is_relative_to, moves), key=len, default=None):
                constants[name] = type(value)(Path(moves[old]) / Path(value).relative_to(old))
            elif name in _OTHER_CACHES:
                constants[name] = type(value)(sandbox.view_of_cache(Path(value)))
