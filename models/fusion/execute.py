"""Runs a chain on torch tensors."""

from __future__ import annotations

from torch import Tensor

from cupy_kernels.reductions.ir import Chain

from .execute_formula import evaluate


class Executor:
    """A chain as a differentiable function of its inputs. Keep it: it caches its launch plans."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The outputs, for tensors of the chain's shapes and dtypes, in any layout."""
        return evaluate(self.chain, tensors)
