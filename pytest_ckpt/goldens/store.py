"""Where golden checkpoints lie, and their manifest.

    DIR/<case>/<route>/<topology>[-<dtype>]/manifest.json
                                           /data-<hash>/checkpoint/   as the route wrote it
                                           /data-<hash>/truth/        what it must load as

The manifest names its data folder, so replacing that one file switches from the old data to the new.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

FORMAT = 1
MANIFEST = "manifest.json"
_DATA = re.compile(r"data-[0-9a-f]{12}|staging-\w{8}")


class Missing(Exception):
    """No golden is stored for the test."""


class Damaged(Exception):
    """The stored golden is not what its manifest describes."""


class TooNew(Exception):
    """The manifest has a format that this release does not know."""


def slug(name: str) -> str:
    """A name as one part of a path. Different names stay different."""
    safe = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).lstrip(".")[:80]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def entry_folder(root: Path, case: str, route: str, topology: str, dtype: str | None) -> Path:
    return root / slug(case) / slug(route) / (f"{topology}-{dtype}" if dtype else topology)


def entries(root: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in root.glob(f"*/*/*/{MANIFEST}"))


@dataclass(frozen=True)
class Manifest:
    """`files` has the SHA-256 of each file in the folder `data`."""

    format: int
    environment: dict[str, str]
    world_size: int
    left_out: list[str]
    data: str
    files: dict[str, str]

    @classmethod
    def read(cls, entry: Path) -> Self:
        try:
            fields = json.loads((entry / MANIFEST).read_bytes())
            if fields["format"] > FORMAT:
                raise TooNew(
                    f"has format {fields['format']}, from a newer pytest-ckpt; this one reads up to {FORMAT}"
                )
            manifest = cls(**fields)
            if not _DATA.fullmatch(manifest.data):
                raise ValueError(f"{manifest.data!r} is not a data folder")
        except FileNotFoundError:
            raise Missing from None
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read: {error}") from None
        return manifest

    def damaged_files(self, entry: Path) -> list[str]:
        found = _checksums(entry / self.data)
        return sorted(name for name in self.files if found.get(name) != self.files[name])


def store(entry: Path, data: Path, environment: dict[str, str], world_size: int, left_out: list[str]) -> None:
    """Copy `data` in. Killed at any point, this leaves the old golden or the new one."""
    files = _checksums(data)
    name = "data-" + hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    entry.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix="staging-", dir=entry))
    if _checksums(entry / name) != files:
        shutil.copytree(data, staging / name)
        shutil.rmtree(entry / name, ignore_errors=True)
        os.rename(staging / name, entry / name)
    manifest = Manifest(FORMAT, environment, world_size, left_out, name, files)
    (staging / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1) + "\n")
    os.replace(staging / MANIFEST, entry / MANIFEST)
    for other in entry.iterdir():
        if other.name != name and _DATA.fullmatch(other.name):
            shutil.rmtree(other)


def _checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        with open(file, "rb") as opened:
            sums[file.relative_to(folder).as_posix()] = hashlib.file_digest(opened, "sha256").hexdigest()
    return sums
