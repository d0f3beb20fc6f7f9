"""Launch plans for the affine and spline coupling layers in coupling.cu."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE
from ..runtime.source import Define
from .elementwise import Launches, plan_rows
from .spline import Settings

SOURCE = Path(__file__).with_suffix(".cu")
AFFINE = 0  # In place of a number of bins.

_SHAPE = np.dtype([(name, np.int64) for name in ("features", "mapped", "pixels", "fed", "dense")])


def parameters_per_element(bins: int) -> int:
    """Return how many numbers a conditioner gives for each element that is mapped."""
    return 2 if bins == AFFINE else 3 * bins - 1


class Coupling(NamedTuple):
    """A layer that maps ``mapped`` features, and hands ``fed`` to the next conditioner.

    The last ``event_dims`` axes of ``shape`` are the features and then the pixels, if any.
    """

    shape: tuple[int, ...]
    event_dims: int
    mapped: int
    fed: int
    bins: int
    dtype: str
    parameter_dtype: str
    contiguous_parameters: bool
    inverse: bool
    settings: Settings


@functools.lru_cache(maxsize=1024)
def plan(layer: Coupling, device: Device) -> Launches:
    """Plan ``coupling_forward`` and ``coupling_backward``."""
    defines: dict[str, Define] = {
        "PARAMETER_T": C_TYPE[layer.parameter_dtype],
        "RANK": len(layer.shape),
        "EVENT_RANK": layer.event_dims,
        "BINS": layer.bins,
        "CONVENTION": layer.settings.convention,
        "INVERSE": layer.inverse,
    }
    features, *pixel_shape = layer.shape[-layer.event_dims :]
    count, pixels = math.prod(layer.shape[: -layer.event_dims]), math.prod(pixel_shape)
    parameters, struct = parameters_per_element(layer.bins), layer.settings.as_argument(layer.dtype)
    length = layer.mapped * pixels
    launches = plan_rows(SOURCE, defines, count, length, parameters, layer.dtype, struct, device)
    dense = layer.contiguous_parameters and pixels == 1
    sizes = np.array([(features, layer.mapped, pixels, layer.fed, dense)], _SHAPE)[0]
    return launches._replace(structs=(sizes, *launches.structs))
