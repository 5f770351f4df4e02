"""With real weights, the source is itself a load. It has to be the model that the files hold."""

from collections.abc import Iterator
from pathlib import Path

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.formats import Folder, read_folder
from pytest_ckpt.inspection.configs import surplus_layers
from pytest_ckpt.inspection.layout import faults_of, invalid_files
from pytest_ckpt.inspection.values import values_are_finite
from pytest_ckpt.inspection.weights import STANDARD, weights_in
from pytest_ckpt.recording.events import FirstLoad


def the_first_load_is_faithful(record: Record) -> Iterator[Remark]:
    if not (load := next(iter(record.events(FirstLoad)), None)):
        yield NotRun("the model does not come from real weights")
        return
    folders = [_read(each) for each in (load.folder, load.adapter) if each]
    for folder in folders:
        yield from invalid_files(faults_of(folder))
        yield from values_are_finite(folder)
    if load.adapter and not any(load.adapter.glob("adapter_model.*")):
        yield from invalid_files({"adapter_model.safetensors": f"is not in {load.adapter}"})
    if lost := list(load.not_in_adapter):
        message = f"{lost[0]} is not in {load.adapter}, so the first load made it up{more(len(lost) - 1)}"
        yield Finding("tensor-missing", lost, message)
    if missing := sorted(load.keys.missing):
        message = (
            f"{missing[0]} is not in {load.folder}, so the first load made it up{more(len(missing) - 1)}"
        )
        yield Finding("tensor-missing", missing, message)
    if resized := sorted(load.keys.mismatched):
        message = f"{resized[0]} has another shape in {load.folder} than its config gives it"
        yield Finding("shape-changed", resized, message + more(len(resized) - 1))
    dropped = sorted(load.keys.unexpected)
    if surplus := surplus_layers(dropped, load.names):
        message = f"{surplus[0]} is in {load.folder}, whose config has no such layer{more(len(surplus) - 1)}"
        yield Finding("tensor-unexpected", surplus, message)
    elif dropped:
        yield Note(f"the first load dropped {listed(dropped)}")
    yield from _casts(load, folders[0])


def _read(path: Path) -> Folder:
    return read_folder(path, (file.name for file in path.iterdir() if not file.is_dir()))


def _casts(load: FirstLoad, folder: Folder) -> Iterator[Finding]:
    for weights in [each for each in weights_in(folder) if STANDARD.fullmatch(each.file.name)][:1]:
        saved = {
            key: tensor.dtype
            for key, tensor in weights.contents.tensors.items()
            if "float" in tensor.dtype or key.endswith(".weight")
        }
        if cast := [key for key, dtype in saved.items() if load.dtypes.get(key, dtype) != dtype]:
            change = f"{saved[cast[0]]} in {weights.name} was first loaded as {load.dtypes[cast[0]]}"
            cause = (
                "from_pretrained casts every weight to one dtype, which is the config's if that names one."
            )
            yield Finding("dtype-changed", cast, f"{cast[0]}: {change}{more(len(cast) - 1)}", cause)
