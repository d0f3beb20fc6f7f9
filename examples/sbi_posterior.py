"""Train a posterior with sbi, whose flow `fuse_flow` runs as one kernel.

    python examples/sbi_posterior.py

The simulator gives noisy points on a parabola, and the posterior is over its three coefficients.
That posterior is known exactly, so the result is printed beside it. It needs sbi.
"""

import argparse
from typing import Any

import torch
from sbi.inference import NPE
from sbi.neural_nets import posterior_nn
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

import models

COEFFICIENTS, POINTS, NOISE = 3, 10, 0.5


def powers(device: torch.device) -> Tensor:
    """1, t and t² at each point t."""
    return torch.vander(torch.linspace(-1, 1, POINTS, device=device), COEFFICIENTS, increasing=True)


def simulate(theta: Tensor) -> Tensor:
    """Return the noisy points for each row of coefficients."""
    curves = theta @ powers(theta.device).T
    return curves + NOISE * torch.randn_like(curves)


def exact_posterior(observed: Tensor) -> MultivariateNormal:
    """That of a linear regression with a standard normal prior."""
    design = powers(observed.device)
    precision = torch.eye(COEFFICIENTS, device=observed.device) + design.T @ design / NOISE**2
    mean = torch.linalg.solve(precision, design.T @ observed / NOISE**2)
    return MultivariateNormal(mean, precision_matrix=precision)


def train(simulations: int, device: str, sizes: dict[str, Any], **training: Any) -> Any:
    """Return sbi's posterior. ``sizes`` go to its ``posterior_nn``, and the rest to ``train``."""
    identity = torch.eye(COEFFICIENTS, device=device)
    prior = MultivariateNormal(torch.zeros(COEFFICIENTS, device=device), identity)
    build = posterior_nn(**sizes)

    def build_fused(theta: Tensor, x: Tensor) -> nn.Module:
        return models.fuse_flow(build(theta, x))  # The only line that plain sbi lacks.

    inference = NPE(prior, build_fused, device)
    theta = prior.sample([simulations])
    inference.append_simulations(theta, simulate(theta)).train(**training)
    return inference.build_posterior()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulations", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--model", choices=["maf", "nsf", "zuko_maf", "zuko_nsf"], default="maf")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    sizes = {"model": arguments.model}
    posterior = train(arguments.simulations, device, sizes, max_num_epochs=arguments.epochs)
    print(f"\n{models.explain(posterior.posterior_estimator)}")

    observed = simulate(torch.tensor([0.5, -1.0, 1.0], device=device))
    samples, exact = posterior.sample([10_000], x=observed), exact_posterior(observed)
    print("\n      mean     exact deviation     exact")
    for row in zip(samples.mean(0), exact.mean, samples.std(0), exact.stddev, strict=True):
        print("".join(f"{value:10.3f}" for value in row))


if __name__ == "__main__":
    main()
