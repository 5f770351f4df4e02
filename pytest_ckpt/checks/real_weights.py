"""With real weights, the source is itself a load. It has to be the model that the files hold."""

from collections.abc import Iterator

from pytest_ckpt.checks.record import NotRun, Record, Remark
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Folder, read_folder
from pytest_ckpt.inspection.layout import faults_of, invalid_files
from pytest_ckpt.inspection.weights import STANDARD, weights_in
from pytest_ckpt.recording.events import FirstLoad


def the_first_load_is_faithful(record: Record) -> Iterator[Remark]:
    if not (load := next(iter(record.events(FirstLoad)), None)):
        yield NotRun("the model does not come from real weights")
        return
    folder = read_folder(load.folder, (file.name for file in load.folder.iterdir() if not file.is_dir()))
    yield from invalid_files(faults_of(folder))
    if missing := sorted(load.keys.missing):
        message = (
            f"{missing[0]} is not in {load.folder}, so the first load made it up{more(len(missing) - 1)}"
        )
        yield Finding("tensor-missing", missing, message)
    if resized := sorted(load.keys.mismatched):
        message = f"{resized[0]} has another shape in {load.folder} than its config gives it"
        yield Finding("shape-changed", resized, message + more(len(resized) - 1))
    if dropped := sorted(load.keys.unexpected):
        yield Note(f"the first load dropped {listed(dropped)}")
    yield from _casts(load, folder)


def _casts(load: FirstLoad, folder: Folder) -> Iterator[Finding]:
    for weights in [each for each in weights_in(folder) if STANDARD.fullmatch(each.file.name)][:1]:
        saved = {
            key: tensor.dtype for key, tensor in weights.contents.tensors.items() if "float" in tensor.dtype
        }
        if cast := [key for key, dtype in saved.items() if load.dtypes.get(key, dtype) != dtype]:
            change = f"{saved[cast[0]]} in {weights.name} was first loaded as {load.dtypes[cast[0]]}"
            cause = (
                "from_pretrained casts every weight to one dtype, which is the config's if that names one."
            )
            yield Finding("dtype-changed", cast, f"{cast[0]}: {change}{more(len(cast) - 1)}", cause)
