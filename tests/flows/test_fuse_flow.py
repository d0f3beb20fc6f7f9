"""Each adapter against its library."""

import pytest
import torch
import zuko
from flow_libraries import (
    DIM,
    IN_PART,
    WHOLE,
    assert_same,
    formula_on_the_cpu,  # noqa: F401
    inputs_for,
    log_prob,
    pair,
)

import bridge
import models


@pytest.mark.parametrize("name", WHOLE)
def test_the_description_is_the_librarys_flow(name):
    original, fused = pair(WHOLE[name])
    assert_same(fused, original)
    assert [type(m) for m in fused.modules()] == [type(m) for m in original.modules()]
    assert list(fused.state_dict()) == list(original.state_dict())


def on_gpu_but(names, *emulated):
    """Each kind of spline is a kernel to build, so the emulator runs only those that share some."""
    return [
        name if name in emulated else pytest.param(name, marks=pytest.mark.gpu) for name in names
    ]


@pytest.mark.parametrize(
    "name",
    on_gpu_but(WHOLE, "zuko residual", "glasflow RealNVP", "glasflow MAF", "normflows affine"),
)
def test_a_whole_flow_is_one_launch(name, device):
    original, fused = pair(WHOLE[name], device)
    inputs = inputs_for(original)
    with bridge.trace() as launches:
        log_prob(fused, *inputs)
    assert [launch.name for launch in launches] == ["whole_flow_pick", "whole_flow_forward"]
    assert models.explain(fused).count("one kernel") == 1
    assert_same(fused, original, inputs)


@pytest.mark.parametrize("reason", IN_PART)
def test_what_does_not_fit_runs_in_torch(reason):
    original, fused = pair(IN_PART[reason])
    assert reason in models.explain(fused)
    assert_same(fused, original)


@pytest.mark.parametrize("reason", on_gpu_but(IN_PART, "it has batch norm", "Planar is unknown"))
def test_kernels_run_around_what_does_not_fit(reason, device):
    original, fused = pair(IN_PART[reason], device)
    inputs = inputs_for(original)
    with bridge.trace() as launches:
        assert_same(fused, original, inputs)
    assert launches


def test_a_wide_conditioner_runs_in_torch():
    original, fused = pair(lambda: zuko.flows.MAF(DIM, transforms=1, hidden_features=[40_000]))
    assert "conditioner runs in torch: it is too wide" in models.explain(fused)
    assert_same(fused, original)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dim"),
    [*((name, DIM) for name in ("maf", "nsf", "maf_rqs", "zuko_maf", "zuko_nsf")), ("nsf", 1)],
)
def test_sbis_estimators(name, dim):
    from sbi.neural_nets import posterior_nn

    theta, x = 3 * torch.randn(9, dim) + 1, torch.randn(9, 2)
    build = posterior_nn(name, hidden_features=6, num_transforms=2)
    original, fused = pair(lambda: build(theta, x), dtype=torch.float32)
    lines = models.explain(fused).splitlines()
    assert lines[1] == "  one kernel"
    assert all(line.endswith("in the kernel") for line in lines[2:])

    def outcome(estimator):
        torch.manual_seed(1)
        samples, loss = estimator.sample((4,), x[:2]), estimator.loss(theta, x)
        return samples, loss, torch.autograd.grad(loss.mean(), list(estimator.parameters()))

    torch.testing.assert_close(outcome(fused), outcome(original), rtol=1e-3, atol=1e-4)
