"""Start a script's command once, and see it to its end."""

from functools import partial

from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.job import Placement, Settings
from pytest_ckpt.scripts.imports import file_of, import_ahead, import_learnt, imported_by
from pytest_ckpt.scripts.run import run_script
from pytest_ckpt.scripts.spec import RunSpec
from pytest_ckpt.workers.holding import Hold
from pytest_ckpt.workers.launch import imported_by_ranks, launch
from pytest_ckpt.workers.other_seed import launch_there
from pytest_ckpt.workers.pickling import claim


def start_command(spec: RunSpec, placement: Placement, settings: Settings, hold: Hold | None) -> Launch:
    """A run with entropy of its own is forked from the second server, whose hash seed differs."""
    call = partial(_launch, spec, placement, settings, hold)
    if spec.entropy:
        return launch_there(call, ahead=partial(_import_all, spec, imported_by_ranks()))
    import_learnt(imported_by_ranks(), spec.command)
    return call()


def _import_all(spec: RunSpec, learnt: list[str]) -> None:
    import_ahead(imported_by(spec.command))
    import_learnt(learnt, spec.command)


def _launch(spec: RunSpec, placement: Placement, settings: Settings, hold: Hold | None) -> Launch:
    claim(str(file_of(spec.command)))
    limits = settings.timeout, settings.native_stack
    return launch(partial(run_script, spec), placement, spec.sandbox.folder, *limits, hold=hold)
