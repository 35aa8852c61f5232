// Rounds strided tensors into another. The generated prelude defines Real, Source, Other,
// ElementStyle and kOperation.
#include <initializer_list>

#include "tasks.h"

namespace mpbench {
namespace {

using V = VectorOf<Real>;
constexpr int kWidth = kLanes<V>;
constexpr i64 kTaskElements = 1 << 15;
constexpr i64 kRowsAtOnce = 128;
constexpr bool kHasOther = kOperation > Operation::Narrow;

// Rounds elements `begin` to `end` of one row, which runs along the last axis.
template <bool keep_zero_sign>
MP_INLINE void round_row(const Rounding<Real>& job, const Grid<Real>& grid, const Source* source,
                         float* target, const Other* other, i64 logical, i64 begin, i64 end) {
  const int last = job.axes.rank - 1;
  const i64 source_step = job.axes.stride[kSource][last];
  const i64 target_step = job.axes.stride[kTarget][last];
  const i64 other_step = job.axes.stride[kOther][last];
  const i64 logical_step = job.axes.stride[kLogical][last];
  const u64 seed = job.seed;
  Bits<V> lane_index{};
  if constexpr (ElementStyle::mode == Mode::Stochastic)
    for (int i = 0; i < kWidth; i++) lane_index[i] = logical + i * logical_step;
  auto round = [&](V x, i64 at, int count) __attribute__((always_inline)) {
    V y{};
    if constexpr (kHasOther) {
      const Other* from = other + at * other_step;
      if (other_step == 0) y = splat<V>(*from);
      else if (other_step == 1 && count == kWidth) y = load<V>(from);
      else y = gather<V>(from, count, [&](int i) { return i * other_step; });
    }
    Bits<V> index = lane_index + Lane<V>::Word(at * logical_step);
    return round_element<ElementStyle, kOperation>(grid, x, y, seed, index, keep_zero_sign);
  };

  if (source_step == 1 && target_step == 1 && end - begin >= kWidth) {
    // The last vector overlaps the one before it.
    const i64 final = end - kWidth;
    for (i64 at = begin; at < final; at += kWidth)
      store(target + at, round(load<V>(source + at), at, kWidth));
    store(target + final, round(load<V>(source + final), final, kWidth));
    return;
  }
  for (i64 at = begin; at < end; at += kWidth) {
    const int count = least<i64>(kWidth, end - at);
    V x = gather<V>(source + at * source_step, count, [&](int i) { return i * source_step; });
    x = round(x, at, count);
    if (target_step == 1 && count == kWidth) store(target + at, x);
    else scatter(target + at * target_step, x, count, [&](int i) { return i * target_step; });
  }
}

template <bool keep_zero_sign>
__attribute__((noinline)) void round_span(const Rounding<Real>& job, const Axes& rows, i64 begin,
                                          i64 end) {
  const Grid<Real> grid = job.grid;
  const i64 length = job.axes.size[job.axes.rank - 1], end_row = ceil_div(end, length);
  const auto* source = static_cast<const Source*>(job.source);
  const auto* other = static_cast<const Other*>(job.other);
  i64 offsets[4][kRowsAtOnce];
  for (i64 first = begin / length; first < end_row; first += kRowsAtOnce) {
    const i64 count = least(kRowsAtOnce, end_row - first);
    for (int tensor : {kSource, kTarget, kOther, kLogical})
      list_offsets(rows, tensor, first, count, offsets[tensor]);
    for (i64 i = 0; i < count; i++) {
      const i64 start = (first + i) * length;
      round_row<keep_zero_sign>(job, grid, source + offsets[kSource][i],
                                job.target + offsets[kTarget][i], other + offsets[kOther][i],
                                offsets[kLogical][i], begin > start ? begin - start : 0,
                                least(length, end - start));
    }
  }
}

}  // namespace

MP_EXPORT bool run(const Rounding<Real>& job, const Pool& pool) {
  Axes rows = job.axes;
  rows.size[rows.rank - 1] = 1;
  if (rows.rank > 1) rows.rank--;
  // Long spans keep two threads from faulting in the same pages of a fresh tensor.
  const i64 total = job.axes.count, share = ceil_div(total, 4 * pool.threads);
  const i64 span = ceil_div(share, kTaskElements) * kTaskElements;
  run_tasks(pool, ceil_div(total, span), [&](i64 task) {
    auto round = job.keep_zero_sign ? round_span<true> : round_span<false>;
    round(job, rows, task * span, least(total, (task + 1) * span));
  });
  return true;
}

}  // namespace mpbench
