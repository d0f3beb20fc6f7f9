"""Run a conv and its chains on a slice of the batch at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, dense_strides

from ..steps import Step, executor_of
from .region import ConvRegion, chain_of

# Below this many bytes of conv output, half of it would not keep the GPU as busy.
LARGE = 2**28
_LEAST_SHRINKAGE = 16


def exceeds_eager(region: ConvRegion) -> bool:
    """Whether the conv needs halves to stay within the memory that eager torch takes.

    We hold a channels_last copy of the conv's input beside its output. Eager torch usually holds
    more: a second tensor as large as that output. But if the output is at once pooled or reduced,
    it does not. Then what we keep of it is small too, so two halves cost next to nothing to join.
    """
    conv, numel = region.conv, math.prod(region.conv.output_shape)
    if not (region.before and region.after) or numel * conv.dtype.itemsize < LARGE:
        return False
    last = chain_of(region.after)
    if sum(output.node.numel for output in last.outputs) * _LEAST_SHRINKAGE > numel:
        return False
    # One of these is the bias, which eager adds in place.
    full = [node for node in last.nodes if node.op == "pointwise" and node.numel >= numel]
    return len(full) <= 1 or math.prod(conv.shape) > numel


def in_slices(
    region: ConvRegion,
    count: int,
    steps_of: Callable[[ConvRegion], list[Step]],
    registers: Iterator[int],
    reason: str,
) -> list[Step] | None:
    """The steps of `count` like regions, one for each slice; None unless samples stay apart."""
    before, conv, after, is_adjacent = region
    batch, whole = region.conv.shape[0], conv.reads[0]
    if before:
        source = max(chain_of(before).inputs, key=lambda node: node.numel)
        whole = before.reads[chain_of(before).inputs.index(source)]
    if not (after and is_adjacent and 2 <= count <= batch):
        return None
    if conv.reads[1] == whole or (before and source.shape[:1] != (batch,)):
        return None

    last, steps = chain_of(after), []
    for output, register in zip(last.outputs, after.written, strict=True):
        steps.append(Step(functools.partial(_allocate, output), (whole,), register))
    for index in range(count):
        start = batch * index // count
        size = batch * (index + 1) // count - start
        piece = next(registers)
        names = {r: next(registers) for step in region.steps for r in step.written}
        first = before and _on_slice(before, source, size, names | {whole: piece})
        then = _on_slice(after, last.inputs[region.place], size, names)
        if not then or (before and not first):
            return None
        smaller = dataclasses.replace(region.conv, shape=(size, *region.conv.shape[1:]))
        reads = (names.get(conv.reads[0], piece), conv.reads[1])
        middle = conv._replace(function=smaller, reads=reads, writes=names[conv.written[0]])
        narrow = functools.partial(torch.narrow, dim=0, start=start, length=size)
        steps.append(Step(narrow, (whole,), piece, "narrow", reason))
        steps += steps_of(ConvRegion(first, middle, then, True))
        join = functools.partial(_join, start)
        steps += [Step(join, (r, names[r]), (), "copy_", "it joins them") for r in after.written]
    return steps


def _on_slice(step: Step, batched: Node, size: int, names: dict[int, int]) -> Step | None:
    chain = _resized(chain_of(step), batched, size)
    if chain is None:
        return None
    return step._replace(
        function=executor_of(chain),
        reads=tuple(names.get(register, register) for register in step.reads),
        writes=tuple(names[register] for register in step.written),
    )


def _allocate(output: Output, like: Tensor) -> Tensor:
    shape, dtype = output.node.shape, getattr(torch, output.dtype)
    return like.new_empty_strided(shape, output.strides or dense_strides(shape), dtype=dtype)


def _join(start: int, whole: Tensor, piece: Tensor) -> tuple[()]:
    whole.narrow(0, start, len(piece)).copy_(piece)
    return ()


def _resized(chain: Chain, batched: Node, size: int) -> Chain | None:
    """The chain for `size` samples of the input `batched`, if it treats each sample by itself."""
    new = {batched: dataclasses.replace(batched, shape=(size, *batched.shape[1:]))}
    for node in chain.nodes:
        if any(arg in new for arg in node.args):
            if node.shape[:1] != batched.shape[:1] or not _keeps_samples_apart(node, new):
                return None
            args = tuple(new.get(arg, arg) for arg in node.args)
            new[node] = dataclasses.replace(node, args=args, shape=(size, *node.shape[1:]))
    if chain.updates or not all(output.node in new for output in chain.outputs):
        return None
    outputs = []
    for node, dtype, strides in chain.outputs:
        steps = strides or dense_strides(node.shape)
        order = sorted(range(len(steps)), key=steps.__getitem__, reverse=True)
        outputs.append(Output(new[node], dtype, dense_strides(new[node].shape, order)))
    return Chain(tuple(new.get(node, node) for node in chain.inputs), tuple(outputs))


def _keeps_samples_apart(node: Node, batched: Container[Node]) -> bool:
    rank = len(node.shape)
    match node.op:
        case "pointwise":
            return all(
                len(arg.shape) == rank
                if arg in batched
                else len(arg.shape) < rank or arg.shape[0] == 1
                for arg in node.args
            )
        case "max_pool" | "avg_pool":
            return len(node.window.kernel) < rank
        case "permute":
            return node.order[0] == 0
    # A reduction over the batch, or a reshape that mixes samples, has changed the first size.
    return node.op in ("reduce", "reshape", "cast", "detach")
