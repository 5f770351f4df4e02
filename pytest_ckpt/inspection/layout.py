"""Files that are damaged, and files that the rest of a checkpoint shows to be missing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Folder, Invalid, torch_save
from pytest_ckpt.formats.folder import INDEX, SHARD
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.inspection.weights import STANDARD, weights_in

Faults = Iterator[tuple[str, str]]

_DAMAGED = (
    "A write or a copy did not finish, or files were changed or removed since.",
    "Copy the checkpoint again from where it was written, or go back to an earlier one.",
)
_PICKLES = re.compile(
    r".*\.(pt|pth|ckpt|pkl|tar)|(optimizer|scheduler|sampler|training_args|.*_model).*\.bin"
)
_TEMPORARY = re.compile(r"^\.|~$|tmp|temp(?![a-z])|\.part$|partial|unfinished|incomplete", re.I)
_WRITTEN_BY_TORCH = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model|adapter_model|diffusion_pytorch_model)"
    r".*\.(pt|pth|bin)|.*_states\.pt|random_states_\d+\.pkl"
)
_RANK_FILE = re.compile(r"(.*(?:rng_state_|random_states_|rank[-_]?))(\d+)((?:-of-(\d+))?(?:\.\w+))")
_MOST_RANKS = 1 << 17


def invalid_files(faults: dict[str, str]) -> list[Finding]:
    lines = [f"{name} {reason}" for name, reason in faults.items()]
    message = "\n".join(lines[:8]) + more(len(lines) - 8)
    return [Finding("file-invalid", list(faults), message, *_DAMAGED)] if faults else []


def faults_of(folder: Folder) -> dict[str, str]:
    """The files that cannot be read as they should, each with a reason that reads on after its name."""
    return folder.invalid | dict(_unreadable(folder))


def files_are_whole(folder: Folder) -> Iterator[Finding | Note]:
    faults = faults_of(folder)
    for rule in (_lost_index, _lost_ranks, _trainer, _accelerate, _pipeline, _latest):
        for name, reason in rule(folder):
            faults.setdefault(name, reason)
    yield from invalid_files(faults)
    opaque = [name for name, contents in folder.contents.items() if contents.is_opaque]
    if unknown := [name for name in folder.unknown if name not in faults and not _is_incidental(name)]:
        yield Note(f"not checked, as the format is not known: {listed(unknown)}")
    if opaque:
        yield Note(f"not checked: data that needs the writer's classes, in {listed(opaque)}")


def lost_since(earlier: Folder, folder: Folder, name: str) -> list[Finding]:
    """A run writes the same files each time, though their number may change."""

    def patterns(files: list[str]) -> dict[str, str]:
        kept = (each for each in files if not _is_incidental(each) and not INDEX.fullmatch(each))
        return {re.sub(r"[-_]?\d+(-of-\d+)?", "", each): each for each in kept}

    if not folder.files:
        return [Finding("nothing-written", [], f"the folder is empty, though {name} is whole", *_DAMAGED)]
    now = patterns(folder.files)
    lost = (file for pattern, file in patterns(earlier.files).items() if pattern not in now)
    return invalid_files(dict.fromkeys(lost, f"is missing, though {name} has it"))


def _is_incidental(name: str) -> bool:
    return bool(re.search(r"(^|/)(\.git\w*|\.DS_Store|LICENSE|latest|events\.out\..*)$|\.(md|log|py)$", name))


def _unreadable(folder: Folder) -> Faults:
    """What no format claims, or claims for a reason that would mislead."""
    for name in (name for name in folder.files if name not in folder.contents):
        file = folder.path / name
        if not file.exists():
            yield name, "is a link to a file that does not exist"
            continue
        with open(file, "rb") as opened:
            head = opened.read(512)
        if head.startswith(b"version https://git-lfs") and (
            name in folder.invalid or _PICKLES.fullmatch(file.name)
        ):
            yield name, "is a Git LFS pointer: the file itself was never pulled"
        elif not head and _PICKLES.fullmatch(file.name):
            yield name, "is empty"
        elif _WRITTEN_BY_TORCH.fullmatch(file.name) and not head.startswith((b"PK", b"\x80")):
            yield name, "is not a torch file"
        elif name in folder.unknown and torch_save.begins(head) and not _TEMPORARY.search(file.name):
            yield name, "is not a whole torch file"


def _lost_index(folder: Folder) -> Faults:
    indexed = {index.expand(r"\1\3\4.\2") for index in map(INDEX.fullmatch, folder.files) if index}
    for name in folder.files:
        file, shard = PurePath(name), SHARD.fullmatch(name)
        whole = PurePath(shard.expand(r"\1\2.\3")) if shard else None
        if whole and str(whole) not in indexed and STANDARD.fullmatch(whole.name) and len(folder.files) > 1:
            yield (
                name,
                "is a stale shard" if str(whole) in folder.files else "is a shard whose index is missing",
            )
        elif file.suffix == ".distcp" and not any((folder.path / file.parent).glob("*.metadata")):
            yield (
                str(file.with_name(".metadata")),
                "is missing: it is written last, when every rank has saved",
            )


def _lost_ranks(folder: Folder) -> Faults:
    """Each rank writes a numbered file. Their count is in the name, or in Trainer's arguments."""
    ranks: dict[tuple[str, str, int], set[int]] = defaultdict(set)
    for match in filter(None, map(_RANK_FILE.fullmatch, folder.files)):
        ranks[match[1], match[3], len(match[2]) if match[2][0] == "0" else 1].add(int(match[2]))
    for (before, after, digits), found in ranks.items() if len(folder.files) > 1 else ():
        found = found.union(*(each for key, each in ranks.items() if key[:2] == (before, after)))
        arguments = _arguments(folder, PurePath(before).parent)
        count = max(found) + 1
        if total := re.match(r"-of-(\d+)", after):
            count = int(total[1])
        elif before.endswith("rng_state_"):
            count = max(count, 2, int(arguments.get("distributed_state.num_processes") or 0))
        elif "random_states_" not in before and 0 not in found:
            continue  # The number may be anything, such as an adapter's rank.
        for rank in () if arguments.get("save_on_each_node") else range(min(count, _MOST_RANKS)):
            if rank not in found and len(found) < count:
                yield f"{before}{rank:0{digits}}{after}", f"is missing: rank {rank} of {count} left no file"


def _arguments(folder: Folder, home: PurePath) -> dict[str, Any]:
    contents = folder.contents.get(str(home / "training_args.bin"))
    return contents.values if contents else {}


def _trainer(folder: Folder) -> Faults:
    """`save_model` writes the arguments too, but only a checkpoint has a step in its name or more state."""
    names = {name.partition("/")[0].partition(".")[0].rstrip("_0123456789") for name in folder.files}
    state = names & {"optimizer", "scheduler", "rng_state", "global_step"}
    is_checkpoint = state or re.search(r"checkpoint-\d+$", folder.path.absolute().name)
    if not is_checkpoint or not names & {"training_args", "trainer_state"}:
        return
    if "trainer_state" not in names:
        yield "trainer_state.json", "is missing: Trainer writes it last, so the save did not finish"
    if _arguments(folder, PurePath()).get("save_only_model") or not (state or "training_args" in names):
        return
    has_optimizer = "global_step" in names or any("optimizer" in name for name in names)
    due = {"optimizer.pt": has_optimizer, "rng_state.pth": "rng_state" in names}
    due["scheduler.pt"] = bool(names & {"scheduler", "global_step"})
    yield from (
        (name, "is missing, so training cannot resume exactly") for name, has in due.items() if not has
    )


def _accelerate(folder: Folder) -> Faults:
    has_state = {"optimizer.bin", "optimizer_0/.metadata"} & set(folder.files)
    if has_state and not any(
        re.match("random_states_|rng_state|train(er|ing)_", name) for name in folder.files
    ):
        yield "random_states_0.pkl", "is missing: Accelerate writes it after the optimizer"


def _pipeline(folder: Folder) -> Faults:
    if "model_index.json" in folder.files and "model_index.json" not in folder.invalid:
        for part, kind in load_json(folder.path / "model_index.json").items():
            is_part = isinstance(kind, list) and len(kind) == 2 and all(kind) and part[0] != "_"
            if is_part and not any(name.startswith(f"{part}/") for name in folder.files):
                yield f"{part}/", "is missing, though model_index.json lists it"


def _latest(folder: Folder) -> Faults:
    """DeepSpeed's pointer to its newest checkpoint."""
    for name in folder.files:
        if (file := folder.path / name).name == "latest" and file.is_file():
            tag = file.read_text(errors="replace").strip()[:100]
            if not tag or not os.path.exists(file.parent / tag):
                yield name, f"names {tag!r}, which is missing"


def weights_are_there(folder: Folder) -> Iterator[Finding]:
    """A config promises a model in the same folder. Accelerate's hooks may write it into one below."""
    homes = {each.home for each in weights_in(folder) if each.is_model or each.contents.is_opaque}
    unread = [name for name in (*folder.invalid, *folder.unknown) if not _is_incidental(name)]
    for file in map(PurePath, folder.files):
        excused = (name for name in unread if file.parent in PurePath(name).parents)
        is_below = file.name == "random_states_0.pkl" and any(file.parent in each.parents for each in homes)
        if file.parent not in homes and _promises_weights(folder, file) and not (is_below or any(excused)):
            yield Finding("nothing-written", [str(file)], f"there are no weights beside {file}", *_DAMAGED)
            homes.add(file.parent)


def _promises_weights(folder: Folder, file: PurePath) -> bool:
    if file.name != "config.json":
        return file.name in ("adapter_config.json", "random_states_0.pkl") or (
            file.name == "scheduler.pt" and str(file.with_name("trainer_state.json")) in folder.files
        )
    try:
        config = load_json(folder.path / file)
    except (Invalid, OSError):
        return False
    return isinstance(config, dict) and bool({"model_type", "_class_name"} & config.keys())
