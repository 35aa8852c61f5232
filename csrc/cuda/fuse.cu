// Takes each element through a chain of steps. The generated prelude defines Real and FusionPlan.
#include "places.cuh"

namespace mpbench {

extern "C" __global__ void __launch_bounds__(kThreads)
    run(const __grid_constant__ Fusing<Real> job) {
  using Steps = Fused<Real, FusionPlan>;
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= job.axes.count) return;
  const Steps steps{job.operand, job.sum, job.other};
  const Place place = locate(job.axes, index);
  Real x = steps.enter(job.source[place.at[kSource]]);
#pragma unroll
  for (int number = 0; number < Steps::steps; number++)
    x = steps.step(number, x, job.other[place.at[kOther] + number * job.other_gap]);
  job.target[place.at[kTarget]] = canonical(float(steps.leave(x)));
}

}  // namespace mpbench
