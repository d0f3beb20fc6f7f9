"""The benchmark's flows section, on the CPU and at tiny sizes."""

import pytest
from torch.distributions import Distribution

from benchmarks import flows, flows_measure
from benchmarks.flows_measure import Setup, compiled_side

CASES = flows.cases(Setup("cpu", backend="eager"))


@pytest.fixture(autouse=True)
def quick_and_tidy(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", Distribution._validate_args)
    monkeypatch.setattr(flows_measure, "_MOST_ROUNDS", 1)


@pytest.mark.parametrize(
    "name", ["maf training", "zuko_maf sample", flows.WIDE, flows.DINGO, flows.SPLINE_FLOW]
)
def test_a_case_checks_and_then_gives_a_figure(name):
    row = CASES[name]()()
    assert row["accurate"]
    assert flows.summarize({name: row})


def test_a_peer_that_fails_is_reported_and_left_out_of_the_figures():
    def times(ours, library):
        return {"ours graphed ms": ours, "library graphed ms": library}

    rows = {
        "maf sample": times(1.0, 20.0),
        "maf sample, compiled": {"compiled graphed ms": 8.0},
        "zuko_maf sample": times(2.0, "cannot be captured"),
        "zuko_maf sample, compiled": {"compiled graphed ms": 4.0},
        "zuko_nsf sample": times(1.0, 1.5),
        "zuko_nsf sample, compiled": {"compiled graphed ms": compiled_side(lambda: 1 / 0)},
    }
    assert {figure.name: figure.value for figure in flows.summarize(rows)} == pytest.approx(
        {
            "sample, GPU time over torch.compile, geometric mean of 2": 4,
            "sample, GPU time over torch.compile, worst case (zuko_maf)": 2,
            "Autoregressive sample, GPU time over the fastest peer, worst case": 1.5,
        }
    )
