"""Let Lightning's Trainer and Fabric run in a fork and shard on CPU, under either package name."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from pytest_ckpt.compat.cpython import when_imported

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")


def adapt_lightning_to_cpu() -> None:
    """For the rest of this process, and only once Lightning is imported. No adjustment changes a value."""
    on_each_connector(_accept_fsdp)
    for package in (*TRAINERS, *_FABRICS):
        when_imported(f"{package}.strategies.deepspeed", _accept_any_accelerator)


def renew_lightnings_rank() -> None:
    """Lightning reads the rank when it is imported, which may have been in the server."""

    def renew(module: Any) -> None:
        module.rank_zero_only.rank = int(os.environ.get("RANK", 0))

    for package in _FABRICS:
        when_imported(f"{package}.utilities.rank_zero", renew)


def keep_signal_handlers() -> None:
    """After a fit, Lightning sets every signal's handler anew, which drops those that print our stacks."""

    def register_if_changed(number: int, handler: Any) -> None:
        if signal.getsignal(number) is not handler and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)

    for package in TRAINERS:
        when_imported(
            f"{package}.trainer.connectors.signal_connector",
            lambda module: setattr(
                module._SignalConnector, "_register_signal", staticmethod(register_if_changed)
            ),
        )


def on_each_connector(adapt: Callable[[Any], None]) -> None:
    """A connector is the class by which a Trainer or Fabric chooses its devices and its strategy."""
    for package in TRAINERS:
        name = f"{package}.trainer.connectors.accelerator_connector"
        when_imported(name, lambda module: adapt(module._AcceleratorConnector))
    for package in _FABRICS:
        when_imported(f"{package}.connector", lambda module: adapt(module._Connector))


def _accept_fsdp(connector: Any) -> None:
    check = connector._check_strategy_and_fallback

    @functools.wraps(check)
    def check_as_on_gpus(self: Any) -> None:
        accelerator, self._accelerator_flag = self._accelerator_flag, "cuda"
        try:
            check(self)
        finally:
            self._accelerator_flag = accelerator

    connector._check_strategy_and_fallback = check_as_on_gpus


def _accept_any_accelerator(module: Any) -> None:
    module._validate_device_index_selection = lambda devices: None
    module.CUDAAccelerator = object  # The strategy asks whether its accelerator is an instance of this.
