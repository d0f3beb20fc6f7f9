"""A conv of a plan, with the chains on either side that its pose can change."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.nodes import Chain, Node, Update

from ..steps import Step
from .conv import Conv


class ConvRegion(NamedTuple):
    """Steps that may be replaced by others, which read and write the same registers outside them.

    Attributes:
        before: the chain just before the conv, if it makes the conv's input and nothing else.
        after: the chain that alone reads the conv's output.
        is_adjacent: whether `after` comes at once.
    """

    before: Step | None
    step: Step
    after: Step | None
    is_adjacent: bool

    @property
    def conv(self) -> Conv:
        assert isinstance(self.step.function, Conv)
        return self.step.function

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.before, self.step, self.after) if step]

    @property
    def place(self) -> int:
        """Where the conv's output is among the inputs of `after`."""
        assert self.after is not None
        return self.after.reads.index(self.step.written[0])


def region_at(steps: Sequence[Step], index: int) -> ConvRegion:
    """The region of the conv `steps[index]`. Registers from 0 up are also read after the steps."""

    def only_reader(register: int) -> Step | None:
        readers = [step for step in steps for read in step.reads if read == register]
        return readers[0] if register < 0 and len(readers) == 1 else None

    conv = steps[index]
    before: Step | None = steps[index - 1]
    if not (
        index
        and before
        and isinstance(before.function, Executor)
        and before.written == conv.reads[:1]
        and only_reader(conv.reads[0])
    ):
        before = None
    after = only_reader(conv.written[0])
    if not (after and isinstance(after.function, Executor)):
        after = None
    return ConvRegion(before, conv, after, after is not None and steps[index + 1] is after)


def replaced(steps: Sequence[Step], region: ConvRegion, new: Sequence[Step]) -> list[Step]:
    """The steps with `new` for the region's. If `after` comes later, so does the last of `new`."""
    stays = region.after is not None and not region.is_adjacent
    others = {id(region.before): [], id(region.step): new[:-1] if stays else new}
    others[id(region.after)] = new[-1:] if stays else []
    return [each for step in steps for each in others.get(id(step), [step])]


def chain_of(step: Step) -> Chain:
    assert isinstance(step.function, Executor)
    return step.function.chain


def substituted(chain: Chain, inputs: Sequence[Node], new: Mapping[Node, Node]) -> Chain:
    """The chain from `inputs`, with some nodes replaced by `new` ones of the same shape."""
    nodes = dict(new)
    for node in chain.nodes:
        if any(arg in nodes for arg in node.args):
            nodes[node] = dataclasses.replace(node, args=tuple(nodes.get(a, a) for a in node.args))
    outputs = tuple(out._replace(node=nodes.get(out.node, out.node)) for out in chain.outputs)
    updates = tuple(Update(target, nodes.get(node, node)) for target, node in chain.updates)
    return Chain(tuple(inputs), outputs, updates, chain.counters)
