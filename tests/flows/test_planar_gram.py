"""The forward pass on the tensor cores. test_planar.py reaches it too, in its deep stacks."""

import functools
import math

import pytest
import torch
from support import assert_compiles, unless_held
from test_planar import draw

import bridge
from bridge.launch import device_of, launch
from bridge.ops.planar_formula import planar_formula
from cupy_kernels.flows import planar, planar_gram
from cupy_kernels.runtime.device import EMULATED
from examples.plain_planar import check_planar, plain_planar
from models.functional import planar_flow


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def tensor_core_flow(*inputs, **options):
    with bridge.trace() as launches:
        results = planar_flow(*inputs, **options)
    card = device_of(inputs[0])
    if card.arch < 80 or (card.shared_per_block < 128 * 1024 and inputs[0].shape[-1] > 512):
        pytest.skip(f"the {card.name} runs this stack without the tensor cores")
    assert launches[-1].name.startswith("planar_gram_forward")
    return results


@pytest.mark.parametrize(
    "dim, layers, dtype",
    [
        (24, 300, torch.float32),  # Teams of one warp, with a table that they stream.
        (83, 25, torch.float16),  # Two warps, an odd dim and a padded chunk.
        *(on_gpu(dim, 29, torch.float32) for dim in (25, 40, 100, 784)),
        *(on_gpu(dim, 29, torch.bfloat16) for dim in (40, 256, 1000)),
    ],
)
def test_values(device, dim, layers, dtype):
    rows = 2**28 // (dim * layers) + 5 if device == "cuda" else 3
    bridge.check(tensor_core_flow, plain_planar, *draw([rows], dim, layers, device, dtype))


@unless_held("a T4 does not run the tensor-core kernel")
def test_a_rows_result_does_not_depend_on_its_place(device):
    z, *parameters = draw([33], 83, 25, device, torch.float16)
    copies = 9001 if device == "cuda" else 3
    if device == "cpu":  # One block takes all the tiles, as on a GPU with many more.
        stack = planar.Stack(83, 25, "float16", "float16", False, EMULATED)
        found = run_plan(planar.forward_pass(stack), 1, z.repeat(copies, 1), *parameters)
    else:
        found = tensor_core_flow(z.repeat(copies, 1), *parameters)
    for result in found:
        first, *others = result.chunk(copies)
        assert first.isfinite().all() and (torch.stack(others) == first).all()


def run_plan(plan, grid, z, w, u, b):
    y, log_det = torch.full_like(z, math.nan), torch.full_like(z[:, 0], math.nan)
    table, layers = z.new_empty(plan.table_size, dtype=torch.float32), len(w)
    if plan.prepare:
        launch(*plan.prepare[:3], (w, u, b, table, layers, 1e-8))
    args = (z, w, u, b, table, y, log_det, None, layers, 1e-8)
    launch(plan.kernel, grid, plan.block, args, plan.shared_mem)
    return y, log_det


def test_the_streamed_table_is_written_whole(device):
    plan = planar.forward_pass(planar.Stack(83, 25, "float32", "float32", False, EMULATED))
    table = torch.full([plan.table_size], math.nan, device=device)
    launch(*plan.prepare[:3], (*draw([1], 83, 25, device)[1:], table, 25, 1e-8))
    assert table.isfinite().all()


def test_an_older_card_runs_the_same_stack_without_tensor_cores(device):
    card = EMULATED._replace(arch=75, shared_per_block=64 * 1024)
    plan = planar.forward_pass(planar.Stack(32, 20, "float32", "float32", False, card))
    assert plan.kernel.name.startswith("planar_forward")
    bridge.check(functools.partial(run_plan, plan, 1), plain_planar, *draw([40], 32, 20, device))


def test_a_layout_fits_the_cards_shared_memory():
    assert planar_gram.choose_tile(1024, 32, 4, EMULATED)
    assert not planar_gram.choose_tile(1024, 32, 4, EMULATED._replace(shared_per_block=99 * 1024))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [80, 256, 1024])
def test_standard_normal_layers_over_many_seeds(dim):
    check_planar(dim, 32, 1024, "cuda", grad=True)


@pytest.mark.parametrize("dim, dtype", [(40, torch.float32), on_gpu(256, torch.bfloat16)])
def test_inverse(device, dim, dtype):
    def reference(*inputs):
        return planar_formula(*inputs, 1e-8, True)

    inverse = functools.partial(tensor_core_flow, inverse=True)
    bridge.check(inverse, reference, *draw([35], dim, 11, device, dtype))


@pytest.mark.parametrize("dim, dtype", [(80, torch.float32), (32, torch.bfloat16)])
def test_nan_and_infinity_stay_in_their_rows(device, dim, dtype):
    z, *parameters = draw([20], dim, 11, device, dtype)
    z[3, 2], z[4, 0], z[5, 1], z[5, 9] = math.nan, math.inf, -math.inf, math.nan
    if dtype == torch.float32:
        z.view(torch.int32)[6, 7] = 0x7F800001  # A NaN whose high part would be an infinity.
    bridge.check(tensor_core_flow, plain_planar, z, *parameters)


def test_the_largest_numbers_stay_finite(device):
    z, w, u, b = draw([2], 80, 9, device)
    z[:, 0], z[:, 1] = torch.finfo().max, -torch.finfo().max
    bridge.check(tensor_core_flow, plain_planar, z, w / 2, u, b)


@pytest.mark.parametrize("s, per_layer", [(-20.0, -20.0), (1e6, math.log(1e6))])
def test_product_of_determinants_may_leave_float32(device, s, per_layer):
    w = torch.eye(80, device=device)[:12]
    log_det = tensor_core_flow(torch.zeros_like(w), w, s * w, w.new_zeros(12), eps=0)[1]
    torch.testing.assert_close(log_det, torch.full_like(log_det, 12 * per_layer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tanh_keeps_its_relative_accuracy_near_zero(device, dtype):
    """With w = (1, 0) and u = (softplus^-1(1), 1), the second column of y is tanh of z's first."""
    a = torch.logspace(-4, 1.2, 600) * torch.tensor([1, -1]).repeat(300)
    z = torch.stack([a, torch.zeros_like(a)], -1).to(device, dtype)
    w, u = torch.tensor([[[1, 0]], [[math.log(math.e - 1), 1]]], device=device).to(dtype)
    h = planar_flow(z, w, u, w.new_zeros(1))[0][:, 1]
    rtol = 2**-22 if dtype == torch.float32 else 2**-11 + 2**-14
    torch.testing.assert_close(h.double(), z[:, 0].double().tanh(), rtol=rtol, atol=0)


def test_nvrtc_compiles_the_tf32_products():
    plan = planar.forward_pass(planar.Stack(40, 32, "float32", "float32", False, EMULATED))
    assert all("tf32" in report.ptx for report in assert_compiles(plan.kernel))
