// Finds the scales of a tensor's blocks and rounds their elements, with one thread for each block.
// The generated prelude defines Scale, a BlockScale of some lane type.
#include "places.cuh"

namespace mpbench {

extern "C" __global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Scaling job) {
  const i64 block = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (block >= job.axes.count) return;
  const Place place = locate(job.axes, block);
  auto offset = [&](int tensor, i64 member) {
    return place.at[tensor] + member * job.members.stride[tensor][0];
  };
  Range<float> range;
  for (i64 member = 0; member < job.members.count; member++)
    range.take(__ldg(job.source + offset(kSource, member)));
  const double tensor_scale = job.tensor_scales ? job.tensor_scales[place.at[kOther]] : 0;
  const auto found = Scale<double>::of(job, {range.low, range.high}, tensor_scale);
  if (job.scales) job.scales[block] = found.scale;
  if (job.zero_points) job.zero_points[block] = found.zero_point;
  if (!job.target) return;
  for (i64 member = 0; member < job.members.count; member++) {
    const double x = __ldg(job.source + offset(kSource, member));
    job.target[offset(kTarget, member)] =
        canonical(float(found.round(job, x, offset(kLogical, member))));
  }
}

}  // namespace mpbench
