// Rounds strided tensors into another. The generated prelude defines Real, Source, Other,
// ElementStyle, kOperation and kHasZeroPoint.
#include "strided.h"
#include "tasks.h"
#include "transpose.h"

namespace mpbench {
namespace {

using V = VectorOf<Real>;
constexpr int kWidth = kLanes<V>;
constexpr int kSquare = kLanes<Floats>;
constexpr bool kHasOther = kOperation > Operation::Narrow;

// Rounds `length` elements along the last axis, from these offsets on, but for the source's.
template <bool keep_zero_sign>
MP_INLINE void round_row(const Rounding<Real>& job, const Grid<Real>& grid, const Source* source,
                         i64 source_step, const i64* offsets, i64 length) {
  const int last = job.axes.rank - 1;
  const i64 target_step = job.axes.stride[kTarget][last];
  const i64 other_step = job.axes.stride[kOther][last];
  const i64 logical_step = job.axes.stride[kLogical][last];
  const Other* other = static_cast<const Other*>(job.other) + offsets[kOther];
  const float* zero_points = job.zero_points + offsets[kOther];
  float* target = job.target + offsets[kTarget];
  const u64 seed = job.seed;
  const Real top_code = job.top_code;
  Bits<V> lane_index{};
  if constexpr (ElementStyle::mode == Mode::Stochastic)
    for (int i = 0; i < kWidth; i++) lane_index[i] = offsets[kLogical] + i * logical_step;
  auto round = [&](V x, i64 at, int count) MP_LAMBDA {
    V y{};
    CodeRange<V> codes{V{}, top_code};
    if constexpr (kHasOther) y = load_strided<V>(other + at * other_step, other_step, count);
    if constexpr (kHasZeroPoint)
      codes.zero_point = load_strided<V>(zero_points + at * other_step, other_step, count);
    const Bits<V> index = lane_index + Lane<V>::Word(at * logical_step);
    return round_element<ElementStyle, kOperation, kHasZeroPoint>(grid, x, y, seed, index,
                                                                  keep_zero_sign, codes);
  };

  if (source_step == 1 && target_step == 1 && length >= kWidth) {
    // The last vector overlaps the one before it.
    const i64 final = length - kWidth;
    for (i64 at = 0; at < final; at += kWidth)
      store(target + at, round(load<V>(source + at), at, kWidth));
    store(target + final, round(load<V>(source + final), final, kWidth));
    return;
  }
  for (i64 at = 0; at < length; at += kWidth) {
    const int count = least<i64>(kWidth, length - at);
    const V x = load_strided<V>(source + at * source_step, source_step, count);
    store_strided(target + at * target_step, round(x, at, count), target_step, count);
  }
}

template <bool keep_zero_sign>
__attribute__((noinline)) void round_span(const Rounding<Real>& job, i64 begin, i64 end) {
  const Grid<Real> grid = job.grid;
  const auto* source = static_cast<const Source*>(job.source);
  const i64 step = job.axes.stride[kSource][job.axes.rank - 1];
  for_each_stretch(job.axes, begin, end, [&](const i64* offsets, i64, i64 length) MP_LAMBDA {
    round_row<keep_zero_sign>(job, grid, source + offsets[kSource], step, offsets, length);
  });
}

// Where the source runs across the target's rows, as when channels are put last, squares of it are
// transposed first. `rows` is the job's axes but for the last, and `begin` and `end` count them.
template <bool keep_zero_sign>
__attribute__((noinline)) void round_across(const Rounding<Real>& job, const Axes& rows, i64 begin,
                                            i64 end) {
  const Grid<Real> grid = job.grid;
  const auto* source = static_cast<const Source*>(job.source);
  const int last = job.axes.rank - 1;
  const i64 length = job.axes.size[last], step = job.axes.stride[kSource][last];
  constexpr int kRows = 16 * kSquare;
  i64 starts[4][kRows];
  for (i64 first = begin; first < end; first += kRows) {
    const int count = least<i64>(kRows, end - first);
    for (int i = 0; i < 4; i++) list_offsets(rows, i, first, count, starts[i]);
    auto round_from = [&](const Source* from, i64 from_step, int row, i64 at) MP_LAMBDA {
      i64 offsets[4];
      for (int i = 0; i < 4; i++) offsets[i] = starts[i][row] + at * job.axes.stride[i][last];
      round_row<keep_zero_sign>(job, grid, from, from_step, offsets, kSquare);
    };
    for (i64 next = 0; next < length; next += kSquare) {
      const i64 at = least(next, length - kSquare);  // the last square overlaps the one before it
      for (int row = 0; row < count;) {
        const Source* corner = source + starts[kSource][row] + at * step;
        if (row + kSquare > count || !is_run(starts[kSource] + row, kSquare)) {
          round_from(corner, step, row++, at);
          continue;
        }
        Source square[kSquare][kSquare];
        transpose<Floats>([&](int i) { return corner + i * step; },
                          [&](int i) { return square[i]; });
        for (int i = 0; i < kSquare; i++) round_from(square[i], 1, row++, at);
      }
    }
  }
}

}  // namespace

MP_EXPORT bool run(const Rounding<Real>& job, const Pool& pool) {
  if (kOperation == Operation::Round) {
    Axes rows = job.axes;
    const int last = --rows.rank;
    const i64 length = rows.size[last];
    if (last > 0 && length >= kSquare && rows.stride[kSource][last - 1] == 1 &&
        rows.stride[kTarget][last] == 1) {
      const auto round = job.keep_zero_sign ? round_across<true> : round_across<false>;
      run_spans(pool, job.axes.count / length, length,
                [&](i64 begin, i64 end) { round(job, rows, begin, end); });
      return true;
    }
  }
  const auto round = job.keep_zero_sign ? round_span<true> : round_span<false>;
  run_spans(pool, job.axes.count, 1, [&](i64 begin, i64 end) { round(job, begin, end); });
  return true;
}

}  // namespace mpbench
