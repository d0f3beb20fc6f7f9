"""The bandwidth of each of our large passes in the conv blocks, forward and backward.

It is a section apart, since the profiler slows every later launch of its process.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import bridge
import models
from bridge.modes import Launch
from bridge.workbench.stopwatch import copy_bandwidth

from . import blocks
from .blocks_tuning import Tuning
from .harness import Case, Measure, Row, patiently
from .summary import Figure, Rows, among, mean, values
from .training import block_step

OWN_WORKERS = True
TARGETS = {"forward": 85, "backward": 80}
LARGE_PASS = 256e6
# These take a large tensor, and touch next to none of it.
_SPARSE = ("pose_inspect", "pose_mend", "mend_weight_gradient")


class Pass(NamedTuple):
    """One launch of ours, with the bytes that it reads and writes."""

    name: str
    seconds: float
    nbytes: int

    @property
    def share(self) -> float:
        """Its bandwidth over that of a copy."""
        return self.nbytes / self.seconds / copy_bandwidth(0)


def passes(call: Callable[[], Any], repeats: int = 3) -> list[Pass]:
    """Our launches during the call, in order, each with its median time."""
    with bridge.trace() as launches, profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    names = {_stem(launch.name) for launch in launches}
    events = [e for e in profiler.events() if e.device_type == DeviceType.CUDA]
    events = sorted((e for e in events if _stem(e.name) in names), key=lambda e: e.time_range.start)
    if len(events) != len(launches):
        raise RuntimeError(f"the profiler saw {len(events)} of our {len(launches)} launches")
    count = len(launches) // repeats
    return [
        Pass(
            launch.name,
            statistics.median(e.time_range.elapsed_us() for e in events[index::count]) * 1e-6,
            _bytes_moved(launch),
        )
        for index, launch in enumerate(launches[:count])
    ]


def _bytes_moved(launch: Launch) -> int:
    """An input that the kernel writes over crosses memory twice."""
    pairs = zip(launch.kernel.signature.parameters, launch.sizes, strict=True)
    return sum(size * (1 + (p.name.startswith("in") and not p.const)) for p, size in pairs)


def _stem(name: str) -> str:
    return name.removeprefix("void ").partition("<")[0].partition("(")[0]


def large_shares(launched: Sequence[Pass]) -> list[float]:
    """The share of copy bandwidth of each pass that moves enough to be bound by it."""
    dense = [each for each in launched if _stem(each.name) not in _SPARSE]
    return [round(each.share, 2) for each in dense if each.nbytes > LARGE_PASS]


def _case(workload: blocks.Workload, job: str) -> Measure:
    module, inputs = patiently(lambda: blocks.load(workload))
    fused, tuning = models.fuse(module), Tuning()
    call = (
        blocks.inference(fused, inputs) if job == "forward" else block_step(fused, module, inputs)
    )
    patiently(lambda: tuning.measure(call))
    patiently(lambda: passes(call, repeats=1))  # The profiler is slow to start.

    def run() -> Row:
        with bridge.trace() as forward:
            if job == "backward":
                fused(*blocks.with_gradients(inputs))
        return {"of copy": large_shares(passes(call)[len(forward) :])}

    return run


CASES = {
    f"{name}, {job}": Case(partial(_case, workload, job))
    for job in TARGETS
    for name, workload in blocks.workloads().items()
}


def summarize(rows: Rows) -> list[Figure]:
    """Geometric means and the worst passes."""
    figures = []
    for job, target in TARGETS.items():
        shares = {
            f"{name.rpartition(',')[0]}, large pass {index}": 100 * share
            for name, each in values(among(rows, f"{job}$"), "of copy").items()
            for index, share in enumerate(each, 1)
        }
        name = f"{job.capitalize()} passes over 256 MB, of copy bandwidth"
        figures += mean(name, shares, target, unit="%")
    return figures
