"""One row of the table of known library faults."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from packaging.specifiers import SpecifierSet

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.result import Finding

# The routes that save by `save_pretrained` and load by `from_pretrained`.
PRETRAINED_ROUTES = ("pretrained", "pretrained-sharded", "trainer", "accelerate")
# Whatever tensors the finding names, for a fault whose probe or signature says which they may be.
ANY_NAMES = "(any names)"


@cache
def _is_installed(library: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(version(library), prereleases=True)


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A fault of a library, reproduced without this plugin in `suites/incidents`.

    `findings` maps each code that the fault brings on to a regular expression. It must be found in
    every name of the finding or, for a finding without names, in its message. An empty tuple of
    models, routes, topologies, scenarios or dtypes means any. `form` narrows to tied or untied models,
    and `torch` to some versions of it.

    A fault that goes by a model's structure has a `probe`, which names the tensors that it would hit. It
    then holds only for models with such tensors, and for findings that name no others.

    Codes and names alone would excuse other damage to the same tensors. So a fault holds only where the
    test's record has its `signature`.
    """

    key: str
    reason: str
    library: str
    versions: str
    findings: Mapping[str, str]
    models: tuple[str, ...] = ()
    form: str | None = None
    routes: tuple[str, ...] = ()
    topologies: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ("roundtrip", "overwrite", "golden")
    dtypes: tuple[str, ...] = ()
    torch: str = ""
    needs_nodes: bool = False
    probe: Callable[[Any], Collection[str]] | None = None
    probed: Collection[str] = ()
    signature: Callable[[Record], bool] | None = None

    def __str__(self) -> str:
        return f"{self.library} {self.versions}: {self.reason}"

    def is_installed(self) -> bool:
        return _is_installed(self.library, self.versions) and _is_installed("torch", self.torch)

    def explains(self, finding: Finding) -> bool:
        if self.probe and not set(finding.names) <= set(self.probed):
            return False
        pattern = self.findings.get(finding.code)
        if pattern == ANY_NAMES:
            return bool(finding.names)
        return pattern is not None and all(
            re.search(pattern, text) for text in finding.names or [finding.message]
        )

    def is_borne_out_by(self, record: Record) -> bool:
        return self.signature is None or self.signature(record)
