"""Compare two checkpoints bitwise, block by block, whatever their formats and shardings.

Importing transformers or FSDP takes longer than reading gigabytes, so they wait until they are needed.
"""

import filecmp
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, root_cause_first
from pytest_ckpt.formats import Contents, Folder, Invalid
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.formats.training import STEP_NAMES, counts
from pytest_ckpt.inspection import layout, progress
from pytest_ckpt.inspection.discovery import discover
from pytest_ckpt.inspection.pairing import Side, are_equal, describe, is_cast, paired_tensors
from pytest_ckpt.inspection.runs import runs_of
from pytest_ckpt.inspection.weights import READ_BY_A_RESUME, STANDARD, TensorSet, models_by_home, weights_in
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, mismatch

Remarks = Iterator[Finding | Note]

_SETTINGS = re.compile(r"(\w+_)?config\.json")
_TOKENIZER = re.compile(r"(tokenizer|vocab|added_tokens|merges|spiece|chat_template)\.\w+")
_UNORDERED = ("target_modules", "exclude_modules")  # peft writes these sets in any order.


@dataclass(frozen=True)
class Diff:
    """How `b` differs from `a`.

    `tensors` counts those that were compared, `equal` names the files of `a` in which nothing differs, and
    `notes` says what was not compared.
    """

    a: str
    b: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tensors: int = 0
    equal: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """One side of a comparison. A live model has no files."""

    label: str
    folder: Folder
    weights: list[TensorSet]
    live: Any = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """A run's folder stands for its final model, or for its only checkpoint."""
        own, members = discover(path := Path(path).expanduser())
        own = own.with_files_of(member for member in members if not member.is_numbered)
        members = [
            member
            for run in runs_of(members)
            for member in run.members
            if member.files and member.is_numbered
        ]
        for member in (own, *(members if len(members) == 1 else ())):
            folder = member.read()
            if any(each.tensors for each in folder.contents.values()) or folder.invalid:
                return cls(str(path), folder, weights_in(folder))
        if len(members) > 1:
            raise BadInput(f"{path}: it has several checkpoints; name one, such as {members[-1].path}")
        raise BadInput(f"{path}: it holds no tensor in a known format")

    @classmethod
    def of(cls, label: str, tensors: Mapping[str, LazyTensor], live: Any) -> "Checkpoint":
        return cls(label, Folder(Path(), [], {}, {}, []), [TensorSet(label, Contents(dict(tensors)))], live)

    def side(self, weights: TensorSet) -> Side:
        config = str(weights.home / "config.json")
        has_config = config in self.folder.files
        return Side(weights, self.folder.path / config if has_config else None, self.live)


def diff_paths(a: str, b: str) -> Diff:
    try:
        return diff(Checkpoint.at(a), Checkpoint.at(b))
    except OSError as error:
        raise BadInput(f"{error.filename or a}: {error.strerror}") from None


def diff(a: Checkpoint, b: Checkpoint) -> Diff:
    """A damaged checkpoint is equal to nothing."""
    faults = {
        str(each.folder.path / name): why
        for each in (a, b)
        for name, why in layout.faults_of(each.folder).items()
    }
    if faults:
        return Diff(a.label, b.label, layout.invalid_files(faults))
    pairs, remarks, count, equal = _pairs(a, b), list[Finding | Note](), 0, []
    for ours, theirs in pairs:
        tensors, notes = paired_tensors(a.side(ours), b.side(theirs))
        where = f"{ours.name}: " if len(pairs) > 1 else ""
        progress.expect(f"comparing {ours.name}", (old for old, new in tensors.values() if old and new))
        values = _shared_values(ours, theirs)
        found = [*_tensor_findings(tensors, a.label, b.label), *_changed("", *values)]
        remarks += [*notes, *(replace(finding, message=where + finding.message) for finding in found)]
        count += sum(all(pair) for pair in tensors.values())
        if not found and (tensors or values[0]):
            equal.append(ours.name)
    for own, other, code, sets in (
        (a, b, "tensor-missing", pairs),
        (b, a, "tensor-unexpected", [pair[::-1] for pair in pairs]),
    ):
        lacking = _lacking(own, other)
        if lacking:
            message = f"{listed(lacking, 8)}: in {own.label}, but not in {other.label}"
            remarks.append(Finding("part-changed", lacking, message))
        remarks += _unpaired(own, other, sets, code, lacking)
    left = []
    for name in _beside(a, b):
        if (differences := _differences(name, a, b)) is None:
            left.append(name)
        else:
            remarks += differences
            equal += [] if differences else [name]
    if left:
        remarks.append(Note(f"these differ, but in no tensor, setting or step: {listed(left)}"))
    findings = root_cause_first(remark for remark in remarks if isinstance(remark, Finding))
    if not count and not findings:
        raise BadInput(f"{a.label} and {b.label} have no tensors that can be compared")
    said = list(dict.fromkeys(remark.text for remark in remarks if isinstance(remark, Note)))
    return Diff(a.label, b.label, findings, said, count, list(dict.fromkeys(equal)))


def copies_agree(folder: Folder) -> Remarks:
    """Where a folder has its weights both as safetensors and as a pickle, loaders take the former."""
    every = [
        weights
        for weights in weights_in(folder)
        if (name := STANDARD.fullmatch(weights.file.name)) and not name[2]
    ]
    for ours in (each for each in every if each.file.suffix == ".safetensors"):
        for theirs in (
            each
            for each in every
            if each.home == ours.home and _stem(each) == _stem(ours) and each is not ours
        ):
            tensors = paired_tensors(Side(ours), Side(theirs))[0]
            alike = {
                key: (x, y)
                for key, (x, y) in tensors.items()
                if x and y and (x.dtype, x.shape) == (y.dtype, y.shape)
            }
            progress.expect(f"comparing {theirs.name}", (old for old, _ in alike.values()))
            if names := [key for key, pair in alike.items() if not are_equal(*pair)]:
                message = f"{ours.name} and {theirs.name} differ in {listed(names)}"
                cause = "One is left from an earlier save, and loaders prefer the safetensors file."
                yield Finding(
                    "file-invalid", [ours.name, theirs.name], message, cause, "Remove the earlier one."
                )


def _stem(weights: TensorSet) -> str:
    return str(
        weights.file.with_name(re.sub(r"^pytorch_|\.\w+$", "", weights.file.name) or weights.file.name)
    )


def _pairs(a: Checkpoint, b: Checkpoint) -> list[tuple[TensorSet, TensorSet]]:
    """Files of one name go together, and so do the models of one folder, whatever they are called."""
    if len(a.weights) == len(b.weights) == 1:
        return [(a.weights[0], b.weights[0])]
    pairs: list[tuple[TensorSet, TensorSet]] = []
    ours, theirs = models_by_home(a.weights), models_by_home(b.weights)
    candidates = [(x, y) for x in a.weights for y in b.weights if _stem(x) == _stem(y)]
    candidates += [(ours[home], theirs[home]) for home in ours if home in theirs]
    if min(len(ours), len(theirs)) == 1:  # A lone model goes with the other side's outermost.
        candidates.append((ours[min(ours)], theirs[min(theirs)]))
    for x, y in candidates:
        if not any(x is left or y is right for left, right in pairs):
            pairs.append((x, y))
    # How ZeRO splits the optimizer depends on the number of ranks.
    is_split_alike = len(a.folder.contents) == len(b.folder.contents)
    return [
        pair for pair in pairs if is_split_alike or pair[0].is_model or "zero_pp_rank" not in pair[0].name
    ]


def _lacking(own: Checkpoint, other: Checkpoint) -> list[str]:
    """The files that only `own` has, if both are training checkpoints of one library."""
    ours, theirs = ({found.name for found in side.weights if found.is_model} for side in (own, other))
    # One library has several layouts, such as whole and sharded, and those are compared by their tensors.
    is_laid_out_alike = ours <= theirs or theirs <= ours
    if not (is_laid_out_alike and _libraries(own.folder) & _libraries(other.folder)):
        return []
    absent = set(layout.files_only_in(own.folder.files, other.folder.files))
    absent.update(filter(READ_BY_A_RESUME.search, set(own.folder.files) - set(other.folder.files)))
    models = {found.name for found in own.weights if found.is_model or found.is_part}
    return [
        name
        for name in sorted(absent)
        if own.folder.whole_of(name) not in models and not name.endswith(".distcp")
    ]


def _libraries(folder: Folder) -> set[str]:
    """The library that wrote a training checkpoint shows in the files that it resumes from."""
    names = {re.sub(r"_\d+", "", name) for name in folder.files if READ_BY_A_RESUME.search(name)}
    optimizers = {
        found.name for found in weights_in(folder) if found.has_optimizer and found.name != ".metadata"
    }
    return (names | optimizers) - {"training_args.bin"} if len(folder.files) > 1 else set()


def _unpaired(
    own: Checkpoint,
    other: Checkpoint,
    pairs: list[tuple[TensorSet, TensorSet]],
    code: str,
    reported: list[str],
) -> Remarks:
    """A model that only one side has is a difference. A second copy, or the state of training, is noted."""
    compared = {ours.name: ours for ours, _ in pairs}
    homes = {each.home for each in compared.values() if each.is_model}
    is_same_layout = any(ours.name == theirs.name for ours, theirs in pairs) and len(other.folder.files) > 1
    left = []
    for weights in own.weights:
        if weights.name in compared or weights.name in reported or not weights.contents.tensors:
            continue
        is_copy = (
            STANDARD.fullmatch(weights.file.name)
            or weights.home != weights.file.parent
            or "fsdp" in weights.name
        )
        is_extra = weights.is_model and (weights.home not in homes or (is_same_layout and not is_copy))
        if is_extra and not any(_repeats(own.side(weights), own.side(each)) for each in compared.values()):
            yield Finding(code, [weights.name], f"{weights.name} is in {own.label}, but not in {other.label}")
        else:
            left.append(weights.name)
    if left:
        yield Note(f"not compared, as only {own.label} has it: {listed(left)}")
    if opaque := [each.name for each in own.weights if each.contents.is_opaque]:
        yield Note(f"not compared: data that needs the writer's classes, in {listed(opaque)} of {own.label}")


def _repeats(extra: Side, compared: Side) -> bool:
    """Whether weights are the compared ones again, as in the state that Accelerate saves beside an export."""
    if extra.config and compared.config and extra.config != compared.config:  # Two parts of a pipeline.
        return False
    pairs = paired_tensors(extra, compared)[0].values()
    return all(old and new and not _code(old, new) and are_equal(old, new) for old, new in pairs)


def _tensor_findings(
    tensors: Mapping[str, tuple[LazyTensor | None, LazyTensor | None]], a: str, b: str
) -> Iterator[Finding]:
    """The first tensor whose bits differ is read to its end, and any other only to its first difference."""
    groups: dict[str, list[str]] = {}
    difference = None
    try:
        for name, (old, new) in tensors.items():
            code = _code(old, new)
            if old and new and not code:
                is_equal = are_equal(old, new) if difference else not (difference := describe(name, new, old))
                code = None if is_equal else "bits-changed"
            if code:
                groups.setdefault(code, []).append(name)
        for code, names in groups.items():
            (old, new), rest, maps = tensors[names[0]], more(len(names) - 1), []
            if code == "dtype-changed":
                rest += f"\n{_cast([tensors[name] for name in names], a, b, is_all=len(groups) == 1)}"
            if old is None or new is None:
                what = f" is in {b if old is None else a}, but not in {a if old is None else b}"
            elif code == "tensor-missing":
                what = " has no values: it was saved from the meta device"
            elif difference and code == "bits-changed":
                what, maps = f": {difference}", [difference.map] if difference.map.rows else []
            else:
                what = (
                    f": {old.shape} became {new.shape}"
                    if code == "shape-changed"
                    else f": {old.dtype} became {new.dtype}"
                )
            yield Finding(code, names, names[0] + what + rest, maps=maps)
    except Invalid as error:
        yield Finding("file-invalid", [name], f"{name} cannot be read, as its file {error}")


def _cast(pairs: list[tuple[Any, Any]], a: str, b: str, *, is_all: bool) -> str:
    """Whether the tensors whose dtypes differ are the same otherwise."""
    ways = [(a, b, pairs), (b, a, [pair[::-1] for pair in pairs])]
    for source, result, tensors in ways:
        if all(is_cast(*pair) for pair in tensors):
            dtypes = " and ".join(sorted({tensor.dtype for _, tensor in tensors}))
            scope = "" if is_all else "in these tensors, "
            return f"{scope}{result} is exactly {source} after a cast to {dtypes}"
    return "a cast does not explain it: the values differ too"


def _code(old: LazyTensor | None, new: LazyTensor | None) -> str | None:
    """Unlike a source model, the first of two checkpoints may itself lack a tensor's values."""
    return "tensor-missing" if old and old.known_digest == HOLLOW else mismatch(new, old)


def _shared_values(ours: TensorSet, theirs: TensorSet) -> list[dict[str, Any]]:
    """The steps, learning rates and extra state that both files have, as each has them."""
    keys = [
        key for key in ours.contents.values if key in ours.contents.others and key in theirs.contents.values
    ]
    keys = [key for key in keys if not (ours.is_zero and key.startswith(("ds_", "dp_")))]
    return [{key: found.contents.values[key] for key in keys} for found in (ours, theirs)]


def _beside(a: Checkpoint, b: Checkpoint) -> Iterator[str]:
    """The files that both have, other than those with tensors."""
    for name in sorted(set(a.folder.files) & set(b.folder.files)):
        is_weights = name in a.folder.contents and not _TOKENIZER.fullmatch(PurePath(name).name)
        if not (is_weights or name.endswith(".distcp") or ".index." in name):
            yield name


def _differences(name: str, a: Checkpoint, b: Checkpoint) -> list[Finding] | None:
    """A config counts by its settings, a tokenizer by its content, and another file by the step it records.

    None says that the bytes differ in something else, such as a time or a path.
    """
    file, paths = PurePath(name), [side.folder.path / name for side in (a, b)]
    if filecmp.cmp(paths[0], paths[1], shallow=False):
        return []
    if _SETTINGS.fullmatch(file.name):
        return list(_changed(str(file.with_suffix("")), *map(load_json, paths)))
    if _TOKENIZER.fullmatch(file.name) or file.name == "modules.json":
        if file.suffix == ".json" and load_json(paths[0]) == load_json(paths[1]):
            return []
        return [Finding("part-changed", [name], f"{name} has other content in {b.label} than in {a.label}")]
    steps = [
        {count.name: count.value for count in counts(replace(side.folder, files=[name]), STEP_NAMES)}
        for side in (a, b)
    ]
    return list(_changed(name, *steps)) or None


def _changed(holder: str, old: Any, new: Any) -> Iterator[Finding]:
    if repr(old) == repr(new):
        return
    from pytest_ckpt.state.settings import differing_settings, settings_in

    old, new = (
        {
            path.lstrip("."): sorted(value, key=str)
            if path.endswith(_UNORDERED) and isinstance(value, list)
            else value
            for path, value in settings_in(holder, each)
        }
        for each in (old, new)
    )
    if names := differing_settings(new, old):
        lines = [
            f"{name}: {repr(old.get(name))[:100]} became {repr(new.get(name))[:100]}" for name in names[:6]
        ]
        lines[0] += more(len(names) - 1)
        yield Finding("config-changed", names, "\n".join(lines))
