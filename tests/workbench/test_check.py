"""bridge.check passes what is right and names what is wrong."""

import copy
import dataclasses
import itertools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bridge import check, check_median, check_tensors
from bridge.workbench import accuracy


@pytest.fixture
def x(device):
    return torch.randn(7, 33, generator=torch.Generator().manual_seed(0)).to(device)


def softmax(x):
    return x.softmax(-1)


def by_hand(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_another_rounding_passes(x, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    report = check(lambda x: by_hand(x.to(wide)).to(dtype), softmax, x.to(dtype), grad=True)
    assert [item.name for item in report.comparisons] == ["output", "grad of input[0]"]
    assert "check passed" in repr(report)
    assert "<table>" in report._repr_html_()


def test_hidden_lower_precision_fails(x):
    with pytest.raises(AssertionError, match="L2 error"):
        check(lambda x: softmax(x).half().float(), softmax, x)


def test_one_bad_element_is_named(x, monkeypatch):
    monkeypatch.setattr(accuracy, "_PIECE", 50)

    def bad_tail(x):
        out = softmax(x)
        out[6, 32] += 1e-5
        return out

    with pytest.raises(AssertionError, match=r"worst at \[6, 32\]: got"):
        check(bad_tail, softmax, x)


def test_limits_follow_the_rule():
    exact = torch.tensor([3.0, 4.0], dtype=torch.float64)
    eager = torch.tensor([3.0, 4.25])
    (item,) = check_tensors(torch.tensor([3.5, 4.0]), exact, eager).comparisons
    assert (item.l2, item.l2_limit) == pytest.approx((0.5 / 5, 3 * 0.25 / 5))
    assert (item.worst, item.worst_limit) == pytest.approx((0.5 / 4, 10 * 0.25 / 4))
    assert check_tensors(exact.float(), exact).comparisons[0].l2_limit == pytest.approx(2e-6)
    assert check_tensors(exact.half(), exact).comparisons[0].l2_limit == pytest.approx(2**-10)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_magnitudes_are_still_compared(scale):
    exact = torch.full((4,), scale, dtype=torch.float64)
    with pytest.raises(AssertionError, match=r"L2 error 1\.00e-02"):
        check_tensors(exact * 1.01, exact)


@pytest.mark.parametrize(
    ("actual", "exact"),
    [(math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf), (1e38, math.inf), (1e-30, 0.0)],
)
def test_special_values_must_match(actual, exact):
    with pytest.raises(AssertionError, match=r"at \[0\]"):
        check_tensors(torch.tensor([actual]), torch.tensor([exact], dtype=torch.float64))


def test_matching_special_values_and_overflow_pass():
    exact = torch.tensor([math.nan, -math.inf, 1e6, 2.0], dtype=torch.float64)
    assert check_tensors(exact.half(), exact).comparisons[0].worst == 0


def test_results_that_vary_fail(x):
    counter = itertools.count()

    def drifting(x):
        return x * (1 + 2e-7 * (next(counter) % 2))

    with pytest.raises(AssertionError, match="vary between runs"):
        check(drifting, torch.clone, x)
    check(drifting, torch.clone, x, repeatable=False)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (lambda x: x[:1] + 0, "shape"),
        (lambda x: x.double(), "dtype torch.float64, expected torch.float32"),
        (lambda x: None, "is missing"),
        (lambda x: (x, x), "no counterpart"),
        (torch.zeros_like, "L2 error"),
    ],
)
def test_wrong_results_fail(x, candidate, message):
    with pytest.raises(AssertionError, match=message):
        check(candidate, torch.clone, x)


def test_nested_inputs_and_outputs(x):
    def nested(pair, factor):
        return {"max": pair[0].max(-1), "sum": [factor * (pair[0] + pair[1]), None]}

    report = check(nested, nested, (x, x + 1), 2.0, grad=True)
    assert [item.name for item in report.comparisons] == [
        "output['max'][0]",
        "output['max'][1]",
        "output['sum'][0]",
        "grad of input[0][0]",
        "grad of input[0][1]",
    ]


def test_dataclasses_and_numbers_are_compared(x):
    summary = dataclasses.make_dataclass("Summary", ["total", "count"])
    with pytest.raises(AssertionError, match=r"output\.count: 1 of 1 elements differ"):
        check(lambda x: summary(x.sum(), 7), lambda x: summary(x.sum(), 8), x)


def test_wrong_and_missing_gradients_fail(x):
    with pytest.raises(AssertionError, match=r"grad of input\[0\]: L2 error"):
        check(lambda x: x * x.detach(), torch.square, x, grad=True)
    with pytest.raises(AssertionError, match="not connected to autograd"):
        check(lambda x: x.detach().square(), torch.square, x, grad=True)


def test_modules_are_compared_whole_and_left_unchanged(x):
    reference = nn.Sequential(nn.BatchNorm1d(33), nn.Linear(33, 5)).to(x.device)
    candidate = copy.deepcopy(reference)
    state = copy.deepcopy(reference.state_dict())
    names = {item.name for item in check(candidate, reference, x, grad=True).comparisons}
    assert {"grad of 1.weight", "buffer 0.running_var", "buffer 0.num_batches_tracked"} <= names

    candidate[0].momentum = 0.2
    with pytest.raises(AssertionError, match=r"buffer 0\.running_mean"):
        check(candidate.forward, reference.forward, x)
    for module in (candidate, reference):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in module.parameters())


def test_the_median_forgives_one_noisy_seed_but_no_fault(device):
    def case(error_on):
        def make(seed):
            x = torch.randn(9, device=device)
            return (lambda x: x + error_on(seed)), torch.clone, x

        return make

    check_median(case(lambda seed: 1e-3 * (seed == 1)), seeds=3)
    with pytest.raises(AssertionError, match="L2 error"):
        check_median(case(lambda seed: 1e-3 * (seed > 0)), seeds=3)
    with pytest.raises(AssertionError, match="with seed 1"):
        check_median(case(lambda seed: math.nan if seed == 1 else 0.0), seeds=3)


def test_a_check_that_compares_nothing_is_refused(x):
    with pytest.raises(ValueError, match="nothing to compare"):
        check(lambda x: None, lambda x: None, x)
    with pytest.raises(ValueError, match="no output of the reference has a gradient"):
        check(torch.argmax, torch.argmax, x, grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("masked", [1, 17, 30])
def test_huge_elements_hide_no_error_in_the_rest(x, dtype, masked):
    mask = torch.zeros(33, device=x.device, dtype=dtype)
    mask[:masked] = torch.finfo(dtype).min / 2

    def reference(x, mask):
        return (x + mask).log_softmax(-1)

    def by_parts(x, mask):
        wide = x.float() + mask
        return (wide - wide.logsumexp(-1, keepdim=True)).to(dtype)

    check(by_parts, reference, x.to(dtype), mask)
    with pytest.raises(AssertionError, match="among the elements up to"):
        check(torch.add, reference, x.to(dtype), mask)


@pytest.mark.parametrize("sizes", [(1e30,), (1e4,), (1e30, 1e15), (1e3, 1e5, 1e7, 1e9, 1e11)])
@pytest.mark.parametrize("length", [12, 50_000])
def test_one_bad_element_shows_below_each_size_of_huge_ones(device, sizes, length):
    exact = 1 + torch.rand(length, device=device, dtype=torch.float64)
    exact[: len(sizes)] = exact.new_tensor(sizes)
    actual = exact.float()
    check_tensors(actual, exact)
    actual[-1] += 1e-3
    with pytest.raises(AssertionError, match=rf"worst at \[{length - 1}\]"):
        check_tensors(actual, exact)


def test_a_peak_hides_no_missing_tail(x):
    x = x.bfloat16()
    x[:, 0] = 14
    with pytest.raises(AssertionError, match="among the elements"):
        check(lambda x: softmax(x).round(), softmax, x)


def test_heavy_tails_and_tails_that_a_formula_rounds_away_pass(x):
    check(lambda x: (4 * x).exp().square(), lambda x: (8 * x).exp(), x, grad=True)
    check(lambda x: 0.5 + 0.5 * (x / 2).tanh(), torch.sigmoid, 20 * x)


def test_a_gradient_that_cancels_passes(x):
    class Apart(nn.Sequential):
        def forward(self, x):
            return self[1](x @ self[0].weight.T + self[0].bias)

    layers = nn.Linear(33, 40).to(x.device), nn.BatchNorm1d(40).to(x.device)
    check(Apart(*layers), nn.Sequential(*layers), x, grad=True)


def test_a_reference_that_has_lost_its_digits_is_refused(x):
    def variance(x):
        return x.square().mean(-1) - x.mean(-1).square()

    x = x + 1e4
    for candidate in (variance, lambda x: 0 * x[:, 0]):
        with pytest.raises(AssertionError, match="too noisy to judge by"):
            check(candidate, variance, x)
    with pytest.raises(AssertionError, match="too noisy to judge by"):
        check_median(lambda seed: (variance, variance, x), seeds=2)
    check(lambda x: x.double().var(-1, correction=0).float(), variance, x)


RANDOM = {
    "noise": lambda x: x + torch.randn_like(x),
    "a little noise": lambda x: x + 0.01 * torch.rand(x.shape, dtype=x.dtype, device=x.device),
    "dropout": lambda x: F.dropout(x, 0.3),
    "the GPU's dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "channel dropout": lambda x: F.dropout1d(x, 0.3),
}


@pytest.mark.parametrize("draw", RANDOM.values(), ids=RANDOM)
def test_a_random_reference_is_judged_on_the_same_numbers(x, draw):
    check(draw, draw, x, grad=True)
    with pytest.raises(AssertionError, match="L2 error"):
        check(lambda x: 1.001 * draw(x), draw, x)


@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_a_reference_with_a_generator_of_its_own_is_refused(x, size):
    generator = np.random.default_rng(0)
    with pytest.raises(ValueError, match="differs from call to call"):
        check(torch.clone, lambda x: x + size * x.new_tensor(generator.normal(size=x.shape)), x)


@pytest.mark.parametrize(
    "wrong", [torch.zeros_like, lambda x: 1.1 * x, lambda x: 2 * x - x.detach()]
)
def test_no_seed_with_a_gross_error_is_outvoted(x, wrong):
    def case(seed):
        return (lambda x: wrong(x) + 0 * x) if seed == 3 else torch.clone, torch.clone, x

    with pytest.raises(AssertionError, match="with seed 3, L2 error"):
        check_median(case, seeds=5, grad=True)


def test_parameters_must_get_their_gradients(x):
    reference = nn.Linear(33, 3).to(x.device)
    weight, bias, twin = reference.weight, reference.bias, copy.deepcopy(reference)
    check(lambda x: F.linear(x, weight, bias), reference, x, grad=True)
    check(lambda x: twin(x), reference, x, grad=True)
    for candidate in (
        copy.deepcopy(reference).requires_grad_(False),
        lambda x: F.linear(x, weight.detach(), bias.detach()),
        lambda x: F.linear(x, weight.detach(), bias),
    ):
        with pytest.raises(AssertionError, match="grad of weight: "):
            check(candidate, reference, x, grad=True)


@pytest.mark.parametrize(
    "wrap",
    [
        np.float32,
        lambda n: np.full((2, 3), n)[::-1],
        lambda n: complex(0, n),
        lambda n: types.SimpleNamespace(value=torch.tensor(n)),
        lambda n: types.MappingProxyType({"value": n}),
        str,
    ],
)
def test_results_of_any_type_are_compared(x, wrap):
    check(lambda x: (x, wrap(1)), lambda x: (x, wrap(1)), x)
    with pytest.raises(AssertionError, match=r"output\[1\]"):
        check(lambda x: (x, wrap(2)), lambda x: (x, wrap(1)), x)
    with pytest.raises(AssertionError, match=r"output\[1\]"):
        check_tensors((x, wrap(2)), (x.double(), wrap(1)))
