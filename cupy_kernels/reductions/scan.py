"""Launch plans for ``scan.cu``."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE
from ..runtime.kernel import Kernel, Plan

SOURCE = Path(__file__).with_suffix(".cu")
BLOCK, WARP = 256, 32
PACK = 4
ELEMENTS = 16  # That a thread loads in one step.
# From this length on, it loads twice as many in float32, and so waits at fewer barriers.
SHORTEST_DOUBLED = 2**15
# With fewer threads than the first for each multiprocessor, memory idles so much that a second
# reading pays. Lines are then cut into segments, for as many threads as the second.
FEWEST_THREADS, AMPLE_THREADS = 192, 1024
# A line of up to this many steps is done in less time than two more launches take.
STEPS_UNCUT = 16
# From this length on, a line that is not aligned takes packs all the same.
SHORTEST_SHIFTED = 256


class Scan(NamedTuple):
    """What a kernel is compiled for. `job` and `mask` name members of the source's enums."""

    job: str
    dtype: str
    result_dtype: str
    reverse: bool = False
    mask: str = "NO_MASK"
    leads: bool = False  # Whether zeros come before the input.


class ScanPlan(NamedTuple):
    """`scan` alone, or with several `segments` of `span` elements after the two in `before`."""

    scan: Plan
    segments: int
    span: int
    before: tuple[Plan, Plan] | None


class _Walk(NamedTuple):
    warps: int = 1
    lanes: int = 1
    pack: int = 1
    items: int = 1
    shifted: bool = False


@functools.cache
def _kernel(name: str, scan: Scan, walk: _Walk, totals_only: bool) -> Kernel:
    types = {"In": C_TYPE[scan.dtype], "Out": C_TYPE[scan.result_dtype]}
    work = {"JOB": scan.job, "MASK": scan.mask, "REVERSE": str(int(scan.reverse))}
    layout = {field.upper(): int(number) for field, number in walk._asdict().items()}
    layout["TOTALS_ONLY"] = int(totals_only)
    # As in chains, a subnormal is kept: the log of a long product is finite.
    return Kernel(SOURCE, name, {**types, **work, **layout}, options=("--ftz=false",))


@functools.lru_cache(maxsize=1024)
def plan_scan(
    scan: Scan, outer: int, length: int, inner: int, aligned: bool, device: Device
) -> ScanPlan:
    """With `aligned`, each line of each tensor starts at a multiple of `PACK` elements.

    The result itself always does. `length` is that of its lines.
    """
    is_gradient = scan.job == "PRODUCT_GRADIENT"
    aligned = aligned and not scan.leads
    is_packed = inner == 1 and not is_gradient and (aligned or length >= SHORTEST_SHIFTED)
    pack, shifted = PACK if is_packed else 1, scan.leads or (is_packed and not aligned)
    length += (pack - 1) * shifted
    packs = 1 << (length // pack - 1).bit_length()
    lanes = min(packs, WARP) if inner == 1 else 1
    items = min(packs // lanes, ELEMENTS // pack // (2 if is_gradient else 1))
    # A warp alone would walk a long line for so long that the last ones left memory idle.
    warps = BLOCK // WARP if inner == 1 and length >= BLOCK * pack * items else 1
    if is_packed and length >= SHORTEST_DOUBLED and scan.dtype == scan.result_dtype == "float32":
        items *= 2
    step, threads = warps * lanes * pack * items, outer * inner * warps * lanes
    steps = math.ceil(length / step)
    if steps > STEPS_UNCUT and threads < FEWEST_THREADS * device.multiprocessors:
        steps = max(2, math.ceil(steps * threads / (AMPLE_THREADS * device.multiprocessors)))
    segments = math.ceil(length / (steps * step))

    def plan(totals_only: bool) -> Plan:
        kernel = _kernel("scan", scan, _Walk(warps, lanes, pack, items, shifted), totals_only)
        return Plan(kernel, math.ceil(threads * segments / BLOCK), BLOCK)

    if segments == 1:
        return ScanPlan(plan(False), 1, length, None)
    totals = Plan(_kernel("scan_totals", scan, _Walk(), True), outer * inner, WARP)
    return ScanPlan(plan(False), segments, steps * step, (plan(True), totals))
