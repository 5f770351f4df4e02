"""Hold the tensors against the configs and the tokenizer beside them.

The model that `config.json` describes is built without any values. For `adapter_config.json`, the base model
is not at hand.
"""

import importlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from packaging.version import Version

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import LoaderKeys, Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Caution, Finding, Remark
from pytest_ckpt.formats import Folder, Invalid
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.inspection.layout import invalid_files
from pytest_ckpt.inspection.values import wrapper_in
from pytest_ckpt.inspection.weights import STANDARD, TensorSet, common_prefixes, models_by_home, weights_in
from pytest_ckpt.state.tensors import LazyTensor

_MADE_UP = "from_pretrained would give it random values, and only warn."
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(encoder|decoder)_layers")
# Published speech models, such as wav2vec2-base-960h, were converted without the vector that masks frames.
_UNUSED_IN_INFERENCE = ("masked_spec_embed",)
_MOST_LAYERS = 10_000
_FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)([AB])(\.weight|)")
_NOT_FOUND_BY_PEFT = re.compile(r"^(base_model\.model\.){2}|\.lora_[AB]\.[^.]+\.weight$")
_MISNAMED = (
    "It is the model's own state dict, or peft wrapped the model twice. peft would not load the tensor.",
    "Wrap the model once, and save it with model.save_pretrained(path).",
)

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|shared|word_embeddings|tok(en)?_embeddings?|embed_in|tokens_embed|embeddings?)"
    r"(\.base_layer)?\.weight$"
)
_TOO_FEW_ROWS = (
    "Tokens were added without resizing the model, or the tokenizer is another model's.",
    "Call model.resize_token_embeddings(len(tokenizer)) before you train and save.",
)


def tensors_fit_their_configs(folder: Folder) -> Iterator[Remark]:
    every = weights_in(folder)
    preferred = models_by_home(every)
    for weights in (each for each in every if each.is_model and "adapter_model" not in each.file.name):
        if not STANDARD.fullmatch(weights.file.name) and weights is not preferred[weights.home]:
            continue
        config = str(weights.home / "config.json")
        stem = re.escape(str(weights.file.parent / weights.file.stem))
        if config not in folder.files:
            yield Note(
                "not checked: whether every tensor is there, where no config.json is beside the weights"
            )
        elif not any(
            name == config or re.match(stem, name) or name in folder.shards for name in folder.invalid
        ):
            yield from _judge(weights, folder.path / config, config)


def empty_model_of(file: Path) -> Any:
    """The model of a config, on the meta device.

    Raises `CannotRun` if the installed libraries lack its code, and `Invalid` if they refuse its values.
    """
    from pytest_ckpt.compat.dry_loading import empty_model

    settings = load_json(file)
    if max(_layer_counts(settings), default=0) > _MOST_LAYERS:
        raise Invalid(f"claims more than {_MOST_LAYERS} layers")
    library = importlib.import_module("diffusers" if "_class_name" in settings else "transformers")
    try:
        return empty_model(*_class_and_config(library, file, settings))
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        if isinstance(error.__context__, CannotRun):  # The config asked for code, and was refused.
            raise error.__context__ from None
        version = settings.get("transformers_version") or settings.get("_diffusers_version") or "0"
        if Version(version) > Version(library.__version__):
            raise CannotRun(f"{library.__name__} {version} wrote it, and an older one is installed") from None
        reason = " ".join(f"{type(error).__name__}: {error}".removeprefix("BadInput: ").split())[:300]
        raise Invalid(f"gives no model in {library.__name__} {library.__version__}: {reason}") from None


def shapes_by_config(folder: Folder, weights: TensorSet) -> list[tuple[int, ...]]:
    """The shapes of the parameters of the model that the config beside these weights describes, if any."""
    if str(config := weights.home / "config.json") not in folder.files:
        return []
    from pytest_ckpt.compat.dry_loading import quietly_and_offline

    try:
        with quietly_and_offline():
            return [tuple(parameter.shape) for parameter in empty_model_of(folder.path / config).parameters()]
    except Exception:  # `tensors_fit_their_configs` says why it cannot be built.
        return []


def _class_and_config(library: Any, file: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    from pytest_ckpt.zoo.sources import read_config

    named = settings.get("_class_name") or next(iter(settings.get("architectures") or ()), "")
    if named and not hasattr(library, named.removeprefix("FSDP")):
        raise CannotRun(f"{library.__name__} has no class {named}")
    if "_class_name" in settings:
        cls = getattr(library, named.removeprefix("FSDP"))
        if not (isinstance(cls, type) and issubclass(cls, library.ModelMixin)):
            raise CannotRun(f"{named} is not a model of diffusers")
        return cls, settings
    if settings.get("model_type") not in library.CONFIG_MAPPING or ("auto_map" in settings and not named):
        raise CannotRun("transformers does not have its code")
    config, cls = read_config(str(file), None)
    vars(config).pop("quantization_config", None)
    return cls, config


def _layer_counts(settings: dict[str, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif isinstance(value, int) and _LAYER_COUNT.fullmatch(key):
            yield value


def _judge(weights: TensorSet, file: Path, config: str) -> Iterator[Remark]:
    settings = load_json(file)
    if not {"model_type", "_class_name", "auto_map"} & settings.keys():
        yield Note(f"not checked: whether {weights.name} has every tensor, as {config} names no model")
        return
    from pytest_ckpt.compat.dry_loading import dry_load, quietly_and_offline

    # A wrapper's prefix is a finding of its own, and would hide every other.
    shapes = {
        key.replace(wrapper_in(weights, key) or "", ""): tensor.shape
        for key, tensor in weights.contents.tensors.items()
    }
    try:
        with quietly_and_offline():
            model = empty_model_of(file)
            names = list(model.state_dict())
            if not STANDARD.fullmatch(weights.file.name):
                prefix = common_prefixes(shapes, names)[0]
                shapes = {
                    key.removeprefix(prefix): each for key, each in shapes.items() if key.startswith(prefix)
                }
            keys = dry_load(model, shapes)
    except Invalid as error:
        yield Finding("file-invalid", [config], f"{config} {error}")
        return
    except Exception as error:  # A library is missing, or the model needs the Hub or real values.
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        yield Note(f"not checked: whether {weights.name} fits {config}, which cannot be built here: {reason}")
        return
    if "model_type" in settings and not settings.get("architectures"):
        yield Note(f"not checked: the head of the model, as {config} names no class")
        body = {id(each) for each in model.base_model.state_dict(keep_vars=True).values()}
        expected = {
            name
            for name, each in model.state_dict(keep_vars=True).items()
            if id(each) in body and "pooler" not in name
        }
        keys = LoaderKeys(
            keys.missing & expected,
            mismatched={name: keys.mismatched[name] for name in keys.mismatched.keys() & expected},
        )
    if settings.get("quantization_config"):
        yield Note(f"not checked: the shapes in {weights.name}, as the model is quantized")
        held = {
            key.rsplit(".", depth)[0] for key in (*keys.unexpected, *keys.mismatched) for depth in (1, 2, 3)
        }
        keys = LoaderKeys({name for name in keys.missing if name.rpartition(".")[0] not in held})
    yield from _findings(keys, names, weights.name, config)


def surplus_layers(unexpected: Iterable[str], names: Iterable[str]) -> list[str]:
    """The keys that are no legacy, since they differ from one of the model's names only in a number."""
    layers = {re.sub(r"\d+", "", name) for name in names}
    return [key for key in unexpected if re.sub(r"\d+", "", key) in layers]


def _findings(keys: LoaderKeys, names: list[str], file: str, config: str) -> Iterator[Remark]:
    order = {name: index for index, name in enumerate(names)}
    missing, resized, unexpected = (
        sorted(each, key=lambda name: (order.get(name, len(order)), name))
        for each in (keys.missing, keys.mismatched, keys.unexpected)
    )
    for name in (name for name in missing if name.endswith(_UNUSED_IN_INFERENCE)):
        message = f"{name} is not in {file}; only training uses it"
        yield Caution(Finding("tensor-missing", [name], message, _MADE_UP))
    if missing := [name for name in missing if not name.endswith(_UNUSED_IN_INFERENCE)]:
        message = f"{missing[0]} is not in {file}, though {config} needs it{more(len(missing) - 1)}"
        if alike := next((key for key in unexpected if key.endswith(f".{missing[0]}")), None):
            message += f"\nthe file has it as {alike}"
        yield Finding("tensor-missing", missing, message, _MADE_UP)
    if resized:
        saved, expected = keys.mismatched[resized[0]]
        message = f"{resized[0]} is {saved} in {file}, but {config} needs {expected}{more(len(resized) - 1)}"
        yield Finding("shape-changed", resized, message)
    if surplus := surplus_layers(unexpected, names):
        message = f"{surplus[0]} is in {file}, but {config} has no such layer{more(len(surplus) - 1)}"
        yield Finding("tensor-unexpected", surplus, message)
    elif unexpected:
        yield Note(f"{file} also has {listed(unexpected)}, which a load drops")


def adapters_fit_their_configs(folder: Folder) -> Iterator[Finding | Note]:
    for weights in weights_in(folder):
        name = str(weights.home / "adapter_config.json")
        if weights.file.name.startswith("adapter_model.") and name not in folder.invalid:
            if name in folder.files:
                yield from _judge_adapter(weights, load_json(folder.path / name), name)
            elif len(folder.files) > 1:
                yield Finding(
                    "file-invalid", [name], f"{name} is missing, so peft cannot load {weights.name}"
                )


def _judge_adapter(weights: TensorSet, config: dict[str, Any], config_name: str) -> Iterator[Finding | Note]:
    tensors = weights.contents.tensors
    base = config.get("base_model_name_or_path") or "which is not named"
    yield Note(f"not checked: whether {weights.name} fits its base model, {base}")
    if misnamed := [key for key in tensors if _NOT_FOUND_BY_PEFT.search(key)]:
        message = f"{misnamed[0]} in {weights.name} is not a name that peft saves{more(len(misnamed) - 1)}"
        yield Finding("tensor-unexpected", misnamed, message, *_MISNAMED)
    if config.get("peft_type") != "LORA":
        return
    factors = [match for match in map(_FACTOR.fullmatch, tensors) if match]
    partners = (f"{factor[1]}{'B' if factor[2] == 'A' else 'A'}{factor[3]}" for factor in factors)
    if missing := [key for key in partners if key not in tensors]:
        message = f"{missing[0]} is not in {weights.name}, though its other factor is{more(len(missing) - 1)}"
        yield Finding("tensor-missing", missing, message)
    # A pattern gives modules ranks of their own, and the experts of one parameter share a tensor.
    rank = config.get("r")
    if isinstance(rank, int) and not config.get("rank_pattern") and not config.get("target_parameters"):
        shapes = {factor[0]: tensors[factor[0]].shape for factor in factors if factor[2] == "A"}
        if wrong := [
            key
            for key, shape in shapes.items()
            if len(shape) < 2 or (shape[0] != rank and "experts" not in key)
            if not _has_a_full_rank(key, tensors, rank)
        ]:
            message = (
                f"{wrong[0]} is {shapes[wrong[0]]}, but {config_name} says r={rank}{more(len(wrong) - 1)}"
            )
            yield Finding("shape-changed", wrong, message)


def _has_a_full_rank(key: str, tensors: Mapping[str, LazyTensor], asked: int) -> bool:
    """An adapter that begins as a decomposition, as OLoRA's does, has no higher rank than its layer."""
    match [each.shape for each in map(tensors.get, (key, key.replace("lora_A", "lora_B"))) if each]:
        case [[rank, inputs], [outputs, same]]:
            return min(inputs, outputs) <= rank == same < asked
    return False


@dataclass(frozen=True)
class Overflow:
    file: str
    ids: int
    embedding: str
    rows: int

    def finding(self) -> Finding:
        message = f"{self.file} has {self.ids} ids, but {self.embedding} has only {self.rows} rows"
        return Finding("file-invalid", [self.file, self.embedding], message, *_TOO_FEW_ROWS)


def tokenizers_have_vocabularies(folder: Folder) -> Iterator[Finding]:
    """Without one, transformers 5 silently makes a tokenizer that knows only its special tokens."""
    for file in (PurePath(name) for name in folder.files if PurePath(name).name == "tokenizer_config.json"):
        if str(file) in folder.invalid or str(file.with_name("tokenizer.json")) in folder.files:
            continue
        kind = str(load_json(folder.path / file).get("tokenizer_class"))
        needed = [str(file.with_name(name)) for name in _vocabulary_files(kind)]
        yield from invalid_files(
            {name: f"is missing, so {kind} has no vocabulary" for name in needed if name not in folder.files}
        )


def _vocabulary_files(kind: str) -> list[str]:
    """What a class reads where there is no `tokenizer.json`. One that works on bytes reads nothing."""
    import transformers

    try:
        names: dict[str, str] = getattr(transformers, kind).vocab_files_names
    except (AttributeError, ImportError):  # The class is the folder's own, or needs a library.
        return []
    own = [names[role] for role in ("vocab_file", "merges_file", "source_spm") if role in names]
    return own or [names[role] for role in ("tokenizer_file",) if role in names]


def tokenizers_fit(folder: Folder) -> Iterator[Finding | Note]:
    return (
        overflow.finding() if isinstance(overflow, Overflow) else overflow for overflow in overflows(folder)
    )


def overflows(folder: Folder) -> Iterator[Overflow | Note]:
    """In a pipeline, `tokenizer_2` belongs to `text_encoder_2`."""
    files = [PurePath(file) for name in _FILES for file in folder.files if PurePath(file).name == name]
    for home, file in {file.parent: file for file in reversed(files)}.items():
        homes = {home, home.parent / home.name.replace("tokenizer", "text_encoder")}
        rows = {
            key: tensor.shape[0]
            for weights in weights_in(folder)
            if weights.home in homes and weights.is_model
            for key, tensor in weights.contents.tensors.items()
            if _EMBEDDING.search(key) and len(tensor.shape) == 2
        }
        if folder.invalid:  # The largest embedding may be in a damaged shard.
            continue
        if not rows:
            yield Note(f"not checked: whether {file} fits the model, as no embedding was found beside it")
        elif (ids := _count_ids(folder, file)) is None:
            yield Note(f"not checked: whether {file} fits the model, as its layout is not known")
        elif ids > max(rows.values()):
            yield Overflow(str(file), ids, *max(rows.items(), key=lambda item: item[1]))


def _count_ids(folder: Folder, file: PurePath) -> int | None:
    def beside(name: str) -> Any:
        path = file.with_name(name)
        return load_json(folder.path / path) if str(path) in folder.files else {}

    try:
        ids = [*beside("added_tokens.json").values()]
        ids += map(int, beside("tokenizer_config.json").get("added_tokens_decoder", ()))
        if file.name == "tokenizer.json":
            tokenizer = beside(file.name)
            vocabulary = tokenizer["model"]["vocab"]
            ids += vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
            ids += (each["id"] for each in tokenizer.get("added_tokens", ()))
        elif file.name == "vocab.json":
            ids += beside(file.name).values()
        elif file.name == "vocab.txt":
            ids.append(len((folder.path / file).read_bytes().splitlines()) - 1)
        else:
            ids.append(folder.contents[str(file)].values["pieces"] - 1)
        return int(max(ids)) + 1
    except (Invalid, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
