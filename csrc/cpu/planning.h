// Chooses the operand that supplies the rows, and the block sizes, from a rough count of cycles.
// The choice changes the speed only.
#pragma once

#include "blocks.h"

namespace mpbench {

constexpr double kListCycles = 1.5;      // to read one factor of a row
constexpr double kPassCycles = 40;       // to enter and leave a register tile
constexpr double kThreadCycles = 10000;  // to wake the other threads

// The share of an operand's factors that are not zero, from a scattered sample.
inline double density(const Job& job, const Side& side) {
  const double work =
      double(job.batch.count) * job.rows.count * job.columns.count * job.terms.count;
  if (!kSkipZeros || work < 1e6) return 1;
  constexpr int kProbes = 10;
  i64 places[kProbes], terms[kProbes];
  for (int i = 0; i < kProbes; i++) {
    places[i] = offset_of(*side.axes, side.tensor, random_word(1, u64(i)) % side.axes->count);
    terms[i] = offset_of(job.terms, side.tensor, random_word(2, u64(i)) % job.terms.count);
  }
  int nonzero = 0;
  for (i64 place : places)
    for (i64 term : terms) nonzero += side.data[place + term] != 0;
  return double(nonzero) / (kProbes * kProbes);
}

// Cycles to move one element between a panel and a tensor.
inline double move_cycles(const Axes& axes, int tensor) {
  const int last = axes.rank - 1;
  if (axes.stride[tensor][last] != 1) return 1.6;
  return 0.4 + 1.2 * least(1.0, double(kWidth) / axes.size[last]);
}

inline double block_cycles(const Job& job, const Blocking& plan, double row_density, i64 runs) {
  const double rows = plan.block_rows, terms = job.terms.count;
  const double columns = double(plan.columns.axes->count) / plan.column_blocks();
  const i64 half_panels = ceil_div(plan.columns.axes->count, kPanelColumns / 2);
  const double panels = half_panels / 2.0 / plan.column_blocks();
  constexpr int usual_values = KernelPlan::coded ? 160 : 80;
  const double panel_term =
      plan.lookup ? rows * (row_density * kLookupStepCycles + 1.5) + usual_values * kLineCycles
                  : rows * row_density * kPanelVectors * kStepCycles;
  const double steps = terms * panel_term *
                       (plan.lookup ? ceil_div(half_panels, 2) * 2.0 / half_panels : 1) * panels;
  const double passes = rows * ceil_div(job.terms.count, kBlockTerms) * (panels + 1) * kPassCycles;
  const double packing = terms * columns * move_cycles(*plan.columns.axes, plan.columns.tensor);
  const double storing = rows * columns * move_cycles(*plan.columns.axes, kOut);
  return runs * (steps + passes + rows * terms * kListCycles + packing) + storing +
         3 * (rows + columns);
}

// With `scaled_blocks`, the job is run so many times, and looks no products up.
inline Blocking plan_blocks(const Job& job, i64 threads, i64 scaled_blocks = 0) {
  const Side sides[2] = {{job.a, kA, &job.rows}, {job.b, kB, &job.columns}};
  Blocking best{};
  double best_cycles = 1e300;
  auto consider = [&](const Blocking& plan, double row_density) {
    const i64 tasks = job.batch.count * plan.row_blocks() * plan.column_blocks();
    // Blocks take unequal times, so a thread idles for part of one at the end.
    const double rounds = ceil_div(tasks, threads) + (threads > 1 && tasks > 1 ? 0.15 : 0);
    const double cycles =
        rounds * block_cycles(job, plan, row_density, scaled_blocks ? scaled_blocks : 1) +
        (tasks > 1) * kThreadCycles;
    if (cycles < best_cycles) best = plan, best_cycles = cycles;
  };
  for (int side = 0; side < 2; side++) {
    const double row_density = density(job, sides[side]);
    const i64 row_count = sides[side].axes->count;
    for (int lookup = 0; lookup <= (KernelPlan::few_values && !scaled_blocks); lookup++) {
      const i64 fewest = ceil_div(row_count, lookup ? kLookupRows : kPlainRows);
      for (i64 parts = fewest; parts < fewest + 2 * threads; parts += 1 + (parts - fewest) / 4)
        for (int panels = 1; panels <= kBlockPanels; panels++)
          consider({sides[side], sides[1 - side], ceil_div(row_count, parts),
                    panels * kPanelColumns, bool(lookup)},
                   row_density);
    }
  }
  return best;
}

}  // namespace mpbench
