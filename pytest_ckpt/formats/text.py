"""The files beside the weights: JSON, and a SentencePiece model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_ckpt.formats.readers import Contents, Damage, Invalid

_OF_A_MODEL = re.compile(
    r"(config|(adapter|generation|tokenizer|preprocessor|processor|scheduler)_config|tokenizer|vocab"
    r"|added_tokens|special_tokens_map|chat_template|model_index|.*\.index(\..+)?)\.json"
)


def describes_a_model(name: str) -> bool:
    """Whether `from_pretrained` opens a JSON file of this name."""
    return bool(_OF_A_MODEL.fullmatch(name))


def load_json(file: Path) -> Any:
    """Decode as transformers does, which accepts only UTF-8 without a byte-order mark."""
    try:
        return json.loads(file.read_text("utf-8"))
    except RecursionError:
        raise Invalid("is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise Invalid(f"is not valid JSON: {error}" if file.stat().st_size else "is empty") from None


def check_json(file: Path) -> None:
    """A file that a library reads must be a JSON object. Any other, such as a log, must not be cut off."""
    if (describes_a_model(file.name) or file.name == "trainer_state.json") and not _is_a_scripts_own(file):
        if not isinstance(load_json(file), dict):
            raise Invalid("is not a JSON object")
    elif bytes(16) in (data := file.read_bytes().strip()):
        raise Invalid("has zeros where its text should be", Damage.ALTERED)
    elif data.startswith((b"{", b"[")):
        bare = re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", data)
        if bare.count(b"{") + bare.count(b"[") > bare.count(b"}") + bare.count(b"]"):
            load_json(file)


def _is_a_scripts_own(file: Path) -> bool:
    """A script may keep its settings as YAML in a `config.json`, where no library's weights need it."""
    if file.name != "config.json" or any(
        each.suffix in (".safetensors", ".bin") for each in file.parent.iterdir()
    ):
        return False
    return file.read_bytes().strip()[:1] not in (b"{", b"")


def read_sentencepiece(file: Path) -> Contents | None:
    """A protobuf message: field 1 for each piece, then 2 for the trainer and 3 for the normalizer."""
    if not re.fullmatch(r"(tokenizer|spiece|sentencepiece.*|spm)\.model|.*\.spm", file.name):
        return None
    data = file.read_bytes()
    if data[:1] not in b"\n":  # Some files of these names are tiktoken's text.
        return Contents({})
    try:
        fields = list(_fields(data))
    except IndexError:
        fields = []
    if 3 not in fields:
        raise Invalid("is not a whole SentencePiece model")
    return Contents({}, values={"pieces": fields.count(1)})


def _fields(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        length, position = _varint(data, position)
        position += length if tag & 7 == 2 else 0
        if position > len(data):
            raise IndexError
        yield tag >> 3


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * shift
        if byte < 128:
            return value, position + shift + 1
    raise IndexError
