from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet

from pytest_ckpt.compat.accelerate import HAS_FSDP2


def installed(library, versions):
    return version(library) in SpecifierSet(versions)


FSDP_VERSIONS = [
    1,
    pytest.param(2, marks=pytest.mark.skipif(not HAS_FSDP2, reason="this Accelerate has no FSDP2")),
]
