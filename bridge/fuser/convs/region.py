"""A conv of a plan, with the chains on either side that its pose can change."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.nodes import Chain, Node, Shape, Update

from ..lower.layout import channels_last, same_layout
from ..steps import Step, executor_of
from .conv import Conv

# For these, torch's float32 arithmetic finds each pixel's source exactly.
_REPEATS = (2, 3, 4, 8)


class ConvRegion(NamedTuple):
    """Steps that may be replaced by others, which read and write the same registers outside them.

    Attributes:
        before: the chain that makes the conv's input, if it makes nothing else.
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

    conv, before = steps[index], None
    for earlier, step in enumerate(steps[:index]):
        if step.written == conv.reads[:1] and isinstance(step.function, Executor):
            may_move = earlier == index - 1 or only_copies(step)
            before = step if may_move and only_reader(conv.reads[0]) else None
    after = only_reader(conv.written[0])
    if not (after and isinstance(after.function, Executor)):
        after = None
    return ConvRegion(before, conv, after, after is not None and steps[index + 1] is after)


def regions_of(steps: Sequence[Step]) -> list[ConvRegion]:
    return [region_at(steps, i) for i, step in enumerate(steps) if isinstance(step.function, Conv)]


def alone(conv: Conv, label: str) -> ConvRegion:
    """A conv with no chains, from registers 0 and 1 to register 2."""
    return ConvRegion(None, Step(conv, (0, 1), 2, label), None, False)


def replaced(steps: Sequence[Step], region: ConvRegion, new: Sequence[Step]) -> list[Step]:
    """The steps with `new` for the region's. Those that read what comes later go to `after`."""
    place = next(index for index, step in enumerate(steps) if step is region.step)
    later = {r for step in steps[place + 1 :] if step is not region.after for r in step.written}
    stays = region.after is not None and not region.is_adjacent
    waiting = [index for index, step in enumerate(new) if later.intersection(step.reads)]
    cut = min([*waiting, len(new) - 1]) if stays else len(new)
    others = {id(region.before): [], id(region.step): new[:cut], id(region.after): new[cut:]}
    return [each for step in steps for each in others.get(id(step), [step])]


def repeats_of(region: ConvRegion) -> Shape:
    """How often `before` repeats each pixel, along each spatial dim.

    Empty unless it ends in that, and a plain conv of stride 1 follows.
    """
    conv, geometry = region.conv, region.conv.geometry
    if not region.before or geometry.transposed or geometry.groups > 1 or max(geometry.stride) > 1:
        return ()
    node = chain_of(region.before).outputs[0].node
    if node.op != "resample" or not node.resampling.kind.startswith("nearest"):
        return ()
    for each in node.resampling.maps:
        ratio = each.outputs / each.inputs
        if each.dim < 2 or ratio not in _REPEATS or each.factor not in (None, ratio):
            return ()
    return tuple(n // m for n, m in zip(conv.shape[2:], node.args[0].shape[2:], strict=True))


def chain_of(step: Step) -> Chain:
    assert isinstance(step.function, Executor)
    return step.function.chain


def with_chain(step: Step, chain: Chain) -> Step:
    """The step of a chain, for another whose inputs stand in the same places."""
    assert isinstance(step.function, Executor)
    return step._replace(function=executor_of(chain, step.function.private, step.function.exposed))


def only_copies(step: Step) -> bool:
    """Whether a chain gives its one input again, in another layout or a narrower dtype."""
    chain = chain_of(step)
    is_copy = len(chain.outputs) == 1 and chain.inputs == (chain.outputs[0].node,)
    return is_copy and chain.compute_dtype == "float32"


def reads_channels_last(step: Step) -> bool:
    """Whether a chain's largest input is known to be in channels_last."""
    pairs = zip(chain_of(step).inputs, step.layouts, strict=True)
    node, strides = max(pairs, key=lambda pair: pair[0].numel)
    return is_channels_last(node.shape, strides)


def is_channels_last(shape: Shape, strides: Shape | None) -> bool:
    if strides is None or len(shape) < 3:
        return False
    return same_layout(shape, strides, channels_last(shape))


def substituted(chain: Chain, inputs: Sequence[Node], new: Mapping[Node, Node]) -> Chain:
    """The chain from `inputs`, with some nodes replaced by `new` ones of the same shape."""
    nodes = dict(new)
    for node in chain.nodes:
        if node not in new and any(arg in nodes for arg in node.args):
            nodes[node] = dataclasses.replace(node, args=tuple(nodes.get(a, a) for a in node.args))
    outputs = tuple(out._replace(node=nodes.get(out.node, out.node)) for out in chain.outputs)
    updates = tuple(Update(target, nodes.get(node, node)) for target, node in chain.updates)
    return Chain(tuple(inputs), outputs, updates, chain.counters)
