"""A tokenizer needs its vocabulary, and must not give an id for which the embedding has no row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Folder, Invalid
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.inspection.layout import invalid_files
from pytest_ckpt.inspection.weights import weights_in

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|shared|word_embeddings|tok(en)?_embeddings?|embed_in|tokens_embed|embeddings?)"
    r"(\.base_layer)?\.weight$"
)
_TOO_FEW_ROWS = (
    "Tokens were added without resizing the model, or the tokenizer is another model's.",
    "Call model.resize_token_embeddings(len(tokenizer)) before you train and save.",
)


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
