"""Load what a script has exported for `from_pretrained`, so that it gets the checks of a route's load."""

import pkgutil
from functools import partial
from pathlib import Path, PurePath

from pytest_ckpt.checks.record import RoundTrip
from pytest_ckpt.checks.scripts.runs import Save, unnumbered
from pytest_ckpt.checks.scripts.saves import copies_of
from pytest_ckpt.compat.hub import no_remote_code
from pytest_ckpt.compat.transformers import silence
from pytest_ckpt.core.job import Placement
from pytest_ckpt.formats import plain_values, read_folder
from pytest_ckpt.inspection.weights import STANDARD
from pytest_ckpt.recording.events import Loaded, Reference
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scripts.events import LibraryModel
from pytest_ckpt.scripts.trained import outline_of
from pytest_ckpt.workers.launch import launch
from pytest_ckpt.workers.rank import Rank

_MOST_EXPORTS = 4


def roundtrip(trial: ScriptTrial) -> None:
    """Make the reference, and load the last of each series of its exports in a new process."""
    whole = trial.run_whole()
    exports: dict[str, tuple[Save, PurePath]] = {}
    for save in whole.saves if whole.launch.ok else ():
        files = [
            PurePath(save.folder.whole_of(copy.file)) for copy in copies_of(whole, save) if not copy.adapter
        ]
        for home in (file.parent for file in files if STANDARD.fullmatch(file.name)):
            exports[unnumbered(str(home))] = save, home
    if len(exports) > _MOST_EXPORTS:
        trial.record.notes.append(f"of {len(exports)} exports, only the last {_MOST_EXPORTS} were loaded")
    for save, home in list(exports.values())[-_MOST_EXPORTS:]:
        models = [event for event in whole.launch.ranks[0].of(LibraryModel) if event.step <= save.step]
        config = str(home / "config.json")
        if (
            models
            and config in save.folder.files
            and plain_values(save.folder, config).get("model_type") == models[-1].type
        ):
            folder, limit = save.folder.path / home, trial.settings.timeout
            done = launch(partial(_load, models[-1].cls, folder), Placement(), trial.sandbox.folder, limit)
            label = f"{trial.runs.shown(str(home))}, as from_pretrained loads it"
            trial.record.trips.append(
                RoundTrip(Reference(models[-1].state), None, read_folder(folder), done, label=label)
            )
            trial.record.experiments.append(done)


def _load(cls: str, folder: Path, rank: Rank) -> None:
    rank.stage("load")
    with silence(), no_remote_code():
        model = pkgutil.resolve_name(cls).from_pretrained(folder)
    rank.emit(Loaded(outline_of(model), is_fresh=False))
