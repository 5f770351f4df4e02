"""Faults of single architectures."""

from pytest_ckpt.plan.faults.fault import Fault

FAULTS: tuple[Fault, ...] = ()
