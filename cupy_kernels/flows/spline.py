"""Launch plans for the rational-quadratic spline in spline.cu."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, compute_dtype
from ..runtime.source import Define
from .elementwise import Launches, plan_rows

SOURCE = Path(__file__).with_suffix(".cu")
MIN_BINS, MAX_BINS = 2, 64
PACKED, SEPARATE, STRIDED = "PACKED", "SEPARATE", "STRIDED"

_FIELDS = ("bound", "logit_scale", "min_width", "min_height", "min_derivative", "clip")


class Settings(NamedTuple):
    """How raw parameters become knots. The defaults are those of nflows.

    With ``slope`` 0, bin fractions are ``min + (1 - bins min) softmax(logit_scale v)`` and inner
    derivatives ``min_derivative + softplus(v)``. Otherwise, as in zuko, logits are softly clipped
    so that slopes stay above about ``slope``, and derivatives are their exponentials.
    """

    bound: float
    logit_scale: float = 1.0
    min_width: float = 1e-3
    min_height: float = 1e-3
    min_derivative: float = 1e-3
    slope: float = 0.0

    @classmethod
    def clipped(cls, bound: float, slope: float = 1e-3) -> "Settings":
        """Return zuko's convention."""
        return cls(bound, 1.0, 0.0, 0.0, 0.0, slope)

    @property
    def clip(self) -> float:
        """The ``c`` of the soft clip ``v / (1 + c |v|)``."""
        return 1 / abs(math.log(self.slope)) if self.slope else 0.0

    @property
    def convention(self) -> str:
        """The convention's type in spline.cuh."""
        return "ZukoConvention" if self.slope else "NflowsConvention"

    def as_argument(self, dtype: str) -> np.void:
        """Return the ``ck::SplineSettings`` of kernels whose values are of ``dtype``."""
        fields = [(name, compute_dtype(dtype)) for name in _FIELDS]
        return np.array([tuple(getattr(self, name) for name in _FIELDS)], fields)[0]


@functools.lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...],
    event_dims: int,
    bins: int,
    dtype: str,
    parameter_dtype: str,
    layout: str,
    inverse: bool,
    settings: Settings,
    device: Device,
) -> Launches:
    """Plan a spline of values of ``shape``, whose log-det is summed over ``event_dims`` axes."""
    defines: dict[str, Define] = {
        "PARAMETER_T": C_TYPE[parameter_dtype],
        "RANK": len(shape),
        "BINS": bins,
        "CONVENTION": settings.convention,
        "INVERSE": inverse,
        "LAYOUT": layout,
    }
    batch = len(shape) - event_dims
    count, length = math.prod(shape[:batch]), math.prod(shape[batch:])
    struct = settings.as_argument(dtype)
    return plan_rows(SOURCE, defines, count, length, 3 * bins - 1, dtype, struct, device)
