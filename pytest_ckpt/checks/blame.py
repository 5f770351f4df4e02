"""Say which side is at fault, from three states: the source, the files and the loaded model."""

import math
from dataclasses import replace

import torch

from pytest_ckpt.checks.errors import GATHER, ON_EACH_NODE, PREFIXED, Advice
from pytest_ckpt.checks.record import Comparison, Copy, RoundTrip
from pytest_ckpt.core.events import FileOperation, LoaderKeys, Raised, Sharded
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, buffer, dense, digest
from pytest_ckpt.state.wrappers import clean_name

CUT = ("The tensor was flattened, cut or emptied before it was written.", "Save each tensor whole.")
LEFT_OUT = (
    "The save left it out, so the load kept or made up other values.",
    "Save the whole state_dict(), buffers included, and load with strict=True.",
)
TIE_ADDED = (
    "The load tied weights that the saved model kept apart.",
    "Set tie_word_embeddings=False in the config before saving, or do not tie on load.",
)
NOT_GATHERED = (
    "The state was not gathered: the state dict came from the sharded or the unwrapped model, so it holds "
    "this rank's local or flat shards.",
    GATHER,
)
_NOT_THE_ADAPTERS = (
    "peft saves only the tensors of an adapter, and the save left this one out.",
    "List a layer that you train in modules_to_save. If it is frozen, say so with Route(saves=...).",
)
PLACEHOLDERS = (
    "Under ZeRO-3 a module's parameters are empty placeholders, and the save wrote those in place of "
    "the weights.",
    "On every rank, call engine.save_16bit_model(path) or accelerator.get_state_dict(model), with "
    "stage3_gather_16bit_weights_on_model_save set to true. Or call engine.save_checkpoint(path).",
)
NOT_SET_TO_GATHER = (
    "stage3_gather_16bit_weights_on_model_save is false, so under ZeRO-3 save_16bit_model writes nothing, "
    "and Trainer.save_model writes DeepSpeed's own checkpoint in place of a weights file.",
    "Set it to true in the config's zero_optimization, or convert DeepSpeed's checkpoint with zero_to_fp32.",
)
_LOCAL_TENSORS = (
    "DCP was given each rank's shards as plain tensors. It takes those for copies of one tensor, and "
    "keeps one.",
    "Give DCP the DTensors themselves, as get_model_state_dict(model) returns them, without to_local().",
)
_WRONG_PIECES = (
    "The files hold it in pieces, and the load does not put them back where the save took them from.",
    "Give each rank its own piece, or join them in the ranks' order along the dimension that was cut.",
)
_MISMATCHED = (
    "The files hold the tensor in the shape that it had, but the saved config describes another.",
    "Update the config when you resize a layer, as resize_token_embeddings does.",
)
_TRANSIENT = (
    "It is a non-persistent buffer, which no checkpoint holds, and the load did not rebuild it. "
    "transformers 5 builds on the meta device, so what __init__ computes is lost.",
    "Register it with persistent=True, or compute it again in _init_weights.",
)
_CAST_TRANSIENT = (
    "model.to(dtype) also casts non-persistent buffers such as RoPE's inv_freq, which a load rebuilds "
    "in float32.",
    "Build or load the model in the dtype (from_config(config, dtype=...)) instead of casting it.",
)
_LOAD_IT = "Load into the model that you return, with strict=True. After dcp.load, call load_state_dict."
_DECLARE = "If the change is meant, declare it with Route(expect=...)."


def of_tensor(name: str, comparison: Comparison, trip: RoundTrip) -> Advice:
    """Why a tensor that both models have differs."""
    source, loaded = comparison.expected.tensors[name], comparison.actual.tensors[name]
    if name in comparison.expected.transient:
        return _CAST_TRANSIENT if loaded.dtype != source.dtype else _TRANSIENT
    if any(name in pair for pair in comparison.differences.ties_added):
        return TIE_ADDED
    is_untouched = loaded.digest in (comparison.before_load.get(name), HOLLOW) or name in not_found(
        comparison.loader
    )
    if not (comparison.is_fresh or is_untouched) and "int" in loaded.dtype and loaded.numel == 1:
        is_untouched = not dense(loaded.read()).any()  # A counter in a model that the load built.
    if copy := trip.files.holding(name, source):
        if not is_untouched:
            return _change("the load", source, loaded, comparison.expected)
        if _has_wrapper_prefix(copy, name) and copy.key in comparison.loader.unexpected:
            return PREFIXED
        under = "" if copy.key.endswith(name) else f" as {copy.key}"
        return f"{copy.file} holds the right values{under}, but the load never set it.", _LOAD_IT
    copies = trip.files.named(name)
    if written := next((copy for copy in copies if copy.equals(loaded)), None):
        for when, state in trip.earlier.items():
            if name in state.tensors and written.equals(state.tensors[name]):
                cause = f"The save wrote stale values: {written.file} holds the weights {when}."
                return cause, "Take the state dict from the live model in each save, and keep no copy."
        return _change("the save", source, loaded, comparison.expected)
    if copies and copies[0].tensor.dtype != source.dtype and not is_untouched:
        return _change(
            "the save", source, loaded if loaded.dtype == source.dtype else copies[0].tensor, State()
        )
    if is_absent(name, source, trip):
        is_adapters = any(
            file.rpartition("/")[2] == "adapter_config.json"
            for file in (trip.folder.files if trip.folder else ())
        )
        return _NOT_THE_ADAPTERS if is_adapters else LEFT_OUT
    if is_untouched:
        return "The load never set it: it still holds the values of the model to load into.", _LOAD_IT
    if len(copies) > 1 and all(copy.tensor.shape != source.shape for copy in copies):
        return _WRONG_PIECES
    if copies:
        return f"{copies[0].file} holds values that are neither the source's nor the loaded model's.", ""
    return _change("the save or the load", source, loaded, comparison.expected)


def not_found(loader: LoaderKeys) -> set[str]:
    return loader.missing | loader.unfilled


def is_absent(name: str, source: LazyTensor, trip: RoundTrip) -> bool:
    """Whether every file can be read, and none holds the tensor by its name or by its values."""
    return name in trip.files.not_seen() and not trip.files.holding(name, source)


def _has_wrapper_prefix(copy: Copy, name: str) -> bool:
    return copy.key != name and clean_name(copy.key).removeprefix("module.") == name


def _change(side: str, before: LazyTensor, after: LazyTensor, model: State) -> Advice:
    """What `side` did to a tensor, as far as the values show it."""
    who = side.capitalize()
    if before.shape != after.shape:
        return (
            f"{who} reshapes or resizes it.",
            "Keep each tensor whole, and update the config when you resize.",
        )
    if before.dtype != after.dtype:
        hint = (
            "Load with dtype='auto', and give all weights one dtype."
            if side == "the load"
            else "Do not cast."
        )
        return f"{who} casts it from {before.dtype} to {after.dtype}.", f"{hint} {_DECLARE}"
    if twins := [name for name, each in model.tensors.items() if each.digest == after.digest]:
        return f"{who} gives it the values of {twins[0]}.", "Match tensors by name, not by position or shape."
    if narrow := rounded_through(before, after):
        return (
            f"In {side}, the values are rounded through {narrow}.",
            f"Keep the model's own dtype. {_DECLARE}",
        )
    values = dense(before.read())
    if values.dim() == 2 and digest(values.T.reshape(values.shape)) == after.digest:
        return (
            f"In {side}, it is transposed.",
            "Save tensor.contiguous(), and transpose on both sides or neither.",
        )
    if values.is_complex() and digest(values.conj()) == after.digest:
        return f"In {side}, a conjugate view loses its sign.", "Save tensor.resolve_conj()."
    return f"{who} changes the values.", f"Write and read the tensors as they are. {_DECLARE}"


def rounded_through(before: LazyTensor, after: LazyTensor) -> str | None:
    values = dense(before.read())
    for narrow in ("bfloat16", "float16", "float32") if values.is_floating_point() else ():
        if digest(values.to(getattr(torch, narrow)).to(values.dtype)) == after.digest:
            return narrow
    return None


def cut_tensors(trip: RoundTrip) -> dict[str, Copy]:
    """The tensors that were saved flat, empty or in part, each with one such copy.

    A load that restores them proves a format that reshapes or splits on purpose. Then only a copy that has
    lost elements counts, such as a second checkpoint in a subfolder.
    """
    writers = {
        event.path.removeprefix(f"{trip.saved_to}/"): rank.index
        for rank in (trip.save.ranks if trip.save else ())
        for event in rank.of(FileOperation)
        if event.changes
    }
    cut, statistics = {}, _statistics(trip)
    for name, source in trip.files.model.tensors.items():
        copies = trip.files.copies.get(name, ())
        odd = [copy for copy in copies if copy.tensor.shape != source.shape]
        if len(odd) < len(copies) or trip.came_back:
            odd = [copy for copy in odd if copy.file not in statistics]
        if not odd or (trip.came_back and not was_sharded(trip) and all(copy.tensor.numel for copy in odd)):
            continue
        is_one_set = len({copy.file.rpartition("/")[0] for copy in odd}) == 1 or (
            len({writers.get(copy.file) for copy in odd}) > 1
        )
        held = sum(copy.tensor.numel for copy in odd) if is_one_set else odd[0].tensor.numel
        is_rearranged = len(odd) == 1 and len(odd[0].tensor.shape) > 1
        if held < math.prod(source.shape) or not (trip.came_back or len(odd) > 1 or is_rearranged):
            cut[name] = odd[0]
    return cut


def _statistics(trip: RoundTrip) -> set[str]:
    """The files that use the tensors' names for other values, such as norms, and not for pieces of them."""
    ranks = len(trip.save.ranks) if trip.save else 1
    odd: dict[str, list[tuple[LazyTensor, LazyTensor]]] = {}
    for name, copies in trip.files.copies.items():
        source = trip.files.model.tensors[name]
        for copy in (copy for copy in copies if copy.tensor.shape != source.shape):
            odd.setdefault(copy.file, []).append((copy.tensor, source))

    def are_pieces(pairs: list[tuple[LazyTensor, LazyTensor]]) -> bool:
        held, whole = (sum(tensor.numel for tensor in side) for side in zip(*pairs, strict=True))
        is_last_rows = all(piece.shape and piece.shape[1:] == source.shape[1:] for piece, source in pairs)
        is_enough = held * 2 * ranks >= whole or is_last_rows
        return not held or (is_enough and all(_is_within(*pair) for pair in pairs))

    return {file for file, pairs in odd.items() if not are_pieces(pairs)}


def _is_within(piece: LazyTensor, whole: LazyTensor) -> bool:
    values = dense(piece.read())
    return bytes(buffer(values.flatten()[:2])) in bytes(buffer(dense(whole.read()).to(values.dtype)))


def was_sharded(trip: RoundTrip) -> bool:
    return trip.save is not None and any(event.library for event in trip.save.events(Sharded))


def _of_shards(trip: RoundTrip, finding: Finding) -> Advice | None:
    sharded = next((each for each in (trip.save.events(Sharded) if trip.save else ()) if each.library), None)
    if sharded is None:
        return None
    if cut := cut_tensors(trip):
        if sharded.library == "ZeRO-3" and not any(copy.tensor.numel for copy in cut.values()):
            return PLACEHOLDERS
        return (
            _LOCAL_TENSORS if all(copy.file.endswith(".metadata") for copy in cut.values()) else NOT_GATHERED
        )
    has_only_zero = trip.folder and all(
        copy.file.endswith("_states.pt") for each in trip.files.copies.values() for copy in each
    )
    lacks_weights = finding.code == "nothing-written" or (
        finding.code == "load-raised" and _finds_no_file(trip)
    )
    return NOT_SET_TO_GATHER if not sharded.gathers_on_save and has_only_zero and lacks_weights else None


def _finds_no_file(trip: RoundTrip) -> bool:
    errors = trip.load.events(Raised) if trip.load else ()
    return any(error.kind in ("OSError", "FileNotFoundError") for error in errors)


def upstream(trip: RoundTrip, finding: Finding) -> Finding:
    """The finding, with the cause that explains all of a trip's findings if the files show one."""
    if trip.is_cured_by_copies:
        return replace(finding, cause=ON_EACH_NODE[0], fix=ON_EACH_NODE[1])
    if advice := _of_shards(trip, finding):
        return replace(finding, cause=advice[0], fix=advice[1])
    if (
        trip.stale
        and finding.code in ("bits-changed", "file-invalid", "tensor-unexpected")
        and not trip.destroyed
    ):
        stale = listed(trip.stale, 6)
        cause = f"The second save left stale files of the first: {stale}."
        fix = "Save into a new folder and rename it into place, or delete the old weight files first."
        return replace(finding, message=f"{finding.message}\nstale: {stale}", cause=cause, fix=fix)
    return finding


def failed_save(trip: RoundTrip, finding: Finding, is_sharded: bool) -> Finding:
    """A tensor subclass has no memory of its own, which a writer reports as it does a shard."""
    subclasses = trip.reference.source.subclasses if trip.reference else {}
    if finding.fix != GATHER or is_sharded or not subclasses:
        return finding
    name, kind = next(iter(subclasses.items()))
    cause = f"{name} is a {kind}, which is made of other tensors. safetensors stores only plain ones."
    return replace(finding, cause=cause, fix="Save the state dict with torch.save.")


def _unsaved_tokenizer(trip: RoundTrip) -> str | None:
    """A tokenizer of the source, if the load has failed in a tokenizer's code and the folder has none."""
    errors, files = trip.load.events(Raised) if trip.load else (), trip.folder.files if trip.folder else ()
    if any("tokenization_" in error.trace for error in errors) and not any("token" in file for file in files):
        parts = trip.files.model.parts.items()
        return next((name for name, each in parts if isinstance(each, dict) and "vocabulary" in each), None)
    return None


def failed_load(trip: RoundTrip, finding: Finding, is_explained: bool) -> Finding:
    """A load that raised or died, with what the files say of it. `is_explained` if its error did already."""
    files, advice = trip.files, None
    is_whole = files.expected and all(
        files.holding(name, files.model.tensors[name]) for name in files.expected
    )
    if trip.load and any(keys.mismatched for keys in trip.load.events(LoaderKeys)) and is_whole:
        advice = _MISMATCHED
    elif is_explained:
        pass
    elif trip.folder and trip.folder.invalid:
        advice = f"The save left {listed(list(trip.folder.invalid))} invalid.", "Mend the save first."
    elif files.lacking():
        advice = f"The save left out {listed(files.lacking())}.", LEFT_OUT[1]
    elif name := _unsaved_tokenizer(trip):
        advice = f"The save wrote no file of {name}.", f"Call {name}.save_pretrained(path) in the save."
    elif is_whole and finding.code == "load-raised":
        cause = f"The files hold every tensor as it was saved. {finding.cause}"
        advice = cause, finding.fix or "Make the load use the files and names that the save wrote."
    return upstream(trip, replace(finding, cause=advice[0], fix=advice[1]) if advice else finding)
