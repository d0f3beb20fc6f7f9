"""The benchmark's flows section, on the CPU and at tiny sizes."""

import pytest
from torch.distributions import Distribution

from benchmarks import flows, results, timing
from benchmarks.flows_measure import Setup

CASES = flows.cases(Setup("cpu"))


@pytest.fixture(autouse=True)
def quick_and_tidy(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", Distribution._validate_args)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)


@pytest.mark.parametrize(
    "name", ["maf training", "zuko_maf sample", flows.WIDE, flows.DINGO, flows.SPLINE_FLOW]
)
def test_a_case_checks_and_then_gives_a_figure(name):
    row = CASES[name].ours()()
    assert row["accurate"]
    assert flows.summarize(results.rows({"flows": {"cases": {name: {"ours": row}}}}, "flows"))
