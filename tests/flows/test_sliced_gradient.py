import pytest
import torch

from bridge.ops import sliced_gradient
from bridge.ops import spline as spline_op
from models.flows import spline
from models.functional import packed_rq_spline, rq_spline

CUTS = {
    "split": lambda packed: packed.split([8, 8, 7], -1),
    "even split": lambda packed: packed.split(8, dim=2),
    "slices": lambda packed: (packed[..., :8], packed[..., 8:16], packed[..., 16:]),
}


@pytest.fixture
def buffers(monkeypatch):
    """Join gradients at any size, and list the buffers that the kernel wrote them to."""
    seen = []

    def split_gradient(buffer, sizes):
        seen.append(buffer)
        return sliced_gradient.split_gradient(buffer, sizes)

    monkeypatch.setattr(spline, "FEWEST_JOINED_WIDTHS", 0)
    monkeypatch.setattr(spline_op, "split_gradient", split_gradient)
    return seen


@pytest.fixture
def problem(device):
    """Values, packed parameters, and the gradient of the summed log-det."""
    x, packed = torch.randn(9, 5, device=device), torch.randn(9, 5, 23, device=device)
    (grad,) = torch.autograd.grad(packed_rq_spline(x, packed.requires_grad_())[1].sum(), packed)
    return x, packed, grad


@pytest.mark.parametrize("cut", CUTS)
def test_the_kernels_buffer_becomes_the_gradient(problem, buffers, cut):
    x, packed, expected = problem
    rq_spline(x, *CUTS[cut](packed))[1].sum().backward()
    assert type(packed.grad) is torch.Tensor
    assert torch.equal(packed.grad, expected)
    (found,) = torch.autograd.grad(rq_spline(x, *CUTS[cut](packed))[1].sum(), packed)
    assert found.data_ptr() == buffers[-1].data_ptr()


@pytest.mark.parametrize("cut", CUTS)
def test_the_slices_own_gradients_can_be_seen(problem, buffers, cut):
    x, packed, expected = problem
    groups = CUTS[cut](packed)
    found = torch.autograd.grad(rq_spline(x, *groups)[1].sum(), (*groups, packed))
    assert buffers
    for grad, part in zip(found, (*CUTS[cut](expected), expected), strict=True):
        assert torch.equal(grad, part)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("hook", [torch.Tensor.mul, torch.Tensor.mul_])
def test_hooks_and_other_uses_count(problem, buffers, cut, hook):
    x, packed, expected = problem
    widths, heights, derivatives = CUTS[cut](packed)
    heights.register_hook(lambda grad: hook(grad, 2))
    loss = rq_spline(x, widths, heights, derivatives)[1].sum() + widths.sum() + packed.sum()
    expected[..., 8:16] *= 2
    expected[..., :8] += 1
    torch.testing.assert_close(torch.autograd.grad(loss, packed)[0], expected + 1)


def test_slices_of_two_views_of_the_same_memory(problem, buffers):
    x, packed, expected = problem
    twin = packed.detach().requires_grad_()
    rq_spline(x, packed[..., :8], twin[..., 8:16], packed[..., 16:])[1].sum().backward()
    assert torch.equal(packed.grad + twin.grad, expected)
    assert not packed.grad[..., 8:16].any()
    assert type(packed.grad) is type(twin.grad) is torch.Tensor
