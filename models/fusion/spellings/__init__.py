"""The lowerings of torch's operations. Importing them fills `spelling.SPELLINGS`."""

from . import convs, norms, passing, pointwise, pools, reductions, views

__all__ = ["convs", "norms", "passing", "pointwise", "pools", "reductions", "views"]
