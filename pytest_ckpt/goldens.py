"""Where golden checkpoints lie, and their manifest.

    DIR/<case>/<route>/<variant>/manifest.json
                                /data-<hash>/checkpoint/   as the route wrote it
                                /data-<hash>/truth/        what it must load as

The manifest names its data folder, so replacing that one file switches from the old data to the new.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from pytest_ckpt.core.job import Job
from pytest_ckpt.core.phrasing import listed

FORMAT = 1
MANIFEST = "manifest.json"
_LINK = "link to "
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


def entry_folder(root: Path, job: Job, *, real_weights: bool = False) -> Path:
    """A folder that no other test has, even on a disk that ignores letter case."""
    ranks = job.placement.world_size
    variant = [
        job.topology,
        job.dtype,
        f"{ranks}ranks" if job.placement.backend and ranks != 2 else None,
        f"{job.placement.nodes}nodes" if job.placement.nodes > 1 else None,
        "real" if real_weights else None,
        job.caller and _caseless(job.caller),
    ]
    return root / _caseless(job.case) / _caseless(job.route) / "-".join(filter(None, variant))


def find(entry: Path, job: Job) -> Path:
    """`entry`, or else a golden from the first release, whose folders told fewer tests apart."""
    if not (entry / MANIFEST).exists():
        variant = f"{job.topology}-{job.dtype}" if job.dtype else job.topology
        for case in (job.case, *["<lambda>"] * job.case.startswith("lambda-")):
            earlier = entry.parents[2] / slug(case) / slug(job.route) / variant
            with suppress(Missing):
                if not Manifest.read(earlier).exclusive:
                    return earlier
    return entry


def _caseless(name: str) -> str:
    is_distinct = name == name.lower() or slug(name) != name
    return slug(name) if is_distinct else f"{name}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def entries(root: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in root.glob(f"*/*/*/{MANIFEST}"))


@dataclass(frozen=True)
class Manifest:
    """`files` has the SHA-256 of each file in the folder `data`, or where a link points.

    `exclusive` says that the golden lies in a folder of its test's own.
    """

    format: int
    environment: dict[str, str]
    world_size: int
    left_out: list[str]
    data: str
    files: dict[str, str]
    exclusive: bool = False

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
        """A file may have become a link to its content, as Bazel and git-annex make it."""
        files = {name: entry / self.data / name for name in sorted(self.files)}
        return [name for name, file in files.items() if self.files[name] not in (_link(file), _content(file))]


@contextmanager
def locked(entry: Path, *, shared: bool = False) -> Iterator[None]:
    """Keep an update away from another, and from a test that reads the golden."""
    descriptor = os.open(entry, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def store(entry: Path, data: Path, environment: dict[str, str], world_size: int, left_out: list[str]) -> None:
    """Copy `data` in. Killed at any point, this leaves the old golden or the new one."""
    files = _checksums(data)
    name = "data-" + hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    manifest = Manifest(FORMAT, environment, world_size, left_out, name, files, exclusive=True)
    entry.mkdir(parents=True, exist_ok=True)
    with locked(entry):
        staging = Path(tempfile.mkdtemp(prefix="staging-", dir=entry))
        if _checksums(entry / name) != files:
            shutil.copytree(data, staging / name, symlinks=True)
            shutil.rmtree(entry / name, ignore_errors=True)
            os.rename(staging / name, entry / name)
        (staging / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1) + "\n")
        os.replace(staging / MANIFEST, entry / MANIFEST)
        for other in entry.iterdir():
            if other.name != name and _DATA.fullmatch(other.name):
                shutil.rmtree(other)


def fetch(entry: Path, target: Path) -> Manifest:
    """Copy the golden's data out, since a load may write."""
    if not entry.is_dir():
        raise Missing
    with locked(entry, shared=True):
        manifest = Manifest.read(entry)
        if damaged := manifest.damaged_files(entry):
            raise Damaged(f"missing or changed: {listed(damaged)}", *damaged)
        has_links = any(file.startswith(_LINK) for file in manifest.files.values())
        shutil.copytree(entry / manifest.data, target, symlinks=has_links)
    return manifest


def _checksums(folder: Path) -> dict[str, str]:
    sums = {file: _link(file) or _content(file) for file in sorted(folder.rglob("*"))}
    return {file.relative_to(folder).as_posix(): each for file, each in sums.items() if each}


def _link(file: Path) -> str | None:
    return _LINK + os.readlink(file) if file.is_symlink() else None


def _content(file: Path) -> str | None:
    if not file.is_file():
        return None
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
