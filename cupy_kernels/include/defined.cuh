// A function of `bridge.elementwise`, or one of its derivatives, as a pointwise op of a chain.
#pragma once
#include "dual.cuh"
#include "pointwise.cuh"

namespace ck {
namespace op {

template <class Function, int... BY> struct Defined {
  template <class... Operand> static __device__ __forceinline__ Real value(Operand... x) {
    const Real arguments[] = {x...};
    return CkDerivative<Function, BY...>::call(arguments);
  }
};

template <int OPERAND, class Function, int... BY> struct Grad<Defined<Function, BY...>, OPERAND> {
  template <class... Operand> static __device__ __forceinline__ Real value(Real g, Operand... x) {
    const Real arguments[] = {x...};
    const CkDual<Real> y = CkDerivative<Function, OPERAND, BY...>::dual(arguments);
    return y.varies ? g * y.slope : Real(0);
  }
};

}  // namespace op
}  // namespace ck
