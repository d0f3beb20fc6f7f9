"""Gives a reference's float64 run the random numbers of its run in the working dtype.

One seed is not enough: torch draws other numbers, and on a GPU other dropout masks, in float64.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from bridge.workbench.poison import Mode

_DROPOUT = torch.ops.aten.native_dropout.default


class SameDraws(Mode):
    """Records what torch draws while it is first active, and repeats that after `rewind`."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: deque[tuple[Any, Tensor]] = deque()
        self._repeating = False

    def rewind(self) -> SameDraws:
        """Start to repeat."""
        self._repeating = True
        return self

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        drawn = result[1] if func is _DROPOUT else result
        if torch.Tag.nondeterministic_seeded not in func.tags or not isinstance(drawn, Tensor):
            return result
        if "rrelu" in func.name():  # Its result is no mere draw, and its backward keeps the slopes.
            return result
        if not self._repeating:
            self._draws.append((func, drawn.clone()))
            return result
        earlier_func, earlier = self._draws.popleft() if self._draws else (None, drawn)
        if earlier_func is not func or earlier.shape != drawn.shape:
            raise ValueError(
                f"the reference calls {func} in float64 only, so its two runs draw other random "
                "numbers: pass the noise as an input, or put the module in eval mode"
            )
        drawn.copy_(earlier)
        if func is _DROPOUT and args[2] is not False and args[1] < 1:
            result[0].copy_(args[0] * drawn / (1 - args[1]))
        return result
