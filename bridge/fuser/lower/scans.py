"""cumsum and cumprod, which run in a kernel of their own between chains."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from bridge.op.base import Op
from bridge.ops.scan import DTYPES, Options, cumprod_op, cumsum_op, masked_cumsum_op
from cupy_kernels.reductions.ir.builder import normalize_dims
from cupy_kernels.reductions.ir.nodes import dense_strides

from ..calls import joined_cumsum, name_of
from ..errors import UnsupportedError
from .composite import in_miniature
from .layout import same_layout
from .lazy import FLOATS, LARGEST_INTEGER, Lazy, Role, readable
from .pointwise import pointwise
from .table import lowers
from .views import cast


@dataclass(frozen=True)
class ScanCall:
    """A step's function."""

    op: Op
    options: Options

    @property
    def name(self) -> str:
        name = f"reversed {self.op.name}" if self.options.reverse else str(self.op.name)
        return f"{name} after zeros" if self.options.lead else name

    def __call__(self, *tensors: Tensor) -> Tensor:
        run = self.op if tensors[0].numel() else self.op.in_torch
        return run(tensors, self.options)[0]


def _scan(op: Op, x: Lazy, dim: int, dtype: Any, *masks: Lazy, reverse: bool = False) -> Lazy:
    function = torch.cumprod if op is cumprod_op else torch.cumsum
    result = in_miniature(function, readable(x), int(dim), dtype=dtype).dtype
    (dim,) = normalize_dims(int(dim), max(x.ndim, 1))
    counts = x.dtype == torch.bool and result == torch.int64
    if not (result in FLOATS or (counts and (x.shape or (1,))[dim] <= LARGEST_INTEGER)):
        raise UnsupportedError("the kernels do no arithmetic on integers")
    if not counts and (x.dtype not in FLOATS or torch.promote_types(x.dtype, result) != result):
        x = cast(x, result)
    call = ScanCall(op, Options(dim, reverse, DTYPES.index(result)))
    return Lazy(
        x.shape, result, x.device, dense_strides(x.shape), Role.TORCH, (x, *masks), call=call
    )


@lowers("cumsum")
def cumsum(input: Lazy, dim: int, *, dtype: Any = None) -> Lazy:
    return _scan(cumsum_op, input, dim, dtype)


@lowers("cumprod")
def cumprod(input: Lazy, dim: int, *, dtype: Any = None) -> Lazy:
    return _scan(cumprod_op, input, dim, dtype)


@lowers("joined_cumsum")
def joined(input: Lazy, mask: Lazy | None, dim: int, reverse: bool) -> Lazy:
    if mask is None:
        return _scan(cumsum_op, input, dim, None, reverse=reverse)
    if input.build or mask.build or (mask.shape, mask.device) != (input.shape, input.device):
        return _scan(cumsum_op, pointwise("mul", input, mask), dim, None, reverse=reverse)
    return _scan(masked_cumsum_op, input, dim, None, mask, reverse=reverse)


def after_zeros(result: Lazy, last: Lazy, dim: int) -> Lazy:
    """`result` is zeros and then `last` along `dim`. If that is a cumsum, one kernel does both."""
    call, shape = last.call, result.shape
    if not (isinstance(call, ScanCall) and call.op is cumsum_op):
        return result
    if call.options.dim != dim or call.options.reverse or call.options.lead:
        return result
    if result.dtype != last.dtype or not same_layout(shape, result.strides, dense_strides(shape)):
        return result
    padded = ScanCall(cumsum_op, call.options._replace(lead=shape[dim] - last.shape[dim]))
    return Lazy(
        shape, last.dtype, last.device, result.strides, Role.TORCH, last.operands, call=padded
    )


def join_scans(graph: fx.Graph) -> None:
    """Lets a cumsum take in the flips around it, or a mask before it: each would be a pass."""
    for node in [node for node in graph.nodes if name_of(node) == "cumsum"]:
        dims = [*node.args[1:], *node.kwargs.values()]
        before, after = node.prev, node.next
        if (
            [type(dim) for dim in dims] != [int]
            or node.args[:1] != (before,)
            or len(before.users) > 1
        ):
            continue
        if list(node.users) == [after] and _flips(before, dims[0]) and _flips(after, dims[0]):
            after.replace_all_uses_with(node)
            graph.erase_node(after)
            operands: tuple[Any, ...] = (before.args[0], None, dims[0], True)
        elif factors := _masked(before):
            operands = (*factors, dims[0], False)
        else:
            continue
        node.op, node.target, node.args, node.kwargs = "call_function", joined_cumsum, operands, {}
        graph.erase_node(before)


def _flips(node: fx.Node, dim: int) -> bool:
    dims = [*node.args[1:], *node.kwargs.values()]
    return name_of(node) == "flip" and bool(node.args) and dims in ([dim], [[dim]], [(dim,)])


def _masked(node: fx.Node) -> tuple[Any, ...]:
    """The floating-point factor of a product and its mask, if those are what it multiplies."""
    examples = [arg.meta.get("example") if isinstance(arg, fx.Node) else None for arg in node.args]
    dtypes = [example and example.dtype for example in examples]
    if (
        name_of(node) != "mul"
        or node.kwargs
        or torch.bool not in dtypes
        or not {*dtypes} & {*FLOATS}
    ):
        return ()
    return node.args[::-1] if dtypes[0] == torch.bool else node.args
