"""Run a conv on half of the batch at a time, where we would otherwise need more memory than eager.

We hold a channels_last copy of the conv's input beside its output. Eager torch usually holds more:
a second tensor as large as that output. But if the output is at once pooled or reduced, it does
not. Then what we keep of it is small too, so two halves of that cost next to nothing to join.
"""

import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor

from cupy_kernels.reductions.ir import Chain, Node, Output, dense_strides
from cupy_kernels.runtime.dtypes import ITEMSIZE

from .execute import Executor
from .steps import Step, executor_of

# Below this many bytes of conv output, half of it would not keep the GPU as busy.
LARGE = 2**28
_LEAST_SHRINKAGE = 16


def halve_large_convs(
    steps: Sequence[Step], kept: Container[int], registers: Iterator[int]
) -> list[Step]:
    """The steps, with each such run of chain, conv and chain done in halves.

    Args:
        kept: the registers that are read after the steps.
        registers: gives unused registers.
    """
    result: list[Step] = []
    index = 0
    while index < len(steps):
        run, later = steps[index : index + 3], steps[index + 3 :]
        halves = None
        if len(run) == 3 and run[1].is_conv:
            between = {*run[0].written, *run[1].written}
            if not any(r in kept for r in between) and not any(
                between.intersection(s.reads) for s in later
            ):
                halves = _in_halves(*run, registers=registers)
        result += halves or run[:1]
        index += 3 if halves else 1
    return result


def _in_halves(
    before: Step, conv: Step, after: Step, *, registers: Iterator[int]
) -> list[Step] | None:
    if not (isinstance(before.function, Executor) and isinstance(after.function, Executor)):
        return None
    if (
        before.writes != conv.reads[:1]
        or conv.writes not in after.reads
        or conv.reads[0] in after.reads
    ):
        return None
    first, last = before.function.chain, after.function.chain
    source = max(first.inputs, key=lambda node: node.numel)
    product = last.inputs[after.reads.index(conv.written[0])]
    batch = product.shape[0]
    if batch < 2 or source.shape[:1] != (batch,) or not _exceeds_eager(first, last, product):
        return None

    steps, pieces = [], []
    for start, size in ((0, batch // 2), (batch // 2, batch - batch // 2)):
        chains = _resized(first, source, size), _resized(last, product, size)
        if chains[0] is None or chains[1] is None:
            return None
        whole = before.reads[first.inputs.index(source)]
        names = {
            r: next(registers) for r in (whole, *before.written, *conv.written, *after.written)
        }
        narrow = functools.partial(torch.narrow, dim=0, start=start, length=size)
        steps.append(
            Step(narrow, (whole,), names[whole], "narrow", "half of the batch, to save memory")
        )
        for step, chain in ((before, chains[0]), (conv, None), (after, chains[1])):
            reads = tuple(
                r if step is not before and r == whole else names.get(r, r) for r in step.reads
            )
            writes = (
                names[step.writes]
                if isinstance(step.writes, int)
                else tuple(names[r] for r in step.writes)
            )
            function = executor_of(chain) if chain else step.function
            steps.append(step._replace(function=function, reads=reads, writes=writes))
        pieces.append(steps[-1].written)
    for output, register, *halves in zip(last.outputs, after.written, *pieces, strict=True):
        join = functools.partial(_join, output)
        steps.append(Step(join, tuple(halves), register, "cat", "it joins the halves"))
    return steps


def _exceeds_eager(first: Chain, last: Chain, product: Node) -> bool:
    """Whether the conv's output is large, shrinks much, and has no equal in eager's memory."""
    if product.numel * ITEMSIZE[product.detail] < LARGE:
        return False
    if sum(output.node.numel for output in last.outputs) * _LEAST_SHRINKAGE > product.numel:
        return False
    # One of these is the bias, which eager adds in place.
    full = [node for node in last.nodes if node.op == "pointwise" and node.numel >= product.numel]
    return len(full) <= 1 or first.outputs[0].node.numel > product.numel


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
            return len(node.detail.kernel) < rank
        case "permute":
            return bool(node.detail[0] == 0)
    # A reduction over the batch, or a reshape that mixes samples, has changed the first size.
    return node.op in ("reduce", "reshape", "cast", "detach")


def _join(output: Output, first: Tensor, second: Tensor) -> Tensor:
    shape = output.node.shape
    result = first.new_empty_strided(shape, output.strides or dense_strides(shape))
    result[: len(first)], result[len(first) :] = first, second
    return result
