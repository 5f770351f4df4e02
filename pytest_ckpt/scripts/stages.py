"""Bring forward what a long run begins late, such as training of frozen layers, an average, or its saves.

A stage is known by the name and the value of its setting, so every file and function gets the same number.
"""

import re
from collections.abc import Mapping

_KINDS = {
    "freezing": r"freez\w*(epoch|step|iter)|(epoch|step|iter)\w*freez",
    "average": r"(?<![a-z])(ema|swa)_\w*(start|begin|after)|(start|begin)_(ema|swa)",
    "decay": r"(lr|decay)_(every|interval|period)",
    "discriminator": r"(?<![a-z])(disc|discriminator|gan|adv)_\w*start",
    "saving": r"(save|saving|ckpt|checkpoint)\w*_(after|start|begin)|(start|begin)_sav",
}
MAY_NAME_A_STAGE = f"(?i:{'|'.join(_KINDS.values())})".encode()
_LENGTH = re.compile(r"((max|num|total|n|train)_)*(?P<unit>epoch|step|iter)(s|ations)", re.IGNORECASE)
_EARLY_STEP = 3  # It lies between two saves.


def stage_in(name: str) -> str:
    """The kind of stage whose beginning a setting of this name gives, if any."""
    return next((kind for kind, names in _KINDS.items() if re.search(names, name, re.IGNORECASE)), "")


def early_stages(constants: Mapping[str, int]) -> dict[tuple[str, int], int]:
    """By its kind and its real beginning, when the first stage of each kind begins in a short run.

    Later ones keep their order by staying where they are. One beyond the run's end is switched off.
    """
    ends = {match["unit"].lower(): n for name, n in constants.items() if (match := _LENGTH.fullmatch(name))}
    epochs, steps = ends.pop("epoch", 0), max(ends.values(), default=0)
    latest_first = sorted(
        ((start, name.lower()) for name, start in constants.items() if start > 0), reverse=True
    )
    firsts = {kind: (start, name) for start, name in latest_first if (kind := stage_in(name))}
    early = {}
    for kind, (start, name) in firsts.items():
        if kind == "saving" or (start < epochs and not re.search("step|iter", name)):
            early[kind, start] = 1
        elif _EARLY_STEP < start < steps and "epoch" not in name:
            early[kind, start] = _EARLY_STEP
    return early
