"""Name the files that a save wrote and that nothing was compared with."""

import re
from collections.abc import Iterator

from pytest_ckpt.checks.record import Setup, Trip
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed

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


def unchecked_files(trip: Trip, setup: Setup) -> Iterator[Note]:
    """What a built-in route writes is known, and `resume` checks the rest by going on with training."""
    if setup.built_in_route or trip.step is not None or not trip.came_back or not trip.folder:
        return
    model, folder = trip.files.model, trip.folder
    names = [
        *model.settings,
        *(name for each in model.parts.values() if isinstance(each, dict) for name in each),
    ]
    patterns = [files for name, files in _COMPARED.items() if any(re.search(name, each) for each in names)]
    known = re.compile("|".join([_NO_CONTENT, *patterns]))
    found = {name: trip.files.holding(name, model.tensors[name]) for name in trip.files.due}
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
            f"nothing compared what is in {listed(rest, 10)}; "
            "return such a part from build() in a dict, or give Case(observe=...)"
        )
