// Reducers. Each is a state of SIZE words, and gives:
//   empty()         the state of no elements
//   of(x, count)    the state of the first `count` elements of a short array
//   merge(a, b)     the state of the elements of both
// and one nested struct for each result that it can finish to. Define Real before including this.
#pragma once
#include "pointwise.cuh"

namespace ck {
namespace reducer {

#define CK_STEP static __device__ __forceinline__

// The reducer of an associative pointwise op that has an identity().
template <class Op> struct Fold {
  static constexpr int SIZE = 1;
  Real word[SIZE];

  CK_STEP Fold empty() { return {{Op::identity()}}; }
  CK_STEP Fold merge(Fold a, Fold b) { return {{Op::value(a.word[0], b.word[0])}}; }

  template <int N> CK_STEP Fold of(const Real (&x)[N], int count) {
    Real result = count > 0 ? x[0] : Op::identity();
#pragma unroll
    for (int i = 1; i < N; ++i) {
      if (i < count) result = Op::value(result, x[i]);
    }
    return {{result}};
  }

  struct Value {
    CK_STEP Real value(Fold state) { return state.word[0]; }
  };
};

using Sum = Fold<op::Add>;
using Prod = Fold<op::Mul>;
using Max = Fold<op::Maximum>;
using Min = Fold<op::Minimum>;

// The position of the first of the largest elements, or with a SIGN of -1 of the smallest. A NaN
// beats any number. It takes each element's position as a second operand.
template <int SIGN> struct Winner {
  static constexpr int SIZE = 2;
  enum { BEST, POSITION };
  Real word[SIZE];

  CK_STEP Winner empty() { return {{-infinity<Real>(), infinity<Real>()}}; }

  CK_STEP Winner merge(Winner a, Winner b) {
    const Real first = a.word[BEST], second = b.word[BEST];
    const bool is_tie = first == second || (first != first && second != second);
    const bool a_wins = is_tie ? a.word[POSITION] < b.word[POSITION] : first > second || first != first;
    return {{a_wins ? first : second, a_wins ? a.word[POSITION] : b.word[POSITION]}};
  }

  template <int N> CK_STEP Winner of(const Real (&x)[N], const Real (&position)[N], int count) {
    Winner result = empty();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) result = merge(result, {{SIGN > 0 ? x[i] : -x[i], position[i]}});
    }
    return result;
  }

  struct Value {
    CK_STEP Real value(Winner state) { return state.word[POSITION]; }
  };
};

using Argmax = Winner<1>;
using Argmin = Winner<-1>;

// Count, mean and sum of squared deviations, merged as by Chan, Golub and LeVeque: nothing cancels
// when the mean is large beside the spread.
struct Moments {
  static constexpr int SIZE = 3;
  enum { COUNT, MEAN, SQUARES };
  Real word[SIZE];

  CK_STEP Moments empty() { return {{0, 0, 0}}; }

  template <int N> CK_STEP Moments of(const Real (&x)[N], int count) {
    Real shifted = 0, squares = 0;
#pragma unroll
    for (int i = 1; i < N; ++i) {
      if (i < count) shifted += x[i] - x[0];
    }
    const Real mean = count > 0 ? fma(shifted, op::quick_reciprocal(Real(count)), x[0]) : Real(0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) squares = fma(x[i] - mean, x[i] - mean, squares);
    }
    return {{Real(count), mean, squares}};
  }

  CK_STEP Moments merge(Moments a, Moments b) {
    const Real count = a.word[COUNT] + b.word[COUNT];
    const Real share = a.word[COUNT] == 0 ? Real(1) : b.word[COUNT] * op::quick_reciprocal(count);
    const Real gap = b.word[MEAN] - a.word[MEAN];
    const Real squares = fma(gap * share, gap * a.word[COUNT], a.word[SQUARES] + b.word[SQUARES]);
    return {{count, fma(gap, share, a.word[MEAN]), squares}};
  }

  struct Mean {
    CK_STEP Real value(Moments state) { return state.word[MEAN]; }
  };
  struct Variance {
    CK_STEP Real value(Moments state) { return state.word[SQUARES] / state.word[COUNT]; }
  };
};

// The largest element, and the sum of exp(x - largest).
struct Softmax {
  static constexpr int SIZE = 2;
  enum { PEAK, TOTAL };
  Real word[SIZE];

  CK_STEP Softmax empty() { return {{-infinity<Real>(), 0}}; }

  // A thread may see only -inf, and -inf - -inf would poison the row.
  CK_STEP Real shift(Real peak) { return fabs(peak) == infinity<Real>() ? Real(0) : peak; }

  template <int N> CK_STEP Softmax of(const Real (&x)[N], int count) {
    const Real peak = Max::of(x, count).word[0];
    Real total = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) total += i < count ? op::quick_exp(x[i] - shift(peak)) : Real(0);
    return {{peak, total}};
  }

  CK_STEP Softmax merge(Softmax a, Softmax b) {
    const bool a_leads = a.word[PEAK] >= b.word[PEAK];
    const Real peak = op::Maximum::value(a.word[PEAK], b.word[PEAK]);
    const Real scale = op::quick_exp((a_leads ? b.word[PEAK] : a.word[PEAK]) - shift(peak));
    const Real leading = a_leads ? a.word[TOTAL] : b.word[TOTAL];
    return {{peak, fma(a_leads ? b.word[TOTAL] : a.word[TOTAL], scale, leading)}};
  }

  struct Peak {
    CK_STEP Real value(Softmax state) { return state.word[PEAK]; }
  };
  struct Total {
    // As in torch, the softmax of a row with an infinite peak is NaN throughout.
    CK_STEP Real value(Softmax state) {
      return fabs(state.word[PEAK]) == infinity<Real>() ? quiet_nan<Real>() : state.word[TOTAL];
    }
  };
  struct Logsumexp {
    CK_STEP Real value(Softmax state) {
      const Real peak = state.word[PEAK];
      return fabs(peak) == infinity<Real>() ? peak : peak + log(state.word[TOTAL]);
    }
  };
};

#undef CK_STEP

}  // namespace reducer
}  // namespace ck
