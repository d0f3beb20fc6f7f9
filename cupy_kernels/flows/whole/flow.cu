// A whole flow: each tile of 16 rows goes through all the layers, as a program says.
//
// Sizes are the program's, so one build serves every flow with the same kinds of spline.
// Defines: REAL, TENSOR_CORES, SPLINES, RELAYS, WIDE, BACKWARD and MOST_THREADS.
//
// The first D columns hold the features, and the context follows. Permutations move nothing: the
// program names other columns, and the first D entries of `tables` say where each result ends up.
using Real = REAL;
#include "dense.cuh"
#include "relay.cuh"
#include "transforms.cuh"
#include "view.cuh"

using namespace ck;
using namespace ck::whole;
using Rows = View<const Real, 2>;

// Copy this thread's row of `from` to the columns from `first` on.
__device__ __forceinline__ void read_rows(Team team, Rows from, i64 row, int count, int first) {
  team.each(count, [&](int column) {
    team[first + column] = row < from.shape[0] ? from(row, column) : Real(0);
  });
}

// The instructions other than products that make a conditioner's values. Backward runs them too.
__device__ __forceinline__ void compute(const Instruction& i, Team team, const int* table,
                                        const Real* numbers) {
  const auto set = [&](auto value) {
    team.each(i.count, [&](int j) { team[i.out + j] = value(j); });
  };
  if (i.op == GATHER) {
    set([&](int j) { return team[table[j]]; });
  } else if (i.op == ACTIVATE) {
    set([&](int j) { return activation(i.function, *numbers, team[i.in + j]); });
  } else if (i.op == SUM) {
    set([&](int j) { return team[i.in + j] + team[i.other + j]; });
  } else {
    set([&](int j) { return team[i.in + j] * op::Sigmoid::value(team[i.other + j]); });
  }
}

#if !BACKWARD
// The table has two columns for each target: its own, and that of the input unit which awaits it.
template <class Wait>
__device__ __forceinline__ void transform(const Instruction& i, Team team, const int* table,
                                          const Real* numbers, Real& log_det, Wait wait) {
  with_map(i, numbers, [&](auto map) {
    const auto columns_of = [&](int j) {
      return reinterpret_cast<const int2*>(table)[min(j, i.count - 1)];
    };
    int2 next = columns_of(team.thread() / ROWS);
    wait();
    team.each(i.count, [&](int j) {
      const int feature = next.x, echo = next.y;
      next = columns_of(j + 2 * team.warps);
      const Mapped<Real> mapped = map.forward(team[feature], team.from(i.in + j * map.parameters));
      team[feature] = mapped.value;
      if (echo != NONE) team[echo] = mapped.value;
      log_det += mapped.log_det;
    });
  });
}

// With `density`, log_det gains the standard normal's log-density of y. If there are `checkpoints`,
// they get the features before each layer and after the last, `tape_columns` for each tile.
extern "C" __global__ __launch_bounds__(MOST_THREADS) void whole_flow_forward(
    Rows x, Rows context, int context_size, const Real* __restrict__ weights,
    const int* __restrict__ program, int length, const int* __restrict__ tables,
    Real* y, Real* log_det, Real* checkpoints, int tape_columns, bool density) {
  const Team team = Team::block();
  const auto* instructions = reinterpret_cast<const Instruction*>(program);
  const int dim = x.shape[1];
  const i64 first_row = i64(blockIdx.x) * ROWS, row = first_row + team.row();
  const unsigned rows = min(x.shape[0] - first_row, i64(ROWS));
  read_rows(team, x, row, dim, 0);
  read_rows(team, context, row, context_size, dim);

  Real total = 0;  // This thread's share of its row's log-det.
  run(team, instructions, length, [&](const Instruction& i, Team team) {
    if (__builtin_expect(i.op == DENSE, true)) {
      dense<false>(i, team, weights);
    } else if (i.op == TRANSFORM) {
      transform(i, team, tables + i.table, weights + i.numbers, total, [] {});
    } else if (i.op < SAVE) {
      compute(i, team, tables + i.table, weights + i.numbers);
    } else if (RELAYS && i.op == RELAY) {
      relay(team, instructions + length + i.table, i.count, [&](auto& i, Team warp, auto wait) {
        if (__builtin_expect(i.op == DENSE, true)) {
          dense(i, warp, weights, wait);
        } else if (i.op == TRANSFORM) {
          transform(i, warp, tables + i.table, weights + i.numbers, total, wait);
        } else {
          wait();
          compute(i, warp, tables + i.table, weights + i.numbers);
        }
      });
    } else if (checkpoints) {
      save(i, team, checkpoints + first_row * tape_columns, rows);
    }
  });

  team.each(dim, [&](int column) {
    const Real z = team[tables[column]];
    if (team.row() < rows) y[row * dim + column] = z;
    if (density) total -= Real(0.5) * z * z + Real(0.9189385332046727);
  });
  // The program is done with the columns after the features, and there is one for each warp.
  total += __shfl_xor_sync(ALL_LANES, total, ROWS);
  if (team.lane < ROWS) team[dim + team.warp] = total;
  __syncthreads();
  if (team.thread() < rows) {
#pragma unroll 1
    for (int warp = 1; warp < team.warps; ++warp) total += team[dim + warp];
    log_det[row] = total;
  }
}
#else
// The instructions that pass a gradient from columns `out` back to `in` and `other`. The gradient
// of a column lies `mirror` columns after it.
__device__ __forceinline__ void pass_back(const Instruction& i, Team team, const int* table,
                                          const Real* numbers, int mirror) {
  team.each(i.count, [&](int j) {
    const Real grad = team[mirror + i.out + j];
    if (i.op == SCATTER) {
      team[mirror + table[j]] += grad;
      return;
    }
    const Real x = team[i.in + j];
    Real& grad_x = team[mirror + i.in + j];
    if (i.op == PASS_BACK) {
      grad_x += through_result(i.function, *numbers, grad, x);
    } else if (i.op == ACTIVATE_BACK) {
      grad_x += through(i.function, *numbers, grad, x);
    } else {
      const Real gate = team[i.other + j];
      grad_x += grad * op::Sigmoid::value(gate);
      team[mirror + i.other + j] += op::Sigmoid::grad0(grad * x, gate);
    }
  });
}

// Takes the rows from `start` on through the layers from the last, and computes each one's
// conditioner again from its checkpoint. If there is a `tape`, it gets what weights.cu needs.
extern "C" __global__ __launch_bounds__(MOST_THREADS) void whole_flow_backward(
    Rows grad_y, View<const Real, 1> grad_log_det, Rows context, int context_size,
    const Real* __restrict__ weights, const int* __restrict__ program, int length,
    const int* __restrict__ tables, const Real* __restrict__ checkpoints,
    int checkpoint_columns, Real* tape, int tape_columns, Real* grad_x, Real* grad_context,
    int mirror, i64 start, bool density) {
  const Team team = Team::block();
  const auto* instructions = reinterpret_cast<const Instruction*>(program);
  const int dim = grad_y.shape[1];
  const i64 first_row = start + i64(blockIdx.x) * ROWS, row = first_row + team.row();
  const unsigned rows = min(grad_y.shape[0] - first_row, i64(ROWS));
  const bool exists = team.row() < rows;
  const Real grad_row = exists ? grad_log_det(row) : Real(0);
  checkpoints += first_row * checkpoint_columns;
  read_rows(team, context, row, context_size, dim);
  team.each(context_size, [&](int column) { team[mirror + dim + column] = 0; });
  team.each(dim, [&](int column) {
    const int feature = tables[column];
    Real grad = exists ? grad_y(row, column) : Real(0);
    if (density) {
      grad -= grad_row * checkpoints[(checkpoint_columns - dim + feature) * ROWS + team.row()];
    }
    team[mirror + feature] = grad;
  });

  run(team, instructions, length, [&](const Instruction& i, Team team) {
    const int* table = tables + i.table;
    const Real* numbers = weights + i.numbers;
    if (__builtin_expect(i.op == DENSE, true)) {
      dense<false>(i, team, weights);
    } else if (__builtin_expect(i.op == DENSE_BACK, true)) {
      dense<true>(i, team, weights);
    } else if (i.op == TRANSFORM_BACK) {
      with_map(i, numbers, [&](auto map) {
        team.each(i.count, [&](int j) {
          const int feature = table[2 * j], echo = table[2 * j + 1];
          const Cells raw = team.from(i.in + j * map.parameters);
          Real& grad = team[mirror + feature];
          if (echo != NONE) grad += team[mirror + echo];
          grad = map.backward(team[feature], raw, {grad, grad_row});
        });
      });
    } else if (i.op == SAVE) {
      if (tape) save(i, team, tape + (first_row - start) * tape_columns, rows);
    } else if (i.op == RESTORE) {
      restore(i, team, checkpoints);
    } else if (i.op == CLEAR) {
      clear(i, team);
    } else if (i.op < SAVE) {
      compute(i, team, table, numbers);
    } else {
      pass_back(i, team, table, numbers, mirror);
    }
  });

  if (!exists) return;
  team.each(dim, [&](int column) { grad_x[row * dim + column] = team[mirror + column]; });
  if (!grad_context) return;
  team.each(context_size, [&](int column) {
    grad_context[row * context_size + column] = team[mirror + dim + column];
  });
}
#endif
