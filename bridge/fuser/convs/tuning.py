"""Choose by measuring how a large conv runs, once for each size class and card."""

import logging
import math
import os
import threading
import time
from typing import Any, NamedTuple

import torch

from bridge import internals
from bridge.autotune import Measured, autotune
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
        internals.is_deterministic()
        or os.environ.get("CUPY_KERNELS_TUNE") == "0"
        or torch.compiler.is_compiling()
        or internals.is_traced()
        or internals.needs_formula()
    ):
        return None
    return Conditions(internals.conv_precision(), internals.is_cudnn_benchmark())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def choose(region: ConvRegion, conditions: Conditions) -> Choice | None:
    """The fastest choice, remembered or measured now. None leaves the conv as usual."""
    if region.conv.device.type != "cuda" or not _is_large(region):
        return None
    with _measuring, torch.cuda.device(region.conv.device):
        choice: Choice | None = autotune(
            _key(region, conditions), _restore, lambda: _search(region)
        )
    return choice


def _search(region: ConvRegion) -> Measured:
    began = time.perf_counter()
    outcome = None if is_capturing() else ConvTuner(region).run()
    seconds = time.perf_counter() - began
    if outcome is None:
        return Measured(None, None)
    choice, microseconds, usual, is_complete = outcome
    message = "measured %s for %.2f s: %s takes %.0f us, and the usual pose %.0f us"
    _log.info(message, region.step.label, seconds, choice, microseconds, usual)
    config = {**choice.variant._asdict(), "finish": choice.finish}
    record = {"config": config, "microseconds": microseconds, "usual": usual, "seconds": seconds}
    return Measured(choice, record if is_complete else None)  # With more memory, another may win.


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


def _restore(record: dict[str, Any]) -> Choice | None:
    form, fold, flat, finish = map(record["config"].get, (*Variant._fields, "finish"))
    is_variant = form in (*LAYOUTS, *FORMS) and fold in FOLDS and isinstance(flat, bool)
    return (
        Choice(Variant(form, int(fold), flat), finish)
        if is_variant and finish in FINISHES
        else None
    )
