"""Which architectures there are, and which class stands for each."""

import functools
from importlib.metadata import version

from pytest_ckpt.core.errors import CannotRun, canonical, choose
from pytest_ckpt.zoo.quirks import quirk_of

CORE: tuple[str, ...] = (
    "llama",
    "gemma2",
    "qwen3",
    "mixtral",
    "gpt2",
    "mamba",
    "bert",
    "xlm-roberta",
    "t5",
    "bart",
    "whisper",
    "llava",
    "vit",
)

# The tasks whose heads are preferred, best first: those that can tie, then those that hold the most of
# the architecture. An encoder that is also listed as a causal LM is so only with `is_decoder`, and
# the causal LM of an encoder-decoder or a multimodal model is a part of it.
_TASKS = (
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "VISION_2_SEQ",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "TEXT_TO_WAVEFORM",
    "CTC",
    "OBJECT_DETECTION",
    "ZERO_SHOT_OBJECT_DETECTION",
    "UNIVERSAL_SEGMENTATION",
    "",
)


def _tables() -> dict[str, dict[str, tuple[str, ...]]]:
    # Imported late, so that reading `CORE` costs neither torch nor transformers.
    from pytest_ckpt.compat.transformers import auto_tables

    return auto_tables()


def model_types() -> list[str]:
    """Every model type of the installed transformers that has an Auto model class."""
    return sorted({model_type for table in _tables().values() for model_type in table})


def resolve(name: str) -> tuple[str, str | None]:
    """The model type that `name` stands for, and the class if it names one."""
    if name in CORE:
        return name, None
    return _meanings()[choose("model", name, _meanings())]


@functools.cache
def _meanings() -> dict[str, tuple[str, str | None]]:
    owners: dict[str, list[str]] = {}
    for table in _tables().values():
        for model_type, names in table.items():
            for name in names:
                owners.setdefault(name, []).append(model_type)
    classes = {name: (_owner(name, types), name) for name, types in owners.items()}
    return {**{each: (each, None) for each in model_types()}, **classes}


def _owner(class_name: str, types: list[str]) -> str:
    """Of the types that share a class, the one that it is named after: `gpt2`, not `gpt-sw3`."""
    named = [each for each in types if class_name.lower().startswith(canonical(each).replace("-", ""))]
    return max(named, key=len, default=types[0])


def model_class(model_type: str, class_name: str | None = None) -> type:
    """The named class, or else the type's head that can tie where there is one."""
    from pytest_ckpt.compat.transformers import exported_class

    name = class_name or quirk_of(model_type).head or _preferred_head(model_type)
    try:
        return exported_class(model_type, name)
    except (ImportError, AttributeError, RuntimeError) as error:
        raise CannotRun(f"{name} cannot be imported: {' '.join(str(error).split())}") from error


def _preferred_head(model_type: str) -> str:
    tables = _tables()
    for task in (*_TASKS, *tables):
        if model_type in tables.get(task, ()):
            return tables[task][model_type][0]
    raise CannotRun(f"transformers {version('transformers')} has no Auto model class for {model_type!r}")
