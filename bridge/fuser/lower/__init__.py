"""The lowerings of torch's operations. Importing them fills `table.LOWERINGS`."""

from . import (
    composite,
    constants,
    convs,
    defined,
    joins,
    losses,
    masks,
    movement,
    norms,
    passing,
    pointwise,
    pools,
    reductions,
    vector_norms,
    views,
)

__all__ = [
    "composite",
    "constants",
    "convs",
    "defined",
    "joins",
    "losses",
    "masks",
    "movement",
    "norms",
    "passing",
    "pointwise",
    "pools",
    "reductions",
    "vector_norms",
    "views",
]
