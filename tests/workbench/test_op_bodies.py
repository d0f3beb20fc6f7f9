"""`bridge.op` with Python functions."""

import copy

import pytest
import torch

import bridge
import cupy_kernels

SOURCE = """
__global__ void scale(const float* x, float* y, float by, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = by * x[i];
}
"""


def scaled(x, by):
    y = torch.empty_like(x)
    bridge.kernel(SOURCE, "scale")((x.numel() + 63) // 64, 64, (x, y, by, x.numel()))
    return y


def forward(x, bias=None, by=2.0):
    y = scaled(scaled(x, by), by).exp()
    return (y if bias is None else y + bias), y


def backward(grad_y, y, exponential, by, bias):
    return scaled(grad_y * exponential, by * by), None if bias is None else grad_y.sum(0)


def reference(x, bias=None, by=2.0):
    return (by * (by * x)).exp() + (0 if bias is None else bias)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [None, lambda x: (x.shape, x.shape)])
def test_several_launches(device, compiled, shape):
    op = copy.deepcopy(bridge.op("twice_scaled", forward, backward, shape=shape))

    def call(x, bias):
        return op(x, bias, by=0.5)[0] * op(x)[0]

    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    for rows in (3, 5):
        x, bias = torch.randn(rows, 7, device=device) / 4, torch.randn(7, device=device)
        bridge.check(call, lambda x, b: reference(x, b, 0.5) * reference(x), x, bias, grad=True)


def test_only_what_backward_names_is_kept(device):
    op = bridge.op("double", lambda x: scaled(x, 2.0), lambda grad: scaled(grad, 2.0))
    x = torch.randn(5, device=device, requires_grad=True)
    y = op(x)
    assert y.grad_fn.saved_tensors == ()
    y.sum().backward()
    assert x.grad.tolist() == [2] * 5


def test_a_compiled_call_keeps_every_bit_of_an_integer():
    op = bridge.op("seeded", lambda x, seed: x * (seed % 999), lambda grad, seed: grad * (seed % 7))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, seed: op(x, seed), backend="aot_eager", fullgraph=True)
    for seed in (2**60 + 77, -(2**60) - 5, -3):
        y = compiled(x := torch.ones(1, requires_grad=True), seed)
        y.backward()
        assert (y.item(), x.grad.item()) == (seed % 999, seed % 7)


def test_results_do_not_alias_arguments(device):
    op = bridge.op("add", lambda a, b: (a + b, a), lambda grad: (grad, grad))
    a, b = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    total, same = op(a, b)
    assert same.data_ptr() != a.data_ptr()
    torch.compile(lambda a, b: op(a, b)[0], backend="aot_eager")(a, b).sum().backward()
    (3 * total).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [4] * 3


def test_arrays(device):
    kernel, seen = cupy_kernels.Kernel(SOURCE, "scale"), []

    def forward(x, w):
        seen.append((type(x).__module__.partition(".")[0], getattr(x.data, "ptr", None)))
        y = x * 0
        kernel(1, 64, (x * w, y, 3.0, x.size))
        return y[::-1], y.sum()

    def backward(grad_y, grad_total, x, w):
        grad = 3 * (grad_y[::-1] + grad_total)
        return grad * w, (grad * x).sum(0)

    op = bridge.op("flipped", forward, backward, arrays="cupy")
    x, w = torch.rand(4, 8, device=device), torch.rand(8, device=device)
    op(x, w)
    assert seen == [("cupy", x.data_ptr()) if device == "cuda" else ("numpy", None)]
    bridge.check(op, lambda x, w: ((3 * x * w).flip(0), (3 * x * w).sum()), x, w, grad=True)


@pytest.mark.gpu
def test_cupy_arrays_live_in_torchs_memory_and_stream():
    import cupy

    op = bridge.op("affine", lambda x: (x + 1) * 2, arrays="cupy")
    x, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    before = cupy.get_default_memory_pool().used_bytes()
    held = op(x)
    assert cupy.get_default_memory_pool().used_bytes() <= before
    with torch.cuda.graph(graph):
        y = op(x)
    x.fill_(3)
    graph.replay()
    assert (y == 8).all() and (held == 2).all()


def test_misuse_is_named():
    x = torch.randn(3, requires_grad=True)

    def differentiate(*bodies, output=0, **options):
        bridge.op("bad", *bodies, **options)(x)[output].sum().backward()

    for kind, message, call in [
        (TypeError, "starts with 'grad'", lambda: differentiate(lambda x: x, lambda g: g)),
        (TypeError, "by name", lambda: differentiate(lambda *xs: xs)),
        (TypeError, "must return one array", lambda: differentiate(lambda x: None)),
        (TypeError, "has 1 outputs", lambda: differentiate(lambda x: x, lambda grad, a, b: grad)),
        (TypeError, "but returns 2", lambda: differentiate(lambda x: x, lambda grad: (grad, grad))),
        (TypeError, "for kernels", lambda: differentiate(lambda x: x, launch=lambda: (1, 1))),
        (TypeError, "takes the arguments x, y", lambda: differentiate(lambda x, y: x)),
        (TypeError, "numbers and None", lambda: differentiate(lambda x, mode="a": x)),
        (ValueError, "'torch' or 'cupy'", lambda: differentiate(lambda x: x, arrays="jax")),
        (ValueError, "on the CPU", lambda: differentiate(lambda x: x, arrays="cupy")),
        (ValueError, "shape rule", lambda: differentiate(lambda x: x, shape=lambda: (4,))),
        (RuntimeError, "through its output 0", lambda: differentiate(lambda x: x)),
        (RuntimeError, "but gives None", lambda: differentiate(lambda x: x, lambda grad: None)),
        (RuntimeError, r"shape \[1\]", lambda: differentiate(lambda x: x, lambda grad: grad[:1])),
    ]:
        with pytest.raises(kind, match=message):
            call()
    square = bridge.op("square", lambda x: x * x, lambda grad, x: 2 * grad * x)
    (first,) = torch.autograd.grad(square(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()
    with pytest.raises(NotImplementedError, match="cannot see into square"):
        torch.func.jvp(square, (x,), (x,))
