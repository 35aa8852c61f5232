// Finds the range of each group of a tensor's elements, with one thread for each slice. A group's
// slices take its members in turn, so that neighbouring threads read neighbouring elements.
#include "places.cuh"

namespace mpbench {

extern "C" __global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Extremes job) {
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, group = thread / job.slices;
  if (group >= job.axes.count) return;
  const float* source = job.source + locate(job.axes, group).at[kSource];
  Range<float> range;
#pragma unroll 4
  for (i64 member = thread % job.slices; member < job.members.count; member += job.slices)
    range.take(__ldg(source + locate(job.members, member).at[kSource]));
  job.ends[2 * thread] = range.low, job.ends[2 * thread + 1] = range.high;
}

}  // namespace mpbench
