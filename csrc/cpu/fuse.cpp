// Takes each element through a chain of steps. The generated prelude defines Real and FusionPlan.
#include "strided.h"
#include "tasks.h"

namespace mpbench {
namespace {

using V = VectorOf<Real>;
using Steps = Fused<V, FusionPlan>;
constexpr int kWidth = kLanes<V>;
constexpr int kAbreast = 4;  // vectors that take each step together, as a step waits for the last

// One stretch of the last axis.
struct Row {
  const float *source, *other;
  float* target;
  i64 source_step, other_step, target_step, other_gap;
};

// Computes `count` elements from each of these places on.
template <int vectors>
MP_INLINE void fuse(const Steps& steps, const Row& row, const i64 (&at)[vectors], int count) {
  V x[vectors];
  MP_UNROLL
  for (int i = 0; i < vectors; i++) {
    const float* source = row.source + at[i] * row.source_step;
    x[i] = steps.enter(load_strided<V>(source, row.source_step, count));
  }
  MP_UNROLL
  for (int number = 0; number < Steps::steps; number++) {
    const float* other = row.other + number * row.other_gap;
    MP_UNROLL
    for (int i = 0; i < vectors; i++) {
      const V y = load_strided<V>(other + at[i] * row.other_step, row.other_step, count);
      x[i] = steps.step(number, x[i], y);
    }
  }
  MP_UNROLL
  for (int i = 0; i < vectors; i++)
    store_strided(row.target + at[i] * row.target_step, steps.leave(x[i]), row.target_step, count);
}

// For a row of a vector at least, with no gaps. The last vectors overlap those before them.
template <int other_step>
MP_INLINE void fuse_dense(const Steps& steps, Row row, i64 length) {
  row.source_step = row.target_step = 1, row.other_step = other_step;
  for (i64 first = 0; first < length; first += kAbreast * kWidth) {
    i64 at[kAbreast];
    MP_UNROLL
    for (int i = 0; i < kAbreast; i++) at[i] = least(first + i * kWidth, length - kWidth);
    fuse(steps, row, at, kWidth);
  }
}

void fuse_span(const Fusing<Real>& job, i64 begin, i64 end) {
  const Steps steps{job.operand, job.sum, job.other};
  const int last = job.axes.rank - 1;
  for_each_stretch(job.axes, begin, end, [&](const i64* offsets, i64, i64 length) MP_LAMBDA {
    const Row row{job.source + offsets[kSource],  job.other + offsets[kOther],
                  job.target + offsets[kTarget],  job.axes.stride[kSource][last],
                  job.axes.stride[kOther][last],  job.axes.stride[kTarget][last],
                  job.other_gap};
    const bool dense = row.source_step == 1 && row.target_step == 1 && length >= kWidth;
    if (dense && row.other_step == 0) return fuse_dense<0>(steps, row, length);
    if (dense && row.other_step == 1) return fuse_dense<1>(steps, row, length);
    for (i64 at = 0; at < length; at += kWidth)
      fuse(steps, row, {at}, least<i64>(kWidth, length - at));
  });
}

}  // namespace

MP_EXPORT bool run(const Fusing<Real>& job, const Pool& pool) {
  run_spans(pool, job.axes.count, 1, [&](i64 begin, i64 end) { fuse_span(job, begin, end); });
  return true;
}

}  // namespace mpbench
