"""Every planner stays within every card's limits, and every kernel compiles for every card."""

import functools
import re

import pytest

from cupy_kernels.runtime.device import CARDS
from cupy_kernels.runtime.geometry import check_block, check_grid
from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.nvrtc import compile_cubin
from cupy_kernels.runtime.signature import kernel_names
from cupy_kernels.runtime.source import PACKAGE
from tests.cards.plans import PLANNERS

# As GPUs, which unlike the emulator get clusters.
GPUS = {name: card._replace(index=0) for name, card in CARDS.items()}
BY_ARCH = {card.arch: card for card in GPUS.values()}
BY_ARCH |= {arch: GPUS["RTX4090"]._replace(arch=arch) for arch in (86, 120)}


@functools.cache
def plans(planner, card):
    return list(planner(card))


def by_kernel(card):
    """The plans of each written kernel, and of each skeleton of the generated ones."""
    found = {}
    for plan in (plan for planner in PLANNERS for plan in plans(planner, card)):
        stem = re.match(r"chain_[a-z]+|\w+", plan.kernel.name)[0]
        found.setdefault(stem + " in clusters" * is_clustered(plan), []).append(plan)
    return found


def is_clustered(plan):
    return "__cluster_dims__" in (plan.kernel.source.text or "")


def assert_fits(plan, card):
    log = compile_cubin(plan.kernel.program, card.arch).log
    assert "warning" not in log  # As for launch bounds that the card cannot meet.
    static = re.search(r"(\d+) bytes smem", log)
    assert plan.shared_mem + (int(static[1]) if static else 0) <= card.shared_per_block


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("card", GPUS.values(), ids=GPUS)
def test_plans_stay_within_the_card(card, planner):
    assert plans(planner, card)
    for plan in plans(planner, card):
        assert 0 not in (*check_grid(plan.grid), *check_block(plan.block)), plan.kernel.defines
        assert plan.shared_mem <= card.shared_per_block, plan.kernel.defines
        assert card.arch >= 80 or not plan.kernel.name.startswith("planar_gram")
        assert card.arch >= 90 or not is_clustered(plan)


def test_the_sweep_reaches_every_kernel():
    shipped = {name for path in PACKAGE.rglob("*.cu") for name in kernel_names(path.read_text())}
    skeletons = {f"chain_{kind}" for kind in ("map", "resident", "sweep", "partial")}
    assert set(by_kernel(GPUS["H100"])) == shipped | skeletons | {"chain_resident in clusters"}


@pytest.mark.parametrize("name", ["T4", "RTX4090"])
def test_the_fullest_plans_leave_room_for_static_shared_memory(name):
    for planned in by_kernel(GPUS[name]).values():
        fullest = max(planned, key=lambda plan: plan.shared_mem)
        if fullest.shared_mem > GPUS[name].shared_per_block // 2:
            assert_fits(fullest, GPUS[name])


@pytest.mark.parametrize("arch", sorted(BY_ARCH))
def test_every_kernel_compiles(arch):
    if arch not in load_cupy().cuda.nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC is older than sm_{arch}")
    for first, *_ in by_kernel(BY_ARCH[arch]).values():
        assert_fits(first, BY_ARCH[arch])
