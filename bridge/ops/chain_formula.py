"""Runs a chain in plain torch: for CPU tensors, empty tensors and second derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.reductions.ir.maps import IndexMap, Resampling
from cupy_kernels.reductions.ir.nodes import (
    Chain,
    Node,
    Output,
    Reduction,
    Window,
    ancestors,
    dense_strides,
)
from cupy_kernels.reductions.ir.pointwise import ROWS

# Of the ops that users have defined.
FORMULAS: dict[str, Callable[..., Tensor]] = {}


def evaluate(chain: Chain, tensors: Sequence[Tensor], update: bool = True) -> tuple[Tensor, ...]:
    """The chain's outputs. With `update`, its running statistics and counters change too."""
    given = dict(zip(chain.inputs, tensors, strict=True))
    dtype = getattr(torch, chain.compute_dtype)
    device = max(tensors, key=Tensor.dim).device
    values: dict[Node, Tensor] = {}
    # Autocast would pick other dtypes than the kernels do.
    with torch.autocast(device.type, enabled=False):
        for node in chain.nodes if update else ancestors(out.node for out in chain.outputs):
            if node.op == "input":
                values[node] = given[node].to(dtype)
            elif node.op in ("constant", "scalar"):
                values[node] = torch.full((), node.number, dtype=torch.float64, device=device).to(
                    dtype
                )
            elif node.op == "position":
                values[node] = torch.arange(node.numel, dtype=dtype, device=device).view(node.shape)
            else:
                values[node] = _apply(node, [values[arg] for arg in node.args]).to(dtype)
    outputs = tuple(_lay_out(values[output.node], output) for output in chain.outputs)
    if update:
        with torch.no_grad():
            for target, node in chain.updates:
                given[target].copy_(values[node])
            for counter in chain.counters:
                given[counter].add_(1)
    return outputs


def _lay_out(value: Tensor, output: Output) -> Tensor:
    """A new tensor, as the kernels give, even where the chain only passes an input on."""
    strides = output.strides or dense_strides(output.node.shape)
    result = value.new_empty_strided(value.shape, strides, dtype=getattr(torch, output.dtype))
    return result.copy_(value)


def _apply(node: Node, args: list[Tensor]) -> Tensor:
    x = args[0]
    match node.op:
        case "pointwise":
            return _pointwise(node, args)
        case "reduce":
            return _reduce(x, node.reduction).reshape(node.shape)
        case "max_pool" | "avg_pool":
            return _pool(node.op, x, node.window).reshape(node.shape)
        case "reshape":
            return x.reshape(node.shape)
        case "permute":
            return x.permute(node.order)
        case "cast":
            return x.to(getattr(torch, node.dtype)).to(x.dtype)
        case "detach":
            return x.detach()
        case "interleave":
            return _interleave(x, node)
        case "expand":
            return x.expand(node.shape)
        case "cat":
            return torch.cat(args, node.cut.dim)
        case "resample":
            for each in node.resampling.maps:
                rows = x.movedim(each.dim, -1)
                # Flattened first, since torch's CUDA pool trusts the stride of a dim of size 1.
                lines = rows.flatten().view(-1, 1, each.inputs)
                mapped = _resample(lines, node.resampling, each)
                x = mapped.reshape(*rows.shape[:-1], each.outputs).movedim(-1, each.dim)
            return x
    raise NotImplementedError(f"no torch formula for {node}")


def _interleave(x: Tensor, node: Node) -> Tensor:
    periods, shifts = node.phases
    x = x.unflatten(1, (*periods, -1))
    for shift, size in zip(shifts, node.shape[2:], strict=True):
        # The first phase dim joins the first position dim, and the two go last.
        positions = x.ndim - len(periods)
        x = x.movedim((positions, 1), (-2, -1)).flatten(-2).narrow(-1, shift, size)
    return x


def _resample(rows: Tensor, resampling: Resampling, each: IndexMap) -> Tensor:
    """One map, along the last of three dims."""
    _, inputs, outputs, amount, factor = each
    match kind := resampling.kind:
        case "circular" if inputs == outputs:
            return rows.roll(amount, -1)
        case "constant" | "replicate" | "reflect" | "circular":
            fill = resampling.fill if kind == "constant" else None
            return F.pad(rows, (amount, outputs - inputs - amount), kind, fill)
        case "flip":
            return rows.flip(-1)
        case "average":
            return F.adaptive_avg_pool1d(rows, outputs)
        case "windows":
            count, places = outputs // amount, torch.arange(outputs, device=rows.device)
            index = places // amount * inputs // count + places % amount
            is_past = index * count >= (places // amount + 1) * inputs
            return rows[..., index.clamp(max=inputs - 1)].masked_fill(is_past, resampling.fill)
    mode, size = kind.removesuffix("-corners"), None if factor else outputs
    corners = kind != mode if mode == "linear" else None
    result: Tensor = F.interpolate(rows, size, factor, mode, corners)
    return result


@functools.cache
def formula_of(name: str) -> Callable[..., Tensor]:
    """A row of the pointwise table as a function of its operands."""
    row, names = ROWS[name], {"F": F, "class_index": _class_index}
    return eval(f"lambda {', '.join(row.operands.split())}: {row.formula}", names)


def _class_index(target: Tensor, classes: float, ignored: float) -> Tensor:
    """The target, after torch's own check of its range, which a tracer keeps too."""
    scores = target.new_zeros(()).expand(target.numel(), int(classes))
    zeros = F.nll_loss(scores, target.flatten().long(), ignore_index=int(ignored), reduction="none")
    return target + zeros.view(target.shape)


def _pointwise(node: Node, args: list[Tensor]) -> Tensor:
    if node.function in FORMULAS:
        return FORMULAS[node.function](*args)
    operands: list[Any] = list(args)
    numbers = [arg.number for arg in node.args[1:] if arg.op in ("constant", "scalar")]
    # torch's power by a number has its own gradient at 0.
    if ROWS[node.function].numbers or (node.function == "pow" and numbers):
        operands[1:] = numbers
    elif node.function == "lerp" and node.args[2].op in ("constant", "scalar"):
        operands[2] = node.args[2].number  # Then it saves nothing.
    elif node.function == "mul" and numbers:
        # This overload saves no tensor, so backward can run twice, as it can through torch's mean.
        return torch.ops.aten.mul.Scalar(args[0], *numbers)
    return formula_of(node.function)(*operands)


def _reduce(x: Tensor, reduction: Reduction) -> Tensor:
    """Reduces over one last dim that holds all of `reduction.dims`, in row-major order."""
    dims = reduction.dims
    rows = (
        x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)) if dims else x[..., None]
    )
    match reduction.reducer, reduction.result:
        case "max" | "min", _:
            return getattr(rows, reduction.reducer)(-1).values
        case "max_all" | "min_all", _:
            return getattr(rows, reduction.reducer.removesuffix("_all"))()
        case "moments", "mean":
            return rows.mean(-1)
        case "moments", "variance":
            return (rows - rows.mean(-1, keepdim=True)).square().mean(-1)
        case "softmax", "logsumexp":
            return rows.logsumexp(-1)
        case "softmax", "peak":
            return _peak(rows)
        case "softmax", "total":
            return (rows - _peak(rows)[..., None]).exp().sum(-1)
    return getattr(torch, reduction.reducer)(rows, -1)


def _peak(rows: Tensor) -> Tensor:
    """A softmax does not depend on its shift, so the shift needs no gradient."""
    return rows.detach().amax(-1) if rows.shape[-1] else rows.new_zeros(rows.shape[:-1])


def _pool(op: str, x: Tensor, window: Window) -> Tensor:
    rank = len(window.kernel)
    # Never channels_last, in which torch's CUDA gradient of avg_pool2d mishandles padding.
    planes = x.reshape(x.shape[:-rank].numel(), *x.shape[-rank:]).contiguous().unsqueeze(1)
    options: list[Any] = [window.kernel, window.stride, window.padding]
    if op == "max_pool":
        options += [window.dilation, window.ceil_mode]
    else:
        options += [window.ceil_mode, window.count_include_pad]
        options += [window.divisor_override] if rank > 1 else []
    return getattr(F, f"{op}{rank}d")(planes, *options)
