"""Finds runs of cats in which each extends the one before, as in a DenseNet.

Such a run shares one tensor. A piece is then copied once, and not once for each later cat, and its
gradient is summed along the run.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from bridge.ops.chain import Executor
from bridge.ops.growing_cat import GrowingCat
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Shape, Update

from ..lower.layout import channels_last
from ..lower.lazy import Lazy, Role, dtype_name
from ..steps import executor_of

# A shorter run saves less than it costs to store the pieces first.
_SHORTEST_RUN = 3


class _Member(NamedTuple):
    """A cat, as the one before it (None for the first) between other pieces."""

    value: Lazy
    before: tuple[Lazy, ...]
    earlier: Lazy | None
    after: tuple[Lazy, ...]


def share_cats(values: Sequence[Lazy], exact: Container[Lazy]) -> dict[Lazy, Shape]:
    """Turns the cats of each run into calls of `GrowingCat`, and returns their strides.

    The values `exact` take no part, since their readers may write to them.
    """
    runs: list[list[_Member]] = []
    for value in values:
        if value.joins is None or value in exact:
            continue
        for run in reversed(runs):
            if member := _extending(run[-1].value, value):
                run.append(member)
                break
        else:
            runs.append([_Member(value, (), None, value.operands)])

    has_convs = any(value.role is Role.CONV for value in values)
    found: dict[Lazy, Shape] = {}
    for run in runs:
        if len(run) >= _SHORTEST_RUN:
            whole = run[-1].value
            strides = channels_last(whole.shape) if has_convs and whole.ndim > 2 else whole.strides
            _share(run, strides)
            found |= {member.value: strides for member in run}
    return found


def _extending(earlier: Lazy, value: Lazy) -> _Member | None:
    """`value` may list the earlier cat, or that one's pieces."""
    if (earlier.joins, earlier.dtype) != (value.joins, value.dtype):
        return None
    pieces = value.operands
    for known in (earlier.operands, (earlier,)):
        for start in range(len(pieces) - len(known) + 1):
            if pieces[start : start + len(known)] == known and len(known) < len(pieces):
                return _Member(value, pieces[:start], earlier, pieces[start + len(known) :])
    return None


def _share(run: Sequence[_Member], strides: Shape) -> None:
    whole, start = run[-1].value, 0
    dim = whole.joins
    assert dim is not None
    for value, before, earlier, after in reversed(run):
        pieces = (*before, earlier, *after) if earlier else after
        copies = tuple(_copier(piece, whole) for piece in pieces)
        place = len(before) if earlier else None
        of_convs = tuple(index for index, piece in enumerate(pieces) if piece.role is Role.CONV)
        value.call = GrowingCat(
            dim, start, whole.shape, strides, whole.dtype, copies, place, of_convs
        )
        value.role, value.operands, value.build = Role.SHARED, pieces, None
        value.copies = False  # The whole has one dtype, whatever the readers of this part take.
        value.reason = "a view of a tensor that later cats share, into which new pieces are copied"
        start += sum(piece.shape[dim] for piece in before)


def _copier(piece: Lazy, whole: Lazy) -> Executor:
    builder = Builder()
    destination, source = (builder.input(piece.shape, dtype_name(x.dtype)) for x in (whole, piece))
    return executor_of(builder.finish([], [Update(destination, source)]))
