"""What decides whether convs may be posed, and which pose is fastest."""

import math
import os
import time
from typing import NamedTuple

import torch

from bridge import internals

_clock = time.perf_counter


class Conditions(NamedTuple):
    """The flags of torch that decide which algorithms run, and how a conv is to be measured.

    Attributes:
        needs: in training, whether the input and the weight need gradients.
        in_network: the conv is one of many, which replay as a CUDA graph if the host is slow.
        deadline: by `now`, after which nothing more is measured.
    """

    precision: str
    benchmark: bool
    matmul_precision: str = "none"
    needs: tuple[bool, bool] | None = None
    in_network: bool = False
    deadline: float = math.inf

    def allows_matmul(self, dtype: torch.dtype) -> bool:
        """Whether cuBLAS would be as precise as cuDNN must be."""
        return dtype != torch.float32 or self.matmul_precision != "tf32" or self.precision == "tf32"


def now() -> float:
    """The seconds that a budget for measuring counts."""
    return _clock()


def may_pose() -> bool:
    return not (
        internals.is_deterministic()
        or torch.compiler.is_compiling()
        or internals.is_traced()
        or internals.needs_formula()
    )


def conditions() -> Conditions | None:
    """The flags now in force, or None while convs must keep their usual pose."""
    if os.environ.get("CUPY_KERNELS_TUNE") == "0" or not may_pose():
        return None
    return Conditions(
        internals.conv_precision(), internals.is_cudnn_benchmark(), internals.matmul_precision()
    )


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
