"""bridge.check passes what is right and names what is wrong."""

import copy
import dataclasses
import itertools
import math

import pytest
import torch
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_unwritten_elements_are_found(x, dtype):
    def skips_last_row(x):
        out = torch.empty_like(x)
        out[:-1] = x[:-1]
        return out

    with pytest.raises(AssertionError, match=r"33 of 231 elements were never written.*\[6, 0\]"):
        check(skips_last_row, torch.clone, x.to(dtype))


def test_a_stale_answer_fails_and_a_reused_buffer_passes(x):
    out = softmax(x)
    with pytest.raises(AssertionError, match="held an old answer"):
        check(lambda x: out, softmax, x)
    assert torch.equal(out, softmax(x))
    check(lambda x: out.copy_(softmax(x)), softmax, x)


def test_a_modified_input_fails_and_the_callers_is_safe(x):
    before = x.clone()
    with pytest.raises(AssertionError, match=r"input\[0\]: .* were modified"):
        check(torch.relu_, torch.relu, x)
    assert torch.equal(x, before)


def test_in_place_functions_are_compared_by_their_effect(x):
    def scale(factor):
        return lambda x: (x.mul_(factor), None)[1]

    check(scale(2), scale(2), x)
    with pytest.raises(AssertionError, match="L2 error"):
        check(scale(3), scale(2), x)
    with pytest.raises(AssertionError, match="was not written"):
        check(lambda x: None, scale(2), x)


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


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 2::3], lambda x: x[1].expand(4, 33), lambda x: x[:0]]
)
def test_inputs_keep_their_layout(x, view):
    given = view(x)

    def candidate(x):
        assert (x.stride(), x.data_ptr() % 16) == (given.stride(), given.data_ptr() % 16)
        return x.sin()

    check(candidate, torch.sin, given, grad=True)


def test_wrong_and_missing_gradients_fail(x):
    with pytest.raises(AssertionError, match=r"grad of input\[0\]: L2 error"):
        check(lambda x: x * x.detach(), torch.square, x, grad=True)
    with pytest.raises(AssertionError, match="not connected to autograd"):
        check(lambda x: x.detach().square(), torch.square, x, grad=True)


def test_backward_buffers_are_poisoned(x):
    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 0

        @staticmethod
        def backward(ctx, grad):
            return torch.empty_like(grad)

    with pytest.raises(AssertionError, match=r"grad of input\[0\]: .* never written"):
        check(Forgetful.apply, lambda x: x * 0, x, grad=True)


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
