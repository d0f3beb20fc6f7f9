"""A call that runs out of memory changes nothing, and the next one works."""

import copy
import gc
import math
from contextlib import contextmanager

import pytest
import torch

from tests.stress.families import FAMILIES, gradients_of, results_of, step
from tests.support import held_gpu_bytes

ELEMENTS = 2**23
STEP_BYTES = 2**24
MOST_BYTES = 2**30


@contextmanager
def room_for(nbytes):
    """Let torch's allocator take only this much more from the card."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def until_it_fits(call, watched):
    """Call with more and more room, so that one allocation after the other is the one to fail."""
    before = [tensor.detach().cpu().clone() for tensor in watched]
    gc.collect()
    held = held_gpu_bytes()
    for nbytes in range(0, MOST_BYTES, STEP_BYTES):
        try:
            with room_for(nbytes):
                found = call()
        except torch.OutOfMemoryError:
            pass
        else:
            assert nbytes, "the limit never bit"
            return found
        assert all(torch.equal(now.cpu(), then) for now, then in zip(watched, before, strict=True))
        assert held_gpu_bytes() <= held
    pytest.fail("the call never fitted")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["planar", "Sylvester", "spline coupling", "batch norm"])
def test_the_call_after_an_out_of_memory_error(name, device):
    family = FAMILIES[name]
    module = family.module(device)
    twin = copy.deepcopy(module)
    # Free blocks that earlier tests left in the pool belong to other streams.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = family.inputs(ELEMENTS // math.prod(family.shapes[0]), device)
        expected = [tensor.cpu() for tensor in step(twin, inputs)]
        watched = [*module.state_dict().values(), *inputs]

        results = until_it_fits(lambda: results_of(module, inputs), watched)
        values = [result.detach() for result in results]
        grads = until_it_fits(lambda: gradients_of(module, inputs, results, values), watched)

        found = [tensor.cpu() for tensor in (*values, *grads)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
