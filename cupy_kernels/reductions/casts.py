"""Launch plans for ``casts.cu``."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.dtypes import C_TYPE
from ..runtime.kernel import Kernel, Plan

SOURCE = Path(__file__).with_suffix(".cu")
MOST_JOBS, BLOCK, ITEMS = 96, 256, 8  # As in the source.

_JOB = np.dtype([("addresses", np.uint64, (2,)), ("sizes", np.uint32, (4,))])


class Cast(NamedTuple):
    """A `Job` of the source. With one row, the elements keep their order."""

    source: int
    target: int
    elements: int
    rows: int = 1
    columns: int = 1


@functools.cache
def _kernel(dtype: str, result_dtype: str) -> Kernel:
    types = {"From": C_TYPE[dtype], "To": C_TYPE[result_dtype]}
    return Kernel(SOURCE, "cast_many", types, options=("--ftz=false",))


def plan_casts(casts: Sequence[Cast], dtype: str, result_dtype: str) -> tuple[Plan, np.ndarray]:
    """The launch, and its `Jobs`."""
    jobs, blocks = np.zeros(MOST_JOBS, _JOB), 0
    for place, cast in enumerate(casts):
        jobs[place] = cast[:2], (*cast[2:], blocks)
        blocks += -(-cast.elements // (BLOCK * ITEMS))
    return Plan(_kernel(dtype, result_dtype), blocks, BLOCK), jobs
