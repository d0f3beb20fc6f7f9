"""The lowerings of torch's operations. Importing them fills `table.LOWERINGS`."""

from . import convs, norms, passing, pointwise, pools, reductions, views

__all__ = ["convs", "norms", "passing", "pointwise", "pools", "reductions", "views"]
