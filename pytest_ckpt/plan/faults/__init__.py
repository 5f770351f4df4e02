"""The table of known library faults. It never excuses a fault of this plugin."""

from pytest_ckpt.plan.faults import architectures, libraries, transformers4

ARCHITECTURE_FAULTS = (*architectures.FAULTS, *architectures.HALF_PRECISION_FAULTS, *transformers4.FAULTS)
FAULTS = (*libraries.FAULTS, *ARCHITECTURE_FAULTS)
