"""Judge the files on their own, whatever the load makes of them, and name those that no check has read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.record import RoundTrip, Setup, for_each_trip
from pytest_ckpt.checks.tensors import may_be_missing
from pytest_ckpt.core.events import FileOperation, LoaderKeys, Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, Remark
from pytest_ckpt.state.tensors import LazyTensor

_BROKEN = (
    "The write did not finish, several writers met, or an earlier save left files behind.",
    "Save into a new folder from one rank, close every file, and then rename the folder into place.",
)
_SHARDED_EXPORT = (
    "Under SHARDED_STATE_DICT, Trainer.save_model writes nothing.",
    "Before save_model, call trainer.accelerator.state.fsdp_plugin.set_state_dict_type('FULL_STATE_DICT').",
)
# The files whose content is compared, if the model has a setting or an aspect of a part that matches.
_COMPARED = {
    r"(^|\.)config\.": r"config\.json",
    r"(^|\.)generation_config\.|(^|\.)config\.model_type": r"generation_config\.json",
    r"(^|\.)peft_config\.": r"adapter_config\.json",
    r"(^|\.)vocabulary$": (
        r".*token.*\.(json|model)|.*vocab.*|merges\.txt|normalizer\.json|.*\.(spm|jinja)|s.*piece.*\.model"
    ),
    r"(^|\.)(output|chat_template)$": r".*processor_config\.json|chat_template\..*",
    r"^class$": r"scheduler_config\.json|model_index\.json",
    r"^modules$": r"modules\.json|.*sentence_.*\.json",
}
_NO_CONTENT = r"README\.md|.*\.index(\..+)?\.json|.*\.distcp"


def invalid_files(reasons: Mapping[str, str]) -> Finding:
    lines = [f"{name} {reason}" for name, reason in reasons.items()]
    return Finding("file-invalid", list(reasons), "\n".join(lines[:8]), *_BROKEN)


def saved_in_part(
    names: Sequence[str], whole: LazyTensor, saved: LazyTensor, file: str, advice: Advice
) -> Finding:
    """`whole` and `saved` are the first of the `names`."""
    kind = "empty" if not saved.numel else "flat" if len(saved.shape) == 1 else "partial"
    headline = f"{names[0]}: {whole.shape} was saved as {saved.shape}{more(len(names) - 1)}"
    return Finding(
        "shape-changed", list(names), f"{headline}\n{kind} tensors in place of whole ones, in {file}", *advice
    )


def left_out(names: Sequence[str], advice: Advice, where: str = "") -> Finding:
    message = f"{names[0]} is not in the checkpoint{more(len(names) - 1)}\n{where}"
    return Finding("tensor-missing", list(names), message.rstrip(), *advice)


def under_fsdp(advice: Advice) -> Advice:
    """For a save that wrote nothing."""
    return f"{advice[0]} {_SHARDED_EXPORT[0]}", f"{advice[1]} {_SHARDED_EXPORT[1]}"


@for_each_trip
def the_files_are_whole(trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    if trip.stale:
        yield Note(f"the second save left stale files of the first: {listed(trip.stale)}")
    if trip.holds_no_weights:
        yield blame.upstream(trip, _nothing_written(trip, setup))
    else:
        yield from (
            blame.upstream(trip, each) for each in (*_invalid(trip), *_cut(trip), *_lacking(trip, setup))
        )
        yield from unchecked_files(trip, setup)


def _invalid(trip: RoundTrip) -> Iterator[Finding]:
    assert trip.folder
    if trip.destroyed:
        message = (
            f"the save removed {listed(trip.destroyed)}, of another variant of the model in the same folder"
        )
        cause = "It deletes old weight files by a pattern that also matches other variants."
        yield Finding(
            "file-invalid", list(trip.destroyed), message, cause, "Give each variant a folder of its own."
        )
    # If the scenario changed the layout and the right model came back, the note on stale files is enough.
    harmless = trip.stale if trip.changes_layout and trip.came_back else ()
    if invalid := {name: reason for name, reason in trip.folder.invalid.items() if name not in harmless}:
        yield invalid_files(invalid)


def _cut(trip: RoundTrip) -> Iterator[Finding]:
    cut = blame.cut_tensors(trip)
    for name, copy in list(cut.items())[:1]:
        yield saved_in_part(list(cut), trip.files.model.tensors[name], copy.tensor, copy.file, blame.CUT)


def _lacking(trip: RoundTrip, setup: Setup) -> Iterator[Finding]:
    """The files must speak for themselves if the load gave no model, or could have built the values anew."""
    model, excused = trip.files.model, trip.reference.left_out if trip.reference else ()

    def is_proved(name: str, digest: str) -> bool:
        is_unique = setup.is_filled and name in model.tensors and "float" in model.tensors[name].dtype
        is_unique = is_unique and "_extra_state" not in name
        return bool(trip.comparisons) and all(
            is_unique or comparison.proves(name, digest) for comparison in trip.comparisons
        )

    missed = {
        name for keys in (trip.load.events(LoaderKeys) if trip.load else ()) for name in blame.not_found(keys)
    }
    for each in trip.comparisons:
        missed -= may_be_missing(each, trip)
    absent = {*trip.files.lacking(), *filter(trip.files.lacks_key, model.extra_states())}
    absent |= {
        name
        for name in missed
        # Where the files cannot be read, a load that gave a model and missed the key is the only witness.
        if (trip.files.unread and trip.comparisons)
        or (name in model.tensors and blame.is_absent(name, model.tensors[name], trip))
    }
    expected = {name: model.tensors[name].digest for name in trip.files.expected} | model.extra_states()
    differing = {name for comparison in trip.comparisons for name in comparison.differences.tensors}
    absent = absent.difference(differing, excused)  # The tensors check speaks of those that differ.
    names = [name for name in expected if name in absent and not is_proved(name, expected[name])]
    names += [name for name in trip.lost_extra_states if name not in names]
    if names and not trip.drift.library:
        yield left_out(names, blame.LEFT_OUT)


def _nothing_written(trip: RoundTrip, setup: Setup) -> Finding:
    assert trip.folder
    if trip.folder.files and trip.reference and not trip.files.expected:
        cause = f"It is false for every tensor, such as {next(iter(trip.files.model.tensors))}."
        message = "the route's `saves` leaves out the whole model, so there is nothing to check"
        return Finding(
            "nothing-written", [], message, cause, "Make `saves` match the names that the model has."
        )
    held = trip.folder.files
    message = (
        f"the save wrote no weights, only {listed(held)}"
        if held
        else "the save wrote nothing into its folder"
    )
    operations = trip.save.events(FileOperation) if trip.save else []
    written = dict.fromkeys(Path(operation.path) for operation in operations if operation.verb == "write")
    if elsewhere := [str(path) for path in written if trip.saved_to not in path.parents]:
        cause, fix = f"It wrote to {listed(elsewhere)} instead.", "Write into the `path` that save is given."
    elif trip.folder.contents:
        cause = f"The state that it wrote to {listed(list(trip.folder.contents))} has no tensor."
        fix = (
            "Save on the rank that holds the gathered state, which is rank 0, and check any filter on names."
        )
    else:
        cause = (
            "The write was never reached: a rank guard that no rank passes, or a callback that never fires."
        )
        fix = "Check the conditions around the write, such as a step interval that rounds down to zero."
    if setup.sharding in ("FSDP1", "FSDP2") and setup.route_wraps and not elsewhere:
        cause, fix = under_fsdp((cause, fix))
    return Finding(
        "nothing-written", [], message, cause, fix, list(range(len(trip.save.ranks) if trip.save else 0))
    )


def unchecked_files(trip: RoundTrip, setup: Setup) -> Iterator[Note]:
    """What a built-in route writes is known, and `resume` checks the rest by going on with training."""
    if setup.built_in_route or trip.step is not None or not trip.came_back or not trip.folder:
        return
    model, folder = trip.files.model, trip.folder
    names = [
        *model.settings,
        *(name for part in model.parts.values() if isinstance(part, dict) for name in part),
    ]
    patterns = [files for name, files in _COMPARED.items() if any(re.search(name, each) for each in names)]
    known = re.compile("|".join([_NO_CONTENT, *patterns]))
    found = {name: trip.files.holding(name, model.tensors[name]) for name in trip.files.expected}
    weights = {copy.file for copies in trip.files.copies.values() for copy in copies}
    weights |= {copy.file for copy in found.values() if copy}
    if not all(found.values()):  # They came back, so they are in some file that cannot be matched.
        weights |= {*folder.contents, *folder.unknown} if weights else set(folder.files)
    rest = [
        file
        for file in folder.files
        if file not in {*weights, *folder.invalid, *trip.stale} and (folder.path / file).stat().st_size
        if not known.fullmatch(file.rpartition("/")[2]) and re.split(r"[/.]", file)[0] not in model.parts
    ]
    if rest and trip.reference and trip.reference.observed:
        yield Note(f"only observe can have checked what is in {listed(rest, 10)}")
    elif rest:
        yield Note(
            f"nothing compared what is in {listed(rest, 10)}; return such a part from build() in a dict, or "
            "give Case(observe=...)"
        )
