"""Train a conditional spline flow by maximum likelihood, beside zuko's from the same weights.

    python examples/conditional_spline.py

The data are points on a noisy arc, and the context gives its angle and radius. It needs zuko.
"""

import argparse
import math
from collections.abc import Callable

import torch
import zuko
from torch import Tensor, nn
from tqdm import trange

import models

LAYERS, BINS, HIDDEN = 4, 8, (64, 64)


def draw(batch: int, device: str) -> tuple[Tensor, Tensor]:
    """Return ``(batch, 2)`` points and their ``(batch, 2)`` contexts."""
    context = 2 * torch.rand(batch, 2, device=device) - 1
    angle = math.pi * context[:, 0] + 0.7 * torch.randn(batch, device=device)
    radius = 2 + context[:, 1] + 0.1 * torch.randn(batch, device=device)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=-1), context


def trainer(flow: nn.Module, log_prob: Callable[..., Tensor], steps: int) -> Callable[..., Tensor]:
    """Return a function that takes one step on a batch, and returns its loss."""
    optimizer = torch.optim.Adam(flow.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def step(x: Tensor, context: Tensor) -> Tensor:
        loss = -log_prob(x, context).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    return step


def train(steps: int, batch: int, device: str) -> Tensor:
    """Return our loss and zuko's at each step, as ``(steps, 2)``."""
    ours = models.SplineFlow(2, context=2, layers=LAYERS, bins=BINS, hidden=HIDDEN).to(device)
    theirs = zuko.flows.NICE(
        2,
        context=2,
        transforms=LAYERS,
        univariate=zuko.transforms.MonotonicRQSTransform,
        shapes=[(BINS,), (BINS,), (BINS - 1,)],
        hidden_features=HIDDEN,
    ).to(device)
    with torch.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other)

    sides = [
        trainer(ours, ours.log_prob, steps),
        trainer(theirs, lambda x, context: theirs(context).log_prob(x), steps),
    ]
    losses = []
    for _ in trange(steps, disable=None):
        x, context = draw(batch, device)
        losses.append(torch.stack([step(x, context) for step in sides]))
    return torch.stack(losses).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=512)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    losses = train(arguments.steps, arguments.batch, "cuda" if torch.cuda.is_available() else "cpu")

    print("up to step      ours      zuko")
    done = 0
    for window in losses.chunk(10):
        done += len(window)
        print(f"{done:10d}" + "".join(f"{loss:10.4f}" for loss in window.mean(0)))


if __name__ == "__main__":
    main()
