"""Read checkpoint files: every tensor's values, lazily, and without running any code from a file."""

from pytest_ckpt.formats.contents import Contents, Invalid
from pytest_ckpt.formats.folder import Folder, read_file, read_folder

__all__ = ["Contents", "Folder", "Invalid", "read_file", "read_folder"]
