"""Thin torch modules and functions over the fused kernels."""

from bridge.fuser.compiled import fuse_backend
from bridge.fuser.errors import FusionError

from . import functional
from .flows.autoregressive import AutoregressiveFlow, MaskedAutoregressive
from .flows.convert import convert_flow
from .flows.coupling import AffineCoupling, SplineCoupling
from .flows.flow import Flow, SplineFlow
from .flows.libraries.fuse_flow import fuse_flow
from .flows.linear import ActNorm, LULinear
from .flows.permutation import Permutation
from .flows.planar import PlanarFlow
from .flows.radial import RadialFlow
from .flows.spline_libraries import fuse_splines
from .flows.sylvester import SylvesterFlow
from .flows.transform import FlowTransform, SplineTransform
from .fusion.explain import explain
from .fusion.fuse import fuse, unfuse

__all__ = [
    "ActNorm",
    "AffineCoupling",
    "AutoregressiveFlow",
    "Flow",
    "FlowTransform",
    "FusionError",
    "LULinear",
    "MaskedAutoregressive",
    "Permutation",
    "PlanarFlow",
    "RadialFlow",
    "SplineCoupling",
    "SplineFlow",
    "SplineTransform",
    "SylvesterFlow",
    "convert_flow",
    "explain",
    "functional",
    "fuse",
    "fuse_backend",
    "fuse_flow",
    "fuse_splines",
    "unfuse",
]
