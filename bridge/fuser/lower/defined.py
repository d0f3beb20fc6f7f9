"""The ops of `bridge.elementwise`."""

from collections.abc import Sequence

from bridge.ops.elementwise import operands

from .lazy import Lazy, VaryingFloat
from .pointwise import pointwise
from .table import lowers


@lowers("elementwise")
def elementwise(key: str, pattern: str, tensors: Sequence[Lazy], numbers: Sequence[float]) -> Lazy:
    return pointwise(key, *operands(pattern, tensors, [VaryingFloat(n) for n in numbers]))
