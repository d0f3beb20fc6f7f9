"""Makes the copies that chains keep of their biases in one launch, and not in one each.

Eager's backward reads no bias, so one may change before ours, which does. See `lower/saving.py`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from bridge.internals import is_traced, needs_formula, plain_apply
from bridge.ops.casts import Casts
from bridge.ops.chain import Executor
from cupy_kernels.reductions.casts import MOST_JOBS

from .steps import Step, executor_of, fresh_registers

# Fewer are left to the chains, which copy only what their backward reads.
_FEWEST = 8
_LONGEST = 2**14
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def gather_kept_vectors(given_steps: Sequence[Step], given: Mapping[int, Any]) -> list[Step]:
    """The steps, with the trained vectors among the `given` registers copied ahead."""
    steps = list(given_steps)
    kinds: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
    for index, step in enumerate(steps):
        for place in step.function.exposed if isinstance(step.function, Executor) else ():
            if _is_trained_vector(vector := given.get(step.reads[place])):
                kinds[vector.dtype, vector.device].append((index, place))

    registers = fresh_registers(steps)
    ahead: list[list[Step]] = [[] for _ in steps]
    for uses in kinds.values():
        for start in range(0, len(uses) - _FEWEST + 1, MOST_JOBS):
            group = uses[start : start + MOST_JOBS]
            reads = tuple(steps[index].reads[place] for index, place in group)
            copies = tuple(next(registers) for _ in group)
            ahead[group[0][0]].append(Step(_Copies([given[r] for r in reads]), reads, copies))
            for (index, place), read, copy in zip(group, reads, copies, strict=True):
                ahead[index].append(Step(_as_clone, (read, copy), clone := next(registers)))
                steps[index] = _reading(steps[index], place, clone)
    return [each for before, step in zip(ahead, steps, strict=True) for each in (*before, step)]


def _is_trained_vector(value: Any) -> TypeGuard[Tensor]:
    """No step writes to one that is trained: such a write ends the plan."""
    if not (torch.is_tensor(value) and value.requires_grad and value.dtype in _DTYPES):
        return False
    return value.ndim == 1 and 0 < len(value) <= _LONGEST and value.stride() == (1,)


def _reading(step: Step, place: int, register: int) -> Step:
    old = step.function
    assert isinstance(old, Executor)
    exposed = tuple(each for each in old.exposed if each != place)
    reads = (*step.reads[:place], register, *step.reads[place + 1 :])
    function = executor_of(old.chain, old.private, exposed, old.echoes)
    return step._replace(function=function, reads=reads)


def _is_watched() -> bool:
    return torch.compiler.is_compiling() or is_traced() or needs_formula()


class _Copies:
    """They have no gradients."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        self._op = Casts(vectors, vectors[0].dtype, [(1,)] * len(vectors))

    def __call__(self, *vectors: Tensor) -> Any:
        return vectors if _is_watched() else self._op([vector.detach() for vector in vectors])


def _as_clone(vector: Tensor, copy: Tensor) -> Tensor:
    """Each has its own node, made where it is read, so that no gradient waits for another."""
    return vector.clone() if _is_watched() else _clone(vector, copy)


class _Clone(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, copy: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_clone = plain_apply(_Clone)
