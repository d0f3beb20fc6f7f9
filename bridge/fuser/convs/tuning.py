"""Choose by measuring how a large conv runs, once for each size class and card."""

import logging
import math
import os
import threading
import time
from typing import Any, NamedTuple

import torch

from bridge import winners
from bridge.op.base import is_traced, needs_formula
from cupy_kernels.runtime.cache import digest
from cupy_kernels.runtime.device import get_device

from ..steps import Step
from .autotune import ConvTuner
from .choices import FINISHES, Choice
from .region import ConvRegion, chain_of
from .variants import FOLDS, FORMS, LAYOUTS, Variant

# Below both of these, the host's time for a call would decide, and a pose only adds to that.
LARGE_BYTES, LARGE_PRODUCTS = 2**26, 2**33

_log = logging.getLogger("cupy_kernels")
_measuring = threading.Lock()


class Conditions(NamedTuple):
    """The flags of torch that decide which algorithms cuDNN runs."""

    precision: str
    benchmark: bool


def conditions() -> Conditions | None:
    """The flags now in force, or None while convs must keep their usual pose."""
    if (
        torch._C._get_cudnn_deterministic()
        or torch._C._get_deterministic_algorithms()
        or os.environ.get("CUPY_KERNELS_TUNE") == "0"
        or torch.compiler.is_compiling()
        or is_traced()
        or needs_formula()
    ):
        return None
    precision = torch._C._get_fp32_precision_getter("cuda", "conv")
    return Conditions(precision, torch._C._get_cudnn_benchmark())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def choose(region: ConvRegion, conditions: Conditions) -> Choice | None:
    """The fastest choice, remembered or measured now. None leaves the conv as usual."""
    if region.conv.device.type != "cuda" or not _is_large(region):
        return None
    key = _key(region, conditions)
    with _measuring, torch.cuda.device(region.conv.device):
        if (choice := _recall(key)) or is_capturing():
            return choice
        began = time.perf_counter()
        outcome = ConvTuner(region).run()
        seconds = time.perf_counter() - began
        if outcome is None:
            return None
        choice, microseconds, usual, is_complete = outcome
        if is_complete:  # With more memory free, another may win.
            config = {**choice.variant._asdict(), "finish": choice.finish}
            found = {"microseconds": microseconds, "usual": usual, "seconds": seconds}
            winners.remember(key, {"config": config, **found})
    message = "measured %s for %.2f s: %s takes %.0f us, and the usual pose %.0f us"
    _log.info(message, region.step.label, seconds, choice, microseconds, usual)
    return choice


def _size_class(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The channels as they are, and every other size rounded up to a power of two."""
    return tuple(n if dim == 1 else 1 << (n - 1).bit_length() for dim, n in enumerate(shape))


def _is_large(region: ConvRegion) -> bool:
    conv = region.conv
    x, y = (math.prod(_size_class(shape)) for shape in (conv.shape, conv.output_shape))
    products = (x if conv.geometry.transposed else y) * math.prod(conv.weight_shape[1:])
    return (x + y) * conv.dtype.itemsize >= LARGE_BYTES or products >= LARGE_PRODUCTS


def _key(region: ConvRegion, conditions: Conditions) -> str:
    conv = region.conv
    # Whether a fold divides the width decides whether it needs a copy.
    sizes = _size_class(conv.shape), math.gcd(conv.shape[-1], FOLDS[-1]), conv.weight_shape
    chains = [step and _outline(step) for step in (region.before, region.after)]
    versions = torch.__version__, torch.backends.cudnn.version()
    described = conv.geometry, sizes, conv.dtype, chains, tuple(conditions), versions
    return digest("conv", get_device(conv.device.index).name, repr(described))


def _outline(step: Step) -> list[Any]:
    """A chain's operations, and the dtype and fastest dim of each result, whatever the sizes."""
    outputs = chain_of(step).outputs
    return [step.label, *((out.dtype, (out.strides or ())[1:2] == (1,)) for out in outputs)]


def _recall(key: str) -> Choice | None:
    config = (winners.recall(key) or {}).get("config", {})
    form, fold, flat, finish = map(config.get, (*Variant._fields, "finish"))
    is_variant = form in (*LAYOUTS, *FORMS) and fold in FOLDS and isinstance(flat, bool)
    return (
        Choice(Variant(form, int(fold), flat), finish)
        if is_variant and finish in FINISHES
        else None
    )
