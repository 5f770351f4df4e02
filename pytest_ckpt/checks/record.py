"""All that a test's processes did and left, as plain data. Scenarios make a record, and checks read it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Self

from pytest_ckpt.checks.errors import HASH_SEED
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import E, Launch, LoaderKeys
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.recording.events import Computed, Converted, Loaded, Reference
from pytest_ckpt.state.matching import Values, is_named_after, match_names
from pytest_ckpt.state.state import Differences, State, assemble, compare
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, digest, lasting_digest
from pytest_ckpt.state.wrappers import clean_name

_OF_A_LIBRARY = re.compile(r"(^|\.)(generation_|peft_)?config\.")

_NOT_OF_THE_LOAD = ("file-invalid", "not-portable")


Check = Callable[["Record"], Iterable[Remark]]


@dataclass(frozen=True)
class Copy:
    """A tensor in a file, which may be a whole one of the model's or a piece."""

    file: str
    key: str
    tensor: LazyTensor

    def equals(self, other: LazyTensor) -> bool:
        try:
            return self.tensor.shape == other.shape and self.tensor.digest == other.digest
        except OSError:  # The load has removed the file.
            return False


@dataclass
class SavedTensors:
    """`copies` go by the model's names. `unmatched` match no name, and so may be any tensor renamed."""

    model: State = field(default_factory=State)
    expected: list[str] = field(default_factory=list)
    """The tensors that a checkpoint has to hold."""
    copies: dict[str, list[Copy]] = field(default_factory=dict)
    unmatched: list[Copy] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The files that may hold tensors which cannot be listed."""
    keys: list[str] = field(default_factory=list)
    """Those of every value in the files, tensor or not."""
    is_empty: bool = True
    is_all_listed: bool = False
    """Whether the files have the model, and nothing beside their `keys`."""

    @classmethod
    def of(cls, folder: Folder, model: State, left_out: Collection[str]) -> Self:
        excused = {*model.transient, *model.unsaved, *left_out}
        opaque = [file for file, contents in folder.contents.items() if contents.is_opaque]
        self = cls(model, [name for name in model.tensors if name not in excused])
        self.unread = [*folder.unknown, *folder.invalid, *opaque]
        self.is_empty = not self.unread and not any(each.tensors for each in folder.contents.values())
        self.keys = [
            clean_name(key) for each in folder.contents.values() for key in (*each.tensors, *each.others)
        ]
        for file, contents in folder.contents.items():
            copies = [Copy(file, key, tensor) for key, tensor in contents.tensors.items()]
            found = self._match(file, contents.tensors)
            for copy in copies:
                name = found.get(copy.key)
                (self.copies.setdefault(name, []) if name else self.unmatched).append(copy)
        holds_module = any(each.holds_module for each in folder.contents.values())
        self.is_all_listed = bool(self.copies) and not self.unread and not holds_module
        return self

    def _match(self, file: str, tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
        """The model's name for each key. A file is taken for one of the model's modules only on evidence."""
        for copy in match_names(file, tensors, Values([self.model])):
            is_equal = (
                Copy(file, "", saved).equals(self.model.tensors[name]) for name, saved in copy.tensors.items()
            )
            if not copy.part or is_named_after(file, copy.part) or any(is_equal):
                return {key: name for name, key in copy.keys.items()}
        return {}

    def every_copy(self) -> list[Copy]:
        return [*self.unmatched, *(copy for copies in self.copies.values() for copy in copies)]

    def lacks_key(self, name: str) -> bool:
        """Whether it is certain that no file has a value at or below this key."""
        return self.is_all_listed and not any(f".{name}." in f".{key}." for key in self.keys)

    def lacks_values(self, lasting: str) -> bool:
        """Whether no unmatched tensor has this `lasting_digest`."""
        tensors = (copy.tensor for copy in self.unmatched if copy.tensor.digest != HOLLOW)
        return self.is_all_listed and all(
            lasting_digest(each.read(), each.dtype) != lasting for each in tensors
        )

    def named(self, name: str) -> list[Copy]:
        """The copies under this name, or else under one that is tied to it."""
        tied = (
            copy
            for partner in sorted(self.model.ties.partners(name))
            for copy in self.copies.get(partner, ())
        )
        return self.copies.get(name) or list(tied)

    def holding(self, name: str, value: LazyTensor) -> Copy | None:
        return next((copy for copy in (*self.named(name), *self.unmatched) if copy.equals(value)), None)

    def not_seen(self) -> list[str]:
        """The tensors that are expected and that no file lists under any of their names."""
        return (
            []
            if self.unread
            else [name for name in self.expected if not self.named(name) and "[" not in name]
        )

    def lacking(self) -> list[str]:
        """`not_seen`, where no key of another spelling could be the tensor."""
        weight_files = {copy.file for copies in self.copies.values() for copy in copies}
        sizes = {self.model.tensors[name].numel for name in self.not_seen()}
        could_be = any(copy.file in weight_files or copy.tensor.numel in sizes for copy in self.unmatched)
        return [] if could_be or not self.copies else self.not_seen()


@dataclass(frozen=True)
class Drift:
    """Since a golden was written. `environment` says how that differs, if it does.

    `library` is set if the model is one of transformers, and that has another version.
    """

    written_with: str = ""
    environment: str = ""
    library: bool = False

    def set_aside(
        self, actual: State, expected: State, files: SavedTensors, converted: Converted, computes_alike: bool
    ) -> tuple[State, State, list[str]]:
        """Both states without the differences that are explained, and notes on those."""
        if not self.written_with:
            return actual, expected, []
        if self.environment:
            computed = actual.transient | expected.transient  # Not stored, and so of a kind with the outputs.
            actual, expected = actual.without(computed), expected.without(computed)
        if self.library:
            actual, expected = _without_moved_settings(actual, expected, converted)
        gone = {name: each for name, each in expected.tensors.items() if name not in actual.tensors}
        new = {name: each for name, each in actual.tensors.items() if name not in expected.tensors}
        names = listed(list(gone))
        if gone and _size(gone) == _size(new) and _is_written_back(converted, expected, files):
            note = (
                f"transformers has renamed or regrouped {names}; it converts them back to the golden's files"
            )
            return actual.without(new), expected.without(gone), [note]
        was, now = (sorted((each.digest, name) for name, each in side.items()) for side in (gone, new))
        if gone and computes_alike and [pair[0] for pair in was] == [pair[0] for pair in now]:
            renames = {old: name for (_, old), (_, name) in zip(was, now, strict=True)}
            note = f"{names} came back under new names, and the model computes the same"
            return actual, expected.renamed(lambda name: renames.get(name, name)), [note]
        return actual, expected, []


def _without_moved_settings(actual: State, expected: State, converted: Converted) -> tuple[State, State]:
    """Versions add, move and drop settings. One that the library still reads has not been dropped."""
    one_sided = actual.settings.keys() ^ expected.settings.keys()
    lost = {
        name
        for name in one_sided - actual.settings.keys()
        if converted.settings.get(name) == expected.settings[name]
    }
    moved = {name for name in one_sided - lost if _OF_A_LIBRARY.search(name)}
    ours, theirs = (
        replace(state, settings={name: value for name, value in state.settings.items() if name not in moved})
        for state in (actual, expected)
    )
    return ours, theirs


def _size(tensors: Mapping[str, LazyTensor]) -> int:
    return sum({tensor.digest: tensor.numel for tensor in tensors.values()}.values())


def _is_written_back(converted: Converted, expected: State, files: SavedTensors) -> bool:
    """Whether the library saves the loaded model with each value under the name that it has in the golden."""
    old = expected.tensors | {copy.key: copy.tensor for copy in files.every_copy()}
    return bool(converted.tensors) and all(
        key in old and old[key].digest == each for key, each in converted.tensors.items()
    )


def set_aside_upcasts(
    actual: State, expected: State, declared: Collection[str]
) -> tuple[State, State, list[str]]:
    """A model may declare modules that it loads in float32. Their values must still be exact."""
    exact = [
        name
        for name, tensor in expected.tensors.items()
        if name in declared and name in actual.tensors
        if digest(tensor.read().float()) == actual.tensors[name].digest
    ]
    return (actual.without(exact), expected.without(exact), exact) if exact else (actual, expected, [])


@dataclass(frozen=True)
class Comparison:
    """One model that a load returned, as one rank has it, beside what had to come back."""

    actual: State
    expected: State
    rank: int = 0
    before_load: Mapping[str, str] = field(default_factory=dict)
    loader: LoaderKeys = field(default_factory=LoaderKeys)
    notes: Sequence[str] = ()
    upcast: Sequence[str] = ()
    is_fresh: bool = True

    def proves(self, name: str, digest: str) -> bool:
        """Whether this value can only have come from the checkpoint, as the model had another before."""
        return self.is_fresh and self.before_load.get(name, digest) != digest

    @cached_property
    def differences(self) -> Differences:
        return compare(self.actual, self.expected)


@dataclass(frozen=True, eq=False)
class RoundTrip:
    """One checkpoint's way from the source through its files to a load, as far as it got."""

    reference: Reference | None = None
    save: Launch | None = None
    folder: Folder | None = None
    load: Launch | None = None
    control: Launch | None = None
    """Builds the source anew and computes its outputs, where those of the loaded model differ."""
    label: str = ""
    """Tells a scenario's trips apart in a message."""
    saved_to: Path | None = None
    earlier: Mapping[str, State] = field(default_factory=dict)
    """What the model was before, each with words for when, by which stale values are recognized."""
    stale: Sequence[str] = ()
    """The files that an earlier save left, and this one did not touch."""
    changes_layout: bool = False
    destroyed: Sequence[str] = ()
    """The files of another variant of the model that this save removed."""
    drift: Drift = field(default_factory=Drift)
    by_rank: Sequence[State] = ()
    """What each rank has to get back, where training has made the ranks differ."""
    moved: "RoundTrip | None" = None
    """The load of the moved folder, if that went worse than this one where the folder was written."""
    needs_hash_seed: bool = False
    """Whether the load went better with the hash seed of the save."""
    step: int | None = None
    """The training step that was saved."""
    files_by_node: Sequence[Sequence[str]] = ()
    """What the save left on each node, if there are several. `folder` has all of it together."""
    is_cured_by_copies: bool = False
    """Whether the test's first failure is gone once every node has every file."""

    @cached_property
    def files(self) -> SavedTensors:
        if self.reference is None or self.folder is None:
            return SavedTensors()
        return SavedTensors.of(self.folder, self.reference.expected, self.reference.left_out)

    @cached_property
    def links_out(self) -> dict[str, str]:
        """The links in the folder that lead out of it, each with its target."""
        if self.folder is None:
            return {}
        root = self.folder.path
        links = (path for path in sorted(root.rglob("*")) if path.is_symlink())
        leaving = (link for link in links if not Path(os.path.realpath(link)).is_relative_to(root.resolve()))
        return {str(link.relative_to(root)): os.readlink(link) for link in leaving}

    @property
    def has_content(self) -> bool:
        return self.folder is not None and bool(self.folder.files or self.links_out)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        if self.reference is None or self.load is None:
            return []
        found, converted = [], next(iter(self.load.events(Converted)), Converted())
        computed = [event.digests() for event in self.load.events(Computed)]
        computes_alike = bool(computed) and all(
            each == self.reference.computed.digests() for each in computed
        )
        for shares in zip(*(rank.of(Loaded) for rank in self.load.ranks), strict=False):
            wholes = assemble([loaded.state for loaded in shares])
            for rank, loaded, actual in zip(self.load.ranks, shares, wholes, strict=True):
                expected = self.by_rank[rank.index] if self.by_rank else self.reference.expected
                actual, expected, notes = self.drift.set_aside(
                    actual, expected, self.files, converted, computes_alike
                )
                actual, expected, upcast = set_aside_upcasts(actual, expected, loaded.upcast)
                loader = rank.last(LoaderKeys) or LoaderKeys()
                found.append(
                    Comparison(
                        actual, expected, rank.index, loaded.before, loader, notes, upcast, loaded.is_fresh
                    )
                )
        return found

    @cached_property
    def lost_extra_states(self) -> tuple[str, ...]:
        """Those that no file has and that did not come back. Each is one fault, with all of its values."""
        if self.reference is None or self.drift.library:
            return ()
        return tuple(
            name
            for name, value in self.reference.expected.extra_states().items()
            if name not in self.reference.left_out and self.files.lacks_key(name)
            if any(comparison.actual.extra_states().get(name) != value for comparison in self.comparisons)
        )

    @property
    def came_back(self) -> bool:
        """Whether nothing shows that the load lacked values, whatever their dtype."""
        codes = {code for comparison in self.comparisons for code in comparison.differences.tensors.values()}
        return not (self.load and self.load.failed) and codes <= {"dtype-changed", "tensor-unexpected"}

    @property
    def holds_no_weights(self) -> bool:
        """A load that restores the model proves that files of any kind are weights."""
        if self.folder is None or self.reference is None:
            return False
        is_all_left_out = bool(self.reference.left_out) and not self.files.expected
        return not self.has_content or is_all_left_out or (self.files.is_empty and not self.came_back)

    def labelled(self, finding: Finding) -> Finding:
        if self.needs_hash_seed and finding.code not in _NOT_OF_THE_LOAD:
            finding = replace(finding, cause=HASH_SEED[0], fix=HASH_SEED[1])
        if self.drift.written_with:
            finding = replace(finding, cause=f"{finding.cause} {self.drift.written_with}".strip())
        return replace(finding, message=f"{self.label}: {finding.message}") if self.label else finding


@dataclass(frozen=True)
class ResumeTrial:
    """An uninterrupted run, and one that resumed from its save at `step`.

    They are compared before the step `until`. If they differ, two uninterrupted `twins` show whether training
    is deterministic at all.
    """

    whole: Launch
    resumed: Launch
    step: int
    until: int | None = None
    twins: tuple[Launch, Launch] | None = None
    extremes: Mapping[str, tuple[Launch, ...]] = field(default_factory=dict)
    """For each variable that differs, the resumed run with a value far above and one far below."""
    has_one_random_state: bool = False
    """Whether the ranks were made to draw alike, since the route gives all of them one rank's state."""


@dataclass(frozen=True, eq=False)
class Restarts:
    """Runs that resumed from one folder. `wholes` has what each rank starts from when the folder is whole."""

    launches: Sequence[Launch]
    wholes: Sequence[Sequence[Mapping[str, object]]]


@dataclass(frozen=True)
class Interruption:
    """A save that was cut short on `rank`, and the load of what it left.

    `damaged` are the old checkpoint's files that it had changed or removed by then, pointers aside.
    `torn` are the settings files that are neither the old nor the new.
    """

    description: str
    rank: int
    load: RoundTrip | Restarts
    damaged: Sequence[str] = ()
    torn: Sequence[str] = ()


@dataclass(frozen=True)
class Golden:
    """A stored golden, and the error by which it could not be read."""

    entry: Path
    error: Exception | None = None


@dataclass(frozen=True)
class Setup:
    """What the case, route and topology declare. `sharding` names the wrapper that should shard."""

    allow_warnings: Sequence[str] = ()
    is_filled: bool = True
    sharding: str | None = None
    route_wraps: bool = False
    built_in_route: str | None = None


@dataclass
class Record:
    """Every one of the `launches` has to end well. The `experiments` are made to fail or to find out more."""

    setup: Setup = field(default_factory=Setup)
    launches: list[Launch] = field(default_factory=list)
    experiments: list[Launch] = field(default_factory=list)
    trips: list[RoundTrip] = field(default_factory=list)
    trainings: list[ResumeTrial] = field(default_factory=list)
    interruptions: list[Interruption] = field(default_factory=list)
    golden: Golden | None = None
    script: ScriptRuns | None = None
    notes: list[str] = field(default_factory=list)

    def events(self, kind: type[E]) -> list[E]:
        return [event for launch in self.launches for event in launch.events(kind)]

    def describe(self) -> Iterator[str]:
        """Every event, a line each."""
        for kind, launches in (("launch", self.launches), ("experiment", self.experiments)):
            for number, launch in enumerate(launches, 1):
                for rank in launch.ranks:
                    yield from (
                        f"{kind} {number}, rank {rank.index}: {event!r:.300}" for event in rank.events
                    )

    def saves(self) -> list[RoundTrip]:
        """One trip for each launch that saved."""
        return list({trip.save: trip for trip in reversed(self.trips) if trip.save}.values())[::-1]


def for_each_trip(check: Callable[[RoundTrip, Setup], Iterable[Remark]]) -> Check:
    """Make a check of a function that judges one trip whose files were read."""

    @wraps(check)
    def checked(record: Record) -> Iterator[Remark]:
        trips = [trip for trip in record.trips if trip.folder and trip.reference]
        if not trips:
            yield NotRun("no save finished")
        for trip in trips:
            for remark in check(trip, record.setup):
                yield trip.labelled(remark) if isinstance(remark, Finding) else remark

    return checked


def for_each_model(check: Callable[[Comparison, RoundTrip, Setup], Iterable[Remark]]) -> Check:
    """Make a check of a function that judges one loaded model on one rank."""

    @wraps(check)
    def checked(trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
        if trip.holds_no_weights or not trip.comparisons:
            yield NotRun("no weights were saved" if trip.holds_no_weights else "the load gave no model")
            return
        for comparison in trip.comparisons:
            for remark in check(comparison, trip, setup):
                yield replace(remark, ranks=[comparison.rank]) if isinstance(remark, Finding) else remark

    return for_each_trip(checked)
