"""The table of formats, and a folder read through it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.formats import dcp, safetensors, text, torch_save, zero
from pytest_ckpt.formats.contents import Contents, Format, Invalid

FORMATS: tuple[Format, ...] = (
    safetensors.read,
    dcp.read,
    zero.read,
    text.read_sentencepiece,
    torch_save.read,
)

_TEXT = (".jsonl", ".txt", ".md", ".yaml", ".yml", ".toml", ".csv", ".jinja", ".log", ".py")
# A variant, such as `.non-ema`, stands before or after a shard's number, and before or after `.index`.
SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(.*)\.(safetensors|bin)")
INDEX = re.compile(r"(.+)\.(safetensors|bin)(\..+|)\.index(\..+|)\.json")


@dataclass(frozen=True)
class Folder:
    """Files by relative name. `invalid` has reasons that read on after a name. `unknown` may hold weights."""

    path: Path
    files: list[str]
    contents: dict[str, Contents]
    invalid: dict[str, str]
    unknown: list[str]


def is_text(name: str) -> bool:
    """Whether a file holds settings or a log, by its name."""
    return name.endswith(_TEXT)


def read_file(file: Path) -> Contents | None:
    """What the file holds, or None if no format claims it. Raises `Invalid`."""
    return next((contents for read in FORMATS if (contents := read(file)) is not None), None)


def read_folder(path: Path, names: Iterable[str] | None = None) -> Folder:
    """List every file below the path, or those named, and check each shard index against the shards."""
    if names is None:
        names = (str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
    files = sorted(names)
    folder = Folder(path, files, {}, {}, [])
    for name in files:
        try:
            if name.endswith(".json"):
                text.check_json(path / name)
            elif name.endswith((*_TEXT, ".distcp")):
                continue
            elif (contents := read_file(path / name)) is not None:
                folder.contents[name] = contents
            elif (path / name).stat().st_size:
                folder.unknown.append(name)
        except Invalid as error:
            folder.invalid[name] = str(error)
        except FileNotFoundError:
            folder.invalid[name] = "is a link to a file that does not exist"
    for index in filter(None, map(INDEX.fullmatch, files)):
        for name, reason in _index_faults(folder, index):
            folder.invalid.setdefault(name, reason)
    return folder


def _index_faults(folder: Folder, index: re.Match[str]) -> Iterator[tuple[str, str]]:
    name, whole = index[0], index.expand(r"\1\3\4.\2")
    try:
        weight_map = text.load_json(folder.path / name)["weight_map"]
        shards = {key: str(Path(name).parent / shard) for key, shard in weight_map.items()}
    except (Invalid, KeyError, TypeError, AttributeError) as error:
        yield name, f"is not a shard index: {error!r}"
        return
    indexed = set(shards.values())
    held = {shard: folder.contents[shard].tensors for shard in indexed & folder.contents.keys()}
    if gone := sorted(Path(shard).name for shard in indexed if not (folder.path / shard).is_file()):
        yield name, f"is stale or incomplete: it lists {listed(gone)}, missing from the folder"
    elif absent := [key for key, shard in shards.items() if not _may_hold(folder.contents.get(shard), key)]:
        yield name, f"places {listed(absent)} in a shard without it"
    elif unlisted := sorted(
        key
        for keys in held.values()
        for key in keys
        if key not in shards and key.rpartition(".")[0] not in shards
    ):
        yield name, f"does not list {listed(unlisted)}, though a shard holds it"
    if whole in folder.files and whole not in indexed and not gone:
        yield whole, f"lies beside {Path(name).name}: one is stale, and loaders prefer this one"
    for shard in filter(None, map(SHARD.fullmatch, folder.files)):
        if shard[0] not in indexed and shard.expand(r"\1\2.\3") == whole:
            yield shard[0], "is a stale shard: the index does not list it"


def _may_hold(shard: Contents | None, key: str) -> bool:
    if shard is None or shard.is_opaque or key in shard.tensors:
        return True
    return any(f"{each}.".startswith(f"{key}.") for each in (*shard.tensors, *shard.others))
