"""Bring forward what a long run begins late, such as training of frozen layers, an average, or its saves.

A stage is known by the name and the value of its setting, so every file and function gets the same number.
"""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from pytest_ckpt.scripts.roles import UNIT
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, name_of, names_in, nodes_in

WARM_UP, SWITCH, FREEZING = "warm-up", "switch", "freezing"
BY_THEIR_USE = (WARM_UP, SWITCH)
"""These kinds are moved only if the source has a use of them that a restart can get wrong."""
_KINDS = {
    FREEZING: r"freez\w*(epoch|step|iter)|(epoch|step|iter)\w*freez",
    "average": r"(?<![a-z])(ema|swa)_\w*(start|begin|after)|(start|begin)_(ema|swa)",
    "decay": r"(lr|decay)_(every|interval|period)",
    "discriminator": r"(?<![a-z])(disc|discriminator|gan|adv)_\w*start",
    WARM_UP: r"warm_?(up)?_?epoch",
    SWITCH: r"(switch|stage|phase|fine_?tun|change|close|stop_aug)\w*epoch|epoch\w*(switch|stage|phase)",
    "saving": r"(save|saving|ckpt|checkpoint)\w*_(after|start|begin)|(start|begin)_sav"
    r"|^(min_)?save_(min_|from_)?epoch$",
}
SCHEDULES_STEP = r"sch\w*\.step\("
BEGINNING = re.compile(
    f"requires_grad|unfreeze|add_param_group|update_parameters|{SCHEDULES_STEP}", re.IGNORECASE
)
MAY_USE_A_STAGE = re.compile(
    f"if .*({'|'.join(map(_KINDS.__getitem__, BY_THEIR_USE))})".encode(), re.IGNORECASE
)
_ENDING = re.compile(r"exit|quit|done|finish|stop|running|keep|continu", re.IGNORECASE)
_FINAL = re.compile(r"sav|dump|export|test|eval", re.IGNORECASE)
RESUMED = re.compile(r"start|first|init|resum|last|cur")
_LOOKS = re.compile(
    r"plot|draw|show|vis|sample$|generat|valid|infer|predict|report|metric|no_grad", re.IGNORECASE
)
_CHANGES_NOTHING = re.compile(
    rf"{_LOOKS.pattern}|print|log|info|warn|debug|write|add_(scalar|image|hist|text)|profil"
    r"|sync|barrier|collect|cache|sleep|set_(epoch|desc|postfix)"
    r"|^(copy|copyfile|move|rename|remove|system|run|start)$|upload|push",
    re.IGNORECASE,
)
MAY_NAME_A_STAGE = (
    f"(?i:{'|'.join(_KINDS.values())}|{BEGINNING.pattern}|if .*(epoch|step|iter).*(==|>| in ))".encode()
)
LENGTH = re.compile(
    r"((max|num|total|n|train)_?)*(epoch|step|iter)(s|ations)|(max|total)_iter|(max|num|total|n|end)_?epoch",
    re.IGNORECASE,
)
EARLY_STEP = 3  # It lies between two saves.


@functools.cache
def stage_in(name: str) -> str:
    """The kind of stage whose beginning a setting of this name gives, if any."""
    return next((kind for kind, names in _KINDS.items() if re.search(names, name, re.IGNORECASE)), "")


def early_stages(constants: Mapping[str, int], has_time: bool) -> dict[tuple[str, int], int]:
    """By its kind and its real beginning, when the first stage of each kind begins in a short run.

    Later ones keep their order by staying where they are. One beyond the run's end is switched off.
    If the run `has_time` for a further epoch, a restart comes before what is done only once.
    """
    epochs, steps = ends_in(constants)
    latest_first = sorted(
        ((start, name.lower()) for name, start in constants.items() if start > 0), reverse=True
    )
    firsts = {kind: (start, name) for start, name in latest_first if (kind := stage_in(name))}
    early = {}
    for kind, (start, name) in firsts.items():
        if start < epochs and not re.search("step|iter", name):
            # A ramp divides by one less.
            is_later = kind == WARM_UP or (has_time and kind in (FREEZING, SWITCH))
            early[kind, start] = min(start, 1 + is_later)
        elif EARLY_STEP < start < steps and "epoch" not in name:
            early[kind, start] = EARLY_STEP
    return early | {("saving", start): 1 for start, name in latest_first if stage_in(name) == "saving"}


def stages_used_in(tree: ast.Module) -> Iterator[str]:
    """A warm-up on one side of which a schedule is stepped, and a switch that is made in one epoch alone."""
    for branch in (node for node in nodes_in(tree) if isinstance(node, ast.If)):
        names = list(names_in(branch.test))
        if any("epoch" in name and not stage_in(name) for name in names):
            kinds = set(map(stage_in, names))
            if WARM_UP in kinds and re.search(SCHEDULES_STEP, ast.unparse(branch)):
                yield WARM_UP
            if SWITCH in kinds and is_a_switch(branch):
                yield SWITCH


def is_a_switch(branch: ast.If) -> bool:
    """Whether it sets something once, at some count."""
    flags = {name_of(node.operand) for node in ast.walk(branch.test) if isinstance(node, ast.UnaryOp)}
    tests = (node for node in ast.walk(branch.test) if isinstance(node, ast.Compare))
    flags |= {name_of(test.left) for test in tests if isinstance(test.ops[0], ast.Is)}
    is_once = _is_exact(branch.test) or not flags.isdisjoint(assigned_in(branch.body) - {""})
    return is_once and sets_something(branch)


def sets_something(branch: ast.If) -> bool:
    """By an assignment or a call, and neither saves, evaluates nor ends the training."""
    nodes = (node for statement in branch.body for node in ast.walk(statement))
    calls = (node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    changes = assigned_in(branch.body) | {
        name for call in calls if not _CHANGES_NOTHING.search(name := name_of(call.func))
    }
    others = (calls_in(branch.body) | changes) - {"eval"}  # By itself, that freezes a norm.
    is_final = any(map(_FINAL.search, others)) or ("eval" in changes and any(map(_LOOKS.search, others)))
    return bool(changes) and not (is_final or ends_the_training(branch))


def ends_the_training(branch: ast.If) -> bool:
    """Or this round of it."""
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    leaves = any(isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise) for node in nodes)
    return leaves or any(map(_ENDING.search, calls_in(branch.body) | assigned_in(branch.body)))


def _is_exact(test: ast.expr) -> bool:
    """As `epoch == 30 or epoch == 60` is, and `epoch in (30, 60) and rank == 0`."""
    match test:
        case ast.BoolOp(ast.Or(), tests):
            return all(map(_is_exact, tests))
        case ast.BoolOp(ast.And(), tests):
            return any(_is_exact(each) and any(map(UNIT.search, names_in(each))) for each in tests)
        case ast.Compare(left, [ast.Eq() | ast.In()]):
            return not isinstance(getattr(left, "op", None), ast.Mod)
    return False


def early_milestones(real: Sequence[int], constants: Mapping[str, int]) -> dict[int, int]:
    """When a short run first decays its rate. A restart may keep the first decay, and miscount the second."""
    (epochs, steps), first = ends_in(constants), min(real)
    early = (1, 2) if first < epochs else (EARLY_STEP, 2 * EARLY_STEP + 1)
    return dict(zip(sorted(real), early, strict=False)) if early[-1] < first < max(epochs, steps) else {}


def ends_in(constants: Mapping[str, int]) -> tuple[int, int]:
    """The epochs and the steps of the real run, or 0 where no setting gives them."""
    ends = {name.lower(): end for name, end in constants.items() if LENGTH.fullmatch(name)}
    epochs = max((end for name, end in ends.items() if "epoch" in name), default=0)
    return epochs, max((end for name, end in ends.items() if "epoch" not in name), default=0)
