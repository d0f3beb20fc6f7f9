"""The whole-flow kernels against the formula of their description."""

import random
import re

import numpy as np
import pytest
import torch
from described import CIRCULAR_SPLINE, NFLOWS_SPLINE, ZUKO_AFFINE, ZUKO_SPLINE, Described
from support import ROOT, unless_held

import bridge
from bridge.ops.flow_description import ACTIVATIONS, Affine, inverse_of
from bridge.ops.whole_flow import WholeFlow, obstacle
from cupy_kernels.flows.whole import plan
from cupy_kernels.flows.whole.degrees import degrees_of
from cupy_kernels.flows.whole.instructions import Opcode

LIMITS = (ROOT / "docs" / "limits.md").read_text()
gpu = pytest.mark.gpu
both_ways = pytest.mark.parametrize("inverse", [False, True])
SCALES = [
    Affine(),
    Affine("softplus", floor=1e-3, ceiling=0.9),
    Affine("sigmoid", 2.0, 1e-3),
    Affine("sigmoid", 2.0, divides=True),
    Affine("exp_sigmoid", 2.0),
]

FLOWS = {
    "masked": lambda: Described(5, 3).made(ZUKO_AFFINE).permuted().made(ZUKO_AFFINE, (9,), "tanh"),
    "masked spline": lambda: Described(3, 2).made(ZUKO_SPLINE),
    "two passes": lambda: Described(6).made(ZUKO_AFFINE, (20,), "elu", degrees=[2, 1] * 3),
    "no hidden layer": lambda: Described(4, 1).made(ZUKO_AFFINE, ()),
    "one feature": lambda: Described(1, 2).made(ZUKO_AFFINE).lu(),
    "residual": lambda: Described(4, 3).residual_made(SCALES[1], activation="tanh"),
    "gated spline": lambda: Described(5, 2).gated_coupling(ZUKO_SPLINE).lu().permuted(),
    "two nets": lambda: Described(5).two_nets(Affine()).scaled(Affine("raw")),
    "constant spline": lambda: Described(3).constant(ZUKO_SPLINE).permuted(),
    "circular spline": lambda: Described(2).made(CIRCULAR_SPLINE, [6]),
    "long sums": lambda: Described(2, 70).made(ZUKO_AFFINE, (40, 100)),
    "many steps": lambda: Described(12, 1).made(ZUKO_AFFINE, (90, 40)),
    "only a permutation": lambda: Described(4, 35).permuted(),
}


@both_ways
@pytest.mark.parametrize("name", FLOWS)
def test_values_and_gradients(name, inverse, device):
    def case(seed):
        return FLOWS[name]().case(device, inverse=inverse, density=not inverse)

    # A few steep bins make up most of a spline's error, in eager torch too.
    bridge.check_median(case, seeds=3 if "spline" in name else 1, grad=True)


def assert_same_in_float64(flow, device, inverse):
    kernel, formula, *inputs = flow.case(device, 17, inverse, dtype=torch.float64)
    wanted = [tensor.requires_grad_() for tensor in inputs if tensor.numel()]
    results = [function(*inputs) for function in (kernel, formula)]
    upstream = [torch.randn_like(result) for result in results[0]]
    grads = [torch.autograd.grad(y, wanted, upstream, materialize_grads=True) for y in results]
    torch.testing.assert_close((results[0], grads[0]), (results[1], grads[1]), rtol=0, atol=1e-10)


def random_flow(seed):
    choice = random.Random(seed).choice
    flow = Described(choice([1, 2, 3, 9]), choice([0, 1, 4]), gain=0.4)
    for _ in range(2):
        width, activation = choice([1, 3, 8, 17]), choice(["tanh", "elu", "silu"])
        if (kind := choice(["made", "residual_made", "gated_coupling", "two_nets"])) == "made":
            width = [width, choice([2, 35])]
        getattr(flow.permuted(), kind)(ZUKO_AFFINE, width, activation)
    return flow


@pytest.mark.parametrize("seed", range(24))
def test_random_flows(seed, device):
    assert_same_in_float64(random_flow(seed), device, inverse=seed % 2 == 1)


def test_an_input_of_no_features_takes_no_other_values_columns(device):
    bridge.check(*Described(4).gated_coupling(ZUKO_AFFINE).case(device))


@both_ways
def test_every_scale_and_activation(inverse, device):
    flow = Described(2, 1, gain=0.4)
    for index, activation in enumerate(ACTIVATIONS):
        flow.made(SCALES[index % len(SCALES)], (5,), activation)
    bridge.check(*flow.case(device, 7, inverse), grad=True)


@gpu
@both_ways
def test_two_kinds_of_spline(inverse, device):
    flow = Described(3, 2).residual_made(NFLOWS_SPLINE, 18).gated_coupling(ZUKO_SPLINE).lu()
    assert_same_in_float64(flow, device, inverse)


def test_a_card_without_tensor_cores_and_with_little_shared_memory():
    flow = Described(30, 3).made(ZUKO_SPLINE, (150, 150))
    with bridge.emulate(card="T4"):
        bridge.check(*flow.case("cpu", 3), grad=True)


@gpu
@unless_held("these flows need the shared memory of a large card")
@both_ways
@pytest.mark.parametrize("rows", [1, 200, 9001])
@pytest.mark.parametrize(
    "make",
    [
        lambda flow: (
            flow(10, 20).made(ZUKO_AFFINE, [50] * 5, "tanh").made(ZUKO_SPLINE, [50], "elu")
        ),
        lambda flow: flow(64, 16).made(ZUKO_AFFINE, (256, 256), "silu"),
        lambda flow: flow(33, 7).gated_coupling(NFLOWS_SPLINE, 97, "gelu").lu(),
        lambda flow: flow(300).two_nets(Affine(), 200, "tanh").permuted(),
    ],
)
def test_larger_flows(make, rows, inverse, device):
    bridge.check_median(lambda _: make(Described).case(device, rows, inverse), seeds=3, grad=True)


def test_a_large_batch_goes_through_backward_in_rounds(device, monkeypatch):
    monkeypatch.setattr(plan, "MAX_TAPE_BYTES", 1)
    bridge.check(*FLOWS["no hidden layer"]().case(device, 40), grad=True)


def test_many_tiles_share_the_sums_of_a_weight(device):
    bridge.check(*Described(2).scaled(Affine()).case(device, 600), grad=True)


def test_any_layouts_and_a_context_for_all_rows(device):
    kernel, formula, x, context, *weights = FLOWS["masked"]().case(device)
    inputs = x.T.contiguous().T, context[0], *[w.t().contiguous().t() for w in weights]

    def shared(function):
        return lambda x, context, *rest: function(x, context.expand(len(x), -1), *rest)[1].mean()

    bridge.check(shared(kernel), shared(formula), *inputs, grad=True)


def test_16_bit_tensors_are_computed_in_float32(device):
    bridge.check(*FLOWS["masked"]().case(device, dtype=torch.bfloat16), grad=True)


def test_a_row_that_is_not_finite_stays_by_itself(device):
    flow = Described(4, 2).made(ZUKO_AFFINE, (6,), "tanh", degrees=[1] * 4)
    kernel, formula, x, context, *weights = flow.case(device)
    x[3, 1], context[5, 0], context[7, 1] = torch.nan, torch.inf, torch.nan
    bridge.check(kernel, formula, x, context, *weights)


@both_ways
def test_one_launch_forward_and_one_node_of_three_launches_backward(inverse, device):
    kernel, _, x, context, *weights = FLOWS["masked"]().case(device, inverse=inverse)
    weights = [weight.requires_grad_() for weight in weights]
    with bridge.trace() as launches:
        y, log_det = kernel(x, context, *weights)
        (y.sum() + log_det.sum()).backward()
    assert y.grad_fn is log_det.grad_fn
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions if node} == {
        "AccumulateGrad"
    }
    names = [launch.name.removeprefix("whole_flow_") for launch in launches]
    assert names == ["pick", "forward", "pick", "backward", "weights"]


def test_replayed_launches_give_the_same_bits(device):
    kernel, _, *inputs = FLOWS["no hidden layer"]().case(device, 70)
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def step():
        y, log_det = kernel(*inputs)
        return y, log_det, torch.autograd.grad(y.square().sum() + log_det.sum(), inputs)

    first = step()
    for _ in range(3):
        torch.testing.assert_close(step(), first, rtol=0, atol=0)


def test_frozen_weights_cost_no_launch(device):
    kernel, formula, x, context, *weights = FLOWS["masked"]().case(device)

    def frozen(function):
        return lambda x: function(x, context.to(x), *[weight.to(x) for weight in weights])

    with bridge.trace() as launches:
        bridge.check(frozen(kernel), frozen(formula), x, grad=True)
    assert {launch.name[11:] for launch in launches} == {"pick", "forward", "backward"}


def test_a_write_through_data_is_seen(device):
    kernel, formula, *inputs = FLOWS["masked"]().case(device)
    before = kernel(*inputs)
    inputs[2].data.neg_()
    assert not torch.equal(before[0], kernel(*inputs)[0])
    torch.testing.assert_close(kernel(*inputs), formula(*inputs))


def test_second_derivatives_and_an_empty_batch(device):
    kernel, formula, x, context, *weights = FLOWS["residual"]().case(device, density=True)

    def score(function):
        def call(x, *rest):
            x = x if x.requires_grad else x.requires_grad_()
            return torch.autograd.grad(function(x, *rest)[1].sum(), x, create_graph=True)

        return torch.enable_grad()(call)

    bridge.check(score(kernel), score(formula), x, context, *weights, grad=True)
    assert [t.shape for t in kernel(x[:0], context[:0], *weights)] == [(0, 4), (0,)]


def test_sampling_finishes_each_unit_once(card):
    flow = Described(6, 2).made(ZUKO_AFFINE, (14, 21))
    records = plan.FlowPlans(inverse_of(flow.layers), 6, 2, "float32", card).forward.code[0]
    made = records[records[:, 0] % 256 == Opcode.DENSE, 1].sum()
    assert made == 12 + 18 + 2 * 6  # A seventh of the hidden units is of use to no target.


@gpu
@unless_held("it needs the shared memory of a large card")
def test_wide_products_make_four_strips_at_once(device, card):
    flow = Described(140).two_nets(Affine(), 213, "tanh")
    assert plan.FlowPlans(flow.layers, 140, 0, "float32", card).forward.code.is_wide
    rows = plan.ROWS * card.multiprocessors + 1  # Two blocks at once, and so eight warps in each.
    bridge.check(*flow.case(device, rows), grad=True)


def test_a_wide_masked_layer_skips_zeros_and_a_nan_still_spreads(device, card):
    flow = Described(9).made(ZUKO_AFFINE, (130, 260))
    records = plan.FlowPlans(flow.layers, 9, 0, "float32", card).forward.code.instructions
    products = records[records[:, 0] % 256 == Opcode.DENSE]
    assert (products[:, 1] * products[:, 5]).sum() < 0.85 * (9 * 130 + 130 * 260 + 260 * 18)
    kernel, formula, x, *rest = flow.case(device, 9)
    bridge.check(kernel, formula, x, *rest, grad=True)
    assert kernel(x.fill_diagonal_(torch.nan), *rest)[0].isnan().all()


def test_the_order_comes_from_the_masks():
    (layer,) = inverse_of(Described(4).made(ZUKO_AFFINE, degrees=[3, 1, 2, 1]).layers)
    assert degrees_of(layer).targets.tolist() == [2, 0, 1, 0]


def test_obstacles_name_their_cause():
    def why(flow, dim, context=0):
        return obstacle(flow[0], dim, context, torch.float32, torch.device("cpu"))

    wide, cyclic = Described(4).made(ZUKO_AFFINE, (400, 400)).layers, Described(2).lu().layers
    cyclic[0].head[0].weight.index[:] = np.arange(4).reshape(2, 2)
    assert why(cyclic, 2) == ""
    assert "depend on itself" in why(inverse_of(cyclic[:1]), 2)
    assert "not distinct features among 3" in why(wide, 3)
    assert "context of size 2" in why(Described(4, 2).made(ZUKO_AFFINE).layers, 4)
    with bridge.emulate(card="T4"):
        assert "KiB of shared memory, and the card has 64" in why(wide, 4)


@pytest.mark.parametrize(
    "line", re.findall(r"^\| ([A-Z]+ ?\d+)\D.*?([\d,]+) \| (\d+) \|$", LIMITS, re.M)
)
def test_the_documented_widths(line):
    card, *widths = line
    for dtype, most in zip((torch.float32, torch.float64), widths, strict=True):
        hidden = int(most.replace(",", "")) - 2 * 4
        flows = [Described(4).made(ZUKO_AFFINE, [width]) for width in (hidden, hidden + 1)]
        with bridge.emulate(card=card.replace(" ", "")):
            refused = [bool(obstacle(*f.layers, 4, 0, dtype, torch.device("cpu"))) for f in flows]
        assert refused == [False, True]


def test_bad_tensors_are_refused(device):
    flow = FLOWS["masked"]()
    kernel, _, x, context, *weights = flow.case(device)
    with pytest.raises(ValueError, match=r"5 features and a context of size 3.*\(19, 4\)"):
        kernel(x[:, :4], context, *weights)
    with pytest.raises(ValueError, match="changed its size"):
        kernel(x, context, weights[0][1:], *weights[1:])
    with pytest.raises(TypeError, match=r"torch\.int64"):
        kernel(x.long(), context, *weights)
    with pytest.raises(RuntimeError, match="same device"):
        kernel(x, context.to("meta"), *weights)
    with pytest.raises(ValueError, match="context of size 3"):
        WholeFlow(flow.layers, 5, 3)(x)
