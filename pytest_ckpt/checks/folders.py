"""Judge what a route or a script has saved by the checks of `inspect`, which need no source model.

A new row of `inspection.inspect.CHECKS` thereby applies to routes, scripts and folders alike.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.files import each_file_is_the_live_model
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.inspection import companions, inspect, values
from pytest_ckpt.inspection.weights import STANDARD

_STAND_IN = 8
"""A model whose tokenizer has this many times its rows is a tiny one that stands in for the real one."""


@dataclass(frozen=True)
class SavedFolder:
    """`label` says in a finding which save this is. `for_libraries` has only the weights that those read.

    It is None where another check has already found the weights wrong, or where they are partial on purpose.
    """

    whole: Folder
    for_libraries: Folder | None
    label: Callable[[Finding], Finding]
    source: Collection[str] = ()
    """The tensors of a route's model, which may hold the model of the config inside it."""


def saved_folders(record: Record) -> list[SavedFolder]:
    if record.script:
        return list(_of_a_script(record.script))
    # A built-in route builds from the config that it wrote, and any other failure says more.
    return [
        SavedFolder(
            trip.folder,
            None
            if record.setup.built_in_route or trip.reference.left_out or not trip.came_back
            else trip.folder,
            trip.labelled,
            trip.reference.expected.tensors.keys(),
        )
        for trip in record.saves()
        if trip.folder and trip.reference
    ]


def _of_a_script(runs: ScriptRuns) -> Iterator[SavedFolder]:
    """A folder may be filled over several steps, so it is judged as the last of them left it."""
    if not runs.whole.launch.ok or any(
        isinstance(each, Finding) for each in each_file_is_the_live_model(runs)
    ):
        return
    last = {PurePath(name).parent: save for save in runs.whole.saves for name in save.written}
    for home, save in last.items():
        names = [name for name in save.folder.files if PurePath(name).parent == home]
        # A file under a name of the script's own is for its own loader, and may hold a rank's share.
        known = [
            name for name in names if name not in save.folder.contents or _is_standard(save.folder, name)
        ]
        is_sharded = any(model.sharded_by for model in runs.whole.models(save.step))
        earlier = {name for name in names if name not in save.written and name not in known}
        label = partial(_placed, f"in {runs.shown(str(home))}, after step {save.step}")
        whole = _part_of(save.folder, home, known if is_sharded else [n for n in names if n not in earlier])
        standard = _part_of(save.folder, home, known)
        yield SavedFolder(
            whole, standard if "config.json" in standard.files and standard.contents else None, label
        )


def _placed(place: str, finding: Finding) -> Finding:
    return replace(finding, message=f"{finding.message}\n{place}")


def _is_standard(folder: Folder, name: str) -> bool:
    return bool(STANDARD.fullmatch(PurePath(folder.whole_of(name)).name)) or name.endswith(".model")


def _part_of(folder: Folder, home: PurePath, names: Collection[str]) -> Folder:
    short = {name: PurePath(name).name for name in names}
    return Folder(
        folder.path / home,
        list(short.values()),
        {short[name]: contents for name, contents in folder.contents.items() if name in short},
        {short[name]: why for name, why in folder.invalid.items() if name in short},
        [short[name] for name in folder.unknown if name in short],
        shards={short[name]: PurePath(whole).name for name, whole in folder.shards.items() if name in short},
    )


def _findings(remarks: Iterable[Remark]) -> list[Finding]:
    return [remark for remark in remarks if isinstance(remark, Finding)]


def tokenizers_and_configs_fit(record: Record) -> Iterator[Remark]:
    """Whether or not the load reads them."""
    if not (folders := saved_folders(record)):
        yield NotRun("no save finished with the right tensors")
    for saved in folders:
        for overflow in (
            overflow
            for overflow in companions.overflows(saved.whole)
            if isinstance(overflow, companions.Overflow)
        ):
            is_stand_in = overflow.ids > _STAND_IN * overflow.rows
            yield Note(overflow.finding().message) if is_stand_in else saved.label(overflow.finding())
        if saved.for_libraries is None:
            continue
        findings = _findings(companions.tensors_fit_their_configs(saved.for_libraries))
        if not saved.source:
            yield from map(saved.label, _findings(values.tensors_are_plain(saved.for_libraries)))
        # A route may keep a library's model inside its own, whose load has shown that it finds every tensor.
        missing = [finding.names[0] for finding in findings if finding.code == "tensor-missing"]
        if not any(_is_nested(name, saved.source) for name in missing):
            yield from map(saved.label, findings)


def _is_nested(name: str, source: Collection[str]) -> bool:
    """Whether the source has this tensor under another prefix than the library's, or under a further one."""
    prefix, _, rest = name.partition(".")
    ending = name if "." not in rest or any(key.startswith(f"{prefix}.") for key in source) else rest
    return any(f".{key}".endswith(f".{ending}") for key in source if key != name)


def the_files_agree(record: Record) -> Iterator[Remark]:
    """Every other check of `inspect`, such as that all files are of one step."""
    folders = [saved for saved in saved_folders(record) if record.script or saved.for_libraries]
    if not folders:
        yield NotRun("no save of yours finished with the right tensors")
    checks = [check.judge for check in inspect.CHECKS if check.concern is inspect.Concern.AGREEMENT]
    for saved in folders:
        found = (finding for check in checks for finding in _findings(check(saved.whole)))
        yield from (saved.label(finding) for finding in found if finding.code != "unverified")
