// A contraction that also finds how far its partial sums reach, on the careful pass in float64
// lanes. mpbench/kernels/partial_sums.py mirrors the structs, and gives the sum unbounded range.
#include <memory>
#include <new>

#include "tasks.h"

namespace mpbench {

template <class S>
struct Watched : S {};

// Every addition of a sum passes through its rounder, in any order of terms. This one keeps the
// extremes of its results.
template <class V, class S, bool careful, bool lagging>
struct Rounder<V, Watched<S>, careful, lagging> {
  Grid<Scalar<V>> grid;
  mutable V lowest{}, highest{};

  MP_INLINE V round(V x, Bits<V> random) const {
    // Where nothing is rounded, the format would only apply its range.
    if constexpr (S::mode != Mode::Exact) x = Rounder<V, S, careful>{grid}.round(x, random);
    lowest = lesser(lowest, x), highest = greater(highest, x);
    return x;
  }
};

struct WatchedPlan : KernelPlan {
  using Sum = Watched<KernelPlan::Sum>;
};

using V = VectorOf<Real>;
using Unit = Mac<V, WatchedPlan, true>;
constexpr int kWidth = kLanes<V>, kVectors = 4, kColumns = kVectors * kWidth;

// What some sums reached. One that is not finite counts as that, and as nothing else.
struct Reach {
  double lowest, highest;
  i64 overflows, nonfinite;

  void add(const Reach& other) {
    lowest = least(lowest, other.lowest), highest = -least(-highest, -other.highest);
    overflows += other.overflows, nonfinite += other.nonfinite;
  }
};

struct WatchedJob {
  Contraction<Real> contraction;
  double* sums;            // takes the place of the contraction's `out`
  double lowest, largest;  // a sum overflows if a partial sum is outside these
  Reach* reach;
};

// An array that is null if memory ran out.
template <class T>
std::unique_ptr<T[]> zeros(i64 count) {
  return std::unique_ptr<T[]>(new (std::nothrow) T[count]());
}

// One task: up to kColumns columns of one batch, against every row.
struct Strip {
  const WatchedJob& watched;
  const Contraction<Real>& job;
  const i64 batch;
  const int count;
  i64 b_offsets[kColumns]{}, out_offsets[kColumns]{}, bias_offsets[kColumns]{};

  Strip(const WatchedJob& watched, i64 batch, i64 first)
      : watched(watched),
        job(watched.contraction),
        batch(batch),
        count(least<i64>(kColumns, job.columns.count - first)) {
    list_offsets(job.columns, kB, first, count, b_offsets);
    list_offsets(job.columns, kOut, first, count, out_offsets);
    list_offsets(job.columns, kBias, first, count, bias_offsets);
  }

  void pack(const i64* b_terms, float* panel) const {
    const float* b = job.b + offset_of(job.batch, kB, batch);
    for (i64 k = 0; k < job.terms.count; k++)
      for (int column = 0; column < count; column++)
        panel[k * kColumns + column] = b[b_offsets[column] + b_terms[k]];
  }

  void add_row(i64 row, const i64* a_terms, const float* panel, Reach& reach) const {
    auto start_of = [&](int tensor) {
      return offset_of(job.batch, tensor, batch) + offset_of(job.rows, tensor, row);
    };
    const float* a = job.a + start_of(kA);
    const i64 out = start_of(kOut), bias_start = start_of(kBias);
    Unit unit[kVectors];
    Unit::State sum[kVectors];
    V bias[kVectors]{};
    MP_UNROLL
    for (int i = 0; i < kVectors; i++) {
      Bits<V> index{};
      for (int lane = 0; lane < kWidth; lane++) {
        index[lane] = out + out_offsets[i * kWidth + lane];
        if (job.bias) bias[i][lane] = job.bias[bias_start + bias_offsets[i * kWidth + lane]];
      }
      unit[i] = Unit::of(job);
      sum[i] = Unit::State::start(job.seed, index, bias[i]);
    }

    for (i64 k = 0, chunk_end = job.chunk; k < job.terms.count; k++) {
      const V factor = splat<V>(a[a_terms[k]]);
      MP_UNROLL
      for (int i = 0; i < kVectors; i++)
        unit[i].step(sum[i], unit[i].factor(factor), load<V>(panel + k * kColumns + i * kWidth), k);
      if (kHasChunks<WatchedPlan> && k + 1 == chunk_end) {
        MP_UNROLL
        for (int i = 0; i < kVectors; i++) unit[i].close_chunk(sum[i], k / job.chunk);
        chunk_end += job.chunk;
      }
    }

    MP_UNROLL
    for (int i = 0; i < kVectors; i++) {
      const V total = unit[i].finish(sum[i], job, bias[i]);
      const V lowest = unit[i].sums.lowest, highest = unit[i].sums.highest;
      for (int lane = 0; lane < least(kWidth, count - i * kWidth); lane++) {
        watched.sums[out + out_offsets[i * kWidth + lane]] = total[lane];
        const bool overflows = lowest[lane] < watched.lowest || highest[lane] > watched.largest;
        if (__builtin_isfinite(total[lane])) reach.add({lowest[lane], highest[lane], overflows, 0});
        else reach.nonfinite++;
      }
    }
  }
};

// Returns false if memory ran out.
MP_EXPORT bool run(const WatchedJob& watched, const Pool& pool) {
  const auto& job = watched.contraction;
  const i64 terms = job.terms.count, strips = ceil_div(job.columns.count, kColumns);
  const i64 tasks = job.batch.count * strips;
  const auto a_terms = zeros<i64>(terms), b_terms = zeros<i64>(terms);
  const auto reaches = zeros<Reach>(tasks);
  if (!a_terms || !b_terms || !reaches) return false;
  if (terms > 0) {
    list_offsets(job.terms, kA, 0, terms, a_terms.get());
    list_offsets(job.terms, kB, 0, terms, b_terms.get());
  }
  bool enough_memory = true;
  run_tasks(pool, tasks, [&](i64 task) {
    const auto panel = zeros<float>(terms * kColumns);
    if (!panel) return __atomic_store_n(&enough_memory, false, __ATOMIC_RELAXED);
    const Strip strip(watched, task / strips, task % strips * kColumns);
    strip.pack(b_terms.get(), panel.get());
    Reach reach{};
    for (i64 row = 0; row < job.rows.count; row++)
      strip.add_row(row, a_terms.get(), panel.get(), reach);
    reaches[task] = reach;
  });
  for (i64 task = 0; task < tasks; task++) watched.reach->add(reaches[task]);
  return enough_memory;
}

}  // namespace mpbench
