"""Read checkpoint files: every tensor's values, lazily, and without running any code from a file."""

from pytest_ckpt.formats.folder import Folder, read_file, read_folder
from pytest_ckpt.formats.readers import Contents, Damage, Invalid
from pytest_ckpt.formats.training import plain_values, recorded_step

__all__ = [
    "Contents",
    "Damage",
    "Folder",
    "Invalid",
    "plain_values",
    "read_file",
    "read_folder",
    "recorded_step",
]
