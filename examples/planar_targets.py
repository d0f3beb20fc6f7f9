"""Fits planar flows to the four targets of Rezende and Mohamed (2015), and draws the densities.

    python examples/planar_targets.py --output planar_targets.png

Each flow minimises KL(q || p) from its own samples. Its density is then drawn on a grid, which
takes the inverse. U2 to U4 are unbounded bands, so a wall at |z1| = 4 makes them normalisable.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

from models import PlanarFlow

Energy = Callable[[Tensor], Tensor]

DEPTHS = (2, 8, 32)
BATCH = 512
LEARNING_RATE = 1e-2
EXTENT = 4.0


def bump(x: Tensor, width: float) -> Tensor:
    """Return the logarithm of a Gaussian bump of height 1."""
    return -0.5 * (x / width).square()


def wave(z: Tensor) -> Tensor:
    """Return the height of ``z`` above the sine wave that U2 to U4 follow."""
    return z[..., 1] - torch.sin(math.pi / 2 * z[..., 0])


def wall(z: Tensor) -> Tensor:
    """Return an energy that is 0 inside the picture, and rises to its left and right."""
    return -bump((z[..., 0].abs() - EXTENT).relu(), 0.4)


def u1(z: Tensor) -> Tensor:
    """A ring with two modes."""
    modes = torch.logaddexp(bump(z[..., 0] - 2, 0.6), bump(z[..., 0] + 2, 0.6))
    return -bump(z.norm(dim=-1) - 2, 0.4) - modes


def u2(z: Tensor) -> Tensor:
    """A wave."""
    return wall(z) - bump(wave(z), 0.4)


def u3(z: Tensor) -> Tensor:
    """A wave with a loop."""
    height, loop = wave(z), 3 * bump(z[..., 0] - 1, 0.6).exp()
    return wall(z) - torch.logaddexp(bump(height, 0.35), bump(height + loop, 0.35))


def u4(z: Tensor) -> Tensor:
    """A wave that forks."""
    height, fork = wave(z), 3 * torch.sigmoid((z[..., 0] - 1) / 0.3)
    return wall(z) - torch.logaddexp(bump(height, 0.4), bump(height + fork, 0.35))


ENERGIES = {"U1": u1, "U2": u2, "U3": u3, "U4": u4}


class Posterior(nn.Module):
    """A learned diagonal Gaussian, followed by a planar stack."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(2))
        self.log_scale = nn.Parameter(torch.zeros(2))
        self.flow = PlanarFlow(2, layers)
        with torch.no_grad():
            # The u for which û = 0, so that a deep stack starts as the identity.
            w = self.flow.w
            self.flow.u.copy_(math.log(math.e - 1) * w / w.square().sum(1, keepdim=True))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return samples and their log-density."""
        noise = torch.randn(count, 2, device=self.mean.device)
        y, log_det = self.flow(self.mean + noise * self.log_scale.exp())
        return y, self._base_log_prob(noise) - log_det

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log-density of any points."""
        z, log_det = self.flow.inverse(y)
        return self._base_log_prob((z - self.mean) / self.log_scale.exp()) + log_det

    def _base_log_prob(self, noise: Tensor) -> Tensor:
        return (bump(noise, 1.0) - self.log_scale).sum(-1) - math.log(2 * math.pi)


def replayable(step: Callable[[], None]) -> Callable[[], None]:
    """Capture ``step`` in a CUDA graph. Otherwise torch's small ops would set the pace."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Compiles the kernels and creates the optimiser's state.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def fit(energy: Energy, layers: int, steps: int, device: str, progress: tqdm) -> Posterior:
    """Train with a cosine decay of the rate. The energy fades in over the first third."""
    posterior = Posterior(layers).to(device)
    on_gpu = device == "cuda"
    rate, done = torch.tensor(LEARNING_RATE, device=device), torch.zeros((), device=device)
    optimizer = torch.optim.Adam(posterior.parameters(), rate, fused=on_gpu, capturable=on_gpu)

    def step() -> None:
        y, log_q = posterior.sample(BATCH)
        weight = (0.01 + 3 * done).clamp(max=1)
        optimizer.zero_grad()
        (log_q + weight * energy(y)).mean().backward()
        optimizer.step()
        done.add_(1 / steps)
        rate.copy_(LEARNING_RATE * torch.cos(math.pi / 2 * done).square())

    run = replayable(step) if on_gpu else step
    for _ in range(steps):
        run()
        progress.update()
    return posterior


def grid(extent: float, points: int, device: str) -> Tensor:
    """Return a square of points, of shape ``(points, points, 2)``."""
    axis = torch.linspace(-extent, extent, points, device=device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)


def log_normaliser(energy: Energy, device: str) -> float:
    """Integrate ``exp(-energy)`` over the plane, and return the logarithm."""
    extent, points = 2 * EXTENT, 801
    log_sum = (-energy(grid(extent, points, device))).logsumexp((0, 1))
    return log_sum.item() + 2 * math.log(2 * extent / (points - 1))


@torch.no_grad()
def divergence(posterior: Posterior, energy: Energy, device: str) -> float:
    """Estimate KL(q || p) from fresh samples."""
    y, log_q = posterior.sample(200_000)
    return (log_q + energy(y)).mean().item() + log_normaliser(energy, device)


def main() -> None:
    """Fit every flow, print its KL, and save the picture."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000, help="training steps for each flow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("planar_targets.png"))
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    points = grid(EXTENT, 300, device)
    figure = Figure(figsize=(8, 8.6), layout="constrained")
    panels = figure.subplots(
        len(ENERGIES), 1 + len(DEPTHS), subplot_kw={"xticks": [], "yticks": []}
    )
    with tqdm(total=len(ENERGIES) * len(DEPTHS) * options.steps, unit="step") as progress:
        for row, (name, energy) in zip(panels, ENERGIES.items(), strict=True):
            densities = {f"Target {name}": -energy(points) - log_normaliser(energy, device)}
            for layers in DEPTHS:
                torch.manual_seed(options.seed)
                posterior = fit(energy, layers, options.steps, device, progress)
                title = f"{layers} layers, KL {divergence(posterior, energy, device):.3f}"
                progress.write(f"{name}, {title}")
                densities[title] = posterior.log_prob(points).detach()
            peak = 1.2 * densities[f"Target {name}"].max().exp().item()
            for panel, (title, log_density) in zip(row, densities.items(), strict=True):
                panel.imshow(
                    log_density.exp().cpu().numpy(), origin="lower", cmap="magma", vmin=0, vmax=peak
                )
                panel.set_title(title, fontsize=10)
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
