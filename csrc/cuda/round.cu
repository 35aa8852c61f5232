// Rounds strided tensors into another. The generated prelude defines Real, Source, Other,
// ElementStyle, kOperation and kHasZeroPoint.
#include "places.cuh"

namespace mpbench {

constexpr int kElementsPerThread = 4;  // loads in flight; cuda_shapes.py has the same

extern "C" __global__ void __launch_bounds__(kThreads)
    run(const __grid_constant__ Rounding<Real> job) {
  const i64 first = i64(blockIdx.x) * kThreads * kElementsPerThread + threadIdx.x;
  Place places[kElementsPerThread];
  Real values[kElementsPerThread], others[kElementsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kElementsPerThread; i++) {
    places[i] = locate(job.axes, first + i * kThreads);
    values[i] = static_cast<const Source*>(job.source)[places[i].at[kSource]];
    if constexpr (kOperation > Operation::Narrow)
      others[i] = static_cast<const Other*>(job.other)[places[i].at[kOther]];
  }
#pragma unroll
  for (int i = 0; i < kElementsPerThread; i++) {
    if (first + i * kThreads >= job.axes.count) break;
    CodeRange<Real> codes{0, job.top_code};
    if constexpr (kHasZeroPoint) codes.zero_point = job.zero_points[places[i].at[kOther]];
    const Real rounded = round_element<ElementStyle, kOperation, kHasZeroPoint>(
        job.grid, values[i], others[i], job.seed, places[i].at[kLogical], job.keep_zero_sign,
        codes);
    job.target[places[i].at[kTarget]] = canonical(float(rounded));
  }
}

}  // namespace mpbench
