"""Whole flows as people train them, in sbi, zuko and glasflow, beside torch.compile.

Each compiled peer is a case of its own, so that it compiles beside the others and fails alone.
"Graphed" is the GPU time: the same call captured whole in a CUDA graph.
"""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from . import flows_sbi, flows_steps
from .flows_measure import Setup
from .flows_sbi import AUTOREGRESSIVE, ESTIMATORS, JOBS
from .harness import COMPILED, Case, Figure, Row

WIDE, NPE, DINGO, SPLINE_FLOW = "zuko NSF at dim 64", "NPE.train", "dingo step", "SplineFlow step"
FIRST_CALL = "first call of nsf"
PUBLIC_TARGETS = {"training": 8, "sample": 25}
GRAPHED_TARGETS = {"training": 2, "log_prob": 2}


def cases(setup: Setup) -> dict[str, Case]:
    """The cases, with those first that take longest to prepare."""
    jobs = {f"{name} {job}": (name, job, setup) for job in JOBS for name in ESTIMATORS}
    return {
        **{name + COMPILED: partial(flows_sbi.compiled_case, *job) for name, job in jobs.items()},
        SPLINE_FLOW + COMPILED: partial(flows_steps.compiled_spline_flow_case, setup),
        DINGO: partial(flows_steps.dingo_case, setup),
        FIRST_CALL: partial(flows_sbi.first_call_case, "nsf"),
        NPE: partial(flows_sbi.npe_case, setup),
        WIDE: partial(flows_sbi.wide_case, setup),
        SPLINE_FLOW: partial(flows_steps.spline_flow_case, setup),
        **{name: partial(flows_sbi.estimator_case, *job) for name, job in jobs.items()},
    }


CASES = cases(Setup())


def summarize(rows: dict[str, Row]) -> list[Figure]:
    """Each target's figure, as far as the cases that it needs have run."""

    def lead(case: str, peers: Sequence[str], ours: Sequence[str]) -> float | None:
        """The fastest of the columns ``peers`` over the fastest of ``ours``."""
        row = rows.get(case, {}) | rows.get(case + COMPILED, {})
        theirs, own = (
            [time for name in names if isinstance(time := row.get(f"{name} ms"), float)]
            for names in (peers, ours)
        )
        return min(theirs) / min(own) if theirs and own else None

    def leads(job: str, peers: Sequence[str], ours: str) -> dict[str, float]:
        found = {name: lead(f"{name} {job}", peers, [ours]) for name in ESTIMATORS}
        return {name: value for name, value in found.items() if value is not None}

    figures = []
    for job in JOBS:
        public = leads(job, ["library"], "ours")
        figures += _mean_and_worst(f"{job}, over the library", public, PUBLIC_TARGETS.get(job))
        graphed = leads(job, ["compiled graphed"], "ours graphed")
        title = f"{job}, GPU time over torch.compile"
        figures += _mean_and_worst(title, graphed, GRAPHED_TARGETS.get(job))

    sampling = leads("sample", ["library graphed", "compiled graphed"], "ours graphed")
    compared = [name for name in AUTOREGRESSIVE if f"{name} sample{COMPILED}" in rows]
    peer = "the fastest peer" if len(compared) == len(AUTOREGRESSIVE) else "the peers that ran"
    worst = min((sampling[name] for name in AUTOREGRESSIVE if name in sampling), default=None)
    sbi = ["sbi", "sbi, data on CPU", "sbi on 1 core", "sbi on 4 cores"]
    floors = {
        f"Autoregressive sample, GPU time over {peer}, worst case": (worst, 10),
        f"{NPE}, over sbi's fastest run": (lead(NPE, sbi, ["ours", "ours, data on CPU"]), 2.5),
        f"{DINGO}, over glasflow": (lead(DINGO, ["library"], ["ours"]), 3.5),
        f"{SPLINE_FLOW}, over zuko": (lead(SPLINE_FLOW, ["library"], ["ours"]), 4),
        f"{SPLINE_FLOW}, over compiled zuko": (lead(SPLINE_FLOW, ["compiled"], ["ours"]), 1),
        f"{SPLINE_FLOW}, GPU time over compiled zuko": (
            lead(SPLINE_FLOW, ["compiled graphed"], ["ours graphed"]),
            2.5,
        ),
    }
    figures += [Figure(name, value, target) for name, (value, target) in floors.items() if value]
    if cost := lead(WIDE, ["our sample"], ["our log_prob"]):
        figures.append(Figure(f"{WIDE}, our sample over our log_prob", cost, 3, at_most=True))
    if FIRST_CALL in rows:
        seconds = rows[FIRST_CALL]["first call s"]
        figures.append(Figure("First training call, cold cache", seconds, 10, "s", at_most=True))
    return figures


def _mean_and_worst(title: str, leads: Mapping[str, float], target: float | None) -> list[Figure]:
    if not leads:
        return []
    mean, worst = statistics.geometric_mean(leads.values()), min(leads, key=leads.__getitem__)
    return [
        Figure(f"{title}, geometric mean of {len(leads)}", mean, target),
        Figure(f"{title}, worst case ({worst})", leads[worst]),
    ]
