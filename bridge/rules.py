"""Small user functions that ask for what they need by name, as `lambda n, BLOCK: ...` does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cupy_kernels.runtime.geometry import Dims


class Rule:
    """A function that is called with those of the `available` values that it names."""

    def __init__(self, role: str, function: Callable[..., Any], available: Collection[str]) -> None:
        offered = ", ".join(available)
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise TypeError(
                f"{role} must be a function whose parameters are named among: {offered}"
            ) from None
        self.function = function
        self.names = [parameter.name for parameter in parameters if parameter.name in available]
        for parameter in parameters:
            if parameter.kind == parameter.VAR_KEYWORD:
                self.names = list(available)
            elif parameter.name not in available and parameter.default is parameter.empty:
                raise TypeError(f"{role} asks for {parameter.name!r}, but can have only: {offered}")

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(**{name: values[name] for name in self.names})


def launch_shape(result: Any) -> tuple[Dims, Dims, int]:
    """Return grid, block and bytes of dynamic shared memory from what a launch rule gave."""
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise TypeError(
            f"a launch rule returns (grid, block) or (grid, block, shared_mem), not {result!r}"
        )
    return result[0], result[1], result[2] if len(result) == 3 else 0
