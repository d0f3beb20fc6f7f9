"""The lowerings of torch's operations. Importing them fills `table.LOWERINGS`."""

from . import convs, defined, norms, passing, pointwise, pools, reductions, views

__all__ = ["convs", "defined", "norms", "passing", "pointwise", "pools", "reductions", "views"]
