"""`bridge.elementwise`."""

import copy
import pickle

import pytest
import torch
from support import assert_compiles

import bridge
import models
from cupy_kernels import CompileError

SNAKE = """
#include <cmath>
#define SQUARE(x) ((x) * (x))
template <class T> __device__ T snake(T x, T a) { return x + SQUARE(std::sin(a * x)) / a; }
"""
# For 0.1 < x < 0.9, with `z` any number.
RULES = {
    "exp(x) + exp2(x) + exp10(x) + expm1(x)": "x.exp() + x.exp2() + 10**x + x.expm1()",
    "log(x) + log2(x) + log10(x) + log1p(x)": "x.log() + x.log2() + x.log10() + x.log1p()",
    "sqrt(x) - rsqrt(x) + cbrt(x)": "x.sqrt() - x.rsqrt() + x ** (1 / 3)",
    "sin(x) + cos(z) + tan(x) + asin(x)": "x.sin() + z.cos() + x.tan() + x.asin()",
    "2 * acos(x) + atan(z) + sinh(x) + cosh(z)": "2 * x.acos() + z.atan() + x.sinh() + z.cosh()",
    "tanh(z) + asinh(z) + acosh(x + 1)": "z.tanh() + z.asinh() + (x + 1).acosh()",
    "atanh(x) + erf(z) + erfc(x) + erfinv(x)": "x.atanh() + z.erf() + x.erfc() + x.erfinv()",
    "normcdf(z) + fabs(z) + floor(z) * x": "torch.special.ndtr(z) + z.abs() + z.floor() * x",
    "pow(x, z) + pow(z, 2) + pow(2, x)": "x**z + z**2 + 2**x",
    "atan2(z, x) + hypot(x, z) + fmod(z, x)": "z.atan2(x) + x.hypot(z) + z.fmod(x)",
    "fmax(x, z) + 3 * min(z, T(0.25))": "x.fmax(z) + 3 * z.clamp(max=0.25)",
    "copysign(x, z) + fma(x, z, T(1)) - x / z": "x.copysign(z) + x * z + 1 - x / z",
    "(z > 0 ? -z * x : 0)": "torch.where(z > 0, -z * x, 0)",
}


def reference(x, a):
    return x + (a * x).sin() ** 2 / a


@pytest.fixture(scope="module")
def snake():
    return bridge.elementwise(SNAKE, "snake")


def inputs(device, dtype=torch.float32):
    x = torch.randn(3, 4, 5, 8, device=device, dtype=dtype)
    return x, torch.rand(4, 1, 1, device=device, dtype=dtype) + 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_with_broadcasting(snake, device, dtype):
    with bridge.trace() as launches:
        bridge.check(snake, reference, *inputs(device, dtype), grad=True)
    assert "snake" in launches[0].name
    if dtype is torch.float32:
        assert_compiles(launches[1].kernel, [80])


def test_every_rule(device):
    sums = " + ".join(f"{i + 1} * ({cuda})" for i, cuda in enumerate(RULES))
    op = bridge.elementwise(
        f"template <class T> __device__ T f(T x, T z) {{ return {sums}; }}", "f"
    )
    in_torch = " + ".join(f"{i + 1} * ({formula})" for i, formula in enumerate(RULES.values()))
    x = 0.1 + 0.8 * torch.rand(200, device=device, dtype=torch.float64)
    bridge.check(op, eval(f"lambda x, z: {in_torch}"), x, torch.randn_like(x), grad=True)


def test_an_infinite_derivative_stays_in_its_argument(device):
    op = bridge.elementwise(
        "template <class T> __device__ T f(T x, T a) { return x * sqrtf(a) + x; }", "f"
    )
    x, a = torch.ones(2, device=device), torch.tensor([0.0, 4], device=device)
    grads = torch.autograd.grad(op(x.requires_grad_(), a.requires_grad_()).sum(), (x, a))
    assert [grad.tolist() for grad in grads] == [[1, 3], [torch.inf, 0.25]]


def test_dtypes_layouts_and_numbers_are_as_in_torch(snake, device):
    x, a = inputs(device)
    last = x.bfloat16().contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        mixed = snake(last, a)
    assert (mixed.dtype, mixed.stride()) == (torch.float32, last.stride())
    torch.testing.assert_close(mixed, reference(last.float(), a))
    whole, scalar = torch.arange(8, device=device), torch.tensor(0.5)
    torch.testing.assert_close(snake(whole, a=2), reference(whole, 2))
    torch.testing.assert_close(snake(whole.half(), scalar), reference(whole, scalar).half())
    assert snake(x[:0], a).shape == (0, 4, 5, 8)


def test_plain_parameters_take_numbers(device):
    source = """template <typename T> __device__ T power(const T& x, int n, float scale) {
      T y = SIGN * scale;
      for (int i = 0; i < n; ++i) y *= x;
      return y;
    }"""
    op, x = bridge.elementwise(source, "power", {"SIGN": -1}), torch.randn(9, device=device)
    bridge.check(lambda x: op(x, 3, 0.5), lambda x: -0.5 * x**3, x, grad=True)
    for args, message in [
        ((x, 2.5, 1), "an integer"),
        ((x, 2, x), "a number"),
        ((x,), "x, n, scale"),
    ]:
        with pytest.raises(TypeError, match=message):
            op(*args)


def test_second_derivatives_and_torch_func(snake, device):
    x = torch.randn(6, device=device, dtype=torch.float64, requires_grad=True)
    a = torch.rand_like(x).add(0.5).requires_grad_()

    def results(function):
        (first,) = torch.autograd.grad(function(x, a).sum(), x, create_graph=True)
        tangent = torch.func.jvp(lambda x: function(x, a), (x,), (a,))[1]
        each = torch.func.vmap(torch.func.grad(function))(x, a)
        return torch.autograd.grad(first.square().sum(), (x, a)), tangent, each

    torch.testing.assert_close(results(snake), results(reference))


def test_compiled_copied_and_outside_the_emulator(snake):
    op = pickle.loads(pickle.dumps(copy.deepcopy(snake)))
    x, a = torch.randn(6), torch.rand(6) + 0.5
    torch.compiler.reset()
    compiled = torch.compile(lambda x, a: op(x, a) * op(x, 2), backend="aot_eager", fullgraph=True)
    bridge.check(compiled, lambda x, a: reference(x, a) * reference(x, 2), x, a, grad=True)
    bridge.check(op, reference, x, a, grad=True)


def test_it_joins_the_chains_of_fuse(snake, device):
    other = bridge.elementwise(
        "template <class T> __device__ T half(T x, float k) { return x / k; }", "half"
    )

    class Block(torch.nn.Module):
        def __init__(self, snake, half):
            super().__init__()
            self.snake, self.half_of = snake, half
            self.a = torch.nn.Parameter(torch.linspace(0.5, 1.5, 4, device=device).view(4, 1, 1))

        def forward(self, x):
            return self.half_of(self.snake(x.tanh(), self.a), 2).sum(-1)

    fused, x = models.fuse(Block(snake, other), strict=True), inputs(device)[0]
    with bridge.trace() as launches, torch.no_grad():
        fused(x)
    assert len(launches) == 1
    bridge.check(fused, Block(reference, torch.div), x, grad=True)
    # With no kernels asked for, the chain's formula calls the op.
    plain = models.fuse(Block(snake, other).cpu(), strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridge.modes.state.emulating", False)
        bridge.check(plain, Block(reference, torch.div).cpu(), x.cpu(), grad=True)


def test_faulty_functions_are_refused_at_once():
    with pytest.raises(ValueError, match="Those of that form: snake"):
        bridge.elementwise(SNAKE, "adder")
    with pytest.raises(CompileError, match=r"\(4\): error: identifier \"b\""):
        bridge.elementwise(SNAKE.replace("/ a", "/ b"), "snake")
    with pytest.raises(
        CompileError, match=r"CkDual<float>.*float"
    ):  # It would lose its derivative.
        bridge.elementwise(SNAKE.replace("return x", "return float(x)"), "snake")
