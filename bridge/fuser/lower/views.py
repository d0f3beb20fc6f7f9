"""Views, copies and casts. Each is tried on a meta tensor, so torch itself says what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from bridge.internals import parse_to
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Node

from ..errors import UnsupportedError
from .layout import dense_like
from .lazy import FLOATS, Lazy, Role, dtype_name, floating, fused, readable
from .table import Kind, lowers

Call = Callable[..., Any]
Build = Callable[[Builder, Node], Node]


@dataclass(frozen=True)
class Piece:
    """One of the views that `split` gives of a tensor, as a function of that tensor."""

    split: Callable[[Tensor], Any]
    number: int

    def __call__(self, tensor: Tensor) -> Any:
        return self.split(tensor)[self.number]


def _bind(call: Call, x: Any, args: Any, kwargs: Any) -> Callable[[Tensor], Any]:
    """The call as a function of x alone. Other tensors give only their shapes, as in `view_as`."""
    if not isinstance(x, Lazy):
        raise UnsupportedError("its operand is not a tensor")
    args, kwargs = map_aggregate((args, kwargs), lambda v: v.meta() if isinstance(v, Lazy) else v)
    return lambda tensor: call(tensor, *args, **kwargs)


def _view(x: Lazy, result: Tensor, replay: Call, build: Build | None) -> Lazy:
    if result.dtype != x.dtype:
        raise UnsupportedError("it reads the bits as another dtype")
    in_chains = x.dtype in (*FLOATS, torch.bool) and x.device.type in ("cuda", "cpu")
    view = Lazy(tuple(result.shape), x.dtype, x.device, result.stride(), Role.VIEW, (x,))
    view.build, view.call, view.number = build if in_chains else None, replay, x.number
    return view


@lowers(
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel", "contiguous"),
    kind=Kind.VIEW,
    takes_call=True,
)
def reshape(call: Call, input: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    """An op that keeps the elements in row-major order, as a view if it can."""
    replay = _bind(call, input, args, kwargs)
    before = input.meta()
    after = replay(before)
    if after is before:
        return input
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return _view(input, after, replay, Builder.detach)  # Even its own dtype has no gradient.

    def build(builder: Builder, node: Node) -> Node:
        return builder.reshape(node, after.shape)

    if after.untyped_storage() is before.untyped_storage():
        return _view(input, after, replay, build)
    return fused(Role.POINTWISE, build, [input], input.dtype, lambda _: after.stride())


@lowers("view_as", kind=Kind.VIEW)
def view_as(input: Lazy, other: Lazy) -> Lazy:
    return reshape(Tensor.view, input, other.shape)


@lowers("reshape_as", kind=Kind.VIEW)
def reshape_as(input: Lazy, other: Lazy) -> Lazy:
    return reshape(Tensor.reshape, input, other.shape)


@lowers("clone")
def clone(input: Lazy, *, memory_format: Any = torch.preserve_format) -> Lazy:
    return _copy(input, input.dtype, memory_format)


@lowers(
    *("permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims"),
    kind=Kind.VIEW,
    takes_call=True,
)
def permute(call: Call, input: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    replay = _bind(call, input, args, kwargs)
    order = tuple(replay(torch.empty(tuple(range(input.ndim)), device="meta")).shape)
    return _view(input, replay(input.meta()), replay, lambda b, node: b.permute(node, order))


@lowers("detach", "data", kind=Kind.VIEW, takes_call=True)
def detach(call: Call, input: Lazy, *args: Any) -> Lazy:
    return _view(input, input.meta(), _bind(call, input, args, {}), Builder.detach)


@lowers(
    *("expand", "broadcast_to", "narrow", "select", "chunk", "split", "unbind"),
    kind=Kind.VIEW,
    takes_call=True,
)
def part(call: Call, input: Lazy, *args: Any, **kwargs: Any) -> Any:
    """A view that a chain cannot express: torch takes it of the stored operand."""
    if any(isinstance(value, Lazy) for value in (*args, *kwargs.values())):
        raise UnsupportedError("a size or an index is a tensor")
    replay = _bind(call, input, args, kwargs)
    result = replay(input.meta())
    if isinstance(result, Tensor):
        return _view(input, result, replay, None)
    return tuple(
        _view(input, piece, Piece(replay, index), None) for index, piece in enumerate(result)
    )


@lowers("expand_as", kind=Kind.VIEW)
def expand_as(input: Lazy, other: Lazy) -> Lazy:
    return part(Tensor.expand, input, other.shape)


@lowers("getitem", kind=Kind.VIEW, takes_call=True)
def getitem(call: Call, input: Any, index: Any) -> Any:
    if not isinstance(input, Lazy):
        return input[index]
    for item in index if isinstance(index, tuple) else (index,):
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        for bound in bounds:
            if isinstance(bound, bool) or not isinstance(bound, (int, type(None), type(...))):
                raise UnsupportedError("indexing with a tensor or a list has no kernel")
    whole = call(input.meta(), index).numel() == input.numel
    return (reshape if whole else part)(call, input, index)


@lowers("values", kind=Kind.VIEW)
def values(input: Any, *_: Any) -> Lazy:
    if isinstance(input, Lazy):
        raise UnsupportedError("it reads a sparse tensor")
    return input.values


def cast(x: Lazy, dtype: torch.dtype) -> Lazy:
    """x in `dtype`."""
    return x if readable(x).dtype == dtype else _copy(x, dtype, torch.preserve_format)


def _copy(x: Lazy, dtype: torch.dtype, memory_format: torch.memory_format) -> Lazy:
    strides = dense_like(readable(x))
    if dtype not in FLOATS and torch.bool not in (x.dtype, dtype):
        raise UnsupportedError(f"the kernels do not give {dtype}")
    if memory_format != torch.preserve_format:
        strides = torch.empty(x.shape, device="meta", memory_format=memory_format).stride()

    def build(builder: Builder, node: Node) -> Node:
        if dtype not in FLOATS:
            return builder.pointwise("ne", node, 0)
        is_exact = dtype == x.dtype or (dtype == torch.float32 and x.dtype != torch.float64)
        return node if is_exact else builder.cast(node, dtype_name(dtype))

    result = fused(Role.POINTWISE, build, [x], dtype, lambda _: strides, any_dtype=True)
    if x.number is not None:
        result.number = torch.tensor(x.number, dtype=dtype, device="cpu").item()
    return result


@lowers("to", kind=Kind.VIEW)
def to(input: Lazy, *args: Any, copy: bool = False, **kwargs: Any) -> Lazy:
    if args and isinstance(args[0], Lazy):
        args = (args[0].device, args[0].dtype, *args[1:])
    if [type(arg) for arg in args[-2:]] == [bool, bool]:  # non_blocking, and then copy.
        args, copy = args[:-1], args[-1]
    device, dtype, _, memory_format = parse_to(*args, **kwargs)
    device = input.device if device is None else torch.empty(0, device=device).device
    dtype = dtype or input.dtype
    if device != input.device:
        if input.number is None:
            raise UnsupportedError("it moves a tensor to another device")
        moved = Lazy(input.shape, dtype, device, dense_like(input), Role.TORCH, (input,))
        moved.call, moved.reason = lambda tensor: tensor.to(device, dtype), "it moves a constant"
        moved.number = torch.tensor(input.number, dtype=dtype, device="cpu").item()
        return moved
    if memory_format not in (None, torch.preserve_format):
        before = input.meta()
        copy = copy or before.to(memory_format=memory_format) is not before
    if dtype == input.dtype and not copy:
        return input
    return _copy(input, dtype, memory_format or torch.preserve_format)


@lowers("type_as", kind=Kind.VIEW)
def type_as(input: Lazy, other: Lazy) -> Lazy:
    return to(input, other)


@lowers("type", kind=Kind.VIEW)
def type_(input: Lazy, dtype: Any) -> Lazy:
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError("it names a tensor type, not a dtype")
    return to(input, dtype)


def _register_cast(name: str) -> None:
    @lowers(name, kind=Kind.VIEW)
    def lower(input: Lazy, *, memory_format: Any = torch.preserve_format) -> Lazy:
        return to(input, getattr(torch, name), memory_format=memory_format)


for _name in ("float", "double", "half", "bfloat16", "bool"):
    _register_cast(_name)
lowers("pos", "positive", kind=Kind.VIEW)(lambda input: floating(input))
