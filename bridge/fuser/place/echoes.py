"""Has chains add up the gradients of a value that several steps read.

Autograd would add them in a pass of its own. Instead each reader gets an echo: a further result of
a chain, in the same memory as one of its inputs or outputs. That chain's backward then receives the
gradients apart, and adds them as it reads them.
"""

from collections import defaultdict
from collections.abc import Sequence

from bridge.ops.chain import Executor

from ..steps import A_VIEW, Step, executor_of, fresh_registers

# Every pass of backward reads each of an output's gradients, and has to hold it in registers.
_MOST_ECHOES = 3


def with_echoes(given: Sequence[Step]) -> list[Step]:
    """The same steps, for training. Registers from 0 up are also read elsewhere, and so stay."""
    steps = list(given)
    readers: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        for register in dict.fromkeys(step.reads):
            readers[register].append(index)
    writers = {register: index for index, step in enumerate(steps) for register in step.written}
    registers = fresh_registers(steps)

    def echo(giver: int, register: int, takers: Sequence[int]) -> int:
        """Has one step give the register again, for others to read instead."""
        step, new = steps[giver], next(registers)
        old = step.function
        assert isinstance(old, Executor)
        echoes = (*old.echoes, (*step.reads, *step.written).index(register))
        function = executor_of(old.chain, old.private, old.exposed, echoes)
        steps[giver] = step._replace(function=function, writes=(*step.written, new))
        for index in takers:
            reads = tuple(new if read == register else read for read in steps[index].reads)
            steps[index] = steps[index]._replace(reads=reads)
        return new

    for register, indices in readers.items():
        if register >= 0 or any(_may_pass_on(steps[index]) for index in indices):
            continue
        # A chain that reads the value hands it on to the later readers: one more read in backward.
        # Those before that chain each get an echo from the value's writer.
        chains = [i for i in indices if _can_echo(steps[i], register)]
        early = [i for i in indices if not chains or i <= chains[0]]
        handed = register
        if _can_echo(steps[writers[register]], register):
            for index in early[:-1][:_MOST_ECHOES]:
                echo(writers[register], register, [index])
        for index in chains:
            if later := [i for i in indices if i > index]:
                handed = echo(index, handed, later)
    return steps


def _may_pass_on(step: Step) -> bool:
    """Whether the caller might get the memory that a step reads, and write to it."""
    return step.reason == A_VIEW or not step.label


def _can_echo(step: Step, register: int) -> bool:
    """Whether it is a chain, to which the register is a floating-point tensor and no small one."""
    if not isinstance(step.function, Executor):
        return False
    chain = step.function.chain
    tensors = [*((n, n.dtype) for n in chain.inputs), *((o.node, o.dtype) for o in chain.outputs)]
    node, dtype = tensors[(*step.reads, *step.written).index(register)]
    return "float" in dtype and 4 * node.numel > max(each.numel for each, _ in tensors)
