// Finds the scales of a tensor's blocks, and rounds each block while it is in the cache. The lanes
// run across the blocks. The generated prelude defines Scale, a BlockScale of some lane type.
#include "strided.h"
#include "tasks.h"

namespace mpbench {
namespace {

using V = Doubles;
constexpr int kWidth = kLanes<V>;
constexpr int kVectors = 16;  // at once, so that each of a block's members is read in whole lines

// Takes `count` blocks from `first` on. With `whole`, they lie side by side and fill a vector.
template <bool whole>
MP_INLINE void scale_blocks(const Scaling& job, const i64* offsets, i64 first, int count) {
  const int last = job.axes.rank - 1, vectors = ceil_div(count, kWidth);
  const i64 source_step = whole ? 1 : job.axes.stride[kSource][last];
  const i64 target_step = whole ? 1 : job.axes.stride[kTarget][last];
  const i64 other_step = job.axes.stride[kOther][last];
  const i64 logical_step = job.axes.stride[kLogical][last];
  // The last of whole vectors overlaps the one before it.
  auto start = [&](int v)
                   MP_LAMBDA { return whole ? least(v * kWidth, count - kWidth) : v * kWidth; };
  auto lanes = [&](int v) MP_LAMBDA { return whole ? kWidth : least(kWidth, count - v * kWidth); };
  auto read = [&](i64 member, int v) MP_LAMBDA {
    const float* row = job.source + offsets[kSource] + member * job.members.stride[kSource][0];
    return load_strided<V>(row + start(v) * source_step, source_step, lanes(v));
  };

  Scale<V> scales[kVectors];
  for (int v = 0; v < vectors; v++) {
    Range<V> range;
    for (i64 member = 0; member < job.members.count; member++) range.take(read(member, v));
    V tensor_scale{};
    if (job.tensor_scales) {
      const double* row = job.tensor_scales + offsets[kOther];
      tensor_scale = load_strided<V>(row + start(v) * other_step, other_step, lanes(v));
    }
    scales[v] = Scale<V>::of(job, range, tensor_scale);
    if (job.scales)
      std::memcpy(job.scales + first + start(v), &scales[v].scale, lanes(v) * sizeof(double));
    if (job.zero_points)
      store_strided(job.zero_points + first + start(v), scales[v].zero_point, 1, lanes(v));
  }
  if (!job.target) return;

  Bits<V> lane_index{};
  for (int i = 0; i < kWidth; i++) lane_index[i] = offsets[kLogical] + i * logical_step;
  for (i64 member = 0; member < job.members.count; member++) {
    float* row = job.target + offsets[kTarget] + member * job.members.stride[kTarget][0];
    const i64 logical = member * job.members.stride[kLogical][0];
    for (int v = 0; v < vectors; v++) {
      const Bits<V> index = lane_index + u64(logical + start(v) * logical_step);
      const V rounded = scales[v].round(job, read(member, v), index);
      store_strided(row + start(v) * target_step, rounded, target_step, lanes(v));
    }
  }
}

// Has its own copy of the job, which no store to the target can change.
__attribute__((noinline)) void scale_span(const Scaling job, i64 begin, i64 end) {
  const int last = job.axes.rank - 1;
  const auto& strides = job.axes.stride;
  const bool side_by_side = strides[kSource][last] == 1 && strides[kTarget][last] == 1;
  for_each_stretch(job.axes, begin, end, [&](const i64* row, i64 first, i64 length) MP_LAMBDA {
    for (i64 at = 0, count; at < length; at += count) {
      count = least<i64>(kVectors * kWidth, length - at);
      if (const i64 left = length - at - count; left > 0 && left < kWidth) count -= kWidth;
      i64 offsets[4];
      for (int i = 0; i < 4; i++) offsets[i] = row[i] + at * strides[i][last];
      if (side_by_side && count >= kWidth) scale_blocks<true>(job, offsets, first + at, count);
      else scale_blocks<false>(job, offsets, first + at, count);
    }
  });
}

}  // namespace

MP_EXPORT bool run(const Scaling& job, const Pool& pool) {
  run_spans(pool, job.axes.count, job.members.count,
            [&](i64 begin, i64 end) { scale_span(job, begin, end); });
  return true;
}

}  // namespace mpbench
