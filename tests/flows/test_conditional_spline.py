import runpy

import torch
from support import ROOT


def test_the_examples_loss_falls_and_follows_zukos(device):
    train = runpy.run_path(str(ROOT / "examples" / "conditional_spline.py"))["train"]
    ours, zukos = train(30, 128, device).unbind(1)
    assert ours[-5:].mean() < ours[0] - 1
    # Training amplifies rounding: a point that crosses a knot or a ReLU changes the gradient.
    torch.testing.assert_close(ours[:5], zukos[:5], rtol=0, atol=1e-3)
    torch.testing.assert_close(ours, zukos, rtol=0.02, atol=0)
