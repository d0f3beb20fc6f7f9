"""Train a fused conv net on several GPUs, with one process for each.

    torchrun --nproc-per-node 2 examples/fused_ddp.py

With no GPU, the processes talk through gloo and run the kernels in the emulator.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import bridge
import models


def make_network() -> nn.Module:
    """A small classifier of 8 x 8 images. Group norm does not depend on how a batch is split."""
    block = nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool2d(2)
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(72, 2))


def draw_batch(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Noise, labelled by which half of the image is brighter."""
    images = torch.randn(size, 1, 8, 8, generator=generator)
    top, bottom = (half.sum((1, 2, 3)) for half in images.chunk(2, dim=2))
    return images, (top > bottom).long()


def train(device: torch.device, steps: int) -> None:
    """Each process draws its own batches; DistributedDataParallel averages the gradients."""
    network = DistributedDataParallel(models.fuse(make_network().to(device)))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(steps):
        images, labels = draw_batch(32, generator)
        loss = F.cross_entropy(network(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % 10 == 0 or step == steps - 1):
            print(f"step {step}: loss {loss.item():.3f}")


def main() -> None:
    """Join the process group that torchrun describes, and train."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    with contextlib.nullcontext() if has_gpu else bridge.emulate():
        train(torch.device("cuda" if has_gpu else "cpu"), steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
