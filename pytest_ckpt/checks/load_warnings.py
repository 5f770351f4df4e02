"""Decide which of the things that a load said are findings."""

import re
from collections.abc import Collection, Sequence

from torch import nn
from transformers import PreTrainedModel

from pytest_ckpt.compat import bookkeeping
from pytest_ckpt.compat.transformers_models import construct_again
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.listening import Heard, listening

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def judge_load(
    heard: Heard,
    model: nn.Module,
    said_by_build: Sequence[str],
    allowed: Sequence[str],
    explained: Collection[str],
) -> list[Finding]:
    """`explained` are names that may be missing: a surviving tie fills them, or the route leaves them out."""

    def is_allowed(text: str) -> bool:
        return any(re.search(pattern, text) for pattern in (*allowed, *bookkeeping.NOTICES))

    accepted = " ".join(message for message in heard.messages if is_allowed(message))
    messages = [each for each in heard.messages if not is_allowed(each) and not _lists_only(each, explained)]
    if messages:
        with listening() as construction:
            construct_again(model)
        # A transformers model may have been built by a load, whose warnings excuse nothing.
        usual = [*construction.messages, *(() if isinstance(model, PreTrainedModel) else said_by_build)]
        messages = [tidy(message) for message in messages if message not in usual]

    keys = {
        "missing": heard.missing - set(explained),
        "unexpected": heard.unexpected,
        "mismatched": heard.mismatched,
    }
    reported = {
        kind: sorted(name for name in names if name not in accepted and not is_allowed(f"{kind} key: {name}"))
        for kind, names in keys.items()
    }
    lists = [f"the loader lists {kind} keys: {listed(names)}" for kind, names in reported.items() if names]
    findings = []
    if extra := reported["unexpected"]:
        cause = "The names have a wrapper's prefix, or a layer was renamed or removed."
        fix = "Save the state dict of the model that will load it, and load with strict=True."
        message = f"the checkpoint holds {listed(extra)}, which the model lacks"
        findings.append(Finding("tensor-unexpected", extra, message, cause, fix))
    if lists or messages:
        names = sorted({name for names in reported.values() for name in names})
        cause = "The loader is not content with the checkpoint, and everyone who loads it will be told so."
        fix = "Mend what it names. If it is harmless, accept it with --ckpt-allow-warning=PATTERN."
        findings.append(Finding("load-warned", names, "\n".join([*lists, *messages]), cause, fix))
    return findings


def tidy(message: str) -> str:
    return _COLOUR.sub("", message).strip()[:3000]


def _lists_only(message: str, explained: Collection[str]) -> bool:
    """Whether the message reports missing keys, all of which are explained."""
    quoted = re.findall(r"""['"]([\w.]+)['"]""", message)
    is_about_missing = "missing" in message.lower() and "unexpected" not in message.lower().replace(
        "unexpected_keys=[]", ""
    )
    return is_about_missing and bool(quoted) and all(name in explained for name in quoted)
