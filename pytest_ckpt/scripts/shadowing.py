"""Let a script's own modules take the place of those that its process has from the warm server.

A new interpreter would find them first, in the script's folder or on the command's `PYTHONPATH`.
"""

import importlib
import sys
from importlib.machinery import PathFinder

from pytest_ckpt.compat.patches import realpath

_ONLY_ONCE = ("torch", "transformers", "pytest_ckpt")
"""The plugin holds classes of these, so a second copy would be watched only in part."""
_OF_THE_START = ("encodings", "types")  # Python may have imported these before it looks in any folder.


def forget_what_is_shadowed(folders: list[str]) -> dict[str, str]:
    """Before any patch is applied, so that those reach the script's own copy. Returns each copy's file."""
    shadowed = _shadowed_by(folders)
    names = shadowed.keys() - {*_ONLY_ONCE, *_OF_THE_START}
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]
    return shadowed


def start_as_python_would(folders: list[str]) -> None:
    """Once the folders are on the path. The first is the script's, which Python adds only after its start."""
    for name, file in forget_what_is_shadowed(folders).items():
        if name in _ONLY_ONCE:
            raise ImportError(f"the command has its own {name}, at {file}, and pytest has imported another")
    if PathFinder.find_spec("sitecustomize", folders[1:]):
        importlib.import_module("sitecustomize")


def _shadowed_by(folders: list[str]) -> dict[str, str]:
    found = dict[str, str]()
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name.startswith("__") else getattr(module, "__spec__", None)
        if spec and spec.has_location and (own := PathFinder.find_spec(name, folders)) and own.origin:
            found |= {name: own.origin} if realpath(own.origin) != realpath(spec.origin) else {}
    return found
