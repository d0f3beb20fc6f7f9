"""Arguments that are rare, deprecated or wrong are taken as eager torch takes them."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, assert_alike, channels_last, randn

import models
from bridge.ops.growing_cat import GrowingCat

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def outcome(function, x):
    torch.manual_seed(0)
    leaf = x.clone().requires_grad_()
    results = function(leaf)
    trained = [y for y in results if y.requires_grad]
    torch.autograd.backward(trained, [randn(*y.shape).to(y.dtype) for y in trained])
    return results, leaf.grad


def older_reductions(x):
    classes = x[0].argmax(1)
    return (
        F.mse_loss(x, x.flip(0), reduction="elementwise_mean"),
        F.cross_entropy(x[1].mT, classes, reduction="elementwise_mean"),
        F.l1_loss(x, x.flip(0), size_average=0),
        F.l1_loss(x, x.flip(1), reduce=0),
    )


def weight_norms(x):
    return (
        torch._weight_norm(x, x[:1, :1, :, :1] + 3, -2),
        torch._weight_norm(x, x[:, :1, :1, :1] + 3, 0),
    )


def constants(x):
    sums = x.detach().contiguous().cumsum(3)
    return (
        x * 2,
        torch.scalar_tensor(3),
        1 / F.pad(sums, (1, 0), value=-0.0),
        torch.addcmul(x.detach().half(), x.new_tensor(0.5), x.argmax(1, keepdim=True)),
    )


def views_of_integers(x):
    y = F.conv2d(x.contiguous(), x.new_ones(3, 3, 1, 1))
    signs = (y > 0).to(torch.int64)
    scores = x.reshape(3, 32)
    return (
        F.nll_loss(scores, (scores * 2).view(3, 1, 32).argmax(2).view(-1)),
        y.argmax(2, keepdim=True).view(-1) * 1.0,
        (signs[0] * 0.5).cumsum(0),
        signs,
    )


FORMS = {
    "older reductions": older_reductions,
    "weight norms": weight_norms,
    "constants": constants,
    "views of integers": views_of_integers,
    "a view as its own dtype": lambda x: [(x * 2).view(torch.float32) * x],
    "idle alpha dropout": lambda x: [F.alpha_dropout((x.contiguous() * 2)[:, :, ::2]).contiguous()],
}


@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
def test_forms(function):
    x = channels_last(randn(2, 3, 4, 4))
    ours, eager = outcome(models.fuse(function, strict=True), x), outcome(function, x)
    assert_alike(ours[0], eager[0])
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)


def test_a_flat_length_of_a_weight_norm_is_not_broadcast():
    v, g = randn(4, 4), randn(4)
    torch.testing.assert_close(
        models.fuse(lambda v, g: torch._weight_norm(v, g))(v, g), torch._weight_norm(v, g)
    )


def test_autocast_widens_what_it_widens_in_eager():
    def function(x, scale):
        return torch.div(2, x), 2 / x, torch.atan2(x, scale), torch.addcmul(x, x, scale)

    inputs = randn(3, 4).bfloat16(), randn(1)[0]
    with torch.autocast(PLACE, torch.bfloat16):
        ours, eager = models.fuse(function, strict=True)(*inputs), function(*inputs)
    assert [y.dtype for y in ours] == [y.dtype for y in eager]


REFUSED = {
    "layer norm": lambda x: F.layer_norm(x, (3,), x[0].double()),
    "group norm": lambda x: F.group_norm(x, 1, x[0].double()),
    "batch norm": lambda x: F.batch_norm(x, None, None, x[0].double(), training=True),
    "fill": lambda x: x + torch.full_like(x, -1e9, dtype=torch.half),
    "pad": lambda x: F.pad(x.half(), (1, 1), value=-1e9),
    "a Boolean subtrahend": lambda x: x - True,
    "a fraction of integers": lambda x: torch.ones_like(x, dtype=torch.int64).add(2, alpha=0.5),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_what_torch_refuses_is_refused(function):
    x = randn(2, 3)
    with pytest.raises(RuntimeError) as eager:
        function(x)
    with pytest.raises(RuntimeError) as ours:
        models.fuse(function)(x)
    assert str(ours.value) == str(eager.value)


def test_a_long_run_of_cats_keeps_its_dtype_under_autocast(monkeypatch):
    def function(x, weight):
        pieces = [x] * 8
        for _ in range(3):
            joined = torch.cat(pieces, 1)
            pieces.append(F.conv2d(joined, weight[:, : len(pieces)]))
        return pieces[-1]

    def watched(cat, pieces):
        dtypes.append(pieces[cat.earlier or 0].dtype)
        return fill(cat, pieces)

    dtypes, fill = [], GrowingCat.fill
    monkeypatch.setattr(GrowingCat, "fill", watched)
    inputs = randn(1, 1, 2, 2), randn(1, 10, 1, 1)
    with torch.autocast(PLACE, torch.bfloat16):
        assert_alike(models.fuse(function, graphs=False)(*inputs), function(*inputs))
    assert dtypes == [torch.float32] * 3
