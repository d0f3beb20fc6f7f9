"""Makes a case's tensors and runs it, with as few of torch's kernels as possible.

The tools take far longer to instrument one of torch's modules than to run all of ours, so values
are drawn on the host and copied.
"""

import torch

FLOAT, DOUBLE, HALF, BFLOAT = torch.float32, torch.float64, torch.float16, torch.bfloat16


def label(*parts):
    """Name a case."""
    return " ".join(str(part).removeprefix("torch.") for part in parts)


def draw(shape, device, dtype=FLOAT, channels_last=False):
    """Return random values that need a gradient, in an allocation of exactly their size."""
    values = torch.randn(shape).to(dtype)
    if channels_last:
        values = values.movedim(1, -1).contiguous().movedim(-1, 1)
    return values.to(device).requires_grad_()


def both_ways(function, *tensors):
    """Run forward and backward. Copying the results to the host shows initcheck any gap in them."""
    results = [result for result in function(*tensors) if result.requires_grad]
    upstream = [
        torch.empty_like(result, device="cpu").normal_().to(result.device) for result in results
    ]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    for tensor in (*results, *torch.autograd.grad(results, wanted, upstream)):
        tensor.detach().cpu()
