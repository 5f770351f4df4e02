"""What is compared of something that is not a tensor of the model, and how two such parts differ.

A new kind of part is one row of `PARTS`.
"""

import dataclasses
import enum
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.state.containers import MODULES_OWN, as_built, members
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.tensors import dense, dtype_name, lasting_digest
from pytest_ckpt.state.wrappers import clean_name, is_from

Aspects = dict[str, Any]

# Each shows some setting: case, accents, Unicode forms, white space, digits, bytes, or no text at all.
TEXTS = (
    "Hello, World! It's 12345.67 o'clock.",
    "  two  spaces,\ta tab,\r\n\nand line ends ",
    "Caf\u00e9 cafe\u0301 \u212b \ufb01 Stra\u00dfe \u0130",
    "\u4f60\u597d\u4e16\u754c \u043c\u0438\u0440 \u0645\u0631\u062d\u0628\u0627",
    "\U0001f469\u200d\U0001f4bb \x00\x7f\u00a0\u200b",
    "def f(x):\n    return x[0]**2  # snake_case camelCase",
    "",
)
_SAMPLED_TOKENS = 2000
_DEPTH = 20
OTHER_KEY = "\0"
"""Stands before the `repr` of a dict's key that is not text."""


class Opaque(TypeError):
    """A value that is not data, so that two of its kind cannot be compared."""


@dataclass(frozen=True)
class PartKind:
    """`read` gives each aspect of a part by name, as JSON data.

    A kind that is `held` counts wherever a module or an object has it as an attribute. The others count only
    in a dict or a dataclass, since an attribute may as well be a path, a cache or a logger.
    """

    matches: Callable[[Any], bool]
    read: Callable[[Any], Aspects]
    held: bool = True


def plain(value: Any, depth: int = _DEPTH) -> Any:
    """As JSON data that is equal for equal values. A tensor or an array stands for its bytes."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(type(value), "__array_interface__"):  # An image is an array too.
        value = torch.from_numpy(np.array(value))
    if isinstance(value, Tensor):
        first = ", ".join(f"{each:.6g}" for each in dense(value).flatten()[:3].tolist())
        return f"{dtype_name(value)} {list(value.shape)} ({first}) {lasting_digest(value)[:12]}"
    if isinstance(value, PurePath | torch.dtype | torch.device | bytes | complex | re.Pattern):
        return str(value)
    if depth == 0:
        raise Opaque(f"the data is nested more than {_DEPTH} deep")
    if isinstance(value, list | tuple | range):
        return [plain(each, depth - 1) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(each, depth - 1) for each in value), key=repr)
    if isinstance(value, Mapping):  # JSON turns a number into text, which then no longer finds its value.
        return {
            key if isinstance(key, str) else f"{OTHER_KEY}{key!r}": plain(value[key], depth - 1)
            for key in value
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: plain(getattr(value, field.name), depth - 1) for field in dataclasses.fields(value)
        }
    raise Opaque(f"a {type(value).__name__} is not data")


@contextmanager
def same_randomness() -> Iterator[None]:
    """Draw the same numbers every time, and leave the generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _outcome(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """To refuse an input is behaviour too, and has to come back like any other."""
    try:
        return plain(function(*args, **kwargs))
    except Exception as error:
        return f"raises {type(error).__name__}"


def _encodings(
    vocabulary: Mapping[str, int], encode: Callable[..., Any], decode: Callable[..., str]
) -> Aspects:
    """Its own tokens are encoded too, since a lost merge shows only in a text that needs it."""
    ids = sorted(vocabulary.values())
    ids = ids[:: max(len(ids) // _SAMPLED_TOKENS, 1)]
    groups = [ids[start : start + 20] for start in range(0, len(ids), 20)]
    return {
        "encoding": {text: _outcome(encode, text) for text in TEXTS}
        | {"a pair of texts": _outcome(encode, *TEXTS[:2])}
        | {f"tokens from {each[0]}": _outcome(lambda group: encode(decode(group)), each) for each in groups},
        "decoding": {f"tokens from {each[0]}": _outcome(decode, each) for each in groups},
    }


def _added(tokens: Mapping[int, Any]) -> Aspects:
    flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
    return {
        str(token): {"id": index, **{flag: getattr(token, flag, None) for flag in flags}}
        for index, token in tokens.items()
    }


@contextmanager
def _keeping_limits(backend: Any) -> Iterator[None]:
    """A call resets the padding and truncation of a tokenizer's backend, which a save writes."""
    padding, truncation = getattr(backend, "padding", None), getattr(backend, "truncation", None)
    try:
        yield
    finally:
        if padding:
            backend.enable_padding(**padding)
        if truncation:
            backend.enable_truncation(**truncation)


def _tokenizer(tokenizer: Any) -> Aspects:
    vocabulary = tokenizer.get_vocab()
    with _keeping_limits(getattr(tokenizer, "backend_tokenizer", None)):
        encodings = _encodings(vocabulary, lambda *texts: tokenizer(*texts, verbose=False), tokenizer.decode)
    roles = {
        role: str(token) for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
    }
    return {
        "vocabulary": vocabulary,
        "added_tokens": _added(tokenizer.added_tokens_decoder),
        "special_tokens": roles | {"all": sorted(map(str, tokenizer.all_special_tokens))},
        **{
            name: plain(getattr(tokenizer, name, None))
            for name in ("chat_template", "padding_side", "truncation_side", "model_max_length")
        },
        **encodings,
    }


def _backend_tokenizer(tokenizer: Any) -> Aspects:
    def encode(*texts: str) -> Aspects:
        encoding = tokenizer.encode(*texts)
        return {"ids": encoding.ids, "type_ids": encoding.type_ids}

    vocabulary = tokenizer.get_vocab()
    return {
        "vocabulary": vocabulary,
        "added_tokens": _added(tokenizer.get_added_tokens_decoder()),
        "padding": tokenizer.padding,
        "truncation": tokenizer.truncation,
        **_encodings(vocabulary, encode, lambda ids: tokenizer.decode(ids, skip_special_tokens=False)),
    }


def _config(settings: Any) -> Aspects:
    """A library keeps its own records under names that start with an underscore."""
    found = ((name.removeprefix("."), value) for name, value in settings_in("", settings))
    return {name: value for name, value in found if not name.startswith("_") and name != "processor_class"}


def _media_processor(processor: Any) -> Aspects:
    values = np.arange(40 * 56 * 3) * 37 % 256
    if rate := getattr(processor, "sampling_rate", None):
        output = _outcome(
            processor, (values / 128 - 1).astype(np.float32), sampling_rate=rate, return_tensors="pt"
        )
    else:
        output = _outcome(processor, values.astype(np.uint8).reshape(40, 56, 3), return_tensors="pt")
    return {**_config(processor.to_dict()), "output": output}


def _processor(processor: Any) -> Aspects:
    inner = {name: read(each) for name, each in vars(processor).items() if (read := _reader(each))}
    own = {name: each for name, each in processor.to_dict().items() if name not in inner}
    # It shares one file with its tokenizer, so either gets the other's template if it has none.
    tokenizer = inner.get("tokenizer", {})
    template = plain(getattr(processor, "chat_template", None)) or tokenizer.get("chat_template")
    tokenizer["chat_template"] = tokenizer.get("chat_template") or template
    return {
        **_config(own),
        "chat_template": template,
        **{f"{name}.{aspect}": value for name, each in inner.items() for aspect, value in each.items()},
    }


def _pipeline(pipeline: Any) -> Aspects:
    """Its config also names the class of each component, by a module path that a load may spell otherwise."""
    return _config({name: each for name, each in pipeline.config.items() if name not in pipeline.components})


def _sentence_model(model: Any) -> Aspects:
    names = ("prompts", "default_prompt_name", "similarity_fn_name", "activation_fn")
    return _config({name: getattr(model, name, None) for name in names} | {"modules": list(model._modules)})


def _attributes(value: Any) -> Aspects:
    """Of any other object, the attributes that are data. Functions are code, which no checkpoint holds."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, Mapping | Tensor | enum.Enum)
    data = plain(
        {name: each for name, each in vars(value).items() if not callable(each)} if is_object else value
    )
    if is_object and not data:
        raise Opaque(f"a {type(value).__name__} has no attribute that is data")
    return {"": data}


def _is_a(*names: str) -> Callable[[Any], bool]:
    """By name, so that no library is imported for a model that has no use for it."""
    return lambda value: any(base.__name__ in names for base in type(value).__mro__)


def _is_from(package: str, method: str) -> Callable[[Any], bool]:
    return lambda value: hasattr(type(value), method) and is_from(package, value)


def _has(attribute: str) -> Callable[[Any], bool]:
    return lambda value: not isinstance(value, nn.Module | Mapping) and hasattr(value, attribute)


def _configured(value: Any) -> Aspects:
    return {"class": type(value).__name__, **_config(value.config)}


PARTS = {
    "tokenizer": PartKind(_is_a("PreTrainedTokenizerBase"), _tokenizer),
    "backend tokenizer": PartKind(_is_from("tokenizers", "get_added_tokens_decoder"), _backend_tokenizer),
    "processor": PartKind(_is_a("ProcessorMixin"), _processor),
    "media processor": PartKind(
        _is_a("ImageProcessingMixin", "BaseVideoProcessor", "FeatureExtractionMixin"), _media_processor
    ),
    "pipeline": PartKind(_is_a("DiffusionPipeline"), _pipeline),
    "scheduler": PartKind(_is_a("SchedulerMixin"), _configured),
    "sentence model": PartKind(_is_from("sentence_transformers", "save_pretrained"), _sentence_model),
    "sentence module": PartKind(
        _is_from("sentence_transformers", "get_config_dict"), lambda each: _config(each.get_config_dict())
    ),
    "config": PartKind(
        _is_a("PreTrainedConfig", "PretrainedConfig", "GenerationConfig"), _config, held=False
    ),
    "object with a config": PartKind(_has("config"), _configured, held=False),
    "object with a state": PartKind(
        _has("state_dict"), lambda each: {"": plain(each.state_dict())}, held=False
    ),
    "data": PartKind(lambda value: not isinstance(value, nn.Module), _attributes, held=False),
}


def _reader(value: Any, held: bool = True) -> Callable[[Any], Aspects] | None:
    return next((each.read for each in PARTS.values() if each.held >= held and each.matches(value)), None)


def is_read_only(part: Any) -> bool:
    """Whether a load can only make a new one, as the part has no way to be loaded in place."""
    return _reader(part) is not None


def find_parts(model: nn.Module) -> dict[str, Any]:
    """What the model holds beside its tensors, by name. The model itself is named by its class."""
    found: dict[str, Any] = {}
    is_part: dict[type, bool] = {}
    for prefix, module in model.named_modules():
        owner = as_built(module)
        is_dict = owner is not module and (isinstance(owner, Mapping) or dataclasses.is_dataclass(owner))
        held = {
            f"{prefix}.{name}".lstrip("."): each
            for name, each in (vars(module) if owner is module else members(owner)).items()
            if name not in module._modules
            and each is not None
            and (owner is not module or name not in MODULES_OWN)
        }
        for name, each in {prefix or type(owner).__name__: owner, **held}.items():
            if type(each) not in is_part:
                is_part[type(each)] = _reader(each) is not None
            if (is_dict and each is not owner) or (
                is_part[type(each)] and id(each) not in map(id, found.values())
            ):
                found[clean_name(f"{name}.").rstrip(".")] = each
    return found


def read_parts(model: nn.Module) -> dict[str, Aspects | str]:
    """The aspects of each part, or the reason why it cannot be compared."""

    def read(part: Any) -> Aspects | str:
        reader = _reader(part, held=False)
        assert reader
        try:
            with same_randomness():
                return reader(part)
        except Opaque as error:
            return str(error)
        except Exception as error:  # A user's own tokenizer need not have every method.
            return f"reading it raised {type(error).__name__}"

    return {name: read(part) for name, part in find_parts(model).items()}


@dataclass(frozen=True)
class Change:
    """One value that differs. `keys` lead to it from its aspect."""

    part: str
    aspect: str
    keys: tuple[str | int, ...]
    saved: Any
    loaded: Any

    @property
    def is_lost_part(self) -> bool:
        return self.loaded is ABSENT and not self.aspect and not self.keys

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.part, self.aspect)))


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


def changes(loaded: Mapping[str, Aspects | str], saved: Mapping[str, Aspects | str]) -> Iterator[Change]:
    """How each saved part differs. A part that only the load has does no harm."""
    for part, before in saved.items():
        after = loaded.get(part, ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            for keys, old, new in _differences(before, after):
                yield Change(part, str(keys[0]), keys[1:], old, new)
        elif isinstance(before, dict) or after is ABSENT:
            yield Change(part, "", (), before, after)


def _differences(old: Any, new: Any) -> Iterator[tuple[tuple[str | int, ...], Any, Any]]:
    if old == new:
        return
    pairs: list[tuple[Any, Any, Any]]
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        if old == old or new == new:  # NaN equals NaN.
            yield (), old, new
        return
    for key, one, other in pairs:
        yield from (((key, *keys), a, b) for keys, a, b in _differences(one, other))
