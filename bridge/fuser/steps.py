"""The steps of a plan, each a call of torch or of a chain."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from bridge.ops.chain import Executor
from bridge.tensors import PLAIN
from cupy_kernels.reductions.ir.nodes import Chain, Shape

from .convs.conv import Conv
from .convs.posed import Launching

A_VIEW = "a view"  # The reason of a step that only takes one.

# A network repeats its blocks, and equal chains need planning only once.
_executors: "WeakValueDictionary[Hashable, Executor]" = WeakValueDictionary()


class Step(NamedTuple):
    """``registers[writes] = function(*registers[reads])``, after which `frees` are dropped.

    Attributes:
        writes: a tuple if the function returns one.
        label, reason: for `explain`: what it is, and why it stays in torch.
        layouts: for a chain, the strides that its inputs are expected to have, where known.
    """

    function: Callable[..., Any]
    reads: tuple[int, ...]
    writes: int | tuple[int, ...]
    label: str = ""
    reason: str = ""
    frees: tuple[int, ...] = ()
    layouts: tuple[Shape | None, ...] = ()

    @property
    def written(self) -> tuple[int, ...]:
        """`writes`, always as a tuple."""
        return (self.writes,) if isinstance(self.writes, int) else self.writes


Observer = Callable[[Step, Sequence[Any]], None]


def run_steps(
    steps: Sequence[Step], registers: dict[int, Any], observe: Observer | None = None
) -> None:
    for step in steps:
        function, reads, writes, _, _, frees, _ = step
        if observe:
            observe(step, [registers[read] for read in reads])
        if type(writes) is int:
            registers[writes] = function(*[registers[read] for read in reads])
        else:
            results = function(*[registers[read] for read in reads])
            registers.update(zip(writes, results, strict=True))  # type: ignore[arg-type]
            del results
        for register in frees:
            del registers[register]


def fresh_registers(steps: Sequence[Step]) -> Iterator[int]:
    """Negative registers that none of the steps uses. Those from 0 up belong to a graph's nodes."""
    used = [register for step in steps for register in (*step.reads, *step.written)]
    return itertools.count(min([0, *used]) - 1, -1)


def freeing(steps: Sequence[Step], is_dead: Callable[[int], bool]) -> list[Step]:
    """The steps, which now drop each register that is dead after them all at its last use."""
    result, dropped = [], set[int]()
    for step in reversed(steps):
        frees = set(filter(is_dead, (*step.reads, *step.written))) - dropped
        result.append(step._replace(frees=tuple(frees)))
        dropped |= frees
    return result[::-1]


def executor_of(
    chain: Chain,
    private: tuple[int, ...] = (),
    exposed: tuple[int, ...] = (),
    echoes: tuple[int, ...] = (),
) -> Executor:
    """The one executor of all chains that equal this."""
    executor = Executor(chain, private, exposed, echoes)
    return _executors.setdefault((executor.key, private, exposed, echoes), executor)


def donate_conv_outputs(steps: Sequence[Step], kept: Container[int]) -> list[Step]:
    """The steps, with each chain told which of its inputs are conv outputs that only it reads."""
    readers = Counter(read for step in steps for read in step.reads)
    made = {step.writes for step in steps if isinstance(step.function, Conv)}
    result = []
    for step in steps:
        private = tuple(
            place
            for place, read in enumerate(step.reads)
            if read in made and readers[read] == 1 and read not in kept
        )
        if private and isinstance(step.function, Executor):
            step = step._replace(
                function=executor_of(step.function.chain, private, step.function.exposed)
            )
        result.append(step)
    return result


def trained_registers(steps: Sequence[Step], given: Mapping[int, Any]) -> set[int]:
    """Those whose tensors will probably require a gradient."""
    trained = {r for r, value in given.items() if torch.is_tensor(value) and value.requires_grad}
    for step in steps:
        if torch.is_grad_enabled() and trained.intersection(step.reads):
            trained.update(step.written)
    return trained


def compile_ahead(steps: Sequence[Step], given: Mapping[int, Any]) -> None:
    """Start compiling the kernels of all steps, forward and backward, side by side."""
    tensors = {register: value for register, value in given.items() if torch.is_tensor(value)}
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    is_traced = any(type(tensor) not in PLAIN for tensor in tensors.values())
    if len(devices) != 1 or is_traced:
        return
    trained = trained_registers(steps, tensors)
    for step in steps:
        if isinstance(step.function, Launching):
            step.function.prepare()
        if not isinstance(step.function, Executor) or None in step.layouts:
            continue
        blanks = [
            torch.empty_strided(
                node.shape, strides or (), dtype=getattr(torch, node.dtype), device="meta"
            ).requires_grad_(read in trained and "float" in node.dtype)
            for node, strides, read in zip(
                step.function.chain.inputs, step.layouts, step.reads, strict=True
            )
        ]
        step.function.prepare(blanks, *devices)
