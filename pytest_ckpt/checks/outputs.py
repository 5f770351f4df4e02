"""A model whose tensors came back has to compute the same, on every rank."""

from collections.abc import Iterator

from pytest_ckpt.checks.record import RoundTrip, Setup, for_each_trip
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.recording.events import Computed
from pytest_ckpt.recording.outputs import Trace
from pytest_ckpt.state.tensors import difference

_HIDDEN_STATE = (
    "The tensors came back, but something else that the forward pass reads did not.",
    "Keep such state in the config, in a registered buffer, or in get_extra_state(). "
    "Layers in a plain list or dict are not saved: use nn.ModuleList or nn.ModuleDict.",
)


@for_each_trip
def outputs_are_equal(trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
    assert trip.reference
    source = trip.reference.computed
    upcast = [name for comparison in trip.comparisons for name in comparison.upcast]
    if trip.step is not None:
        yield NotRun("the losses of training are compared instead")
    elif not source.outputs:
        yield from _blind(source.obstacle or "the golden has none")
    elif (
        trip.load is None
        or not trip.comparisons
        or any(comparison.differences.tensors for comparison in trip.comparisons)
    ):
        yield NotRun("the tensors did not come back")
    elif trip.drift.environment:
        yield from _blind(trip.drift.environment)
    elif upcast:
        yield from _blind(f"the model loads {listed(upcast)} as float32 on purpose")
    elif not trip.load.ok:
        yield NotRun("the forward pass did not end")
    else:
        for rank in trip.load.ranks:
            control = trip.control.ranks[rank.index] if trip.control else None
            controls = control.of(Computed) if control else []
            place = ""
            if control and controls and controls[0].digests() == source.digests():
                place = _first_difference(rank.of(Trace), control.of(Trace))
            for computed in rank.of(Computed):
                yield from _judge(computed, source, controls, rank.index, place)


def _first_difference(loaded: list[Trace], source: list[Trace]) -> str:
    """A line that says where the two forward passes part, if both were traced."""
    if not loaded or not source:
        return ""
    for (name, digests), (source_name, expected) in zip(loaded[0].calls, source[0].calls, strict=False):
        if name != source_name:
            ran = source_name or "none"
            return f"\nthe loaded model runs {name or 'no layer'} where the saved one ran {ran}"
        if digests != expected and name:
            return f"\nthe first layer whose output differs is {name}"
    return "\nevery layer's output is the same, so the difference arises in the model's own forward"


def _blind(reason: str) -> list[Remark]:
    return [Note(f"outputs were not compared: {reason}"), NotRun(reason)]


def _judge(
    loaded: Computed, source: Computed, controls: list[Computed], rank: int, place: str
) -> list[Remark]:
    """`controls` are the outputs of the source built anew: bare, and then wrapped if the loaded model is.

    Outputs that vary from pass to pass are excused only if the source's do too. A load can bring that on,
    by leaving a tensor without values.
    """
    found, expected = loaded.digests(), source.digests()
    if found == expected:
        return []
    if loaded.varies and all(control.varies or control.obstacle for control in controls[-1:]):
        return _blind("two forward passes of one model differ")
    if len(controls) > 1 and controls[0].digests() == expected:  # A wrapper may change the last bits.
        if controls[1].obstacle:
            return _blind(f"the wrapped model refuses the inputs ({controls[1].obstacle})")
        source, expected = controls[1], controls[1].digests()
    names = [name for name in {**expected, **found} if found.get(name) != expected.get(name)]
    if loaded.obstacle:
        names, message = [], f"the loaded model raises on inputs that the saved one took: {loaded.obstacle}"
    elif not names:
        return []
    elif (now := loaded.outputs.get(names[0])) is None or (was := source.outputs.get(names[0])) is None:
        message = f"{names[0]}: {'is no longer returned' if now is None else 'is new'}"
    elif (now.dtype, now.shape) != (was.dtype, was.shape):
        message = f"{names[0]}: {was.dtype} {was.shape} became {now.dtype} {now.shape}"
    else:
        message = f"{names[0]}: {difference(names[0], now.read(), was.read())}"
    return [Finding("output-changed", names, message + place, *_HIDDEN_STATE, [rank])]
