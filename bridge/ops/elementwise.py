"""`bridge.elementwise`: a device function as a differentiable op, run as a chain of one node."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from bridge.internals import is_traced, needs_formula
from bridge.launch import DTYPE_NAME
from bridge.modes import runs_kernels
from cupy_kernels.reductions.ir.builder import FLOAT_DTYPES, Builder
from cupy_kernels.reductions.ir.defined import define, derivative, is_defined
from cupy_kernels.reductions.ir.nodes import Output, Shape
from cupy_kernels.runtime.source import Define, Source

from .chain import Executor, too_many_dims
from .chain_formula import FORMULAS
from .chain_traced import run_traced

# A call's pattern has one of these for each argument.
TENSOR, NUMBER = "T", "n"
_NUMBERS: Any = (int, float, torch.SymInt, torch.SymFloat)
# Numbers reach a kernel in its arithmetic's type, and float32 holds the integers up to here.
_LARGEST_INTEGER = 2**24

_Like = tuple[Shape, Shape, torch.dtype] | str


def elementwise(
    source_or_path: Source | os.PathLike[str] | str,
    name: str,
    defines: Mapping[str, Define] | None = None,
) -> Elementwise:
    """Make a torch op of `template <class T> __device__ T name(T x, ...)`.

    It broadcasts and promotes as torch's own pointwise ops do, and has derivatives of any order.
    A parameter of type `T` takes a tensor or a number, and one of another type takes a number.
    """
    return Elementwise(Source.of(source_or_path), name, dict(defines or {}))


class Elementwise:
    """The op of a device function. Call it with the function's arguments."""

    def __init__(self, source: Source, name: str, defines: Mapping[str, Define]) -> None:
        self.source, self.name, self.defines = source, name, defines
        self.key, self.parameters, self.numbers = define(source, name, defines)
        FORMULAS[self.key] = functools.partial(_formula, self.key)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        rest = self.parameters[len(args) :]
        if len(args) + len(kwargs) != len(self.parameters) or not all([p in kwargs for p in rest]):
            raise TypeError(f"{self.name} takes the arguments {', '.join(self.parameters)}")
        args = (*args, *[kwargs[name] for name in rest])
        pattern = "".join(
            [self._kind(p, arg) for p, arg in zip(self.parameters, args, strict=True)]
        )
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        numbers: list[Any] = [arg * 1.0 for arg in args if not isinstance(arg, Tensor)]
        if not tensors:
            raise TypeError(f"{self.name} needs a tensor among its arguments")
        if torch.compiler.is_compiling() or is_traced():
            return call(self.key, pattern, tensors, numbers)
        tensors = _readable(tensors)
        if needs_formula() or not runs_kernels(tensors[0]):
            return _Differentiable.apply(self.key, pattern, numbers, *tensors)
        return _executor(self.key, _likes(pattern, tensors, numbers))(*tensors)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Elementwise, (self.source, self.name, self.defines)

    def __repr__(self) -> str:
        return f"<elementwise {self.name}({', '.join(self.parameters)})>"

    def _kind(self, name: str, arg: Any) -> str:
        c_type = self.numbers.get(name)
        if isinstance(arg, Tensor) and c_type is None:
            return TENSOR
        if not isinstance(arg, _NUMBERS):
            wanted = f"a number, since it is {c_type}" if c_type else "a tensor or a number"
            raise TypeError(f"argument '{name}' of {self.name} must be {wanted}, not {type(arg)}")
        is_whole = c_type and "float" not in c_type and "double" not in c_type
        if is_whole and (isinstance(arg, float) or abs(arg) > _LARGEST_INTEGER):
            raise TypeError(f"argument '{name}' of {self.name} must be an integer up to 2**24")
        return NUMBER


def operands(pattern: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """Put the two kinds of arguments back in their order."""
    given = {TENSOR: iter(tensors), NUMBER: iter(numbers)}
    return [next(given[kind]) for kind in pattern]


def _result_dtype(likes: Sequence[tuple[Shape, torch.dtype]]) -> torch.dtype:
    """As in torch, a 0-d tensor has a say only if no floating tensor has dims."""
    for _, dtype in likes:
        if dtype.is_complex or (dtype.is_floating_point and DTYPE_NAME[dtype] not in FLOAT_DTYPES):
            raise TypeError(f"an elementwise op takes real numbers of 16 bits or more, not {dtype}")
    floats = [(shape, dtype) for shape, dtype in likes if dtype.is_floating_point]
    deciding = [dtype for shape, dtype in floats if shape] or [dtype for _, dtype in floats]
    return functools.reduce(torch.promote_types, deciding or [torch.get_default_dtype()])


def _readable(tensors: list[Tensor]) -> list[Tensor]:
    """torch lets integers and masks, and a 0-d CPU tensor, join an operation."""
    if all([t.is_floating_point() and t.is_cpu == tensors[0].is_cpu for t in tensors]):
        return tensors
    dtype = _result_dtype([(t.shape, t.dtype) for t in tensors])
    device = max(tensors, key=lambda t: not t.is_cpu).device
    moved = [t.to(device) if t.is_cpu and not t.ndim else t for t in tensors]
    return [t if t.is_floating_point() else t.to(dtype) for t in moved]


def _likes(pattern: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> tuple[_Like, ...]:
    """A number goes as text, which tells 0.0 from -0.0 and matches NaN."""
    likes = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    return tuple(operands(pattern, likes, [float(number).hex() for number in numbers]))


def _empty_result(tensors: Sequence[Tensor]) -> Tensor:
    """It is laid out as the first operand that has its shape."""
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    dtype = _result_dtype([(tensor.shape, tensor.dtype) for tensor in tensors])
    for tensor in tensors:
        if tensor.shape == shape:
            return torch.empty_like(tensor, dtype=dtype)
    return tensors[0].new_empty(shape, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _executor(key: str, likes: tuple[_Like, ...]) -> Executor:
    if not is_defined(key):
        raise RuntimeError(f"this program calls {key}: define it with bridge.elementwise first")
    arrays = [like for like in likes if not isinstance(like, str)]
    y = _empty_result([torch.empty_strided(*a[:2], dtype=a[2], device="meta") for a in arrays])
    if reason := too_many_dims(y.shape):
        raise ValueError(f"{key}: {reason}")
    builder = Builder()
    nodes = [
        builder.scalar(float.fromhex(like))
        if isinstance(like, str)
        else builder.input(like[0], DTYPE_NAME[like[2]])
        for like in likes
    ]
    output = Output(builder.pointwise(key, *nodes), DTYPE_NAME[y.dtype], y.stride())
    return Executor(builder.finish([output]))


@torch.library.custom_op("cupy_kernels::elementwise", mutates_args=())
def call(key: str, pattern: str, tensors: list[Tensor], numbers: list[Number]) -> Tensor:
    """The op in a graph, and the formula of its chains. CPU tensors run in the emulator."""
    tensors = [tensor.detach().resolve_neg() for tensor in _readable(tensors)]
    if len({tensor.device for tensor in tensors}) > 1:
        devices = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    if not all(tensor.numel() for tensor in tensors):
        return _empty_result(tensors)
    return run_traced(_executor(key, _likes(pattern, tensors, numbers)).key, tensors)[0]


@call.register_fake
def _(key: str, pattern: str, tensors: list[Tensor], numbers: list[Number]) -> Tensor:
    return _empty_result(_readable(tensors))


def _slopes(ctx: Any, wanted: Sequence[bool], run: Any) -> list[Tensor | None]:
    """The derivative by each tensor that is `wanted`. Each is an op of this kind again."""
    places = [place for place, kind in enumerate(ctx.pattern) if kind == TENSOR]
    return [
        run(derivative(ctx.key, place), list(ctx.saved_tensors)) if want else None
        for place, want in zip(places, wanted, strict=True)
    ]


def _gradients(ctx: Any, grad: Tensor, needs: Sequence[bool], run: Any) -> list[Tensor | None]:
    return [
        None if slope is None else (grad * slope).sum_to_size(x.shape).to(x.device, x.dtype)
        for x, slope in zip(ctx.saved_tensors, _slopes(ctx, needs, run), strict=True)
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.pattern, tensors, ctx.numbers = inputs
    ctx.needs = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    found = _gradients(
        ctx, grad, ctx.needs, lambda key, xs: call(key, ctx.pattern, xs, ctx.numbers)
    )
    # torch takes an empty list for a list of tensors, and expects one back.
    return None, None, found, None if ctx.numbers else []


call.register_autograd(_differentiate, setup_context=_keep)


class _Differentiable(torch.autograd.Function):
    """`call` for forward-mode AD and torch.func, which a custom op cannot serve."""

    @staticmethod
    def forward(key: str, pattern: str, numbers: list[Number], *tensors: Tensor) -> Tensor:
        return call(key, pattern, [tensor.detach() for tensor in tensors], numbers)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.key, pattern, numbers, *tensors = inputs
        ctx.pattern, ctx.dtype = pattern, output.dtype
        ctx.run = lambda key, xs: _Differentiable.apply(key, pattern, numbers, *xs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = [need and grad is not None for need in ctx.needs_input_grad[3:]]
        return None, None, None, *_gradients(ctx, grad, needs, ctx.run)

    @staticmethod
    def jvp(ctx: Any, *given: Tensor | None) -> Any:
        tangents = given[3:]
        slopes = _slopes(ctx, [tangent is not None for tangent in tangents], ctx.run)
        terms = [
            s * t for s, t in zip(slopes, tangents, strict=True) if s is not None and t is not None
        ]
        return functools.reduce(torch.add, terms).to(ctx.dtype)

    @staticmethod
    def vmap(_: Any, dims: Any, key: str, pattern: str, numbers: Any, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, dims[3:], strict=True))
        rank = max(tensor.ndim - (dim is not None) for tensor, dim in pairs)
        batched = [
            x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.ndim))]
            for x, dim in pairs
        ]
        return _Differentiable.apply(key, pattern, numbers, *batched), 0


def _formula(key: str, *tensors: Tensor) -> Tensor:
    return _Differentiable.apply(key, TENSOR * len(tensors), [], *tensors)
