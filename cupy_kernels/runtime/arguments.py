"""Checks a launch's arguments against the kernel's signature, and converts them.

RawKernel checks nothing: ``2.0`` reaches a ``float`` parameter as 0, and strides are ignored.
"""

import math
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .device import CPU
from .dtypes import FLOATS, ITEMSIZE
from .signature import POINTER, SCALAR, VIEW, Parameter, Signature

_FORMAT = {
    **{"float16": "e", "bfloat16": "H", "float32": "f", "float64": "d", "bool": "?"},
    **{"int8": "b", "int16": "h", "int32": "i", "int64": "q"},
    **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
}
RANGE = {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in _FORMAT if "int" in name
} | {"bool": (0, 1)}
LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": float(np.finfo("float32").max),
    "float64": float(np.finfo("float64").max),
}


class Strided(NamedTuple):
    """An array that the caller passes with its layout, to a ``ck::View`` parameter."""

    array: Any


class Converted(list[Any]):
    """Arguments that compiled host code has converted, and that its launcher has checked.

    The items are the arrays behind ``values``, where they are known. ``reachable`` has the other
    arrays that the kernel may touch.
    """

    __slots__ = ("device", "reachable", "values")
    values: Any
    device: int | None
    reachable: Sequence[Any]


class ArrayLibrary(Protocol):
    """How to read one library's arrays."""

    def describe(self, array: Any) -> tuple[int, str, int, bool]:
        """Return address, dtype, device index and whether it is contiguous; or raise."""

    def strides(self, array: Any) -> Sequence[int]:
        """Return the strides in elements."""


def parameter_format(parameter: Parameter) -> str:
    """Return the ``struct`` format of the values that ``bind`` gives for ``parameter``."""
    if parameter.kind == POINTER:
        return "Q"
    if parameter.kind == VIEW:
        return f"Q{2 * parameter.rank}q"
    return _FORMAT[str(parameter.dtype)] if parameter.kind == SCALAR else f"{parameter.size}s"


def bind(
    signature: Signature, args: Sequence[Any], library: ArrayLibrary
) -> tuple[list[Any], int | None, list[Any]]:
    """Return the values to pack, the arrays' device, and the arrays that the kernel may write."""
    if type(args) is Converted:
        return args.values, args.device, []  # As in torch's build, autograd hears of no write.
    parameters = signature.parameters
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{signature} takes its arguments as a tuple, got {type(args).__name__}")
    if len(args) != len(parameters):
        raise TypeError(f"{signature} takes {len(parameters)} arguments, got {len(args)}")
    values: list[Any] = []
    written = []
    device = None
    describe = library.describe
    try:
        for parameter, arg in zip(parameters, args):  # noqa: B905  # The lengths were compared.
            kind = parameter.kind
            if kind == SCALAR:
                values.append(_scalar(parameter, arg))
                continue
            if kind == POINTER:
                if arg is None:
                    values.append(0)
                    continue
                if type(arg) is Strided:
                    raise TypeError("strided(...) needs a ck::View parameter, from view.cuh")
                address, dtype, where, contiguous = describe(arg)
                if not contiguous:
                    raise _not_contiguous(arg, library)
                values.append(address)
            elif kind == VIEW:
                arg = arg.array if type(arg) is Strided else arg
                address, dtype, where, contiguous = describe(arg)
                values += (address, *_layout(parameter, arg, library, contiguous))
            else:
                values.append(_struct_bytes(parameter, arg))
                continue
            if dtype != parameter.dtype and parameter.dtype is not None:
                raise TypeError(f"expected {parameter.dtype} elements, got {dtype}")
            if address % parameter.alignment:
                raise ValueError(f"the address is not aligned to {parameter.alignment} bytes")
            if where != device:
                if device is not None:
                    raise ValueError(f"is on {_place(where)}, earlier ones on {_place(device)}")
                device = where
            if not parameter.const:
                written.append(arg)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"argument '{parameter.name}' of {signature}: {error}") from None
    return values, device, written


def extents(
    signature: Signature, args: Sequence[Any], library: ArrayLibrary
) -> list[tuple[int, int, str]]:
    """Return the first address, the bytes spanned and the parameter name of each bound array."""
    arrays = [
        (arg.array if type(arg) is Strided else arg, parameter.name)
        for parameter, arg in zip(signature.parameters, args, strict=True)
        if parameter.kind in (POINTER, VIEW) and arg is not None
    ]
    if type(args) is Converted:
        arrays += [(array, "(none: the host code took its address)") for array in args.reachable]
    found = []
    for array, name in arrays:
        address = library.describe(array)[0]
        axes = zip(array.shape, library.strides(array), strict=True)
        reach = [(size - 1) * stride * array.itemsize for size, stride in axes]
        span = sum(map(abs, reach)) + array.itemsize if all(array.shape) else 0
        found.append((address + sum(min(step, 0) for step in reach), span, name))
    return found


def _scalar(parameter: Parameter, arg: Any) -> int | float:
    dtype: Any = parameter.dtype
    if dtype not in FLOATS:
        if type(arg) is not int:
            if not isinstance(arg, (numbers.Integral, np.bool_)):
                raise TypeError(f"expected an integer, got {type(arg).__name__}")
            arg = int(arg)
        lowest, highest = RANGE[dtype]
        if not lowest <= arg <= highest:
            raise OverflowError(f"{arg} is out of range, which is {lowest} to {highest}")
        return arg
    if type(arg) is not float:
        if not isinstance(arg, numbers.Real):
            raise TypeError(f"expected a number, got {type(arg).__name__}")
        arg = float(arg)
    if LARGEST[dtype] < abs(arg) < math.inf:
        raise OverflowError(f"{arg} is out of range for {dtype}")
    return _bfloat16_bits(arg) if dtype == "bfloat16" else arg


def _bfloat16_bits(value: float) -> int:
    """Round to nearest, ties to even."""
    bits = int.from_bytes(struct.pack("<f", value), "little")
    return 0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _layout(
    parameter: Parameter, array: Any, library: ArrayLibrary, contiguous: bool
) -> tuple[int, ...]:
    shape, strides = array.shape, library.strides(array)
    if len(shape) != parameter.rank:
        raise ValueError(f"expected {parameter.rank} axes, got shape {tuple(shape)}")
    if not (contiguous or parameter.const) and overlaps(shape, strides):
        raise ValueError(
            f"the kernel may write to it, but its elements overlap (shape {tuple(shape)}, "
            f"strides {tuple(strides)}); if the kernel only reads it, declare it const"
        )
    return (*shape, *strides)


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether two elements of this layout may share an address."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _not_contiguous(array: Any, library: ArrayLibrary) -> ValueError:
    return ValueError(
        f"a raw pointer needs contiguous memory, got shape {tuple(array.shape)} with strides "
        f"{tuple(library.strides(array))}. Pass a contiguous copy, or declare the parameter as "
        "ck::View<T, RANK> and pass strided(...)"
    )


def _struct_bytes(parameter: Parameter, arg: Any) -> bytes:
    if not isinstance(arg, (np.void, np.ndarray)):
        raise TypeError(f"expected a NumPy structured scalar, got {type(arg).__name__}")
    if parameter.dtype in ITEMSIZE and arg.dtype.name != parameter.dtype and not arg.dtype.names:
        raise TypeError(f"expected {parameter.dtype} elements, got {arg.dtype.name}")
    if arg.nbytes != parameter.size:
        raise TypeError(f"expected {parameter.size} bytes, got {arg.nbytes}")
    return arg.tobytes()


def _place(device: int) -> str:
    return "the CPU" if device == CPU else f"device cuda:{device}"
