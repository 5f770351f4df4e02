"""What the guard has kept a script from doing, and whether that is why it has failed."""

from collections.abc import Iterator

from pytest_ckpt.core.events import Launch, Note, Raised
from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.scripts.guard.rules import Act, Stopped
from pytest_ckpt.scripts.shells import NoProgram

LACKS_A_PACKAGE = ("ModuleNotFoundError", "ImportError", "PackageNotFoundError", NoProgram.__name__)
OFFLINE = ("ConnectionError", "URLError", "HTTPError", "HfHubHTTPError")
_OF_THE_CODE = ("TypeError", "NameError", "AttributeError", "SyntaxError")
# For each act: what happened, why, and what would let the test go on.
_WORDING: dict[Act, tuple[str, str, str]] = {
    "write": (
        "a write to {} was refused",
        "pytest-ckpt lets a script write only to scratch, so that a tiny model cannot replace real files.",
        "Give the script {out} in place of this path, by an argument or by an environment variable. "
        "Relative paths work too.",
    ),
    "send": (
        "sending to {} was refused",
        "pytest-ckpt lets nothing but reads leave the test, and has no stand-in for this client.",
        "Pass the argument that switches this upload off.",
    ),
    "connect": (
        "a connection to {} was refused",
        "pytest-ckpt lets nothing but reads leave the test, and cannot tell what this connection does.",
        "Pass the argument that switches it off. If it is a protocol other than HTTP and only reads, pass "
        "--ckpt-unconfined.",
    ),
    "start": (
        "starting `{}` was refused",
        "pytest-ckpt cannot confine another program on this machine, so it could change or send real files.",
        "If the program harms nothing, pass --ckpt-unconfined.",
    ),
    "hold": (
        "the command for {} was held back",
        "pytest-ckpt runs no program that uploads or calls a scheduler. Its stand-in does nothing.",
        "Pass the argument that skips this command, or fetch what it would bring beforehand.",
    ),
    "signal": (
        "a signal to {} was refused",
        "pytest-ckpt lets a script signal only the processes that it has started.",
        "Pass the argument that skips this step.",
    ),
}
_MOST_NOTES = 5


def is_of_the_machine(error: Raised) -> bool:
    """Whether a package or the network is missing, which no other way to shorten the run would bring."""
    return error.kind in (*LACKS_A_PACKAGE, *OFFLINE)


def stopped_by_us(launch: Launch, ending: str) -> Finding | None:
    """The finding for a run that failed with the message `ending`, if the plugin may have caused that.

    It may have if the error names a place that was refused, or if the script has not trained since. No
    refused write is to blame for an error of the network, of a package or of the code's own names and types.
    """
    stops = sorted(launch.events(Stopped), key=lambda stop: stop.at)
    traces = [error.trace for error in launch.events(Raised)]
    named = [stop for stop in stops if stop.act != "hold" and any(stop.place in trace for trace in traces)]
    is_apart = any(is_of_the_machine(error) or error.kind in _OF_THE_CODE for error in launch.events(Raised))
    recent = [stop for stop in stops if not (stop.was_survived or (is_apart and stop.act == "write"))]
    if not (suspects := named or recent):
        return None
    _, cause, fix = _WORDING[(stop := suspects[-1]).act]
    message = f"{_told(stop)}\n{ending}" if named else f"{_told(stop)}, and then the run failed:\n{ending}"
    return unverified(message, fix, names=[stop.place], cause=cause)


def notes_of_stops(launch: Launch) -> Iterator[Note]:
    stops = list(dict.fromkeys(launch.events(Stopped)))
    for place in dict.fromkeys(stop.place for stop in stops if stop.act == "hold"):
        yield Note(f"nothing was sent to {place}")
    if not launch.ok:
        return
    # Even `git diff` tries to refresh the index.
    refused = [stop for stop in stops if stop.act != "hold" and not stop.place.endswith(".git/index.lock")]
    for stop in refused[:_MOST_NOTES]:
        yield Note(f"{_told(stop)}, and the script went on")
    if len(refused) > _MOST_NOTES:
        yield Note(f"{len(refused) - _MOST_NOTES} more writes or connections were refused")


def _told(stop: Stopped) -> str:
    where = f"at {stop.by}" if stop.by.rpartition(":")[2].isdigit() else f"in {stop.by}"
    return f"{_WORDING[stop.act][0].format(stop.place)}, {where}" + f" ({stop.reason})" * bool(stop.reason)
