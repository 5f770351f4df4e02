"""Let Lightning's Trainer and Fabric run in a fork and shard on CPU, under either package name."""

import os
import signal
import threading
from typing import Any

from pytest_ckpt.compat.patches import patch

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
NEW_TRAINERS = [
    patch(f"{package}.trainer.trainer:Trainer.__init__", "It is told its devices and how long to train.")
    for package in TRAINERS
]

_CONNECTORS = (
    *(f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector" for package in TRAINERS),
    *(f"{package}.connector:_Connector" for package in FABRICS),
)
_FSDP = [patch(f"{target}._check_strategy_and_fallback", "It refuses FSDP on CPU.") for target in _CONNECTORS]
_DEEPSPEED = [f"{package}.strategies.deepspeed" for package in (*TRAINERS, *FABRICS)]
_INDICES = [
    patch(f"{module}:_validate_device_index_selection", "CPUs have no index.") for module in _DEEPSPEED
]
_ACCELERATORS = [
    patch(f"{module}:CUDAAccelerator", "The strategy asks whether its accelerator is an instance of this.")
    for module in _DEEPSPEED
]
_RANKS = [
    patch(
        f"{package}.utilities.rank_zero:rank_zero_only.rank",
        "Lightning reads the rank when it is imported, which may have been in the server.",
    )
    for package in FABRICS
]
_SIGNALS = [
    patch(
        f"{package}.trainer.connectors.signal_connector:{name}._register_signal",
        "After a fit, Lightning sets every signal's handler anew, which drops those that print our stacks.",
        versions,
    )
    for package in TRAINERS
    for name, versions in (("SignalConnector", "<2"), ("_SignalConnector", ">=2"))
]


def adapt_lightning_to_cpu() -> None:
    """For the rest of this process, and only once Lightning is imported. No adjustment changes a value."""
    for row in _FSDP:
        row.around(_check_as_on_gpus)
    for row in _INDICES:
        row.around(lambda *_: None)
    for row in _ACCELERATORS:
        row.replace(lambda _: object)


def renew_lightnings_rank() -> None:
    for row in _RANKS:
        row.replace(lambda _: int(os.environ.get("RANK", 0)))


def keep_signal_handlers() -> None:
    for row in _SIGNALS:
        row.around(_register_if_changed)


def _register_if_changed(_: Any, number: int, handler: Any) -> None:
    if signal.getsignal(number) is not handler and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


def _check_as_on_gpus(check: Any, connector: Any) -> None:
    accelerator, connector._accelerator_flag = connector._accelerator_flag, "cuda"
    try:
        check(connector)
    finally:
        connector._accelerator_flag = accelerator
