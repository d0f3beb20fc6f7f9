"""Whole flows as people train them, in sbi, zuko and glasflow, beside torch.compile."""

from functools import partial

from . import flows_sbi, flows_steps
from .flows_measure import Setup
from .flows_sbi import AUTOREGRESSIVE, ESTIMATORS, JOBS
from .harness import EVERY_MODE, Case
from .summary import Figure, Rows, Table, among, beside, leads, mean, ms, over, ratios, values
from .timing import GPU

WIDE, NPE, DINGO, SPLINE_FLOW = "zuko NSF at dim 64", "NPE.train", "dingo step", "SplineFlow step"
DINGO_FUSED = f"{DINGO}, conditioners fused"
FIRST_CALL = "first call of nsf"
PUBLIC_TARGETS = {"training": 8, "sample": 25}
GPU_TARGETS = {"training": 2, "log_prob": 2}


def cases(setup: Setup) -> dict[str, Case]:
    """The cases, on the device that `setup` names."""
    estimators = {
        f"{name} {job}": Case(
            partial(flows_sbi.estimator_case, name, job, setup),
            partial(flows_sbi.compiled_case, name, job, setup),
            EVERY_MODE,
            seconds=50,
        )
        for job in JOBS
        for name in ESTIMATORS
    }
    return estimators | {
        SPLINE_FLOW: Case(
            partial(flows_steps.spline_flow_case, setup),
            partial(flows_steps.compiled_spline_flow_case, setup),
            EVERY_MODE,
            seconds=30,
        ),
        DINGO: Case(partial(flows_steps.dingo_case, setup), seconds=15),
        DINGO_FUSED: Case(partial(flows_steps.dingo_case, setup, True), seconds=60),
        FIRST_CALL: Case(partial(flows_sbi.first_call_case, "nsf"), seconds=15),
        NPE: Case(partial(flows_sbi.npe_case, setup), seconds=15),
        WIDE: Case(partial(flows_sbi.wide_case, setup), seconds=10),
    }


CASES = cases(Setup())

TABLES = [
    Table("The call, in ms", f"^(?!{NPE})", beside(ms, "library")),
    Table(
        "GPU time, in ms",
        "",
        {side.capitalize(): ms(side, GPU) for side in ("ours", "library", "compile")}
        | {"Lead over compile": over("compile", GPU)},
    ),
    Table(
        "For each batch, in ms",
        NPE,
        {"Ours": ms("ours"), "sbi on the GPU": ms("sbi")}
        | {side: ms(side) for side in ("sbi on 1 core", "sbi on 4 cores")},
    ),
    Table(
        "In ms",
        WIDE,
        {
            "Our `log_prob`": ms("ours", "log_prob"),
            "zuko's": ms("library", "log_prob"),
            "Our `sample`": ms("ours", "sample"),
        },
    ),
]


def summarize(rows: Rows) -> list[Figure]:
    """Each target's figure, as far as the cases that it needs have run."""
    figures = []
    for job in JOBS:
        timed, title = among(rows, f" {job}$"), f"sbi's {job}: lead over"
        public, graphed = leads(timed, "library"), leads(timed, "compile", GPU)
        figures += mean(f"{title} the library", public, PUBLIC_TARGETS.get(job))
        figures += mean(f"{title} compile in GPU time", graphed, GPU_TARGETS.get(job))

    samplers = among(rows, f"^({'|'.join(AUTOREGRESSIVE)}) sample")
    library, compiled = (leads(samplers, peer, GPU) for peer in ("library", "compile"))
    sampling = {name: min(lead, library.get(name, lead)) for name, lead in compiled.items()}
    figures += mean("Autoregressive sample: the same over the faster peer", sampling, worst=10)
    if row := rows.get(NPE):
        sbi, ours = (min(row[key] for key in row if key.startswith(s)) for s in ("sbi", "ours"))
        figures.append(Figure(f"`{NPE}`: lead over sbi's fastest run", sbi / ours, 2.5))
    spline = among(rows, SPLINE_FLOW)
    cost, first = ratios(rows, "ours sample ms", "ours log_prob ms"), values(rows, "first call s")
    return [
        *figures,
        *mean(f"{DINGO}: lead over glasflow", leads(among(rows, f"{DINGO}$"), "library"), 3.5),
        *mean(f"{DINGO_FUSED}: the same", leads(among(rows, DINGO_FUSED), "library"), 3.5),
        *mean(f"{SPLINE_FLOW}: lead over zuko", leads(spline, "library"), 4),
        *mean(f"{SPLINE_FLOW}: lead over compiled zuko", leads(spline, "compile"), 1),
        *mean(f"{SPLINE_FLOW}: lead over compile in GPU time", leads(spline, "compile", GPU), 2.5),
        *mean(f"{WIDE}: our sample over our log_prob", cost, 3, at_most=True),
        *mean(
            "`fuse_flow` and nsf's first training call, empty caches", first, 10, None, "s", True
        ),
    ]
