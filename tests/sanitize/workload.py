"""The processes that ``make sanitize`` starts.

python -m tests.sanitize.workload compile        fill the caches, on all processors
python -m tests.sanitize.workload run 0 3        run the first of three shards
python -m tests.sanitize.workload plant TOOL     run the fault that TOOL must find
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch

import bridge
from bridge.workbench.doctor import _PROBE
from cupy_kernels.runtime import device as cards
from cupy_kernels.runtime.installation import load_cupy
from tests.sanitize import chain_cases, conv_cases, flow_cases
from tests.sanitize.tensors import draw
from tests.sanitize.verdict import FINISHED


def doctors_probe(device):
    y = torch.empty(1000, device=device)
    bridge.kernel(_PROBE, "scale")(4, 256, (draw(1000, device), y, 0.5, 1000))
    y.cpu()


CASES = flow_cases.CASES | chain_cases.CASES | conv_cases.CASES | {"doctor's probe": doctors_probe}


def start():
    """Have the plans see one multiprocessor, so that small batches go round grid-stride loops."""
    torch.set_num_threads(1)
    card = cards.Device
    with mock.patch.object(
        cards, "Device", lambda *facts: card(*facts)._replace(multiprocessors=1)
    ):
        assert cards.get_device(0).multiprocessors == 1


def run_case(name):
    """Run one case on the GPU, and return the launches."""
    torch.manual_seed(0)
    with bridge.trace() as launches:
        CASES[name]("cuda")
    torch.cuda.synchronize()
    assert launches, f"{name} launched nothing"
    return launches


def _programs_of(name):
    return {hash(launched.kernel.program) for launched in run_case(name)}


def compile_all():
    load_cupy()  # Before the fork, so that it is imported once. It does not start CUDA.
    workers = min(len(os.sched_getaffinity(0)), 16)
    with multiprocessing.get_context("fork").Pool(workers, start) as pool:
        programs = set().union(*pool.imap_unordered(_programs_of, CASES))
    print(f"{len(CASES)} cases launch {len(programs)} different kernels")


def run_shard(shard, shards):
    start()
    for name in list(CASES)[shard::shards]:
        began = time.monotonic()
        print(name, flush=True)  # A report follows the name of its case.
        print(f"  {len(run_case(name))} launches, {time.monotonic() - began:.1f} s", flush=True)
    print(FINISHED)


def plant(tool):
    torch.zeros(64).cuda()  # A caching allocator would hand this memory out again.
    kernel = bridge.kernel(Path(__file__).with_name("planted.cu"), f"planted_{tool}")
    kernel(1, 64, (x := torch.empty(64, device="cuda"),))
    x.cpu()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["compile"]:
            compile_all()
        case ["run", shard, shards]:
            run_shard(int(shard), int(shards))
        case ["plant", tool]:
            plant(tool)
        case _:
            sys.exit(__doc__)
