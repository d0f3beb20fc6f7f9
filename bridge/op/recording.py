"""Notes what a stretch of code allocates and launches, and whether torch computed anything."""

from typing import Any, Self

from torch import Tensor

from bridge.internals import pop_dispatch_mode, push_dispatch_mode
from bridge.modes import Issued, state

ALLOCATORS = frozenset(
    ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"]
)


class Recording:
    """Watches this thread. It keeps every tensor alive, so that no address is used twice."""

    def __init__(self) -> None:
        self.allocations: list[Tensor] = []
        self.launches: list[Issued] = []
        self.computed = False

    def __enter__(self) -> Self:
        push_dispatch_mode(self)
        self._outer, state.recorded = state.recorded, self.launches
        return self

    def __exit__(self, *error: object) -> None:
        state.recorded = self._outer
        pop_dispatch_mode(None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ALLOCATORS:
            self.allocations.append(result)
        elif not func.is_view:  # A `reshape` that copies shows later, as memory of unknown origin.
            self.computed = True
        return result
