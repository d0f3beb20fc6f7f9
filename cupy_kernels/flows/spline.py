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

    @property
    def numbers(self) -> tuple[float, ...]:
        """The members of ``ck::SplineSettings``."""
        return tuple(getattr(self, name) for name in _FIELDS)

    def as_argument(self, dtype: str) -> np.void:
        """Return the ``ck::SplineSettings`` of kernels whose values are of ``dtype``."""
        fields = [(name, compute_dtype(dtype)) for name in _FIELDS]
        return np.array([self.numbers], fields)[0]


class Spline(NamedTuple):
    """A spline of values of ``shape``, whose log-det is summed over ``event_dims`` axes."""

    shape: tuple[int, ...]
    event_dims: int
    bins: int
    dtype: str
    parameter_dtype: str
    layout: str
    inverse: bool
    settings: Settings


@functools.lru_cache(maxsize=1024)
def plan(spline: Spline, device: Device) -> Launches:
    """Plan ``spline_forward`` and ``spline_backward``."""
    defines: dict[str, Define] = {
        "PARAMETER_T": C_TYPE[spline.parameter_dtype],
        "RANK": len(spline.shape),
        "BINS": spline.bins,
        "CONVENTION": spline.settings.convention,
        "INVERSE": spline.inverse,
        "LAYOUT": spline.layout,
    }
    batch = len(spline.shape) - spline.event_dims
    count, length = math.prod(spline.shape[:batch]), math.prod(spline.shape[batch:])
    parameters, struct = 3 * spline.bins - 1, spline.settings.as_argument(spline.dtype)
    return plan_rows(SOURCE, defines, count, length, parameters, spline.dtype, struct, device)
