"""Bring forward what a long run begins late, such as training of frozen layers, an average, or its saves.

A stage is known by the name and the value of its setting, so every file and function gets the same number.
"""

import re
from collections.abc import Mapping

_KINDS = (
    r"free?z\w*(epoch|step|iter)|(epoch|step|iter)\w*free?z",
    r"(^|_)(ema|swa)_\w*(start|begin|after)|(start|begin)_(ema|swa)",
    r"(lr|decay)_(every|interval|period)",
    r"(^|_)(disc|discriminator|gan|adv)_\w*start",
)
_FIRST_SAVE = r"(save|saving|ckpt|checkpoint)\w*_(after|start|begin)|(start|begin)_sav"
_ANY = re.compile("|".join((*_KINDS, _FIRST_SAVE)), re.IGNORECASE)
MAY_NAME_A_STAGE = (
    rb"(?i:freez|(ema|swa)_|_(ema|swa|after|start|begin|sav)|(lr|decay)_(every|interval|period))"
)
_LENGTH = re.compile(
    r"((max|num|total|n|train)_)*(train_)?(?P<unit>epoch|step|iter)(s|ations)", re.IGNORECASE
)
_EARLY_STEP = 3  # It lies between two saves.


def is_a_stage(name: str) -> bool:
    return bool(_ANY.search(name))


def early_stages(constants: Mapping[str, int]) -> dict[int, int]:
    """By its real beginning, when the first stage of each kind begins in a short run.

    Later ones keep their order by staying where they are. One beyond the run's end is switched off.
    """
    ends = {match["unit"].lower(): n for name, n in constants.items() if (match := _LENGTH.fullmatch(name))}
    epochs, steps = ends.pop("epoch", 0), max(ends.values(), default=0)
    early = {n: 1 for name, n in constants.items() if n > 0 and re.search(_FIRST_SAVE, name, re.IGNORECASE)}
    for kind in _KINDS:
        found = [(n, name.lower()) for name, n in constants.items() if n > 0 and re.search(kind, name, re.I)]
        for start, name in sorted(found)[:1]:
            if start < epochs and not re.search("step|iter", name):
                early[start] = 1
            elif _EARLY_STEP < start < steps and "epoch" not in name:
                early[start] = _EARLY_STEP
    return early
