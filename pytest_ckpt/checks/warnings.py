"""A load must not warn, nor list a key as missing, unexpected or mismatched."""

import re
from collections.abc import Collection, Iterator

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.errors import PREFIXED
from pytest_ckpt.checks.record import Comparison, RoundTrip, Setup, for_each_model
from pytest_ckpt.checks.tensors import may_be_missing
from pytest_ckpt.core.events import Warned
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.state.wrappers import clean_name

_WARNED = (
    "The loader is not content with the checkpoint, and everyone who loads it will be told so.",
    "Mend what it names. If it is harmless, accept it with --ckpt-allow-warning=PATTERN.",
)


@for_each_model
def the_load_is_silent(comparison: Comparison, trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    if trip.step is not None and comparison.differences.tensors:  # The one finding of a resume says it all.
        yield NotRun("the weights did not come back")
        return

    def is_allowed(text: str) -> bool:
        return any(re.search(pattern, text) for pattern in setup.allow_warnings)

    assert trip.load
    log, loader, explained = (
        trip.load.ranks[comparison.rank],
        comparison.loader,
        may_be_missing(comparison, trip),
    )
    # What a constructor says, or the start of any training run, is not about the checkpoint.
    usual = {*log.of(Warned, "construct"), *(trip.save.events(Warned, "begin") if trip.save else ())}
    said = [event.text for event in log.of(Warned, "load") if event not in usual]
    accepted = {
        word.rstrip(".") for text in filter(is_allowed, said) for word in re.findall(r"[\w.-]+", text)
    }
    missed = explained & blame.not_found(loader)
    messages = [text[:3000] for text in said if not is_allowed(text) and not _lists_only(text, missed)]
    keys = {
        "missing": loader.missing - explained,
        "unexpected": loader.unexpected,
        "mismatched": {*loader.mismatched},
    }
    reported = {
        kind: sorted(name for name in names if name not in accepted and not is_allowed(f"{kind} key: {name}"))
        for kind, names in keys.items()
    }
    if extra := reported["unexpected"]:
        yield blame.upstream(trip, _unexpected(extra, comparison, trip))
    lists = [f"the loader lists {kind} keys: {listed(names)}" for kind, names in reported.items() if names]
    if lists or messages:
        names = sorted({name for names in reported.values() for name in names})
        yield Finding("load-warned", names, "\n".join([*lists, *messages]), *_WARNED)


def _unexpected(keys: list[str], comparison: Comparison, trip: RoundTrip) -> Finding:
    if not trip.files.unread and not any(copy.key.endswith(keys[0]) for copy in trip.files.every_copy()):
        message = f"the load offers {listed(keys)}, which the model lacks"
        advice = (
            "No file holds that key, so the load renames it.",
            "Hand the model the keys as they were saved.",
        )
    else:
        message = f"the checkpoint holds {listed(keys)}, which the model lacks"
        advice = (
            "The key names no tensor of the model.",
            "Save the state dict of the model that will load it.",
        )
        if clean_name(keys[0]).removeprefix("module.") in comparison.expected.tensors:
            advice = PREFIXED
    return Finding("tensor-unexpected", keys, message, *advice)


def _lists_only(message: str, explained: Collection[str]) -> bool:
    """Whether a warning quotes keys that the loader may miss, and no other name."""
    quoted = re.findall(r"""['"]([\w.]+)['"]""", message)
    return bool(quoted) and all(name in explained for name in quoted)
