// The CPU's entry point for contractions. The generated prelude defines Real and KernelPlan.
#include "depthwise.h"
#include "planning.h"

namespace mpbench {

// Returns false if memory ran out.
MP_EXPORT bool run(const Job& job, const Pool& pool) {
  if (DepthwiseBlock::fits(job)) {
    const DepthwiseBlock::Split split(job, pool.threads);
    return run_blocks<DepthwiseBlock>(pool, split.tasks, job, split);
  }
  const Blocking plan = plan_blocks(job, pool.threads);
  const i64 tasks = job.batch.count * plan.row_blocks() * plan.column_blocks();
  return run_blocks<Block>(pool, tasks, job, plan);
}

}  // namespace mpbench
