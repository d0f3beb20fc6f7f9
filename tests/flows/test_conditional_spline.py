import runpy

import torch
from support import ROOT

train = runpy.run_path(str(ROOT / "examples" / "conditional_spline.py"))["train"]


def test_the_examples_loss_falls_and_follows_zukos():
    # The emulator would take minutes.
    ours, zukos = train(30, 128, "cuda" if torch.cuda.is_available() else "cpu").unbind(1)
    assert ours[-5:].mean() < ours[0] - 1
    # Training amplifies rounding: a point that crosses a knot or a ReLU changes the gradient.
    torch.testing.assert_close(ours[:5], zukos[:5], rtol=0, atol=1e-3)
    torch.testing.assert_close(ours, zukos, rtol=0.02, atol=0)


def test_its_first_steps_in_the_kernel_follow_zukos(device):
    ours, zukos = train(3, 8, device).unbind(1)
    torch.testing.assert_close(ours, zukos, rtol=0, atol=1e-3)
