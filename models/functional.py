"""The fused kernels as plain functions."""

from .flows.planar import planar_flow
from .flows.radial import radial_flow
from .flows.spline import packed_rq_spline, rq_spline
from .flows.sylvester import sylvester_flow
from .reductions import (
    amax,
    amin,
    group_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    mean,
    rms_norm,
    softmax,
    sum,
)

__all__ = [
    "amax",
    "amin",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "mean",
    "packed_rq_spline",
    "planar_flow",
    "radial_flow",
    "rms_norm",
    "rq_spline",
    "softmax",
    "sum",
    "sylvester_flow",
]
