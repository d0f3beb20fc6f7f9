"""Each family of kernels on a tensor of more than 2^31 elements, forward and backward.

The batch repeats a few samples, so every element of every result has a known value.
"""

import math

import pytest
import torch

import bridge
from tests.stress.families import FAMILIES, gradients_of, results_of
from tests.support import much_gpu_memory

ELEMENTS = 2**31
PERIOD = 61  # Odd, so that an offset which wraps round lands on another sample.
# Of the largest input: Sylvester holds it, its result, two gradients and two float32 copies.
MOST_COPIES = 9


def repeated(tensor, repeats):
    strides = tensor.stride()
    whole = tensor.new_empty_strided((repeats * PERIOD, *tensor.shape[1:]), strides)
    whole.unflatten(0, (repeats, PERIOD)).copy_(tensor.detach())
    return whole


def envelope(tensor):
    """The least and the greatest value that each element of the period takes. NaN shows in both."""
    periods = tensor.detach().unflatten(0, (-1, PERIOD))
    return periods.amin(0), periods.amax(0)


def run_large(module, inputs, upstream, repeats):
    inputs = [repeated(tensor, repeats).requires_grad_() for tensor in inputs]
    assert max(tensor.numel() for tensor in inputs) > ELEMENTS
    results = results_of(module, inputs)
    grads = gradients_of(module, inputs, results, [repeated(g, repeats) for g in upstream])
    return list(map(envelope, [*results, *grads[: len(inputs)]])), grads[len(inputs) :]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_past_two_to_the_31_elements(name, device):
    if device == "cuda" and torch.cuda.mem_get_info()[1] < 1.25 * MOST_COPIES * 2 * ELEMENTS:
        pytest.skip("needs a card of 48 GB")
    family = FAMILIES[name]
    module, inputs = family.module(device), family.inputs(PERIOD, device, torch.bfloat16)
    results = results_of(module, inputs)
    upstream = [torch.randn_like(result) for result in results]
    grads = gradients_of(module, inputs, results, upstream)

    repeats = math.ceil(1.001 * ELEMENTS / max(tensor.numel() for tensor in inputs))
    with much_gpu_memory():
        envelopes, totals = run_large(module, inputs, upstream, repeats)

    expected = [tensor.detach().double() for tensor in (*results, *grads[: len(inputs)])]
    bridge.check_tensors(envelopes, [(tensor, tensor) for tensor in expected])
    # The parameters' gradients add up what bfloat16 data gave, and are judged at its precision.
    for total, once in zip(totals, grads[len(inputs) :], strict=True):
        bridge.check_tensors(total.bfloat16(), repeats * once.double())
