"""bridge.op makes kernels into a torch op."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

import bridge

SOURCE = """
#include "numbers.cuh"
#define EACH(i, n) ck::i64 i = ck::i64(blockIdx.x) * blockDim.x + threadIdx.x; if (i < n)

template <class T> __global__ void swish(const T* x, T* y, float beta, ck::i64 n) {
  using C = ck::Compute<T>;
  EACH(i, n) y[i] = C(x[i]) * ck::sigmoid(beta * C(x[i]));
}
template <class T>
__global__ void swish_backward(const T* x, const T* grad_y, T* grad_x, float beta, ck::i64 n) {
  using C = ck::Compute<T>;
  EACH(i, n) {
    C s = ck::sigmoid(beta * C(x[i]));
    grad_x[i] = C(grad_y[i]) * s * (1 + beta * C(x[i]) * (1 - s));
  }
}

// y = exp(x + shift), with each row's total and a flag.
__global__ void rows(const float* x, const float* shift, float* y, float* total, int* flag,
                     int count, int cols) {
  EACH(row, count) {
    total[row] = 0;
    for (int j = row * cols; j < (row + 1) * cols; ++j) total[row] += y[j] = expf(x[j] + *shift);
    flag[row] = x[row * cols] > 0;
  }
}
__global__ void rows_backward(const float* y, const float* grad_y, const float* grad_total,
                              float* grad_x, int count, int cols) {
  EACH(row, count)
    for (int j = row * cols; j < (row + 1) * cols; ++j)
      grad_x[j] = (grad_y[j] + grad_total[row]) * y[j];
}
__global__ void ignores_total(const float* y, const float* grad_y, float* grad_x) {}
__global__ void add(const float* a, const float* b, float* out, int n) {
  EACH(i, n) out[i] = a[i] + b[i];
}
__global__ void writes_nothing(const float* grad_y, float* grad_x) {}
__global__ void misnamed(const float* x, const float* dy, float* dx, ck::i64 n) {}
"""


def kernel(name):
    return bridge.kernel(SOURCE, name)


def reference(x, beta):
    return x * torch.sigmoid(beta * x)


@pytest.fixture(scope="module")
def swish():
    return bridge.op("swish", kernel("swish<float>"), kernel("swish_backward<float>"))


def rows_op(backward="rows_backward"):
    return bridge.op(
        "rows",
        kernel("rows"),
        kernel(backward),
        shape=lambda x: (x.shape, x.shape[:1], x.shape[:1]),
        sizes={"count": lambda x: x.shape[0], "cols": lambda x: x.shape[1]},
        launch=lambda count: (-(-count // 32), 32),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_template_serves_each_dtype(swish, device, dtype):
    bridge.check(swish, reference, torch.randn(3, 101, device=device).to(dtype), 1.5, grad=True)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x.flatten()[1:], lambda x: x[:0]])
def test_any_layout(swish, device, view):
    bridge.check(swish, reference, view(torch.randn(5, 7, device=device)), 0.5, grad=True)


def test_the_direct_call_matches_the_dispatched_one(swish, device):
    x = torch.randn(7, 3, device=device, requires_grad=True)
    direct, dispatched = swish(x, 2), swish(x=x, beta=2.0)
    assert type(direct.grad_fn) is not type(dispatched.grad_fn)
    assert torch.equal(direct, dispatched)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (direct, dispatched)))
    assert torch.autograd.gradcheck(swish, (x.double(), 0.5), fast_mode=True)

    with torch.inference_mode():
        assert torch.equal(swish(x, 2.0), direct)
        assert torch.equal(swish(torch.complex(x, -x).conj().imag, 2.0), direct)
        assert swish(x.to("meta"), 2.0).shape == x.shape
    with pytest.raises(RuntimeError, match="missing value for argument 'beta'"):
        swish(x)


def test_a_module_that_holds_an_op_can_be_copied(swish):
    module = torch.nn.Module()
    module.activation = swish
    assert copy.deepcopy(module).activation is swish


def test_opcheck(swish, device):
    x = torch.randn(4, 9, device=device, requires_grad=True)
    assert set(torch.library.opcheck(swish, (x, 1.5)).values()) == {"SUCCESS"}
    shift = torch.ones(1, device=device)
    assert set(torch.library.opcheck(rows_op(), (x, shift)).values()) == {"SUCCESS"}


def test_several_outputs_and_only_what_is_read_is_kept(device):
    def expected(x):
        y = (x + 0.25).exp()
        return y, y.sum(1), (x[:, 0] > 0).int()

    rows, shift = rows_op(), torch.tensor([0.25], device=device)
    x = torch.randn(37, 5, device=device, requires_grad=True)
    bridge.check(lambda x: rows(x, shift), expected, x, grad=True)
    bridge.check(lambda x: rows(x, shift)[1], lambda x: expected(x)[1], x, grad=True)
    y = rows(x, shift)[0]
    assert [kept.data_ptr() for kept in y.grad_fn.saved_tensors] == [y.data_ptr()]


def test_gradients_start_as_zeros_unless_that_is_turned_off(device):
    x = torch.randn(5, device=device)
    kernels = kernel("swish<float>"), kernel("writes_nothing")
    flat = bridge.op("flat", *kernels)
    bridge.check(flat, lambda x, beta: reference(x.detach(), beta) + 0 * x, x, 1.0, grad=True)
    with pytest.raises(AssertionError, match="never written"):
        bridge.check(
            bridge.op("flat", *kernels, zero_gradients=False), reference, x, 1.0, grad=True
        )


@pytest.mark.long
def test_compile_follows_a_new_definition(device):
    # Inductor's disk cache is what could go stale. It is slow, so the short GPU run leaves it out.
    backend = "aot_eager" if device == "cuda" else "inductor"
    names = {}
    exec("def model(x): return activation(x + 1, 2.0) * 3", names)
    compiled = torch.compile(names["model"], fullgraph=True, dynamic=True, backend=backend)
    x = torch.randn(6, 10, device=device)

    names["activation"] = first = bridge.op(
        "activation", kernel("swish<float>"), kernel("swish_backward<float>")
    )
    bridge.check(compiled, lambda x: reference(x + 1, 2.0) * 3, x, grad=True)

    other = SOURCE.replace("beta * C(x[i])", "-beta * C(x[i])")
    kernels = [bridge.kernel(other, name) for name in ("swish<float>", "swish_backward<float>")]
    names["activation"] = bridge.op("activation", *kernels)
    bridge.check(compiled, lambda x: reference(x + 1, -2.0) * 3, x, grad=True)
    bridge.check(first, reference, x, 2.0, grad=True)


@pytest.mark.gpu
def test_cuda_graph_replays_forward_and_backward(swish):
    x = torch.randn(1000, device="cuda")
    graphed = torch.cuda.make_graphed_callables(lambda x: swish(x, 1.5), (x.requires_grad_(),))
    for _ in range(2):
        fresh = torch.randn(1000, device="cuda", requires_grad=True)
        y = graphed(fresh)
        wide = fresh.detach().double().requires_grad_()
        exact = reference(wide, 1.5)
        bridge.check_tensors(
            (y, torch.autograd.grad(y.sum(), fresh)),
            (exact, torch.autograd.grad(exact.sum(), wide)),
        )


def test_gradients_that_no_kernel_gives_raise(swish, device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    shift = torch.ones(1, device=device)
    forward_only = bridge.op("swish", kernel("swish<float>"))
    with pytest.raises(RuntimeError, match="swish has no gradient for x"):
        forward_only(x, 1.0).sum().backward()
    with pytest.raises(RuntimeError, match="no gradient through total"):
        rows_op("ignores_total")(x, shift)[1].sum().backward()
    with pytest.raises(RuntimeError, match="no gradient for shift"):
        rows_op()(x, shift.requires_grad_())[0].sum().backward()
    (slope,) = torch.autograd.grad(swish(x, 1.0).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        slope.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        swish(forward_ad.make_dual(x.detach(), torch.ones_like(x)), 1.0)


def test_a_changed_saved_input_raises(swish, device):
    x = torch.randn(8, device=device, requires_grad=True) * 2
    y = swish(x, 1.0)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_defaults_refuse_what_is_not_elementwise(device):
    a = torch.randn(4, 3, device=device)
    with pytest.raises(ValueError, match=r"one shape: got a \[4, 3\], b \[3\]"):
        bridge.op("add", kernel("add"))(a, a[0])
    with pytest.raises(ValueError, match="not elementwise"):
        bridge.op("add", kernel("add"), shape=lambda a: a.shape[:1])(a, a)
    with pytest.raises(TypeError, match="must give a shape for each of out"):
        bridge.op("add", kernel("add"), shape=lambda a: 12)(a, a)
    with pytest.raises(TypeError, match=r"argument 'b'.*expected float32"):
        bridge.op("add", kernel("add"))(a, a.double())


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: bridge.op("no good", kernel("add")), "must be an identifier"),
        (lambda: bridge.op("f", "add"), "expected a kernel"),
        (lambda: bridge.op("f", kernel("swish<float>"), kernel("misnamed")), "cannot fill.*dy"),
        (lambda: bridge.op("f", kernel("add"), sizes={"m": lambda a: 1}), "no kernel has such"),
        (lambda: bridge.op("f", kernel("add"), shape=lambda x: x.shape), "asks for 'x'"),
    ],
)
def test_a_bad_definition_is_refused(define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()
