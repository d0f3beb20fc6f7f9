"""Public networks through a plain `models.fuse`, beside eager torch and torch.compile."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import models
from bridge.op.arena import retire_all

from .blocks_tuning import Tuning
from .cold_start import first_call
from .harness import EVERY_MODE, Call, Case, Compiler, Measure, Row, patiently
from .public_networks import NETWORKS, load, step
from .summary import (
    Figure,
    Rows,
    Table,
    among,
    beside,
    fastest_mode,
    leads,
    leads_over_gpu_time,
    mean,
    ms,
    over,
    ratios,
    values,
)
from .timing import GPU, by_clock, captured, warmed

JOBS = ("training", "inference", "batch 1")
# Of the lead over torch.compile in GPU time: for the geometric mean, and for the worst network.
TARGETS = {"training": (1.3, 1.0), "inference": (1.4, 1.0), "batch 1": (None, None)}
_WARM_CALLS, _FEWEST_CALLS = 4, 6
_LONGEST_FIRST_STEP = 100  # Seconds. A side that needs longer counts as needing this.


def _peak_reserved(call: Call) -> int:
    """From an empty cache, through our warm-up and capture. Then the memory is given back."""
    retire_all()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    warmed(call, _WARM_CALLS + 1)
    retire_all()
    return torch.cuda.max_memory_reserved()


def _check(fused: nn.Module, network: nn.Module, x: Tensor) -> None:
    """A replayed step may be three times as far from float32 eager as eager in bfloat16 is."""

    def results(side: Any, owner: nn.Module, given: Tensor) -> list[Tensor]:
        call = step(side, owner, given)
        if side is fused:
            warmed(call, _WARM_CALLS)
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


def _timed(side: str, call: Call) -> Row:
    """One side at a time, since each needs gigabytes."""
    return by_clock({side: call}, _FEWEST_CALLS)


def _load(name: str, job: str) -> tuple[nn.Module, Tensor]:
    return load(name, job == "training", 1 if job == "batch 1" else None)


def _network(name: str, job: str) -> Measure:
    network, x = _load(name, job)
    fused, tuning = models.fuse(network), Tuning()
    ours, eager = step(fused, network, x), step(network, network, x)
    patiently(lambda: tuning.measure(ours))
    memory = patiently(lambda: _peak_reserved(ours)) / patiently(lambda: _peak_reserved(eager))
    patiently(lambda: _check(fused, network, x))
    retire_all()

    def run() -> Row:
        row = _timed("ours", warmed(ours, _WARM_CALLS))
        retire_all()
        row |= _timed(f"ours {GPU}", captured(ours)) | _timed("eager", eager)
        return row | {"reserved / eager": memory}

    return run


def _peer(name: str, job: str, compiler: Compiler) -> Measure:
    network, x = _load(name, job)
    compiled = compiler.warmed(step(compiler(network), network, x))
    network.zero_grad()

    def run() -> Row:
        row = _timed("compile", compiled)
        return row if compiler.has_graphs else row | _timed(f"compile {GPU}", captured(compiled))

    return run


def _first_steps(side: str, wrap: str) -> Measure:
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
        return {f"{side} {name} s": value for name, value in zip(NETWORKS, seconds, strict=True)}

    with ThreadPoolExecutor(len(NETWORKS)) as pool:
        clocks = list(
            pool.map(
                lambda name: first_call(setup.format(name), call, _LONGEST_FIRST_STEP), NETWORKS
            )
        )
    return run


CASES = {
    f"{name}, {job}": Case(
        partial(_network, name, job),
        partial(_peer, name, job),
        EVERY_MODE,
        network.compile_seconds / (1 if job == "training" else 3),
    )
    for job in JOBS
    for name, network in NETWORKS.items()
}
CASES["first steps"] = Case(
    partial(_first_steps, "ours", "models.fuse"),
    lambda _: _first_steps("compile", "torch.compile"),
    ("default",),
    seconds=15,
)

TABLES = [
    Table("The call, in ms", "", beside(ms)),
    Table(
        "GPU time, in ms",
        "",
        {side.capitalize(): ms(side, GPU) for side in ("ours", "compile")}
        | {"Its fastest mode": fastest_mode(GPU), "Lead": over("compile", GPU)},
    ),
]


def summarize(rows: Rows) -> list[Figure]:
    """Geometric means and worst networks for each job."""
    figures = []
    for job, share in zip(JOBS, (90, 90, 70), strict=True):
        timed = {name.partition(",")[0]: row for name, row in among(rows, f"{job}$").items()}
        title, memory = job.capitalize(), values(timed, "reserved / eager")
        shares = {name: 100 * s for name, s in ratios(timed, f"ours {GPU} ms", "ours ms").items()}
        graphed, mixed = leads(timed, "compile", GPU), leads_over_gpu_time(timed)
        figures += mean(f"{title}: lead over compile in GPU time", graphed, *TARGETS[job])
        figures += mean(f"{title}: lead over compile", leads(timed, "compile"), 1)
        figures += mean(f"{title}: our call's lead over compile's GPU time", mixed, 1)
        figures += mean(f"{title}: lead over eager", leads(timed, "eager"), worst=1.2)
        figures += mean(f"{title}: our GPU time, of our call's", shares, share, unit="%")
        figures += mean(f"{title}: reserved memory over eager's", memory, 1.15, at_most=True)
    first = rows.get("first steps", {})
    ours, theirs = (
        {name: first[f"{side} {name} s"] for name in NETWORKS if f"{side} {name} s" in first}
        for side in ("ours", "compile")
    )
    of_theirs = {name: ours[name] / theirs[name] for name in theirs}
    figures += mean("First training step, empty caches", ours, unit="s", at_most=True)
    return figures + mean("The same over compile's", of_theirs, 1 / 3, at_most=True)
