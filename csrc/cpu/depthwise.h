// A contraction with the batch axis in the vector lanes. Depthwise layers come here, staged with
// their channels last: a single channel has too few outputs or too short a sum to fill a panel.
#pragma once

#include "tile.h"

namespace mpbench {

// Stores values[column][lane], whose lanes are channels, from the lane `first_lane` on.
inline void store_channels(const float (*values)[kWidth], int columns, int first_lane, float* out,
                           i64 channel_step, const i64* out_columns) {
  int done = 0;
  if (first_lane == 0 && columns >= kWidth)
    for (; done < columns; done += kWidth) {
      const int at = least(done, columns - kWidth);  // the last square overlaps the one before it
      if (!is_run(out_columns + at, kWidth)) break;
      transpose<Stored>([&](int i) { return values[at + i]; },
                        [&](int lane) { return out + lane * channel_step + out_columns[at]; });
    }
  for (int lane = first_lane; lane < kWidth; lane++)
#pragma GCC unroll 4
    for (int i = done; i < columns; i++)
      out[lane * channel_step + out_columns[i]] = values[i][lane];
}

class DepthwiseBlock {
 public:
  static constexpr int kTile = 5;  // wastes least on kernels of 9, 25 and 49 taps
  static constexpr int kColumns = 16 * kTile, kVectors = 8, kTerms = 256;

 private:
  State sums[kVectors][kColumns];
  i64 b_columns[kColumns], out_columns[kColumns], a_terms[kTerms], b_terms[kTerms];

  template <bool careful>
  __attribute__((noinline)) bool pass(const Job& job, const float* a, const float* b, int column,
                                      State* saved, i64 first_term, int terms) const {
    Tile<kTile, careful> tile(job, saved, first_term);
    const float* windows[kTile];
    for (int i = 0; i < kTile; i++) windows[i] = b + b_columns[column + i];
    for (int k = 0; k < terms; k++) {
      const V factor = load<V>(a + a_terms[k]);
      tile.reach(first_term + k);
#pragma GCC unroll 16
      for (int i = 0; i < kTile; i++) {
        const V other = load<V>(windows[i] + b_terms[k]);
        if constexpr (careful) tile.unit.guarded_step(tile.sum[i], factor, other, first_term + k);
        else tile.unit.step(tile.sum[i], tile.unit.factor(factor), other, first_term + k);
      }
    }
    return tile.save(saved, first_term + terms);
  }

  // The terms of one of a matrix unit's instructions. See csrc/matrix_unit.h.
  struct Taps {
    const Job& job;
    const float *a, *b;
    const i64 *a_terms, *b_terms, *b_columns;
    int length;

    template <class Each>
    MP_INLINE void at(int k, Each each) const {
      const auto& unit = job.unit;
      const auto factor = unit_factor<KernelPlan>(load<V>(a + a_terms[k]), unit.a_min_normal, unit);
      MP_UNROLL
      for (int i = 0; i < kTile; i++) {
        const V other = load<V>(b + b_columns[i] + b_terms[k]);
        each(i, factor, unit_factor<KernelPlan>(other, unit.b_min_normal, unit));
      }
    }

    template <class Pick, class Each>
    MP_INLINE void visit(int from, int to, Pick pick, Each each) const {
      for (int k = from; k < to; k++)
        if (pick(k)) at(k, each);
    }
  };

  __attribute__((noinline)) void unit_pass(const Job& job, const float* a, const float* b,
                                           int column, State* saved, i64 first_term,
                                           int terms) const {
    const Instruction<V, KernelPlan, true, kTile> instruction{job};
    Tile<kTile, true> tile(job, saved, first_term);
    for (int from = 0, length = job.unit.terms; from < terms; from += length) {
      const Taps taps{job,
                      a,
                      b,
                      a_terms + from,
                      b_terms + from,
                      b_columns + column,
                      least(length, terms - from)};
      tile.add_instruction(instruction, taps, first_term + from);
    }
    tile.save(saved, first_term + terms);
  }

 public:
  struct Split {
    i64 vectors, columns, channel_blocks, column_blocks, tasks;

    Split(const Job& job, i64 threads) : vectors(kVectors), columns(kColumns) {
      for (;;) {
        channel_blocks = ceil_div(job.batch.count, vectors * kWidth);
        column_blocks = ceil_div(job.columns.count, columns);
        tasks = channel_blocks * column_blocks * job.rows.count;
        if (tasks >= 4 * threads || columns == kTile) break;
        if (vectors > 1) vectors /= 2;
        else columns /= 2;
      }
    }
  };

  static bool fits(const Job& job) {
    const Axes& batch = job.batch;
    return !KernelPlan::starts && batch.rank == 1 && batch.count >= kWidth &&
           batch.stride[kA][0] == 1 && batch.stride[kB][0] == 1;
  }

  __attribute__((noinline)) void compute(const Job& job, const Split& split, i64 task) {
    const i64 first_channel = task % split.channel_blocks * split.vectors * kWidth;
    const i64 rest = task / split.channel_blocks, row = rest / split.column_blocks;
    const i64 first_column = rest % split.column_blocks * split.columns;
    const int columns = least(split.columns, job.columns.count - first_column);
    const int vectors = least(split.vectors, ceil_div(job.batch.count - first_channel, kWidth));
    const int tiled_columns = ceil_div(columns, kTile) * kTile;
    list_offsets(job.columns, kB, first_column, columns, b_columns);
    list_offsets(job.columns, kOut, first_column, columns, out_columns);
    for (int i = columns; i < tiled_columns; i++) b_columns[i] = out_columns[i] = 0;
    // A last vector that would run past the channels overlaps the one before it instead.
    auto channel_of = [&](int v) {
      return least(first_channel + v * kWidth, job.batch.count - kWidth);
    };
    const i64 out_step = job.batch.stride[kOut][0], out_row = offset_of(job.rows, kOut, row);

    for (int v = 0; v < vectors; v++) {
      Indices<V> index{};
      if constexpr (State::stochastic)
        for (int i = 0; i < kWidth; i++) index[i] = out_row + (channel_of(v) + i) * out_step;
      for (int i = 0; i < tiled_columns; i++)
        sums[v][i] = State::start(job.seed, index + u64(out_columns[i]), V{});
    }

    Attempts quick;
    const float* a_row = job.a + offset_of(job.rows, kA, row);
    const int most = KernelPlan::matrix_unit ? kTerms - kTerms % job.unit.terms : kTerms;
    for (i64 first = 0; first < job.terms.count; first += most) {
      const int terms = least<i64>(most, job.terms.count - first);
      list_offsets(job.terms, kA, first, terms, a_terms);
      list_offsets(job.terms, kB, first, terms, b_terms);
      for (int v = 0; v < vectors; v++)
        for (int i = 0; i < columns; i += kTile) {
          const float *a = a_row + channel_of(v), *b = job.b + channel_of(v);
          if constexpr (KernelPlan::matrix_unit) {
            unit_pass(job, a, b, i, sums[v] + i, first, terms);
            continue;
          }
          if constexpr (KernelPlan::has_quick)
            if (quick.succeed([&] { return pass<false>(job, a, b, i, sums[v] + i, first, terms); }))
              continue;
          pass<true>(job, a, b, i, sums[v] + i, first, terms);
        }
    }

    const auto unit = Unit<true>::of(job);
    const i64 bias_step = job.batch.stride[kBias][0], bias_row = offset_of(job.rows, kBias, row);
    for (int v = 0; v < vectors; v++) {
      const i64 channel = channel_of(v);
      const int overlap = first_channel + v * kWidth - channel;
      V bias{};
      if (job.bias)
        bias = gather<V>(job.bias + bias_row + channel * bias_step, kWidth,
                         [&](int i) { return i * bias_step; });
      float values[kColumns][kWidth];
      for (int i = 0; i < columns; i++) store(values[i], unit.finish(sums[v][i], job, bias));
      store_channels(values, columns, overlap, job.out + out_row + channel * out_step, out_step,
                     out_columns);
    }
  }
};

}  // namespace mpbench
