"""Arithmetic, comparisons and activations."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node, broadcast_shapes, dense_strides
from cupy_kernels.reductions.ir.pointwise import POINTWISE, ROWS, TESTS

from ..errors import UnsupportedError
from .composite import in_miniature
from .layout import autocast_dtype, dense_like, eager_result, pointwise_strides
from .lazy import (
    FLOATS,
    INTEGERS,
    LARGEST_INTEGER,
    VARYING,
    Lazy,
    Role,
    VaryingFloat,
    VaryingInt,
    as_element,
    dtype_name,
    floating,
    fused,
    operand,
)
from .table import lowers
from .views import cast, part

Operand = Lazy | float

# Autocast runs some ops in float32. These stand for the ops that are no function of one tensor.
_PROTOTYPES: dict[str, Callable[[Tensor], Tensor]] = {
    "pow": lambda x: x.pow(2),
    "softplus": F.softplus,
}
# These compare in the result's dtype, which decides who gets the gradient at a bound.
_COMPARING = ("clamp", "clamp_min", "clamp_max", "minimum", "maximum", *TESTS)
# These jump. They round a half-precision operand first, and so agree with a stored copy of it.
_JUMPING = ("floor", "ceil", "round", "trunc", "frac", "fmod", "remainder", *TESTS)
# To torch, a number among the operands of these is a 0-d tensor.
_BINARY = ("add", "sub", "mul", "div", "fmod", "remainder", "where", *TESTS)


def pointwise(name: str, *operands: Operand) -> Lazy:
    """An op of the IR's `POINTWISE` table, with torch's broadcasting and type promotion."""
    tensors = [x for x in operands if isinstance(x, Lazy)]
    if not tensors or not all(isinstance(x, (Lazy, numbers.Real)) for x in operands):
        raise UnsupportedError("an operand is neither a tensor nor a real number")
    shape = broadcast_shapes(*(x.shape for x in tensors))
    dtype = _promoted(name, operands[1:] if name == "where" else operands)
    device = max(tensors, key=lambda x: (x.ndim > 0, x.device.type != "cpu")).device
    variables = [x for x in tensors if x.number is None]
    if not variables or broadcast_shapes(*(x.shape for x in variables)) != shape:
        variables = tensors
    inputs = [_readable(x, _read_as(x, name, operands, dtype, device), device) for x in variables]
    if name in _COMPARING and dtype in FLOATS:
        operands = tuple(x if x in variables else _rounded(x, dtype) for x in operands)
        inputs = [_narrowed(x, dtype) for x in inputs]
    if autocast_dtype(device) and (prototype := _prototype(name)):
        lead = dataclasses.replace(inputs[0], dtype=dtype)
        dtype = eager_result(prototype, lead).dtype
    elif autocast_dtype(device) and name == "atan2":  # There a 0-d operand has a say too.
        dtype = in_miniature(torch.atan2, *operands).dtype

    def build(builder: Builder, *nodes: Node) -> Node:
        given = dict(zip(variables, nodes, strict=True))
        for x in variables if name in _JUMPING else ():
            if x.build and x.dtype in (torch.float16, torch.bfloat16):
                given[x] = builder.cast(given[x], dtype_name(x.dtype))
        values = [given.get(x, x.number) if isinstance(x, Lazy) else x for x in operands]
        return builder.pointwise(
            name,
            *(x if isinstance(x, Node) else operand(builder, x) for x in values),  # type: ignore[arg-type]
        )

    has_number = name in _BINARY and len(tensors) < len(operands)
    strides = functools.partial(pointwise_strides, operands=tensors, has_number=has_number)
    result = torch.bool if name in TESTS else dtype
    return fused(Role.POINTWISE, build, inputs, result, strides, any_dtype=True)


def _read_as(
    x: Lazy, name: str, operands: Sequence[Operand], dtype: torch.dtype, device: torch.device
) -> torch.dtype:
    """torch reads a 0-d CPU operand of some ops as it reads a number: not in half precision."""
    is_scale = name in ("mul", "div") and operands[1] is x
    is_number = x.device.type == "cpu" and not x.ndim and (is_scale or device.type != "cpu")
    return torch.promote_types(dtype, torch.float32) if is_number else dtype


def _rounded(x: Operand, dtype: torch.dtype) -> Operand:
    number = x.number if isinstance(x, Lazy) else x
    assert number is not None
    rounded = torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()
    return VaryingFloat(rounded) if isinstance(number, VARYING) else rounded


def _narrowed(x: Lazy, dtype: torch.dtype) -> Lazy:
    fits = torch.promote_types(x.dtype, dtype) == dtype and x.dtype not in INTEGERS
    return x if fits else cast(x, dtype)


def _prototype(name: str) -> Callable[[Tensor], Tensor] | None:
    is_unary = name in POINTWISE and POINTWISE[name].arity == 1
    return _PROTOTYPES.get(name) or (getattr(torch, name, None) if is_unary else None)


def _promoted(name: str, operands: Sequence[Operand]) -> torch.dtype:
    """As in torch, a 0-d tensor has a say only if no floating tensor has dims."""
    tensors = [x for x in operands if isinstance(x, Lazy)]
    has_mask = any(x.dtype == torch.bool for x in tensors)
    if name == "sub" and (has_mask or any(isinstance(x, bool) for x in operands)):
        raise ValueError("torch does not subtract masks")
    if floats := [x for x in tensors if x.dtype in FLOATS]:
        deciding = [x for x in floats if x.ndim] or floats
        return functools.reduce(torch.promote_types, (x.dtype for x in deciding))
    if name == "div" or (name in _BINARY and any(isinstance(x, float) for x in operands)):
        return torch.get_default_dtype()
    if name in TESTS and _compare_exactly(operands):
        return torch.int64
    raise UnsupportedError("the kernels do no arithmetic on integers")


def _compare_exactly(integers: Sequence[Operand]) -> bool:
    """Rounding keeps an integer on its side of a small one. torch wraps a number to fit a dtype."""
    dtypes = [x.dtype for x in integers if isinstance(x, Lazy) and x.dtype != torch.bool]
    if len(dtypes) != 1 or dtypes[0] not in INTEGERS:
        return not dtypes
    limits = torch.iinfo(dtypes[0])
    low, high = max(limits.min, -LARGEST_INTEGER), min(limits.max, LARGEST_INTEGER)
    return all(isinstance(x, Lazy) or low <= x <= high for x in integers)


def _readable(x: Lazy, dtype: torch.dtype, device: torch.device) -> Lazy:
    """x as kernels can read it: torch lets a 0-d CPU tensor join a CUDA operation."""
    if x.device == device:
        return x
    if x.device.type != "cpu" or x.ndim or x.dtype.is_complex:
        raise UnsupportedError("its tensors are on several devices")
    dtype = x.dtype if x.dtype in (*FLOATS, torch.bool) else dtype

    def convert(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and not tensor.requires_grad:
            return torch.full((), tensor.item(), dtype=dtype, device=device)  # Copies nothing.
        return tensor.to(device, dtype)

    reason = f"it brings a {x.dtype} operand on {x.device} to the kernels"
    return Lazy(
        x.shape, dtype, device, dense_like(x), Role.TORCH, (x,), call=convert, reason=reason
    )


def _register_row(name: str) -> None:
    row, kind = ROWS[name], inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(operand, kind) for operand in row.operands.split()]
    signature = inspect.Signature([*parameters, inspect.Parameter("inplace", kind, default=False)])

    def lower(*args: Operand, **kwargs: Operand) -> Lazy:
        operands = signature.bind(*args, **kwargs).args[: row.arity]
        return pointwise(name, *operands)

    lower.__signature__ = signature  # type: ignore[attr-defined]
    lowers(*row.torch_names.split())(lower)


for _name in POINTWISE | TESTS:
    _register_row(_name)


def _add_scaled(name: str, first: Operand, second: Operand, alpha: float) -> Lazy:
    """`add` or `sub`. The operands alone decide whether torch takes them, and in which dtype."""
    _promoted(name, (first, second))
    if isinstance(alpha, bool):
        raise ValueError("a Boolean alpha is for masks only")
    if alpha == 1:
        return pointwise(name, first, second)
    if isinstance(second, Lazy):
        return pointwise(name, first, pointwise("mul", floating(second), alpha))
    product = second * alpha
    varying = VaryingFloat if isinstance(product, float) else VaryingInt
    return pointwise(name, first, varying(product))


@lowers("add", "radd")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Lazy:
    return _add_scaled("add", input, other, alpha)


@lowers("sub", "subtract")
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Lazy:
    return _add_scaled("sub", input, other, alpha)


@lowers("rsub")
def rsub(input: Operand, other: Operand, *, alpha: float = 1) -> Lazy:
    return sub(other, input, alpha=alpha)


@lowers("truediv")
def truediv(input: Operand, other: Operand) -> Lazy:
    if not isinstance(input, Lazy):  # As torch does it, which matters under autocast.
        return pointwise("mul", pointwise("reciprocal", other), input)
    return pointwise("div", input, other)


@lowers("div", "divide", "true_divide")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is not None:
        raise UnsupportedError("division with rounding has no kernel")
    result = truediv(input, other)
    result.dtype = _promoted("div", (input, other))  # Autocast does not widen it, as it does `/`.
    return result


@lowers("rdiv", "rtruediv")
def rdiv(input: Operand, other: Operand) -> Lazy:
    return truediv(other, input)


@lowers("pow")
def power(input: Operand, exponent: Operand) -> Lazy:
    result = pointwise("pow", input, exponent)
    if not isinstance(input, Lazy):  # torch's power of a number is always contiguous.
        result.strides = dense_strides(result.shape)
    return result


@lowers("rpow")
def rpow(input: Operand, other: Operand) -> Lazy:
    return power(other, input)


@lowers("rmod")
def rmod(input: Operand, other: Operand) -> Lazy:
    return pointwise("remainder", other, input)


@lowers("square")
def square(input: Lazy) -> Lazy:
    return pointwise("pow", input, 2)


@lowers("addcmul")
def addcmul(input: Lazy, tensor1: Lazy, tensor2: Lazy, *, value: float = 1) -> Lazy:
    result = add(input, pointwise("mul", tensor1, tensor2), alpha=value)
    result.dtype = in_miniature(torch.addcmul, input, tensor1, tensor2).dtype
    return result


@lowers("clamp", "clip")
def clamp(input: Lazy, min: Operand | None = None, max: Operand | None = None) -> Lazy:
    if min is None:
        return pointwise("clamp_max", input, max)  # type: ignore[arg-type]
    if max is None:
        return pointwise("clamp_min", input, min)
    return pointwise("clamp", input, min, max)


def _activation(name: str, x: Lazy, *settings: Any) -> Lazy:
    if any(isinstance(setting, Lazy) for setting in settings):
        raise UnsupportedError(f"a setting of {name} is a tensor")
    return pointwise(name, floating(x), *settings)


@lowers("hardtanh")
def hardtanh(input: Lazy, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Lazy:
    if min_val > max_val:
        raise ValueError("min_val cannot be greater than max_val")
    return _activation("hardtanh", input, min_val, max_val)


@lowers("relu6")
def relu6(input: Lazy, inplace: bool = False) -> Lazy:
    return hardtanh(input, 0, 6)


@lowers("leaky_relu")
def leaky_relu(input: Lazy, negative_slope: float = 0.01, inplace: bool = False) -> Lazy:
    return _activation("leaky_relu", input, negative_slope)


@lowers("elu")
def elu(input: Lazy, alpha: float = 1.0, inplace: bool = False) -> Lazy:
    if not isinstance(inplace, bool):
        raise UnsupportedError("elu with a scale has no kernel")
    return _activation("elu", input, alpha)


@lowers("selu")
def selu(input: Lazy, inplace: bool = False) -> Lazy:
    return pointwise("mul", elu(input, 1.6732632423543772), 1.0507009873554805)


@lowers("softplus")
def softplus(input: Lazy, beta: float = 1.0, threshold: float = 20.0) -> Lazy:
    return _activation("softplus", input, beta, threshold)


@lowers("gelu")
def gelu(input: Lazy, approximate: str = "none") -> Lazy:
    return _activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate], input)


@lowers("celu")
def celu(input: Lazy, alpha: float = 1.0, inplace: bool = False) -> Lazy:
    if alpha == 0:
        raise ValueError("alpha cannot be 0 for CELU")
    return _activation("celu", input, alpha)


@lowers("threshold")
def threshold(input: Lazy, threshold: float, value: float, inplace: bool = False) -> Lazy:
    result = _activation("threshold", input, threshold, value)
    as_element(value, input.dtype)  # torch refuses a number that the dtype cannot hold.
    return result


@lowers("hardshrink")
def hardshrink(input: Lazy, lambd: float = 0.5) -> Lazy:
    if lambd < 0:
        raise UnsupportedError("a negative width is torch's to judge")
    return _activation("hardshrink", input, lambd)


@lowers("softshrink")
def softshrink(input: Lazy, lambd: float = 0.5) -> Lazy:
    if not 0 <= lambd <= torch.finfo(floating(input).dtype).max:
        raise ValueError(f"lambda is out of range: {lambd}")
    return _activation("softshrink", input, lambd)


@lowers("glu")
def glu(input: Lazy, dim: int = -1) -> Lazy:
    if floating(input).shape[dim] % 2:
        raise ValueError(f"dim {dim} of shape {input.shape} cannot be halved")
    value, gate = part(Tensor.chunk, input, 2, int(dim))
    return pointwise("mul", value, pointwise("sigmoid", gate))
