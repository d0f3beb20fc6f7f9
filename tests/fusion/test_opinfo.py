"""torch's own samples and bad inputs, for every op that fuses. `make fuzz` runs all samples."""

import random
import re

import pytest
import torch
from fuse_support import FUZZ, PLACE, assert_alike
from torch.utils import _pytree as pytree

import bridge
import models
from bridge.fuser.lower.table import LOWERINGS, Kind
from bridge.modes import runs_kernels
from cupy_kernels.reductions.ir.pointwise import ROWS

# The import would forbid other tests to set torch.backends' flags.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core

# For each sample, torch searches the stack for a unittest, which is slow, and finds none.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

# The forms that stay in torch, by the reason that a user is given.
STAY_IN_TORCH = "|".join(
    [
        *("division with rounding", "no indices", "lack this form", "with a tensor or a list"),
        *("an index is a tensor", "to another device", "an empty batch"),
        *("is empty", "crops as it repeats", "are none, or too many"),
        *("norm of order", "a negative width", "arithmetic on integers"),
    ]
)
# Their values are arbitrary, or depend on the dtype. test_fuse_operands.py has them.
DRAWS = (
    "empty",
    "empty_like",
    "new_empty",
    "rand",
    "rand_like",
    "randn",
    "randn_like",
    "bernoulli",
)
# torch has no samples of these. Most are another spelling of an op that has some.
WITHOUT_SAMPLES = {
    *("aten_batch_norm", "aten_instance_norm", "cumulative_momentum", "_weight_norm", "data"),
    *("detach", "dropout1d", "feature_dropout", "max_all", "min_all", "new_tensor", "tensor"),
    *("pos", "rtruediv", "truediv", "type", "type_as", "values", "elementwise"),
    *(
        "joined_cumsum",
        "indices",
        "mod",
        "linalg_norm",
        "and",
        "and_",
        "or",
        "or_",
        "xor",
        "invert",
    ),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *DRAWS,
}


def names_of(op):
    return [entry.name.rpartition(".")[2].strip("_") for entry in (op, *op.aliases)]


def label(op):
    return f"{op.name.rpartition('.')[2]} {op.variant_test_name}".strip().replace(" ", "-")


OPS = [
    op
    for op in op_db
    if names_of(op)[0] in LOWERINGS
    and not op.name.startswith("masked.")
    and names_of(op)[0] not in DRAWS
    and op.variant_test_name not in ("nuc", "decimals_0", "decimals_3", "decimals_neg_3")
    and op.supports_dtype(torch.float32, "cpu")
]
FUNCTIONS = [op for op in OPS if names_of(op)[0] in models.functional.__all__]


def function_of(op):
    """The op as a user writes it. torch's tests wrap methods, and seed what is random."""
    name = op.name.rpartition(".")[2]
    if op.op.__name__ != "<lambda>":
        return op.op
    if op.name.startswith("nn.functional."):
        return getattr(torch.nn.functional, name)
    if name in ("T", "mT"):
        return lambda x: getattr(x, name)
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def bound(function, sample):
    """The call as a function of the sample's tensors, and those tensors."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]

    def filled(value, given):
        if type(value) in (list, tuple):
            return type(value)([filled(item, given) for item in value])
        return given.pop(0) if isinstance(value, torch.Tensor) else value

    def call(*given):
        given = list(given)
        return function(*filled(args, given), **{k: filled(v, given) for k, v in kwargs.items()})

    return call, tensors


def in_a_chain(op):
    """A kernel reads each result, so all that the planner foresees of it has to be right."""
    function = function_of(op)

    def chain(*args, **kwargs):
        result = function(*args, **kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        return [-y if y.is_floating_point() else y for y in results]

    return chain


def samples_of(op, device):
    """In a seeded order, with the most telling ones first."""
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd))
    for sample in samples:
        sample.kwargs.pop("requires_grad", None)  # Dynamo does not trace the making of a leaf.
    random.Random(0).shuffle(samples)
    return sorted(samples, key=_is_marginal)


def _is_marginal(sample):
    is_single = torch.is_tensor(sample.input) and sample.input.numel() < 2
    return is_single or bool(sample.kwargs.get("return_indices"))


def outcome(function, tensors, dtype=torch.float32):
    """The results, the gradients, and the tensors afterwards."""
    given = [t.detach().to(dtype) if t.dtype == torch.float32 else t.detach() for t in tensors]
    given = [x.clone().requires_grad_(t.requires_grad) for x, t in zip(given, tensors, strict=True)]
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(*given))
    if trained := [y for y in results if y.requires_grad]:
        upstream = [torch.randn(y.shape).bfloat16().to(y) for y in trained]
        torch.autograd.backward(trained, upstream)
    return results, [x.grad for x in given], given


def check_sample(ours, theirs, tensors, is_random=False):
    """A kernel has to run unless a tensor is empty. Returns both results, and whether one did."""
    with bridge.trace() as launches:
        actual = outcome(ours, tensors)
    eager = outcome(theirs, tensors)
    if pytree.tree_leaves(eager):
        exact = outcome(theirs, tensors, torch.float32 if is_random else torch.float64)
        bridge.check_tensors(actual, exact, eager)
    floats = [t for t in eager[0] if t.is_floating_point() and runs_kernels(t)]
    if floats and all(t.numel() for t in (*floats, *tensors)):
        assert launches
    return actual[0], eager[0], bool(launches)


def test_every_lowering_has_samples():
    assert set(LOWERINGS) - {name for op in OPS for name in names_of(op)} == WITHOUT_SAMPLES


def shares_kernels(name):
    """Other tests put many of these in one kernel, which is quicker to emulate than one each."""
    lower = LOWERINGS[name].lower
    module = getattr(lower, "func", lower).__module__
    return name in ROWS or module.endswith(("composite", "movement"))


@pytest.mark.parametrize("op", OPS, ids=label)
def test_samples(op, request):
    kind, ran = LOWERINGS[names_of(op)[0]].kind, 0
    in_kernels = FUZZ or PLACE == "cuda" or not shares_kernels(names_of(op)[0])
    device = request.getfixturevalue("device") if in_kernels else "cpu"
    for sample in samples_of(op, device):
        print(sample.summary())
        call, tensors = bound(in_a_chain(op), sample)
        fused = models.fuse(call, strict=kind is not Kind.TORCH)
        try:
            ours, eager, launched = check_sample(fused, call, tensors, kind is Kind.DROPOUT)
        except models.FusionError as error:
            assert re.search(STAY_IN_TORCH, str(error))
            ours, eager, _ = check_sample(models.fuse(call), call, tensors)
            launched = bool(re.search("rounding|bicubic|negative", op.variant_test_name))
        assert_alike(ours, eager)
        ran += launched or not in_kernels
        if ran and not FUZZ:
            break
    assert ran


@pytest.mark.parametrize("op", FUNCTIONS, ids=label)
def test_samples_of_plain_functions(op, device):
    for sample in samples_of(op, device)[: None if FUZZ else 1]:
        print(sample.summary())
        ours, tensors = bound(getattr(models.functional, names_of(op)[0]), sample)
        check_sample(ours, bound(op.op, sample)[0], tensors)


def bad_inputs_of(op, device):
    """Those with no type of error give a number for a tensor, and torch itself takes some."""
    listed = op.error_inputs(device) if op.error_inputs_func else []
    return [bad for bad in listed if bad.error_type is not Exception]


@pytest.mark.parametrize("op", [op for op in OPS if bad_inputs_of(op, "cpu")], ids=label)
def test_bad_inputs(op, device):
    for bad in bad_inputs_of(op, device):
        print(bad.sample_input.summary())
        call, tensors = bound(function_of(op), bad.sample_input)
        with pytest.raises(Exception) as eager:
            call(*tensors)
        with pytest.raises(eager.type, match=re.escape(str(eager.value).partition("\n")[0])):
            models.fuse(call)(*tensors)
        # The plain functions have no `out`, and no limit on dims of size 1.
        if op in FUNCTIONS and "out" not in bad.sample_input.kwargs and tensors[0].ndim <= 64:
            plain, _ = bound(getattr(models.functional, names_of(op)[0]), bad.sample_input)
            with pytest.raises((eager.type, TypeError, IndexError)):
                plain(*tensors)
