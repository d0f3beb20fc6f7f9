"""Chooses how a group of threads holds one sample: the host side of ``row_group.cuh``."""

from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE
from ..runtime.source import Define

WARP = 32
MAX_LANES = 256
MAX_DIM = 8192
SMALL_BLOCK = 128


def widest_pack(dim: int, dtype: str) -> int:
    """Return the most elements of a row that one aligned access can move."""
    return min(dim & -dim, 16 // ITEMSIZE[dtype])


class RowLayout(NamedTuple):
    """``lanes`` threads share a row of ``dim`` elements, and move them ``pack`` at a time."""

    dim: int
    lanes: int
    pack: int

    @classmethod
    def choose(cls, dim: int, dtype: str, items: int, aligned: bool = True) -> "RowLayout":
        """Use the fewest lanes that leave each at most ``items`` elements, a power of two."""
        lanes = min(1 << ((dim - 1) // items).bit_length(), MAX_LANES)
        return cls(dim, lanes, min(widest_pack(dim, dtype), items) if aligned else 1)

    @property
    def block(self) -> int:
        return self.lanes if self.lanes > WARP else SMALL_BLOCK

    @property
    def teams(self) -> int:
        """The sums over samples that a block yields: one per warp, or one if it is one group."""
        return self.block // max(self.lanes, WARP)

    def grid(self, rows: int, device: Device, threads_per_multiprocessor: int) -> int:
        """Return enough blocks for ``rows``, up to a number of threads per multiprocessor."""
        most = device.multiprocessors * max(threads_per_multiprocessor // self.block, 1)
        return min(-(-rows * self.lanes // self.block), most)

    def defines(self, dtype: str, weight_dtype: str, batch_axes: int) -> dict[str, Define]:
        return {
            "STORAGE": C_TYPE[dtype],
            "WEIGHTS": C_TYPE[weight_dtype],
            "DIM": self.dim,
            "LANES": self.lanes,
            "PACK": self.pack,
            "BLOCK": self.block,
            "BATCH_AXES": batch_axes,
        }
