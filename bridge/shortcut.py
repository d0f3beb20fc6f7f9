"""The checks of a launch as straight-line Python, written out for one signature.

A loop over the parameters costs more than the launch itself. The shortcut only ever accepts:
whatever is unusual or wrong it leaves to ``arguments.bind``, which also words the errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cupy_kernels.runtime.arguments import LARGEST, RANGE, Strided, overlaps
from cupy_kernels.runtime.signature import POINTER, SCALAR, STRUCT, VIEW, Parameter, Signature

from .tensors import PLAIN, holds, span

Bound = tuple[Sequence[Any], int | None, Sequence[Any]]

_NAMES = {
    "np": np,
    "torch": torch,
    "PLAIN": PLAIN,
    "Strided": Strided,
    "overlaps": overlaps,
    "holds": holds,
    "span": span,
}

# Each fragment checks argument {a}, and leaves in {v} the address that the kernel gets.
_FUNCTION = """
def shortcut(args):
    if type(args) is not tuple: return None
    device, written = None, []
    try:
        [{arguments}] = args
{checks}
    except (RuntimeError, ValueError): return None
    return [{values}], device, written
"""
_INTEGER = "if type({a}) is not {python_type} or not {lowest} <= {a} <= {highest}: return None"
_FLOAT = "if type({a}) is not float or not -{largest} <= {a} <= {largest}: return None"
_STRUCT = "if type({a}) is not np.void or {a}.nbytes != {size}: return None"
_TENSOR = """
if type({a}) not in PLAIN or {a}.dtype is not torch.{dtype} or {a}.is_neg(): return None
{v} = {a}.data_ptr()
if not {v} or {v} % {alignment}: return None
if device is None:
    if not ({a}.is_cuda or {a}.is_cpu): return None
    device = {a}.get_device()
elif {a}.get_device() != device: return None
"""
_POINTER = """
if {a} is None: {v} = 0
else:{tensor}
    if not {a}.is_contiguous(): return None
    room = {a}.untyped_storage().nbytes() - {a}.nbytes
    if {a}.storage_offset() * {a}.itemsize > room: return None
"""
_VIEW = """
if type({a}) is Strided: {a} = {a}.array
{tensor}
if len({a}_strides := {a}.stride()) != {rank}: return None
if not holds({a}, {a}.numel() if {a}.is_contiguous() else span({a})): return None
"""
_WRITTEN = "if {a} is not None: written.append({a})"
_WRITTEN_VIEW = "if not {a}.is_contiguous() and overlaps({a}.shape, {a}_strides): return None"


def make_shortcut(signature: Signature) -> Callable[[Any], Bound | None]:
    """Return a function that gives what ``bind`` would for plain arguments, and else ``None``."""
    arguments = [f"a{i}" for i in range(len(signature.parameters))]
    parts = list(map(_check, signature.parameters, arguments))
    source = _FUNCTION.format(
        arguments=", ".join(arguments),
        checks=_indent("\n".join(check for check, _ in parts), 2),
        values=", ".join(value for _, value in parts),
    )
    namespace: dict[str, Any] = dict(_NAMES)
    exec(compile(source, f"<checks of {signature.name}>", "exec"), namespace)
    shortcut: Callable[[Any], Bound | None] = namespace["shortcut"]
    return shortcut


def _check(parameter: Parameter, a: str) -> tuple[str, str]:
    """Return the statements that check argument ``a``, and the expression of its values."""
    dtype, v = parameter.dtype, f"{a}_address"
    if parameter.kind == SCALAR and dtype in RANGE:
        lowest, highest = RANGE[dtype]
        python_type = "bool" if dtype == "bool" else "int"
        return _INTEGER.format(a=a, python_type=python_type, lowest=lowest, highest=highest), a
    if parameter.kind == SCALAR and dtype in ("float32", "float64"):
        return _FLOAT.format(a=a, largest=LARGEST[dtype]), a
    if parameter.kind == STRUCT and dtype is None:
        return _STRUCT.format(a=a, size=parameter.size), f"{a}.tobytes()"
    if parameter.kind not in (POINTER, VIEW) or dtype is None:
        return "return None", a
    tensor = _TENSOR.format(a=a, v=v, dtype=dtype, alignment=parameter.alignment)
    if parameter.kind == POINTER:
        check, values = _POINTER.format(a=a, v=v, tensor=_indent(tensor, 1)), v
    else:
        check = _VIEW.format(a=a, tensor=tensor, rank=parameter.rank)
        check += "" if parameter.const else _WRITTEN_VIEW.format(a=a) + "\n"
        values = f"{v}, *{a}.shape, *{a}_strides"
    return check + ("" if parameter.const else _WRITTEN.format(a=a)), values


def _indent(code: str, levels: int) -> str:
    return "\n".join("    " * levels + line for line in code.split("\n"))
