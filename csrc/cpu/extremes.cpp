// Finds the range of each group of a tensor's elements. A slice is a stretch of a group's members.
#include "strided.h"
#include "tasks.h"
#include "transpose.h"

namespace mpbench {
namespace {

constexpr int kWidth = kLanes<Floats>;
constexpr int kVectors = 8;  // of groups at once
constexpr i64 kTaskElements = 1 << 15;

struct Slice {
  i64 number, begin, end;

  void save(const Extremes& job, i64 group, float low, float high) const {
    float* ends = job.ends + 2 * (group * job.slices + number);
    ends[0] = low, ends[1] = high;
  }
};

// With the lanes along the members of one group.
void along_members(const Extremes& job, const Slice& slice, const float* source, i64 group) {
  const i64 step = job.members.stride[kSource][job.members.rank - 1];
  Range<Floats> even, odd;  // two, so that neither waits for its last result
  auto take_row = [&](const i64* offsets, i64, i64 length) MP_LAMBDA {
    const float* row = source + offsets[kSource];
    i64 at = 0;
    if (step == 1 && length >= kWidth) {
      for (; at + 2 * kWidth <= length; at += 2 * kWidth)
        even.take(load<Floats>(row + at)), odd.take(load<Floats>(row + at + kWidth));
      even.take(load<Floats>(row + least(at, length - kWidth)));
      odd.take(load<Floats>(row + length - kWidth));
      return;
    }
    for (; at < length; at += kWidth)
      even.take(load_strided<Floats>(row + at * step, step, least<i64>(kWidth, length - at)));
  };
  for_each_stretch(job.members, slice.begin, slice.end, take_row);
  Floats low = lesser(even.low, odd.low), high = greater(even.high, odd.high);
  constexpr auto lanes = std::make_integer_sequence<int, kWidth>{};
  MP_UNROLL
  for (int left = kWidth; left > 1; left /= 2) {
    low = lesser(zip<0>(low, low, lanes), zip<kWidth / 2>(low, low, lanes));
    high = greater(zip<0>(high, high, lanes), zip<kWidth / 2>(high, high, lanes));
  }
  slice.save(job, group, low[0], high[0]);
}

// With the lanes along `count` groups that lie side by side, as channels do when they come last.
void along_groups(const Extremes& job, const Slice& slice, const float* source, i64 group,
                  int count) {
  const i64 step = job.members.stride[kSource][job.members.rank - 1];
  const int vectors = ceil_div(count, kWidth);
  auto first_of = [&](int v) { return least(v * kWidth, count - kWidth); };  // the last overlaps
  Range<Floats> ranges[kVectors];
  for_each_stretch(job.members, slice.begin, slice.end, [&](const i64* offsets, i64, i64 length) {
    for (i64 at = 0; at < length; at++)
      for (int v = 0; v < vectors; v++)
        ranges[v].take(load<Floats>(source + offsets[kSource] + at * step + first_of(v)));
  });
  for (int v = 0; v < vectors; v++)
    for (int i = 0; i < kWidth; i++)
      slice.save(job, group + first_of(v) + i, ranges[v].low[i], ranges[v].high[i]);
}

void find(const Extremes& job, const Slice& slice, i64 begin, i64 end) {
  const i64 step = job.axes.stride[kSource][job.axes.rank - 1];
  for_each_stretch(job.axes, begin, end, [&](const i64* offsets, i64 group, i64 length) {
    for (i64 at = 0, count; at < length; at += count) {
      const float* source = job.source + offsets[kSource] + at * step;
      count = step == 1 && length - at >= kWidth ? least<i64>(kVectors * kWidth, length - at) : 1;
      if (count == 1) along_members(job, slice, source, group + at);
      else along_groups(job, slice, source, group + at, count);
    }
  });
}

}  // namespace

MP_EXPORT bool run(const Extremes& job, const Pool& pool) {
  const i64 members = ceil_div(job.members.count, job.slices);
  const bool side_by_side = job.axes.stride[kSource][job.axes.rank - 1] == 1;
  i64 groups = ceil_div(kTaskElements, members);
  if (side_by_side) groups = ceil_div(groups, kVectors * kWidth) * kVectors * kWidth;
  run_tasks(pool, ceil_div(job.axes.count, groups) * job.slices, [&](i64 task) {
    const i64 number = task % job.slices, first = task / job.slices * groups;
    const Slice slice{number, number * members, least((number + 1) * members, job.members.count)};
    find(job, slice, first, least(first + groups, job.axes.count));
  });
  return true;
}

}  // namespace mpbench
