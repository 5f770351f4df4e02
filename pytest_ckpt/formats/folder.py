"""The table of formats, and a folder read through it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.formats import dcp, safetensors, text, torch_save, zero
from pytest_ckpt.formats.readers import Contents, Damage, Format, Invalid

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
    """Files by relative name.

    `invalid` has reasons that read on after a name, and `damage` the kind of each. `unknown` may hold
    weights. `shards` has the file that each shard of an index is a part of, such as `model.safetensors`.
    """

    path: Path
    files: list[str]
    contents: dict[str, Contents]
    invalid: dict[str, str]
    unknown: list[str]
    damage: dict[str, Damage] = field(default_factory=dict)
    shards: dict[str, str] = field(default_factory=dict)

    def whole_of(self, name: str) -> str:
        """The file that a shard is a part of, or else the name itself."""
        if name in self.shards:
            return self.shards[name]
        shard = SHARD.fullmatch(name)
        return shard.expand(r"\1\2.\3") if shard else name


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
            elif name.endswith((*_TEXT, ".distcp", ".tensor.swp")):
                continue
            elif (contents := read_file(path / name)) is not None:
                folder.contents[name] = contents
            elif (path / name).stat().st_size:
                folder.unknown.append(name)
        except Invalid as error:
            _reject(folder, name, error)
        except FileNotFoundError:
            _reject(folder, name, Invalid("is a link to a file that does not exist", Damage.DANGLING))
    for index in filter(None, map(INDEX.fullmatch, files)):
        for name, fault in _read_index(folder, index):
            _reject(folder, name, fault)
    return folder


def _reject(folder: Folder, name: str, error: Invalid) -> None:
    folder.invalid.setdefault(name, str(error))
    folder.damage.setdefault(name, error.damage)


def shards_in(index: Path) -> dict[str, str]:
    """The shard of each tensor, as an index lists it. Raises `Invalid`."""
    try:
        return {key: str(Path(shard)) for key, shard in text.load_json(index)["weight_map"].items()}
    except (Invalid, OSError, KeyError, TypeError, AttributeError) as error:
        raise Invalid(f"is not a shard index: {error!r}") from None


def _read_index(folder: Folder, index: re.Match[str]) -> Iterator[tuple[str, Invalid]]:
    """Note which files are its shards, and yield what is at odds with it."""
    name, whole = index[0], index.expand(r"\1\3\4.\2")
    try:
        shards = {key: str(Path(name).parent / shard) for key, shard in shards_in(folder.path / name).items()}
    except Invalid as error:
        yield name, error
        return
    indexed = set(shards.values())
    folder.shards.update(dict.fromkeys(indexed, whole))
    held = [key for shard in indexed & folder.contents.keys() for key in folder.contents[shard].tensors]
    if gone := sorted(Path(shard).name for shard in indexed if not (folder.path / shard).is_file()):
        damage = Damage.STALE if whole in folder.files else Damage.LOST
        yield (
            name,
            Invalid(f"is stale or incomplete: it lists {listed(gone)}, missing from the folder", damage),
        )
    elif absent := [key for key, shard in shards.items() if not _may_hold(folder.contents.get(shard), key)]:
        yield name, Invalid(f"places {listed(absent)} in a shard without it", Damage.STALE)
    elif unlisted := sorted(
        key for key in held if key not in shards and key.rpartition(".")[0] not in shards
    ):
        yield name, Invalid(f"does not list {listed(unlisted)}, though a shard holds it", Damage.STALE)
    if whole in folder.files and whole not in indexed and not gone:
        reason = f"lies beside {Path(name).name}: one is stale, and loaders prefer this one"
        yield whole, Invalid(reason, Damage.STALE)
    for shard in filter(SHARD.fullmatch, folder.files):
        if shard not in indexed and folder.whole_of(shard) == whole:
            yield shard, Invalid("is a stale shard: the index does not list it", Damage.STALE)


def _may_hold(shard: Contents | None, key: str) -> bool:
    if shard is None or shard.is_opaque or key in shard.tensors:
        return True
    return any(f"{each}.".startswith(f"{key}.") for each in (*shard.tensors, *shard.others))
