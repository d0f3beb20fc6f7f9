// A whole flow: each block carries 16 rows through all the layers, by running a program.
//
// Sizes are the program's, so one build serves every flow with the same kinds of spline.
// Defines: REAL, TENSOR_CORES, SPLINES and BACKWARD.
//
// The first D columns hold the features. The next D hold each feature's log-det, or in backward
// the features after the layer. The context follows. Permutations move nothing: the program names
// other columns, and the first D entries of `tables` say where each result ends up.
using Real = REAL;
#include "dense.cuh"
#include "transforms.cuh"
#include "view.cuh"

using namespace ck;
using namespace ck::whole;
using Rows = View<const Real, 2>;

// No block is this large. It holds the kernel to 96 registers, so that five of 128 threads fit.
constexpr int BOUND = sizeof(Real) == 4 ? 640 : 256;

// Copy this thread's row of `from` to the columns from `first` on.
__device__ __forceinline__ void read_rows(Rows from, i64 row, int first) {
  Team(0).each(from.shape[1], [&](int column) {
    Team::at(first + column) = row < from.shape[0] ? from(row, column) : Real(0);
  });
}

// The instructions that make a conditioner's values, which backward runs too.
__device__ __forceinline__ void compute(const Instruction& i, Team team, const int* table,
                                        const Real* numbers) {
  const auto set = [&](auto value) {
    team.each(i.count, [&](int j) { Team::at(i.out + j) = value(j); });
  };
  if (i.op == DENSE) {
    dense<false>(i, team, numbers);
  } else if (i.op == GATHER) {
    set([&](int j) { return Team::at(table[j]); });
  } else if (i.op == ACTIVATE) {
    set([&](int j) { return activation(i.function, *numbers, Team::at(i.in + j)); });
  } else if (i.op == SUM) {
    set([&](int j) { return Team::at(i.in + j) + Team::at(i.other + j); });
  } else {
    set([&](int j) { return Team::at(i.in + j) * op::Sigmoid::value(Team::at(i.other + j)); });
  }
}

#if !BACKWARD
// With `density`, log_det gains the standard normal's log-density of y. If there are `checkpoints`,
// they get the features before each layer and after the last, `tape_columns` for each block.
extern "C" __global__ __launch_bounds__(BOUND) void whole_flow_forward(
    Rows x, Rows context, const Real* __restrict__ weights, const int* __restrict__ program,
    int length, const int* __restrict__ tables, Real* y, Real* log_det, Real* checkpoints,
    int tape_columns, bool density) {
  const int dim = x.shape[1];
  const i64 first_row = i64(blockIdx.x) * ROWS, row = first_row + Team::row();
  const int rows = min(x.shape[0] - first_row, i64(ROWS));
  read_rows(x, row, 0);
  read_rows(context, row, 2 * dim);
  Team(0).each(dim, [&](int column) { Team::at(dim + column) = 0; });

  run(program, length, [&](const Instruction& i, Team team) {
    if (i.op == TRANSFORM) {
      const int* table = tables + i.table;
      with_map(i, weights + i.numbers, [&](auto map) {
        team.each(i.count, [&](int j) {
          const int feature = table[2 * j], echo = table[2 * j + 1];
          const Cells raw = {i.in + j * map.parameters, Team::row()};
          const Mapped<Real> mapped = map.forward(Team::at(feature), raw);
          Team::at(feature) = mapped.value;
          Team::at(dim + feature) += mapped.log_det;
          if (echo != NONE) Team::at(echo) = mapped.value;
        });
      });
    } else if (i.op != SAVE) {
      compute(i, team, tables + i.table, weights + i.numbers);
    } else if (checkpoints) {
      save(i, team, checkpoints + first_row * tape_columns, rows);
    }
  });

  if (Team::row() >= rows) return;
  Team(0).each(dim, [&](int column) { y[row * dim + column] = Team::at(tables[column]); });
  if (threadIdx.x < ROWS) {
    double total = density ? -0.9189385332046727 * dim : 0;
    for (int column = 0; column < dim; ++column) {
      const Real z = density ? Team::at(column) : Real(0);
      total += Team::at(dim + column) - Real(0.5) * z * z;
    }
    log_det[row] = total;
  }
}
#else
// The instructions that pass a gradient from columns `out` back to `in` and `other`. The gradient
// of a column lies `mirror` columns after it.
__device__ __forceinline__ void pass_back(const Instruction& i, Team team, const int* table,
                                          const Real* numbers, int mirror) {
  team.each(i.count, [&](int j) {
    const Real grad = Team::at(mirror + i.out + j);
    if (i.op == SCATTER) {
      Team::at(mirror + table[j]) += grad;
      return;
    }
    const Real x = Team::at(i.in + j);
    Real& grad_x = Team::at(mirror + i.in + j);
    if (i.op == PASS_BACK) {
      grad_x += through_result(i.function, *numbers, grad, x);
    } else if (i.op == ACTIVATE_BACK) {
      grad_x += through(i.function, *numbers, grad, x);
    } else {
      const Real gate = Team::at(i.other + j);
      grad_x += grad * op::Sigmoid::value(gate);
      Team::at(mirror + i.other + j) += op::Sigmoid::grad0(grad * x, gate);
    }
  });
}

// Goes through the layers from the last, computing each one's conditioner again from its
// checkpoint. If there is a `tape`, it gets what weights.cu needs for the weights' gradients.
extern "C" __global__ __launch_bounds__(256, 2) void whole_flow_backward(
    Rows grad_y, View<const Real, 1> grad_log_det, Rows context, const Real* __restrict__ weights,
    const int* __restrict__ program, int length, const int* __restrict__ tables,
    const Real* __restrict__ checkpoints, int checkpoint_columns, Real* tape, int tape_columns,
    Real* grad_x, Real* grad_context, int mirror, i64 first_block, bool density) {
  const int dim = grad_y.shape[1], context_size = context.shape[1];
  const i64 first_row = (first_block + blockIdx.x) * ROWS, row = first_row + Team::row();
  const int rows = min(grad_y.shape[0] - first_row, i64(ROWS));
  const bool exists = Team::row() < rows;
  const Real grad_row = exists ? grad_log_det(row) : Real(0);
  checkpoints += first_row * checkpoint_columns;
  read_rows(context, row, 2 * dim);
  Team(0).each(context_size, [&](int column) { Team::at(mirror + 2 * dim + column) = 0; });
  Team(0).each(dim, [&](int column) {
    const int feature = tables[column];
    Real grad = exists ? grad_y(row, column) : Real(0);
    if (density) {
      grad -= grad_row * checkpoints[(checkpoint_columns - dim + feature) * ROWS + Team::row()];
    }
    Team::at(mirror + feature) = grad;
  });

  run(program, length, [&](const Instruction& i, Team team) {
    const int* table = tables + i.table;
    const Real* numbers = weights + i.numbers;
    if (i.op == DENSE_BACK) {
      dense<true>(i, team, numbers);
    } else if (i.op == TRANSFORM_BACK) {
      with_map(i, numbers, [&](auto map) {
        team.each(i.count, [&](int j) {
          const int feature = table[2 * j], echo = table[2 * j + 1];
          const Cells raw = {i.in + j * map.parameters, Team::row()};
          Real& grad = Team::at(mirror + feature);
          if (echo != NONE) grad += Team::at(mirror + echo);
          grad = map.backward(Team::at(feature), raw, {grad, grad_row});
        });
      });
    } else if (i.op == SAVE) {
      if (tape) save(i, team, tape + i64(blockIdx.x) * ROWS * tape_columns, rows);
    } else if (i.op == RESTORE) {
      restore(i, team, checkpoints);
    } else if (i.op == CLEAR) {
      clear(i, team);
    } else if (i.op < TRANSFORM) {
      compute(i, team, table, numbers);
    } else {
      pass_back(i, team, table, numbers, mirror);
    }
  });

  if (!exists) return;
  Team(0).each(dim, [&](int column) { grad_x[row * dim + column] = Team::at(mirror + column); });
  if (!grad_context) return;
  Team(0).each(context_size, [&](int column) {
    grad_context[row * context_size + column] = Team::at(mirror + 2 * dim + column);
  });
}
#endif
