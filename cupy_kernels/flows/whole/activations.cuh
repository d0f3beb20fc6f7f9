// A conditioner's activations, chosen at run time. `number` is a slope, an alpha or a beta.
#pragma once
#include "pointwise.cuh"

namespace ck::whole {

// ACTIVATIONS of description.py, after IDENTITY.
enum Activation {
  IDENTITY, RELU, LEAKY_RELU, ELU, TANH, SIGMOID, SILU, GELU, GELU_TANH, SOFTPLUS, MISH
};
constexpr Real SOFTPLUS_THRESHOLD = 20;

// The activations up to TANH, whose slope shows in their result. A product applies these itself,
// and keeps only the result.
template <int N> __device__ __forceinline__ void activate(int function, Real number, Real (&x)[N]) {
  const auto all = [&](auto f) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = f(x[i]);
  };
  if (function == RELU) all([](Real v) { return op::Relu::value(v); });
  else if (function == TANH) all([](Real v) { return op::Tanh::value(v); });
  else if (function == LEAKY_RELU) all([&](Real v) { return op::LeakyRelu::value(v, number); });
  else if (function == ELU) all([&](Real v) { return op::Elu::value(v, number); });
}

// `grad` times the slope of one of those, where its result is y.
__device__ __forceinline__ Real through_result(int function, Real number, Real grad, Real y) {
  if (function == RELU) return op::Relu::grad0(grad, y);
  if (function == TANH) return grad * fma(-y, y, Real(1));
  if (function == IDENTITY || y > 0) return grad;
  return grad * (function == ELU ? y + number : number);
}

__device__ __forceinline__ Real activation(int function, Real number, Real x) {
  switch (function) {
    case SIGMOID: return op::Sigmoid::value(x);
    case SILU: return op::Silu::value(x);
    case GELU: return op::Gelu::value(x);
    case GELU_TANH: return op::GeluTanh::value(x);
    case SOFTPLUS: return op::Softplus::value(x, number, SOFTPLUS_THRESHOLD);
    case MISH: return op::Mish::value(x);
  }
  Real one[1] = {x};
  activate(function, number, one);
  return one[0];
}

// `grad` times the slope of any activation at x.
__device__ __forceinline__ Real through(int function, Real number, Real grad, Real x) {
  switch (function) {
    case RELU: return op::Relu::grad0(grad, x);
    case LEAKY_RELU: return op::LeakyRelu::grad0(grad, x, number);
    case ELU: return op::Elu::grad0(grad, x, number);
    case TANH: return op::Tanh::grad0(grad, x);
    case SIGMOID: return op::Sigmoid::grad0(grad, x);
    case SILU: return op::Silu::grad0(grad, x);
    case GELU: return op::Gelu::grad0(grad, x);
    case GELU_TANH: return op::GeluTanh::grad0(grad, x);
    case SOFTPLUS: return op::Softplus::grad0(grad, x, number, SOFTPLUS_THRESHOLD);
    default: return op::Mish::grad0(grad, x);
  }
}

}  // namespace ck::whole
