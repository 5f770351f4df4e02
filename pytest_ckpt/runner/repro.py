"""A short script that shows a built-in test's failure with the libraries alone."""

import contextlib
import copy
import pickle
import pprint
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoConfig, PretrainedConfig

from pytest_ckpt.compat.transformers import DTYPE_ARGUMENT, other_formats, stored_settings, unsaved_names
from pytest_ckpt.core.result import Finding
from pytest_ckpt.routes.peft import prepare_adapters
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.zoo.builders import Tiny
from pytest_ckpt.zoo.inputs import infer_inputs

MOST_LINES = 60
_SYMPTOMS = ("output-changed", "load-warned")
_ROUTES = (
    *("pretrained", "pretrained-sharded", "safetensors", "torch", "dcp", "dcp-async"),
    *("trainer", "accelerate", "lightning", "peft"),
)


def plain_script(trial: Trial, findings: list[Finding], folder: Path) -> str | None:
    """None for a test that takes a user's code, several processes or another scenario."""
    job, build, route = trial.job, trial.case.spec.build, trial.route.spec
    is_plain = job.scenario in ("roundtrip", "overwrite") and job.route in _ROUTES
    if not is_plain or not isinstance(build, Tiny) or trial.route.pickled or job.placement.backend:
        return None
    model, found = build(), {finding.code: finding.names for finding in findings}
    if set(found) - {*_SYMPTOMS, "config-changed"}:
        found = {code: names for code, names in found.items() if code not in _SYMPTOMS}
    if "output-changed" in found:
        torch.save(infer_inputs(model.to(getattr(torch, job.dtype or "float32"))), folder / "inputs.pt")
    source = files(__package__).joinpath("repro.py.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, line_statement_prefix="%", keep_trailing_newline=True)
    config = config_arguments(pickle.loads(build.blueprint)[1])  # As it was before a constructor changed it.
    facts = {
        **vars(job),
        "found": found,
        "versions": trial.machine.environment,
        "cls": type(model),
        "dtype_argument": DTYPE_ARGUMENT,
        "size": sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values()),
        "unsaved": sorted(unsaved_names(model)),
        "formats": other_formats(),
        "resave": route.resave,
        "lora": prepare_adapters(model).peft_config["default"] if job.route == "peft" else None,
    }
    for width in (100, 200, 400, 10**6):  # A large config gets long lines rather than many.
        script: str = template.render(facts, config=pprint.pformat(config, width=width, compact=True))
        if script.count("\n") <= MOST_LINES:
            break
    return script


def config_arguments(config: Any) -> dict[str, Any]:
    """Few arguments that make the config again. `to_dict` comes last, as it loses what a save loses."""
    every: dict[str, Any] = _literal(config)
    with contextlib.suppress(Exception):
        defaults = _literal(type(config)()) | {"model_type": None}
        changed = {name: each for name, each in every.items() if each != defaults.get(name)}
        if _literal(AutoConfig.for_model(**copy.deepcopy(changed))) == every:
            return changed
    try:
        AutoConfig.for_model(**copy.deepcopy(every))
    except Exception:
        return dict(_literal(config.to_dict()))
    return every


def _literal(value: Any) -> Any:
    if isinstance(value, PretrainedConfig):
        settings = {"model_type": value.model_type, **stored_settings(value)}
        value = {name: each for name, each in settings.items() if not isinstance(each, torch.dtype)}
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_literal, value))
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "value", value)
