"""What each planner asks of a card, over sizes on both sides of its choices and at its limits."""

import functools
import itertools

from cupy_kernels.convs import epilogue, weight_gradient
from cupy_kernels.convs.bands import Bands
from cupy_kernels.convs.dims import Dim
from cupy_kernels.convs.flip import Flip
from cupy_kernels.convs.pose import Merge, Pose, Problem, Summed
from cupy_kernels.convs.taps import Taps
from cupy_kernels.flows import (
    coupling,
    partials,
    planar,
    planar_per_sample,
    radial,
    spline,
    sylvester,
)
from cupy_kernels.flows.whole import plan as whole
from cupy_kernels.flows.whole.description import inverse_of
from cupy_kernels.reductions import casts, scan
from cupy_kernels.reductions.emit.plan import Layout, plan_chain
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.gradient import differentiate
from cupy_kernels.reductions.ir.nodes import Output, Window, dense_strides
from cupy_kernels.runtime.kernel import Plan
from tests.described import ZUKO_SPLINE, Described

DTYPES = ("float32", "bfloat16", "float64")
ROWS = (1, 1_000_003)


def planar_plans(card):
    dims = (1, 2, 7, 24, 32, 64, 80, 83, 128, 256, 640, 1000, 1024, 4099, planar.MAX_DIM)
    for dim, layers, dtype in itertools.product(dims, (1, 9, 32, 100, 2000), DTYPES):
        stack = planar.Stack(dim, layers, dtype, dtype, False, card)
        for each in (planar.forward_pass(stack), planar.backward_pass(stack)):
            yield from (Plan(each.kernel, each.grid(n), each.block, each.shared_mem) for n in ROWS)
            yield from [each.prepare] if each.prepare else []
        yield planar.finish_plan(stack)
        yield partials.sum_plan(dim, dtype)


def row_group_plans(card):
    for dim, dtype, rows in itertools.product((1, 33, 1030, 8192), DTYPES, ROWS):
        stack = planar_per_sample.PerSamplePlanar(dim, dtype, dtype)
        yield from (planar_per_sample.plan(stack, rows, card, back) for back in (False, True))
        for layers in (1, radial.MAX_LAYERS):
            stack = radial.Radial(dim, layers, dtype, dtype)
            yield radial.forward_plan(stack, rows, card)
            yield radial.backward_plan(stack, rows, card)[0]


def sylvester_plans(card):
    for dim, dtype, rows in itertools.product(range(1, sylvester.MAX_DIM + 1, 3), DTYPES, ROWS):
        stack = sylvester.Sylvester(dim, 1, dtype, dtype)
        yield from (sylvester.fold_plan(stack, 2), sylvester.unfold_plan(stack, 2))
        yield sylvester.forward_plan(stack, rows, card)
        yield sylvester.backward_plan(stack, 2, rows, card)[0]


def elementwise_plans(card):
    settings = spline.Settings(3.0)
    shapes = ((1, 2), (1, 100_000), (100_000, 2))
    for bins, dtype, shape in itertools.product((2, 8, spline.MAX_BINS), DTYPES, shapes):
        alone = spline.Spline(shape, 1, bins, dtype, dtype, spline.PACKED, False, settings)
        layer = coupling.Coupling(shape, 1, 1, 1, bins, dtype, dtype, True, False, settings)
        for launches in (spline.plan(alone, card), coupling.plan(layer, card)):
            yield from (launches.forward, launches.backward)


@functools.cache
def spline_flow(dim, width):
    return Described(dim, 3).made(ZUKO_SPLINE, [width])


def whole_flow_plans(card):
    """Of each size the widest conditioner that the card takes, and a narrow one."""
    for dim, dtype in itertools.product((2, 40), ("float32", "float64")):
        flows = (spline_flow(dim, width) for width in range(1700, 0, -75))
        fitting = (f for f in flows if not whole.obstacle(*f.layers, dim, 3, dtype, card))
        for flow in (next(fitting), spline_flow(dim, 8)):
            for layers in (flow.layers, inverse_of(flow.layers)):
                plans = whole.FlowPlans(layers, dim, 3, dtype, card)
                for tiles in ROWS:
                    yield from (plans.forward_plan(tiles), plans.backward_plan(tiles))
                    yield plans.weights_plan(tiles)
                yield whole.pick_plan(len(plans.forward.code.picks), dtype)


def pose_plans(card):
    one, wide = Dim(1, 1, 1, 1, 0, 1), Dim(70, 70, 3, 1, 1, 1)
    for dtype in ("float32", "bfloat16"):
        pose = Pose(Problem(1, 3, 8, (one, wide, wide), False, dtype), "copies", 2)
        yield from (pose.weight_plan(dtype), pose.input_plan(dtype, False)[0])
        yield from (pose.inspect_plan(), pose.mend_plan(dtype, dtype, card))
        yield from (pose.weight_backward_plan(), weight_gradient.mend_plan(pose)[0])
        yield Summed(pose.problem, (1, 2, 2)).inspect_weight_plan()
        taps = Taps(pose.problem, by_rows=True)
        yield from (taps.weight_plan(dtype), taps.sum_plan(dtype))
        depthwise = Problem(1, 32, 32, (one, wide, wide), False, dtype, 32)
        bands, flip = Bands(depthwise), Flip(depthwise._replace(transposed=True))
        yield from (bands.make_plan(dtype)[0], bands.read_plan(dtype))
        yield from (flip.weight_plan(dtype), flip.spread_plan())
        merge = Merge(Problem(1, 32, 32, (one, wide, wide), False, dtype, 4), 2)
        folding = epilogue.Folding(merge, 2, dtype, (None,) * 5, 1e-5)
        yield from (merge.weight_plan(dtype), epilogue.mend_plan(merge, dtype, True, card))
        yield epilogue.FoldTable([folding], [(72, 1, 8)]).plan


def scan_and_cast_plans(card):
    shapes = (1, 2, 1), (1, 10**7, 1), (10**6, 9, 1), (3, 5000, 7)
    for dtype, shape in itertools.product(DTYPES, shapes):
        planned = scan.plan_scan(scan.Scan("SUM", dtype, dtype), *shape, False, card)
        yield from (planned.scan, *(planned.before or ()))
    yield casts.plan_casts([casts.Cast(0, 0, 1)], "float32", "bfloat16")[0]


EPILOGUES = [
    lambda b, x: b.pointwise("tanh", b.batch_norm(x, None, None, None, True, 0, 1e-5, True)[0]),
    lambda b, x: b.pointwise("silu", b.batch_norm(x, None, None, None, True, 0, 1e-5)[0]),
    lambda b, x: b.pointwise("gelu", b.group_norm(x, 2, None, None, 1e-5)),
    lambda b, x: b.softmax(b.max_pool(x, Window((2, 2), (2, 2), (0, 0), (1, 1))), 1),
]
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def both_ways(make, shape, dtype, source, result, card):
    """The plans of a chain and of its gradient. `source` and `result` are orders of the dims."""
    b = Builder()
    y = make(b, b.input(shape, dtype))
    given, returned = dense_strides(shape, source), dense_strides(y.shape, result)
    chain = b.finish([Output(y, dtype, returned)])
    gradient = differentiate(chain, {0: given})
    forward = plan_chain(chain, [Layout(given)], card, gradient.kept)
    kept = [forward.buffers[slot].strides for slot in forward.kept]
    layouts = map(Layout, [*[given] * len(gradient.reads), *kept, returned])
    backward = plan_chain(gradient.chain, list(layouts), card)
    return [step.plan for step in (*forward.steps, *backward.steps)]


def chain_plans(card):
    cases = [
        ((2, 64, 32, 32), "float32", NHWC, NCHW),
        ((2, 64, 22, 22), "float64", NHWC, NCHW),
        ((2, 1024, 16, 16), "bfloat16", NCHW, NHWC),
        ((1, 4, 256, 256), "float32", NCHW, NCHW),
    ]
    for make, case in itertools.product(EPILOGUES, cases):
        yield from both_ways(make, *case, card)


PLANNERS = [
    planar_plans,
    row_group_plans,
    sylvester_plans,
    elementwise_plans,
    whole_flow_plans,
    pose_plans,
    scan_and_cast_plans,
    chain_plans,
]
