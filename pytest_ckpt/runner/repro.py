"""Write the script that shows a failure again. Users' text enters it only as string literals."""

import copy
import os
import pickle
import pprint
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PretrainedConfig

from pytest_ckpt.compat.transformers_configs import stored_settings
from pytest_ckpt.core.result import Finding
from pytest_ckpt.reports import standalone
from pytest_ckpt.reports.inline import home_of, inline
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.zoo.builders import Tiny
from pytest_ckpt.zoo.inputs import infer_inputs

# The snapshots, under the trial's folder, that a kept checkpoint is held against.
_KEPT_TRUTHS = {"interrupt": {"old": "old", "new": "new"}, "golden": {"golden": "golden/truth"}}

_STANDALONE = '''\
"""Shows a checkpoint failure: `python repro.py` fails for as long as the failure stands.

Test:  {test}
Found: {codes}
With:  {versions}
"""

from __future__ import annotations

{imports}
from {model_module} import {model_class}

inf = float("inf")
CONFIG = {config}


{definitions}


TEST = SimpleNamespace(
    model_class={model_class},
    model_type={model_type!r},
    config=CONFIG,
    dtype={dtype},
    route={route},
    topology={topology},
    ranks={ranks},
    device={device!r},
    codes={codes!r},
    names={names!r},
    here=Path(__file__).parent,
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {show}(Path(folder))
    print("The failure did not show.")
'''

_WITH_THE_PLUGIN = '''\
"""Runs one checkpoint test again: `python repro.py` fails for as long as the failure stands."""

import copy
import os
import sys
from pathlib import Path

here = Path(__file__).resolve().parent
sys.path[:0] = {path!r}
os.chdir({cwd!r})

from pytest_ckpt.runner.keep import run_again

sys.exit(run_again(here / "test.pickle"))
'''


def write_repro(trial: Trial, findings: list[Finding], folder: Path) -> None:
    if isinstance(build := trial.case.spec.build, Tiny) and trial.route.pickled is None:
        script = _standalone(trial, build, findings, folder)
    else:
        route = trial.route if trial.route.pickled else None
        (folder / "test.pickle").write_bytes(pickle.dumps((trial.job, trial.case, route, trial.settings)))
        own = [entry for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))]
        script = _WITH_THE_PLUGIN.format(path=own, cwd=os.getcwd())
    (folder / "repro.py").write_text(script, encoding="utf-8")


def _standalone(trial: Trial, build: Tiny, findings: list[Finding], folder: Path) -> str:
    job, model = trial.job, build()
    dtype = getattr(torch, job.dtype or "float32")
    inputs = infer_inputs(model.to(dtype))
    torch.save(inputs, folder / "inputs.pt")
    kept = {
        name: trial.folder / place / "expected" for name, place in _KEPT_TRUTHS.get(job.scenario, {}).items()
    }
    kept = {name: place for name, place in kept.items() if place.exists()}
    for name, place in kept.items():
        truth = Snapshot.read(place)
        torch.save(
            {key: truth.value(entry) for key, entry in truth.tensors.items()}, folder / f"{name}-model.pt"
        )
    show = "show_kept" if kept else f"show_{job.scenario}"
    show = show if hasattr(standalone, show) else "show_roundtrip"
    route = home_of("pytest_ckpt.routes", trial.route.spec)
    topology = home_of("pytest_ckpt.topologies", trial.topology)
    stand_ins = [(standalone.__name__, name) for name in ("Route", "Topology")]
    wanted = [(standalone.__name__, name) for name in ("Path", "SimpleNamespace", "tempfile", "torch", show)]
    imports, definitions = inline(stand_ins, [*wanted, route, topology], provided=["TEST"])
    config = config_arguments(pickle.loads(build.blueprint)[1])  # As it was before a constructor changed it.
    return _STANDALONE.format(
        test=" ".join(job.parts),
        versions=", ".join(
            f"{name} {each}" for name, each in trial.machine.environment.items() if "-" not in name
        ),
        imports=imports,
        definitions=definitions,
        model_module=type(model).__module__,
        model_class=type(model).__name__,
        model_type=config.pop("model_type"),
        config=pprint.pformat(config, width=100, compact=True, sort_dicts=False),
        dtype=dtype,
        route=route[1],
        topology=topology[1],
        ranks=job.placement.world_size if job.placement.backend else 0,
        device=job.placement.device,
        codes=[finding.code for finding in findings],
        names=[name for finding in findings for name in finding.names][:50],
        show=show,
    )


def config_arguments(config: Any) -> dict[str, Any]:
    """The config's attributes, if its constructor takes them back. `to_dict` would lose what a save loses."""
    arguments: dict[str, Any] = _literal(config)
    try:
        AutoConfig.for_model(**copy.deepcopy(arguments))
    except Exception:
        return dict(_literal(config.to_dict()))
    return arguments


def _literal(value: Any) -> Any:
    if isinstance(value, PretrainedConfig):
        settings = {"model_type": value.model_type, **stored_settings(value)}
        value = {name: each for name, each in settings.items() if not isinstance(each, torch.dtype)}
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_literal, value))
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "value", value)
