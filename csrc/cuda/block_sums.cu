// Products of factors in blocks: a contraction for each block, whose sums are scaled and added up
// while they are in registers. Blocks are short, so threads read them through the cache and never
// wait for each other. The generated prelude defines Real, KernelPlan and Shape.
#include "engines.cuh"

namespace mpbench {

constexpr int kRows = Shape::thread_rows, kColumns = Shape::thread_columns;
constexpr int kSums = kRows * kColumns;
constexpr int kAcross = Shape::columns / kColumns, kDown = Shape::rows / kRows;
static_assert(kAcross * kDown == kThreads);

// Where a thread's rows of a, or its columns of b, lie in each tensor.
template <int count>
struct Lines {
  const float* elements[count];
  const double* scales[count];
  i64 out[count];

  // Lists every `step`th line from `first` on, for the factor `side`.
  MP_INLINE Lines(const BlockContraction<Real>& whole, int side, i64 batch, i64 first, int step) {
    const Job& job = whole.block;
    const BlockScales& all = whole.scales;
    const bool is_a = side == kA;
    const Place start = locate(job.batch, batch), scale_start = locate(all.batch, batch);
#pragma unroll
    for (int i = 0; i < count; i++) {
      const Place place = locate(is_a ? job.rows : job.columns, first + i * step);
      const Place scale_place = locate(is_a ? all.rows : all.columns, first + i * step);
      elements[i] = (is_a ? job.a : job.b) + start.at[side] + place.at[side];
      scales[i] = (is_a ? all.a : all.b) + scale_start.at[side] + scale_place.at[side];
      out[i] = place.at[kOut] + (is_a ? start.at[kOut] : 0);
    }
  }
};

// Computes one block's sums. The quick pass returns false if any of them needs the careful one.
template <bool careful>
MP_INLINE bool pass(const Job& job, u64 seed, const Lines<kRows>& a, const Lines<kColumns>& b,
                    const Place& block, State (&sums)[kSums]) {
  ScalarEngine<careful> engine(job, seed);
#pragma unroll
  for (int i = 0; i < kSums; i++)
    sums[i] = engine.start(a.out[i / kColumns] + b.out[i % kColumns], 0);
  i64 a_offset = block.at[kA], b_offset = block.at[kB];
#pragma unroll(careful ? 1 : 2)
  for (int k = 0; k < job.terms.count; k++) {
#pragma unroll
    for (int i = 0; i < kSums; i++)
      engine.step(sums[i], __ldg(a.elements[i / kColumns] + a_offset),
                  __ldg(b.elements[i % kColumns] + b_offset), k);
    engine.end_term(sums, k);
    a_offset += job.terms.stride[kA][0], b_offset += job.terms.stride[kB][0];
  }
  bool needs_care = false;
#pragma unroll
  for (int i = 0; i < kSums; i++) {
    needs_care |= engine.needs_care(sums[i]);
    sums[i] = engine.result(sums[i], 0);
  }
  return careful || !needs_care;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    run(const __grid_constant__ BlockContraction<Real> whole) {
  const Job& job = whole.block;
  const u32 row_blocks = (job.rows.count + Shape::rows - 1) / Shape::rows;
  const u32 column_blocks = (job.columns.count + Shape::columns - 1) / Shape::columns;
  const i64 batch = blockIdx.x / row_blocks / column_blocks;
  const i64 first_row = i64(blockIdx.x % row_blocks) * Shape::rows + threadIdx.x / kAcross;
  const i64 first_column =
      i64(blockIdx.x / row_blocks % column_blocks) * Shape::columns + threadIdx.x % kAcross;
  if (first_row >= job.rows.count || first_column >= job.columns.count) return;
  const Lines<kRows> a(whole, kA, batch, first_row, kDown);
  const Lines<kColumns> b(whole, kB, batch, first_column, kAcross);

  float totals[kSums];
#pragma unroll
  for (int i = 0; i < kSums; i++) totals[i] = -0.f;  // which leaves the first sum as it is
#pragma unroll 1
  for (i64 number = 0; number < whole.scales.blocks.count; number++) {
    const Place block = locate(whole.scales.blocks, number);
    const u64 seed = job.seed + number * whole.scales.seed_step;
    State sums[kSums];
    bool is_done = false;
    if constexpr (KernelPlan::has_quick) is_done = pass<false>(job, seed, a, b, block, sums);
    if (!is_done) pass<true>(job, seed, a, b, block, sums);
    const auto unit = Mac<Real, KernelPlan, true>::of(job, seed);
#pragma unroll
    for (int i = 0; i < kSums; i++) {
      const double scale = __ldg(a.scales[i / kColumns] + block.at[kScalesOf + kA]) *
                           __ldg(b.scales[i % kColumns] + block.at[kScalesOf + kB]);
      totals[i] += float(unit.finish(sums[i], job, 0)) * float(scale);
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; i++) {
    const int row = i / kColumns, column = i % kColumns;
    if (first_row + row * kDown < job.rows.count &&
        first_column + column * kAcross < job.columns.count)
      job.out[a.out[row] + b.out[column]] = canonical(totals[i]);
  }
}

}  // namespace mpbench
