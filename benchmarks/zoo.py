"""Public networks through a plain `models.fuse`, beside eager torch, torch.compile and a graph.

"Graph" is the whole step captured by hand in a CUDA graph: the time that the GPU alone needs.
"""

import copy
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config

import models
from bridge.op.arena import retire_all

from .blocks_tuning import Tuning
from .cold_start import first_call
from .harness import Case, Figure, Row, patiently
from .public_networks import NETWORKS, load, step

MODES = ("training", "inference", "batch 1")
_WARM_CALLS = 4
_FEWEST_CALLS, _BATCH_SECONDS = 6, 0.05
_LONGEST_FIRST_STEP = 100  # Seconds. A side that needs longer counts as needing this.
Step = Callable[[], Any]


def _warm(call: Step) -> Any:
    return [call() for _ in range(_WARM_CALLS)][-1]


def _peak_reserved(call: Step) -> int:
    """From an empty cache, through our warm-up and capture. Then the memory is given back."""
    retire_all()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_WARM_CALLS + 1):
        call()
    retire_all()
    return torch.cuda.max_memory_reserved()


def _by_hand(call: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def _check(fused: nn.Module, network: nn.Module, x: Tensor) -> None:
    """A replayed step may be three times as far from float32 eager as eager in bfloat16 is."""

    def results(side: Any, owner: nn.Module, given: Tensor) -> list[Tensor]:
        call = step(side, owner, given)
        if side is fused:
            _warm(call)
        torch.manual_seed(0)
        found = [call().float()]
        if owner.training:
            found.append(
                torch.cat([p.grad.flatten() for p in owner.parameters() if p.grad is not None])
            )
        return found

    exact = copy.deepcopy(network).float()
    wanted = results(torch.autocast("cuda", enabled=False)(exact), exact, x.float())
    for ours, eager, right in zip(
        results(fused, network, x), results(network, network, x), wanted, strict=True
    ):
        errors = [float(torch.dist(found, right) / right.norm()) for found in (ours, eager)]
        assert errors[0] <= 3 * max(errors[1], 2**-8), f"ours and eager's errors are {errors}"
    network.zero_grad()


def _milliseconds(call: Step) -> float:
    """By the wall clock, over calls that follow each other without a wait."""

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    _warm(call)
    calls = max(_FEWEST_CALLS, round(_BATCH_SECONDS / seconds(1)))
    return 1e3 * median(seconds(calls) for _ in range(3))


def _network(name: str, mode: str) -> Callable[[], Row]:
    network, x = load(name, mode == "training", 1 if mode == "batch 1" else None)
    fused = models.fuse(network)
    ours, eager = step(fused, network, x), step(network, network, x)
    patiently(lambda: Tuning().measure(ours))
    memory = patiently(lambda: _peak_reserved(ours)) / patiently(lambda: _peak_reserved(eager))
    patiently(lambda: _check(fused, network, x))
    retire_all()

    def run() -> Row:
        row = {"ours ms": _milliseconds(ours)}
        retire_all()
        row |= {"graph ms": _milliseconds(_by_hand(ours)), "eager ms": _milliseconds(eager)}
        return row | {"reserved / eager": memory}

    return run


@config.patch(force_non_lazy_backward_lowering=True)
def _peer(name: str, mode: str) -> Callable[[], Row]:
    """A case of its own, since it takes minutes."""
    network, x = load(name, mode == "training", 1 if mode == "batch 1" else None)
    peer = torch.compile(network, mode="reduce-overhead" if mode == "batch 1" else None)
    compiled = step(peer, network, x)
    patiently(compiled)
    network.zero_grad()

    def run() -> Row:
        row = {"compile ms": _milliseconds(compiled)}
        if mode != "batch 1":
            row["compile, graph ms"] = _milliseconds(_by_hand(compiled))
        return row

    return run


def _first_steps(wrap: str) -> Callable[[], Row]:
    """New processes with empty caches. All run at once, since a peer takes minutes for each."""
    setup = (
        "import models\nfrom benchmarks.public_networks import load, step\n"
        "network, x = load({!r}, True, 16)\n"
        "step(network, network, x)()  # Loads cuDNN, as any side would."
    )
    call = f"step({wrap}(network), network, x)()"

    def run() -> Row:
        with ThreadPoolExecutor(len(NETWORKS)) as pool:
            seconds = pool.map(lambda clock: clock(), clocks)
        return {f"{name} s": value for name, value in zip(NETWORKS, seconds, strict=True)}

    with ThreadPoolExecutor(len(NETWORKS)) as pool:
        clocks = list(
            pool.map(
                lambda name: first_call(setup.format(name), call, _LONGEST_FIRST_STEP), NETWORKS
            )
        )
    return run


def _peers(mode: str) -> dict[str, Case]:
    return {f"{name}, {mode}, compile": functools.partial(_peer, name, mode) for name in NETWORKS}


# Those that take longest to compile come first.
CASES: dict[str, Case] = {
    **_peers("training"),
    **{f"{n}, {m}": functools.partial(_network, n, m) for m in MODES for n in NETWORKS},
    **_peers("batch 1"),
    **_peers("inference"),
    "first steps, ours": functools.partial(_first_steps, "models.fuse"),
    "first steps, compile": functools.partial(_first_steps, "torch.compile"),
}


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Geometric means and worst cases for each mode."""
    figures = []
    for mode, share in zip(MODES, (90, 90, 70), strict=True):
        timed = [r | rows.get(f"{n}, compile", {}) for n, r in rows.items() if n.endswith(mode)]
        if not timed:
            continue
        graph, eager, peer, graphed_peer = (
            [row[f"{side} ms"] / row["ours ms"] for row in timed if f"{side} ms" in row]
            for side in ("graph", "eager", "compile", "compile, graph")
        )
        memory, is_large = [row["reserved / eager"] for row in timed], mode != "batch 1"
        figures += [
            Figure(f"{mode}, of our graph's speed", 100 * geometric_mean(graph), share, "%"),
            Figure(f"{mode}, over eager", geometric_mean(eager)),
            Figure(f"{mode}, over eager, worst", min(eager), 1.2),
            Figure(
                f"{mode}, reserved memory over eager's", geometric_mean(memory), 1.15, at_most=True
            ),
            Figure(f"{mode}, the same, worst", max(memory)),
        ]
        figures += [
            Figure(f"{mode}, over {side}", geometric_mean(leads), None if is_large else 1)
            for side, leads in (("torch.compile", peer), ("the same in a graph", graphed_peer))
            if leads
        ]
    ours, theirs = (rows.get(f"first steps, {side}") for side in ("ours", "compile"))
    if ours and theirs:
        share_of_time = geometric_mean(ours[name] / theirs[name] for name in ours)
        figures.append(
            Figure("first step, over torch.compile's time", share_of_time, 1 / 3, at_most=True)
        )
    return figures
