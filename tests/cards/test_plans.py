"""Every planner stays within every card's limits, and its kernels compile for each generation."""

import functools
import re

import pytest

from cupy_kernels.runtime.device import CARDS
from cupy_kernels.runtime.geometry import check_block, check_grid
from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.nvrtc import compile_cubin
from cupy_kernels.runtime.signature import kernel_names
from cupy_kernels.runtime.source import PACKAGE
from tests.cards.plans import PLANNERS, pose_plans
from tests.fuse_support import FUZZ

# As GPUs, which unlike the emulator get clusters.
GPUS = {name: card._replace(index=0) for name, card in CARDS.items()}
BY_ARCH = {card.arch: card for card in GPUS.values()}
BY_ARCH |= {arch: GPUS["RTX4090"]._replace(arch=arch) for arch in (86, 120)}
GENERATIONS = (75,), (80, 86, 89, 90), (100, 120)


@pytest.fixture(scope="module", params=PLANNERS)
def planner(request):
    """With this scope its tests run in a row, so that they find its plans in one process."""
    return request.param


@functools.cache
def plans(planner, card):
    return list(planner(card))


def by_kernel(card, *planners):
    """The plans of each written kernel, and of each skeleton of the generated ones."""
    found = {}
    for plan in (plan for planner in planners for plan in plans(planner, card)):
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
    assert set(by_kernel(GPUS["H100"], *PLANNERS)) == shipped | skeletons | {
        "chain_resident in clusters"
    }


@pytest.mark.parametrize("name", ["T4", "RTX4090"])
def test_the_fullest_plans_leave_room_for_static_shared_memory(planner, name):
    for planned in by_kernel(GPUS[name], planner).values():
        fullest = max(planned, key=lambda plan: plan.shared_mem)
        if fullest.shared_mem > GPUS[name].shared_per_block // 2:
            assert_fits(fullest, GPUS[name])


def code_of(plan, arch):
    """The source, and which of its branches on the architecture are taken."""
    program = plan.kernel.program
    thresholds = re.findall(r"__CUDA_ARCH__\D*(\d+)", program.text)
    return program, *(10 * arch >= int(threshold) for threshold in thresholds)


def compilations(planner):
    """Each form of each kernel for the oldest architecture that gets it, and each kernel for every
    generation, whose members take turns. `make fuzz` has all architectures instead."""
    kernels = {}
    for arch in sorted(BY_ARCH):
        for stem, (first, *_) in by_kernel(BY_ARCH[arch], planner).items():
            kernels.setdefault(stem, {})[arch] = first
    for turn, plan_for in enumerate(kernels.values()):
        oldest = {code_of(plan, arch): arch for arch, plan in reversed(plan_for.items())}
        chosen = set(plan_for if FUZZ else oldest.values())
        for generation in GENERATIONS:
            members = [arch for arch in generation if arch in plan_for]
            if members and chosen.isdisjoint(members):
                chosen.add(members[turn % len(members)])
        yield from ((plan_for[arch], arch) for arch in sorted(chosen))


def test_every_kernel_compiles(planner):
    for plan, arch in compilations(planner):
        if arch in load_cupy().cuda.nvrtc.getSupportedArchs():
            assert_fits(plan, BY_ARCH[arch])


def test_every_architecture_has_its_turn():
    assert {arch for _, arch in compilations(pose_plans)} == {75, 80, 86, 89, 90, 100, 120}
    if unknown := set(BY_ARCH) - set(load_cupy().cuda.nvrtc.getSupportedArchs()):
        pytest.skip(f"this NVRTC is older than sm_{min(unknown)}")
