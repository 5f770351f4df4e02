"""The table of known library faults. It never excuses a fault of this plugin."""

from pytest_ckpt.plan.faults import architectures, libraries

FAULTS = (*libraries.FAULTS, *architectures.FAULTS)
