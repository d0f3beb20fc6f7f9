"""Fused modules and flows under DistributedDataParallel and FSDP2, in real processes.

Without a GPU, two processes talk through gloo on loopback and run the emulator; with one, a
single process uses NCCL. This file is also the script that each process runs.
"""

import contextlib
import copy
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from fuse_support import PLACE, randn
from support import ROOT
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bridge
import models
from examples.fused_ddp import make_network

PROCESSES = 1 if PLACE == "cuda" else 2


def torchrun(script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={PROCESSES}"]
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", script, *arguments],
        env={
            **os.environ,
            **loopback,
            "PYTHONPATH": os.pathsep.join(paths),
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
def test_several_processes_train_as_one_does_on_the_whole_batch():
    assert torchrun(__file__).count("agrees") == 5 * PROCESSES


@pytest.mark.long
def test_the_example_learns():
    printed = torchrun(str(ROOT / "examples" / "fused_ddp.py"), "--steps=30")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.6 * losses[0]


def test_sync_batch_norm_fuses_with_its_running_statistics():
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.SyncBatchNorm(4), nn.ReLU()).to(PLACE).eval()
    assert "bias > batch_norm > relu" in models.explain(module, randn(2, 3, 4, 4))


def test_a_process_group_that_starts_later_is_noticed():
    fused, x = models.fuse(lambda x: x * (3 if dist.is_initialized() else 2)), randn(4)
    assert fused(x).equal(2 * x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert fused(x).equal(3 * x)
    finally:
        dist.destroy_process_group()


def _train(side, batches):
    """The weights after one step on each batch."""
    optimizer = torch.optim.SGD(side.parameters(), lr=0.1)
    for x in batches:
        results = side(x)
        sum(y.sin().mean() for y in (results if type(results) is tuple else [results])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in side.parameters()]


def _compare(name, module, wrap, shape):
    batches = randn(3, 8, *shape)
    alone, exact = copy.deepcopy(module), copy.deepcopy(module).double()
    share = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    emulating = contextlib.nullcontext() if PLACE == "cuda" else bridge.emulate()
    with emulating, bridge.trace() as launches:
        ours = _train(wrap(module), share)
    bridge.check_tensors(ours, _train(exact, batches.double()), _train(alone, batches))
    assert launches
    print(name, "agrees", flush=True)


def _process():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if PLACE == "cuda" else "gloo")
    mesh = init_device_mesh(PLACE, (dist.get_world_size(),))

    def shard(module):
        return fully_shard(module, mesh=mesh)

    def shard_layers(module):
        shard(module[0]), shard(module[-1])
        return shard(models.fuse(module))

    for name, parallel in (("DDP", DistributedDataParallel), ("FSDP2", shard)):
        network, flow = make_network().to(PLACE), models.PlanarFlow(4, 2).to(PLACE)
        _compare(name, network, lambda m, parallel=parallel: parallel(models.fuse(m)), (1, 8, 8))
        _compare(f"{name}, flow", flow, parallel, (4,))
    _compare("FSDP2 by layer", make_network().to(PLACE), shard_layers, (1, 8, 8))
    dist.destroy_process_group()


if __name__ == "__main__":
    _process()
