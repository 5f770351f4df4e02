"""Faults of save and load code that is not an architecture's own."""

from pytest_ckpt.plan.faults.fault import Fault

FAULTS: tuple[Fault, ...] = ()
