"""The fused kernels as plain functions."""

from .flows.planar import planar_flow
from .flows.radial import radial_flow
from .flows.spline import packed_rq_spline, rq_spline
from .flows.sylvester import sylvester_flow

__all__ = ["packed_rq_spline", "planar_flow", "radial_flow", "rq_spline", "sylvester_flow"]
