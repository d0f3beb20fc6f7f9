"""Fill freshly allocated tensors with poison, so that an unwritten element cannot pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.internals import dispatch_modes
from bridge.op.recording import ALLOCATORS

_ANY_DEVICE = torch._C.DispatchKey.CompositeExplicitAutograd
_DEVICES = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def poison_value(dtype: torch.dtype, second: bool = False) -> float | int | bool:
    """The poison for a dtype.

    There are two, because any single value may be the right answer: an element that holds the
    first poison after one run and the second after another was never written.
    """
    if dtype == torch.bool:
        return not second
    if dtype.is_floating_point or dtype.is_complex:
        return torch.finfo(dtype).max if second else float("nan")
    return torch.iinfo(dtype).max - (2 if second else 1)


class Mode(TorchDispatchMode):
    """A dispatch mode that leaves torch.compile alone."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep compiled candidates compiled: by default a mode sends them back to eager."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps the handler in a guard that imports dynamo, which takes seconds.
        return False


class PoisonedAllocations(Mode):
    """While active, `torch.empty` and its relatives return poison, in backward passes too."""

    def __init__(self, second: bool = False) -> None:
        super().__init__()
        self._second = second

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _is_custom_op(func, types):
            # A mode is off while it handles a call, and a custom op allocates inside that call.
            with self:
                return func._op_dk(_ANY_DEVICE, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and func.overloadpacket.__name__ in ALLOCATORS:
            result.fill_(poison_value(result.dtype, self._second))
        return result


def _is_custom_op(func: Any, subclasses: Any) -> bool:
    """Tell whether a call is of a `torch.library.custom_op` that nothing else wants to see."""
    return (
        func.name() in OPDEFS
        and not subclasses
        and not dispatch_modes()
        and func.has_kernel_for_dispatch_key(_ANY_DEVICE)
        and not any(map(func.has_kernel_for_dispatch_key, _DEVICES))
    )
