"""What a plain `torch.load` refuses in a script's file, and under which keys that lies."""

from collections.abc import Iterator
from pickle import UnpicklingError

from torch.serialization import get_unsafe_globals_in_checkpoint

from pytest_ckpt.checks.scripts.runs import Save, ScriptRuns
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.formats.torch_save import keys_of_objects


def refused_by_default(runs: ScriptRuns, save: Save, file: str) -> Iterator[Note]:
    """torch's own error names only the first object, and not where it is."""
    if not save.contents[file].has_checksums:  # Only a zip archive has those.
        return
    refusal, path = f"torch.load needs weights_only=False for {runs.shown(file)}", save.folder.path / file
    try:
        names = sorted(get_unsafe_globals_in_checkpoint(path))
    except UnpicklingError:
        yield Note(f"{refusal}, whose pickle it cannot read otherwise, as with pickle_protocol=4")
    except (ValueError, RuntimeError):  # It is another archive than `torch.save` writes.
        return
    else:
        if names:
            keys = [repr(key) for key in keys_of_objects(path, names)]
            yield Note(f"{refusal}, which holds {listed(names)}" + f" under {listed(keys, 6)}" * bool(keys))
