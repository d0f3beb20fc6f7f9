"""Each lowering foresees eager's dtype and strides, in any layout and under autocast."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from fuse_support import PLACE, channels_last

from bridge.fuser.lower.layout import same_layout
from bridge.fuser.lower.lazy import lazy_of
from bridge.fuser.lower.table import LOWERINGS
from cupy_kernels.reductions.ir.pointwise import POINTWISE, TESTS

LAYOUTS = [channels_last, lambda x: x.mT.contiguous().mT, lambda x: x.repeat(1, 1, 1, 2)[..., ::2]]
NONE = {"reduction": "none"}


def calls(x, y):
    """torch's name, the arguments and the keywords. x has some layout, and y is contiguous."""
    for row in (POINTWISE | TESTS).values():
        for name in row.torch_names.split()[:1]:
            yield name, (x, y, y)[: row.arity], {}
            yield name, (y, x, x)[: row.arity], {}
    for name in ("logsigmoid", "celu", "hardshrink", "softshrink", "softsign", "normalize"):
        yield name, (x,), {}
    for name in ("glu", "cumsum", "cumprod", "prod", "argmax", "any", "max"):
        yield from ((name, (x, dim), {}) for dim in (1, -1))
    for name in ("mse_loss", "smooth_l1_loss", "kl_div", "binary_cross_entropy_with_logits"):
        yield from ((name, pair, NONE) for pair in ((x, y), (y, x)))
    yield from (("gt", (x, 0.5), {}), ("threshold", (x, 0.5, 0.1), {}), ("norm", (x, 2, 2), {}))
    yield from (("where", (x > 0.5, y, 0.0), {}), ("where", (y > 0.5, x, y), {}))
    yield from (("masked_fill", (x, y > 0.5, 1.0), {}), ("masked_fill", (x, x > 0.5, 1.0), {}))
    yield "prelu", (x, y[0, :, 0, 0]), {}
    yield "cross_entropy", (x, y[:, 0].long()), NONE


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_strides(layout, autocast):
    x, y = torch.rand(2, 3, 4, 5, 6, device=PLACE, dtype=torch.bfloat16)
    x, wrong = layout(x), []
    with torch.autocast(PLACE, torch.bfloat16) if autocast else contextlib.nullcontext():
        for name, args, kwargs in calls(x, y):
            function, lowering = getattr(F, name, None) or getattr(torch, name), LOWERINGS[name]
            lazy = [lazy_of(arg) if torch.is_tensor(arg) else arg for arg in args]
            foreseen = lowering.lower(*[function] * lowering.takes_call, *lazy, **kwargs)
            eager = function(*args, **kwargs)
            pairs = zip(foreseen, eager, strict=True) if name == "max" else [(foreseen, eager)]
            for ours, theirs in pairs:
                is_alike = same_layout(ours.shape, ours.strides, theirs.stride())
                if (ours.shape, ours.dtype, is_alike) != (theirs.shape, theirs.dtype, True):
                    wrong.append((name, ours.dtype, ours.strides, theirs.dtype, theirs.stride()))
    assert not wrong, wrong
