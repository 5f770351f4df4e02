"""A progress bar over the elements of tensors."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from pytest_ckpt.state.tensors import LazyTensor


class Progress:
    """It appears on standard error once a pass has taken a second. In a log it is drawn seldom."""

    def __init__(self, is_shown: bool = False) -> None:
        self._is_shown = is_shown
        self._bar: Any = None

    def start(self, label: str, tensors: Iterable[LazyTensor]) -> None:
        self.close()
        if self._is_shown:
            total, interval = sum(each.numel for each in tensors), 0.2 if sys.stderr.isatty() else 2
            self._bar = tqdm(
                desc=label,
                total=total,
                unit=" values",
                unit_scale=True,
                delay=1,
                mininterval=interval,
                leave=False,
            )

    def advance(self, elements: int) -> None:
        if self._bar is not None:
            self._bar.update(elements)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
