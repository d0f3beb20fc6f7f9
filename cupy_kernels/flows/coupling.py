"""Launch plans for the affine and spline coupling layers in coupling.cu."""

import functools
import math
from pathlib import Path

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE
from ..runtime.kernel import Plan
from .elementwise import lay_out_rows, threads_for
from .spline import Launches, Settings, kernel_pair

SOURCE = Path(__file__).with_suffix(".cu")
AFFINE = 0  # In place of a number of bins.

_SHAPE = np.dtype([(name, np.int64) for name in ("features", "mapped", "pixels", "fed", "dense")])


def parameters_per_element(bins: int) -> int:
    """Return how many numbers a conditioner gives for each element that is mapped."""
    return 2 if bins == AFFINE else 3 * bins - 1


@functools.lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...],
    event_dims: int,
    mapped: int,
    fed: int,
    bins: int,
    dtype: str,
    parameter_dtype: str,
    contiguous_parameters: bool,
    inverse: bool,
    settings: Settings,
    device: Device,
) -> Launches:
    """Plan a layer that maps ``mapped`` features, and hands ``fed`` to the next conditioner.

    The last ``event_dims`` axes of ``shape`` are the features and then the pixels, if any.
    """
    threads = threads_for(parameters_per_element(bins), dtype)
    forward, backward = kernel_pair(
        SOURCE,
        threads,
        VALUE_T=C_TYPE[dtype],
        PARAMETER_T=C_TYPE[parameter_dtype],
        RANK=len(shape),
        EVENT_RANK=event_dims,
        BINS=bins,
        CONVENTION=settings.convention,
        INVERSE=inverse,
    )
    features, *pixel_shape = shape[-event_dims:]
    pixels = math.prod(pixel_shape)
    rows = lay_out_rows(math.prod(shape[:-event_dims]), mapped * pixels, threads, device)
    dense = contiguous_parameters and pixels == 1
    sizes = np.array([(features, mapped, pixels, fed, dense)], _SHAPE)[0]
    return Launches(
        Plan(forward, rows.forward_blocks, threads),
        Plan(backward, rows.backward_blocks, threads),
        (sizes, rows.rows, settings.as_argument(dtype)),
        rows.parts,
    )
