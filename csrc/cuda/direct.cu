// A contraction with one thread for each output. A block shares one row, such as a depthwise
// channel's taps, and reads its columns straight from global memory. The generated prelude defines
// Real and KernelPlan.
#include "engines.cuh"

namespace mpbench {

struct Shared {
  float a[kThreads];
  i64 b_terms[kThreads];
  TermNumbers numbers;
};

template <bool careful>
MP_INLINE State pass(const Job& job, Shared& shared, const float* a, const float* b,
                     i64 output_index, i64 bias_offset) {
  ScalarEngine<careful> engine(job);
  State sums[1] = {engine.start(output_index, bias_offset)};
  const int most = KernelPlan::matrix_unit ? kThreads - kThreads % job.unit.terms : kThreads;
  for (i64 first = 0; first < job.terms.count; first += most) {
    const int terms = at_most(job.terms.count - first, most);
    if (threadIdx.x < terms) {
      const Place place = locate(job.terms, first + threadIdx.x);
      shared.a[threadIdx.x] = a[place.at[kA]];
      shared.b_terms[threadIdx.x] = place.at[kB];
      shared.numbers.list(job, first, place);
    }
    __syncthreads();
    if constexpr (KernelPlan::matrix_unit) {
      engine.add_instructions(sums, first, terms, [&](int k, auto each) {
        each(0, shared.a[k], __ldg(b + shared.b_terms[k]));
      });
    } else {
#pragma unroll 3
      for (int k = 0; k < terms; k++) {
        const i64 number = shared.numbers.at(first, k);
        engine.step(sums[0], shared.a[k], __ldg(b + shared.b_terms[k]), number);
        engine.end_term(sums, first + k);
      }
    }
    __syncthreads();
  }
  return engine.result(sums[0], 0);
}

extern "C" __global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  const u32 column_blocks = (job.columns.count + kThreads - 1) / kThreads, rows = job.rows.count;
  const i64 column_index = i64(blockIdx.x % column_blocks) * kThreads + threadIdx.x;
  const Place column = locate(job.columns, column_index);
  const Place row = locate(job.rows, blockIdx.x / column_blocks % rows);
  const Place batch = locate(job.batch, blockIdx.x / column_blocks / rows);
  const float* a = job.a + batch.at[kA] + row.at[kA];
  const float* b = job.b + batch.at[kB] + column.at[kB];
  const i64 out = batch.at[kOut] + row.at[kOut] + column.at[kOut];
  const i64 bias = batch.at[kBias] + row.at[kBias] + column.at[kBias];

  State sum{};
  bool needs_care = true;
  if constexpr (KernelPlan::has_quick) {
    sum = pass<false>(job, shared, a, b, out, bias);
    needs_care = __syncthreads_or(sum.taint() != 0);
  }
  if (needs_care) sum = pass<true>(job, shared, a, b, out, bias);
  if (column_index < job.columns.count) store_result(job, sum, out, bias);
}

}  // namespace mpbench
