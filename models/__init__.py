"""Thin torch modules and functions over the fused kernels."""

from . import functional
from .flows.convert import convert_flow
from .flows.coupling import AffineCoupling, SplineCoupling
from .flows.flow import Flow, SplineFlow
from .flows.permutation import Permutation
from .flows.planar import PlanarFlow
from .flows.radial import RadialFlow
from .flows.spline_libraries import fuse_splines
from .flows.sylvester import SylvesterFlow
from .flows.transform import FlowTransform, SplineTransform

__all__ = [
    "AffineCoupling",
    "Flow",
    "FlowTransform",
    "Permutation",
    "PlanarFlow",
    "RadialFlow",
    "SplineCoupling",
    "SplineFlow",
    "SplineTransform",
    "SylvesterFlow",
    "convert_flow",
    "functional",
    "fuse_splines",
]
