"""The index maps that a `resample` node reads through, one in each row."""

from __future__ import annotations

import math
from typing import NamedTuple


class MapKind(NamedTuple):
    """A struct of resample.cuh.

    Attributes:
        sources, users: the most inputs that an output reads, and the most outputs that read an
            input; 0 where that depends on the sizes.
        label: its name in a kernel's.
    """

    struct: str
    label: str
    sources: int = 1
    users: int = 0


MAPS = {
    "constant": MapKind("Shift", "pad", users=1),
    "replicate": MapKind("Replicate", "pad"),
    "reflect": MapKind("Reflect", "pad"),
    "circular": MapKind("Wrap", "wrap"),
    "flip": MapKind("Flip", "flip", users=1),
    "nearest": MapKind("Nearest<false>", "resize"),
    "nearest-exact": MapKind("Nearest<true>", "resize"),
    "linear": MapKind("Linear<false>", "resize", sources=2),
    "linear-corners": MapKind("Linear<true>", "resize", sources=2),
    "average": MapKind("Average", "adaptive_pool", sources=0),
    "windows": MapKind("Windows", "windows"),
}


class IndexMap(NamedTuple):
    """How one dim of `inputs` elements becomes one of `outputs`.

    Attributes:
        amount: the elements that a pad puts first, or the length of each of the `windows`.
        factor: the scale factor of a resize, if its sizes do not give that.
    """

    dim: int
    inputs: int
    outputs: int
    amount: int = 0
    factor: float | None = None


class Resampling(NamedTuple):
    """Maps of one kind, over different dims. An output with no source is `fill`."""

    kind: str
    maps: tuple[IndexMap, ...]
    fill: float = 0.0
    transposed: bool = False

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(each.dim for each in self.maps)

    @property
    def fixed_taps(self) -> int:
        """The taps along each dim, or 0 if they are counted at run time."""
        row = MAPS[self.kind]
        return row.users if self.transposed else row.sources

    @property
    def only_moves(self) -> bool:
        """Whether most elements have a single tap."""
        return all(self.typical_taps(each) == 1 for each in self.maps)

    def typical_taps(self, each: IndexMap) -> int:
        """How many taps most elements have along the dim of one map."""
        ratio = each.outputs / each.inputs if self.transposed else each.inputs / each.outputs
        is_resize = self.kind.startswith(("nearest", "linear", "average"))
        varying = math.ceil(ratio * max(MAPS[self.kind].sources, 1)) if is_resize else 1
        return self.fixed_taps or varying

    def scale(self, each: IndexMap) -> float:
        """The inputs for each output, as torch's resizes count them."""
        if self.kind == "linear-corners":
            return (each.inputs - 1) / (each.outputs - 1) if each.outputs > 1 else 0.0
        return 1 / each.factor if each.factor else each.inputs / each.outputs

    def stages(self, most_taps: int) -> list[Resampling]:
        """The same as a sequence of passes, each of at most so many taps or of just one map."""
        groups: list[list[IndexMap]] = []
        for each in self.maps:
            if groups and math.prod(map(self.typical_taps, (*groups[-1], each))) <= most_taps:
                groups[-1].append(each)
            else:
                groups.append([each])
        return [self._replace(maps=tuple(group)) for group in groups]
