"""Launch plans for chains: the kernels, in order, and the memory that they need."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.device import Device
from ...runtime.dtypes import ITEMSIZE
from ...runtime.kernel import Kernel, Plan
from ...runtime.source import Source
from ..ir.names import name_values
from ..ir.nodes import Chain, Node, Shape, ancestors, dense_strides
from ..schedule.geometry import Geometry
from ..schedule.memory import Buffer, Stored, Target
from ..schedule.passes import best_schedule
from .source import generate

# A recomputed value must equal the forward one bit for bit, or the gradient of a max would miss
# its element. So the compiler may not fuse a multiply with an add in one kernel and not another.
# Subnormals are kept as torch keeps them: the log of a tiny probability is finite.
# With --minimal, NVRTC does not read its declarations of textures and of the runtime's API.
_OPTIONS = ("--fmad=false", "--ftz=false", "--minimal")


class Layout(NamedTuple):
    """How an input lies in memory: its strides, and the alignment of its start, up to 16 bytes."""

    strides: Shape
    alignment: int = 16


class KernelCall(NamedTuple):
    """One launch: `plan(*(arrays[slot] for slot in slots), numbers)`, on flat arrays."""

    plan: Plan
    slots: tuple[int, ...]
    numbers: np.void
    summary: str


class ChainPlan(NamedTuple):
    """`buffers` holds the inputs, then the outputs, then scratch. `kept` indexes it too.

    `overwritten` gives, for each output that needs no memory of its own, the input that it lies in.
    """

    buffers: list[Buffer]
    steps: list[KernelCall]
    kept: list[int]
    overwritten: dict[int, int]

    @property
    def kernels(self) -> list[Kernel]:
        return [step.plan.kernel for step in self.steps]


def plan_chain(
    chain: Chain,
    layouts: Sequence[Layout],
    device: Device,
    keep: Sequence[Node] = (),
    spare: Sequence[int] = (),
) -> ChainPlan:
    """Plans a chain of non-empty tensors, and the storing of the nodes in `keep`. Compiles nothing.

    An input may be any node, such as a statistic that another plan kept. An output may be written
    over one of the inputs `spare`, which nothing else may share memory with.
    """
    inputs = {
        node: Buffer("in", node.shape, chain.stored_dtype(node), *layout)
        for node, layout in zip(chain.inputs, layouts, strict=True)
    }
    outputs = [
        Target(node, Buffer("out", node.shape, dtype, strides or dense_strides(node.shape)))
        for node, dtype, strides in chain.outputs
    ]
    # Updates are small, and come first so that they join the kernel that merges their statistics.
    targets = [Target(node, inputs[target]) for target, node in chain.updates] + outputs
    given = {
        node: Stored(inputs[node], layout.strides)
        for node, layout in zip(chain.inputs, layouts, strict=True)
    }
    schedule = best_schedule(
        given, targets, keep, chain.compute_dtype, device, _readable(chain, outputs)
    )

    slots: dict[Buffer, int] = {}
    for buffer in (*inputs.values(), *(target.buffer for target in outputs)):
        slots[buffer] = len(slots)
    homes = _homes(schedule.kernels, outputs, [inputs[chain.inputs[index]] for index in spare])
    names = name_values(chain, keep)
    steps, backwards = [], True
    for geometry in schedule.kernels:
        is_last = geometry is schedule.kernels[-1]
        counters = [inputs[node] for node in chain.counters if is_last]
        shared = {new: old for new, old in homes.items() if old in geometry.grouping.trace.reads}
        code = generate(geometry, names, counters, backwards, shared)
        # Each large pass starts where the one before it ended, which is still in the L2 cache.
        if not geometry.grouping.trace.merges:
            backwards = not backwards
        kernel = _kernel(code.name, code.text)
        plan = Plan(kernel, geometry.blocks, geometry.tiling.threads, geometry.shared_bytes)
        used = tuple(slots.setdefault(buffer, len(slots)) for buffer in code.buffers)
        steps.append(KernelCall(plan, used, code.numbers, code.summary))
    kept = [slots[schedule.memory.stored[node].buffer] for node in keep]
    return ChainPlan(list(slots), steps, kept, {slots[new]: slots[homes[new]] for new in homes})


def _readable(chain: Chain, outputs: Sequence[Target]) -> list[Target]:
    """The gradients from which others of their size follow, as a residual's gives a norm's.

    Eager torch rounds such a gradient too, unless it comes from a wider one. A forward value is
    never read back, since backward has to compute it again exactly.
    """
    if not chain.inherited_names:
        return []
    below = set(ancestors(arg for target in outputs for arg in target.node.args))
    sizes = [(node.numel, ITEMSIZE[chain.stored_dtype(node)]) for node in chain.inputs]
    sizes += [(node.numel, buffer.itemsize) for node, buffer, *_ in outputs]
    return [
        target
        for target in outputs
        if target.node in below
        and target.node.args
        and (target.node.numel, target.buffer.itemsize) == max(sizes)
    ]


def _homes(
    kernels: Sequence[Geometry], outputs: Sequence[Target], spare: Sequence[Buffer]
) -> dict[Buffer, Buffer]:
    """Pairs spare inputs with like outputs that are written as they are last read, or later."""
    homes: dict[Buffer, Buffer] = {}
    for old in spare:
        for kernel in reversed(kernels):
            is_read = old in kernel.grouping.trace.reads
            fitting = [
                target.buffer
                for target in outputs
                if target in kernel.writes
                and target.buffer not in homes
                and _form(target.buffer) == _form(old)
                and (not is_read or kernel.may_overwrite(old, target))
            ]
            if fitting:
                homes[fitting[0]] = old
            if fitting or is_read:
                break
    return homes


def _form(buffer: Buffer) -> tuple[object, ...]:
    return buffer.shape, buffer.dtype, buffer.strides, buffer.alignment


@functools.cache
def _kernel(name: str, text: str) -> Kernel:
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    return Kernel(Source(f"{name}_{digest}.cu", text), name, options=_OPTIONS)
