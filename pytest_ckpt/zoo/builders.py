"""Builders as plain data. They import torch only when called, so pytest can hold them."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Tiny:
    """Builds a built-in case, in torch's default dtype. `blueprint` is its class and config, pickled."""

    architecture: str
    model_type: str
    tied: bool
    module: str
    blueprint: bytes = field(repr=False)

    def __call__(self) -> Any:
        import torch

        from pytest_ckpt.compat.transformers import construct

        cls, config = pickle.loads(self.blueprint)
        return construct(cls, config, torch.get_default_dtype())


@dataclass(frozen=True)
class Configured:
    """Builds what a config file describes: shrunk, at its own size, or with the weights beside it."""

    file: str
    size: str = "shrunk"
    """`shrunk`, `as configured` or `real weights`."""
    code_from: str | None = None
    """The folder or Hub id whose own code may run."""
    adapter: str | None = None
    """The config file of a PEFT adapter to put on the model."""
    library: str = "transformers"
    """The package that builds it. Only a model of transformers can be shrunk."""

    def read(self) -> tuple[Any, Any]:
        """The config, and the class to build."""
        from pytest_ckpt.zoo import sources

        config, cls = sources.read_config(self.file, self.code_from)
        return config, sources.base_class(self.adapter, config, cls) if self.adapter else cls

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Raises `BadInput` in place of running code that the files name, unless that is trusted."""
        from pytest_ckpt.zoo import libraries, sources

        if self.code_from is None:
            for file in filter(None, (self.file, self.adapter)):
                libraries.refuse_foreign_code(Path(file))
        with sources.own_code(is_trusted=self.code_from is not None):
            yield

    def __call__(self) -> Any:
        from pytest_ckpt.zoo import libraries

        is_real, is_trusted = self.size == "real weights", self.code_from is not None
        with self.guarded():
            if self.library == "transformers":
                return self._by_transformers(is_real)
            return libraries.build(
                self.library, Path(self.file), loads_weights=is_real, trusts_code=is_trusted
            )

    def _by_transformers(self, is_real: bool) -> Any:
        import torch

        from pytest_ckpt.compat.transformers import construct
        from pytest_ckpt.zoo import build, sources

        config, cls = self.read()
        if is_real:
            if self.adapter:
                sources.fit_labels(config, self.adapter)
            model = sources.load_real(config, cls, os.path.dirname(self.file))
        elif self.size == "shrunk":
            model = build.build_shrunk(config, cls)
        else:
            model = construct(cls, config, torch.get_default_dtype())
        return sources.adapt(model, self.adapter, real_weights=is_real) if self.adapter else model


@dataclass(frozen=True)
class Unbuildable:
    """Stands for a model that cannot be built here."""

    reason: str

    def __call__(self) -> Any:
        from pytest_ckpt.core.errors import CannotRun

        raise CannotRun(self.reason)


def is_of_transformers(build: object) -> bool:
    return isinstance(build, Tiny) or (isinstance(build, Configured) and build.library == "transformers")
