"""bridge.check finds what a function does wrong to memory, whatever its values."""

import pytest
import torch
from torch import nn

import bridge
from bridge import check


@pytest.fixture
def x(device):
    return torch.randn(7, 33, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_unwritten_elements_are_found(x, dtype):
    def skips_last_row(x):
        out = torch.empty_like(x)
        out[:-1] = x[:-1]
        return out

    with pytest.raises(AssertionError, match=r"33 of 231 elements were never written.*\[6, 0\]"):
        check(skips_last_row, torch.clone, x.to(dtype))


def test_a_stale_answer_fails_and_a_reused_buffer_passes(x):
    out = x.tanh()
    with pytest.raises(AssertionError, match="held an old answer"):
        check(lambda x: out, torch.tanh, x)
    assert torch.equal(out, x.tanh())
    check(lambda x: out.copy_(x.tanh()), torch.tanh, x)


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


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 2::3], lambda x: x[1].expand(4, 33), lambda x: x[:0]]
)
def test_inputs_keep_their_layout(x, view):
    given = view(x)

    def candidate(x):
        assert (x.stride(), x.data_ptr() % 16) == (given.stride(), given.data_ptr() % 16)
        return x.sin()

    check(candidate, torch.sin, given, grad=True)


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


def test_an_update_beside_a_result_must_be_made(x):
    with pytest.raises(AssertionError, match=r"input\[0\]: was not written"):
        check(torch.relu, torch.relu_, x)
    forgetful = nn.BatchNorm1d(33, track_running_stats=False).to(x.device)
    with pytest.raises(AssertionError, match="running_mean: is missing"):
        check(forgetful, nn.BatchNorm1d(33).to(x.device), x)


@pytest.mark.parametrize("shift", [0, 1])
def test_inputs_that_overlap_still_do(x, shift):
    def reference(source, target):
        target.copy_(source.flip(0))

    def row_by_row(source, target):
        for row in range(len(source)):
            target[row] = source[-1 - row]

    check(row_by_row, reference, x[:3], x[3:6])
    check(reference, reference, x[:6], x[shift : shift + 6])
    with pytest.raises(AssertionError, match="L2 error"):
        check(row_by_row, reference, x[:6], x[shift : shift + 6])


@pytest.mark.parametrize(
    ("step", "place"), [(-1, "before its start"), (2, "between its elements"), (35, "past its end")]
)
def test_a_write_beside_an_input_fails(x, step, place):
    def candidate(x):
        x.as_strided((), (), x.storage_offset() + step).zero_()
        return x.clone()

    with pytest.raises(AssertionError, match=f"1 places {place} were overwritten"):
        check(candidate, torch.clone, torch.zeros_like(x)[:2, 1:3])


@pytest.mark.parametrize("kept", [0, 34])
@pytest.mark.parametrize("parameter", ["float* y", "ck::View<float, 1> y"])
def test_a_launch_refuses_a_view_of_freed_storage(device, parameter, kept):
    source = f'#include "view.cuh"\n__global__ void fill({parameter}) {{ y[threadIdx.x] = 1; }}'
    y = torch.zeros(64, device=device)[32:36]
    y.untyped_storage().resize_(4 * kept)
    with pytest.raises(ValueError, match="freed or shrunk"):
        bridge.kernel(source, "fill")(1, 4, (y,))


VIEWS = """
#include "view.cuh"
__global__ void twice(ck::View<const float, 1> x, ck::View<float, 1> y) {
  y[threadIdx.x] = 2 * x[threadIdx.x];
  if (STRAY && threadIdx.x == 0) y.data[1] = 0;
}
"""


@pytest.mark.parametrize("in_place", [False, True])
def test_a_search_rejects_a_stray_write(x, in_place, tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.winners.cache_dir", lambda: tmp_path)
    source, target = x[:, 0], x[:, 0] if in_place else torch.empty_like(x)[:, 0]

    def search(strays):
        return bridge.tune(
            bridge.kernel(VIEWS, "twice", {"STRAY": 0}),
            (bridge.strided(source), bridge.strided(target)),
            defines={"STRAY": strays},
            launch=lambda: (1, 7),
            reference=lambda x: 2 * x,
            progress=False,
        )

    search([0])
    with pytest.raises(RuntimeError, match="between its elements were overwritten"):
        search([1])
