"""Files that are damaged, and files that the rest of a checkpoint shows to be missing."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Caution, Finding, Remark
from pytest_ckpt.formats import Damage, Folder, Invalid, torch_save
from pytest_ckpt.formats.folder import INDEX, SHARD
from pytest_ckpt.formats.text import describes_a_model, load_json
from pytest_ckpt.formats.training import STEP_NAMES, counts
from pytest_ckpt.inspection.weights import RANK_FILE, READ_BY_A_RESUME, STANDARD, TensorSet, weights_in

Faults = Iterator[tuple[str, Invalid]]

_COPY_AGAIN = "Copy the file again from where it was written, or go back to an earlier checkpoint."
_ADVICE = {
    Damage.NOT_PULLED: (
        "The repository was cloned without Git LFS.",
        "Run `git lfs install --local && git lfs pull` in it.",
    ),
    Damage.DANGLING: (
        "The links were copied without their files, as happens to a folder of the Hub's cache.",
        "Copy the folder again with `cp -rL`.",
    ),
    Damage.CUT: ("A write or a copy did not finish.", _COPY_AGAIN),
    Damage.ALTERED: ("The file has its full size but not its bytes, as after a power loss.", _COPY_AGAIN),
    Damage.LOST: ("The save did not finish, or a copy left files out.", _COPY_AGAIN),
    Damage.STALE: ("A save went into a folder that held an earlier one.", "Remove the earlier save's files."),
}
_PICKLES = re.compile(
    r".*\.(pt|pth|ckpt|pkl|tar)|(optimizer|scheduler|sampler|training_args|.*_model).*\.bin"
)
_TEMPORARY = re.compile(r"^\.|~$|tmp|temp(?![a-z])|\.part$|partial|unfinished|incomplete", re.I)
_WRITTEN_BY_TORCH = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model|adapter_model|diffusion_pytorch_model)"
    r".*\.(pt|pth|bin)|.*_states\.pt|random_states_\d+\.pkl"
)
_TOKENIZER = re.compile(r"(tokenizer|vocab|merges|spiece)\.\w+")
_MODULES_WITH_WEIGHTS = (".Dense", ".LayerNorm", ".CNN", ".LSTM", ".WeightedLayerPooling")
_MOST_RANKS = 1 << 17


def invalid_files(faults: Mapping[str, Invalid | str]) -> list[Finding]:
    """One finding for each kind of damage. A plain reason is that of a lost file."""
    findings = []
    for damage, advice in _ADVICE.items():
        names = [name for name, fault in faults.items() if getattr(fault, "damage", Damage.LOST) is damage]
        if names:
            message = "\n".join(f"{name} {faults[name]}" for name in names[:8]) + more(len(names) - 8)
            findings.append(Finding("file-invalid", names, message, *advice))
    return findings


def _lost(reason: str) -> Invalid:
    return Invalid(reason, Damage.LOST)


def faults_of(folder: Folder) -> dict[str, Invalid]:
    """The files that cannot be read as they should, each with a reason that reads on after its name."""
    known = {
        name: Invalid(reason, folder.damage.get(name, Damage.CUT)) for name, reason in folder.invalid.items()
    }
    return known | dict(_unreadable(folder))


def files_are_whole(folder: Folder) -> Iterator[Remark]:
    faults = faults_of(folder)
    for rule in (_lost_index, _lost_ranks, _trainer, _accelerate, _pipeline, _sentence_transformer):
        for name, fault in rule(folder):
            faults.setdefault(name, fault)
    unknown = [name for name in folder.unknown if name not in faults and not _is_incidental(name)]
    # No loader opens what an atomic save was writing when it was cut short.
    left_over = {
        name: faults.pop(name)
        for name in folder.unknown
        if name in faults and _TEMPORARY.search(PurePath(name).name)
    }
    yield from invalid_files(faults)
    for name, fault in left_over.items():
        yield Caution(
            Finding("file-invalid", [name], f"{name} {fault}", "A save was cut short before its rename.")
        )
    yield from _latest(folder)
    if unknown:
        yield Note(f"not checked, as the format is not known: {listed(unknown)}")
    if opaque := [name for name, contents in folder.contents.items() if contents.is_opaque]:
        yield Note(f"not checked: data that needs the writer's classes, in {listed(opaque)}")


def files_only_in(ours: list[str], theirs: list[str]) -> list[str]:
    """The files that have no like among the others. How many shards or ranks there are does not count."""

    def patterns(files: list[str]) -> dict[str, str]:
        kept = (name for name in files if not _is_incidental(name) and not INDEX.fullmatch(name))
        return {re.sub(r"[-_]?\d+(-of-\d+)?", "", name): name for name in kept}

    others = patterns(theirs)
    return [name for pattern, name in patterns(ours).items() if pattern not in others]


def lost_since(earlier: Folder, absent: list[str], label: str, *, is_empty: bool) -> list[Finding]:
    """A run writes the same files each time. People add results and exports to some, which do not count."""
    if is_empty:
        return [
            Finding(
                "nothing-written", [], f"the folder is empty, though {label} is not", *_ADVICE[Damage.LOST]
            )
        ]
    with_steps = {count.file for count in counts(earlier, STEP_NAMES)}

    def is_needed(file: PurePath) -> bool:
        if describes_a_model(file.name) or _TOKENIZER.fullmatch(file.name):
            return len(file.parts) == 1
        is_export = STANDARD.fullmatch(earlier.whole_of(file.name))
        return str(file) in with_steps or (str(file) in earlier.contents and not is_export)

    needed = (name for name in absent if READ_BY_A_RESUME.search(name) or is_needed(PurePath(name)))
    return invalid_files(dict.fromkeys(needed, _lost(f"is missing, though {label} has it")))


def _is_incidental(name: str) -> bool:
    return bool(
        re.search(
            r"(^|/)(\.git\w*|\.DS_Store|LICENSE|latest(_universal)?|events\.out\..*)$|\.(md|log|py)$", name
        )
    )


def _unreadable(folder: Folder) -> Faults:
    """What no format claims, or claims for a reason that would mislead."""
    for name in folder.files:
        file = folder.path / name
        if name in folder.contents and folder.contents[name].tensors:
            continue
        if not file.exists():
            yield name, Invalid("is a link to a file that does not exist", Damage.DANGLING)
            continue
        with open(file, "rb") as opened:
            head = opened.read(512)
        if head.startswith(b"version https://git-lfs"):
            # Weights for another framework are often left unpulled on purpose.
            if name not in folder.unknown or _PICKLES.fullmatch(file.name):
                yield (
                    name,
                    Invalid("is a Git LFS pointer: the file itself was never pulled", Damage.NOT_PULLED),
                )
        elif name in folder.contents:
            continue
        elif not head and _PICKLES.fullmatch(file.name):
            yield name, Invalid("is empty")
        elif head and not any(head) and (_PICKLES.fullmatch(file.name) or name in folder.invalid):
            yield name, Invalid("begins with zeros, where its header should be", Damage.ALTERED)
        elif _WRITTEN_BY_TORCH.fullmatch(file.name) and not head.startswith((b"PK", b"\x80")):
            yield name, Invalid(folder.invalid.get(name, "is not a torch file"))
        elif name in folder.unknown and torch_save.begins(head):
            yield name, Invalid("is not a whole torch file")


def _lost_index(folder: Folder) -> Faults:
    indexed = {index.expand(r"\1\3\4.\2") for index in map(INDEX.fullmatch, folder.files) if index}
    for name in folder.files:
        file, shard = PurePath(name), SHARD.fullmatch(name)
        whole = PurePath(shard.expand(r"\1\2.\3")) if shard else None
        if whole and str(whole) not in indexed and STANDARD.fullmatch(whole.name) and len(folder.files) > 1:
            is_stale = str(whole) in folder.files
            yield (
                name,
                Invalid("is a stale shard", Damage.STALE)
                if is_stale
                else _lost("is a shard whose index is missing"),
            )
        elif file.suffix == ".distcp" and not any((folder.path / file.parent).glob("*.metadata")):
            yield (
                str(file.with_name(".metadata")),
                _lost("is missing: it is written last, when every rank has saved"),
            )


def _lost_ranks(folder: Folder) -> Faults:
    """Each rank writes a numbered file. Their count is in the name, or in Trainer's arguments."""
    ranks: dict[tuple[str, str, int], set[int]] = defaultdict(set)
    for match in filter(None, map(RANK_FILE.fullmatch, folder.files)):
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
                yield (
                    f"{before}{rank:0{digits}}{after}",
                    _lost(f"is missing: rank {rank} of {count} left no file"),
                )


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
        yield "trainer_state.json", _lost("is missing: Trainer writes it last, so the save did not finish")
    if _arguments(folder, PurePath()).get("save_only_model") or not (state or "training_args" in names):
        return
    has_optimizer = "global_step" in names or any("optimizer" in name for name in names)
    expected = {"optimizer.pt": has_optimizer, "rng_state.pth": "rng_state" in names}
    expected["scheduler.pt"] = bool(names & {"scheduler", "global_step"})
    yield from (
        (name, _lost("is missing, so training cannot resume exactly"))
        for name, has in expected.items()
        if not has
    )


def _accelerate(folder: Folder) -> Faults:
    has_state = {"optimizer.bin", "optimizer_0/.metadata"} & set(folder.files)
    if has_state and not any(
        re.match("random_states_|rng_state|train(er|ing)_", name) for name in folder.files
    ):
        yield "random_states_0.pkl", _lost("is missing: Accelerate writes it after the optimizer")
    drivers = {"scheduler.bin", "scaler.pt"} & set(folder.files)
    has_optimizer = any(name.startswith("optimizer") or name.endswith("_states.pt") for name in folder.files)
    if drivers and "random_states_0.pkl" in folder.files and not has_optimizer:
        yield "optimizer.bin", _lost(f"is missing, though {min(drivers)} is there")


def _pipeline(folder: Folder) -> Faults:
    if "model_index.json" in folder.files and "model_index.json" not in folder.invalid:
        for part, kind in load_json(folder.path / "model_index.json").items():
            is_part = isinstance(kind, list) and len(kind) == 2 and all(kind) and part[0] != "_"
            if is_part and not any(name.startswith(f"{part}/") for name in folder.files):
                yield f"{part}/", _lost("is missing, though model_index.json lists it")


def _sentence_transformer(folder: Folder) -> Faults:
    """Without its list of modules, the library silently pools by the mean, and does not normalize."""
    if "modules.json" not in folder.files:
        if {"config_sentence_transformers.json", "config.json"} <= set(folder.files):
            yield "modules.json", _lost("is missing, though config_sentence_transformers.json is there")
        return
    modules = [] if "modules.json" in folder.invalid else _loaded(folder, "modules.json")
    for module in (
        (module for module in modules if isinstance(module, dict)) if isinstance(modules, list) else ()
    ):
        path, kind = module.get("path"), str(module.get("type"))
        # A user's own module may have no files, as Normalize has none.
        if not path or not kind.startswith("sentence_transformers.") or kind.endswith(".Normalize"):
            continue
        inside = [name for name in folder.files if name.startswith(f"{path}/")]
        if not any(name.endswith(".json") for name in inside):
            yield (
                f"{path}/config.json" if inside else f"{path}/",
                _lost("is missing, though modules.json lists it"),
            )
        elif kind.endswith(_MODULES_WITH_WEIGHTS) and all(name.endswith(".json") for name in inside):
            yield f"{path}/model.safetensors", _lost("is missing, though modules.json lists its module")


def _loaded(folder: Folder, name: str | PurePath) -> Any:
    try:
        return load_json(folder.path / name)
    except (Invalid, OSError):
        return None


def latest_tag(folder: Path) -> str | None:
    """What DeepSpeed's pointer to its newest checkpoint says, if the folder has one."""
    pointer = folder / "latest"
    return pointer.read_text(errors="replace").strip()[:100] if pointer.is_file() else None


def _latest(folder: Folder) -> Iterator[Finding]:
    """Accelerate names the tag itself, and needs no pointer."""
    markers = (file for file in map(PurePath, folder.files) if file.name in ("latest", "zero_to_fp32.py"))
    for home in dict.fromkeys(file.parent for file in markers):
        if (tag := latest_tag(folder.path / home)) and os.path.exists(folder.path / home / tag):
            continue
        saves = {file.parent.name for file in (folder.path / home).glob("*/*_model_states.pt")}
        if tag is not None:
            fault = f"names {tag!r}, which is missing"
        elif saves and str(home / "random_states_0.pkl") not in folder.files:
            fault = "is missing, so load_checkpoint without a tag loads nothing"
        else:
            continue
        newest = max(saves, key=lambda name: (len(name), name), default="")
        fix = newest and f"Run `printf %s {shlex.quote(newest)} > {shlex.quote(str(home / 'latest'))}` there."
        cause = "DeepSpeed writes it last, beside the folders of its checkpoints."
        yield Finding("file-invalid", [str(home / "latest")], f"{home / 'latest'} {fault}", cause, fix)


def consolidation(found: TensorSet) -> str:
    """The library's own command that makes plain weights of sharded ones, to be run in their `home`."""
    inner = shlex.quote(str(found.file.parent.relative_to(found.home)))
    if found.is_zero and not found.contents.parts:
        if inner == ".":
            return "python ../zero_to_fp32.py . ../merged --tag ."
        return f"python zero_to_fp32.py . merged --tag {inner}"
    if found.file.name == ".metadata" and found.is_model:
        return f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {inner} merged.pt"
    return ""


def ways_to_consolidate(folder: Folder) -> Iterator[Note]:
    sets = weights_in(folder)
    plain = {found.home for found in sets if STANDARD.fullmatch(found.file.name)}
    for found in sets:
        if found.home not in plain and (command := consolidation(found)):
            where = f"in {found.home}" if found.home.parts else "in the checkpoint's folder"
            yield Note(f"the weights are sharded; to get them whole, run {where}: {command}")


def weights_are_there(folder: Folder) -> Iterator[Finding]:
    """A config promises a model in the same folder. Accelerate's hooks may write it into one below."""
    homes = {weights.home for weights in weights_in(folder) if weights.is_model or weights.contents.is_opaque}
    unread = [name for name in (*folder.invalid, *folder.unknown) if not _is_incidental(name)]
    for file in map(PurePath, folder.files):
        excused = (name for name in unread if file.parent in PurePath(name).parents)
        is_below = file.name == "random_states_0.pkl" and any(file.parent in home.parents for home in homes)
        if file.parent not in homes and _promises_weights(folder, file) and not (is_below or any(excused)):
            yield Finding(
                "nothing-written", [str(file)], f"there are no weights beside {file}", *_ADVICE[Damage.LOST]
            )
            homes.add(file.parent)


def _promises_weights(folder: Folder, file: PurePath) -> bool:
    if file.name != "config.json":
        return file.name in ("adapter_config.json", "random_states_0.pkl") or (
            file.name == "scheduler.pt" and str(file.with_name("trainer_state.json")) in folder.files
        )
    config = _loaded(folder, file)
    return isinstance(config, dict) and bool({"model_type", "_class_name"} & config.keys())
