// The CPU's entry point for products of factors in blocks: a contraction for each block, whose sums
// are scaled and added up while they are in registers. The prelude defines Real and KernelPlan.
#include "depthwise.h"
#include "planning.h"
#include "strided.h"

namespace mpbench {
namespace {

constexpr int kScaleWidth = kLanes<Doubles>;
constexpr float kNoTotal = -0.f;  // which leaves the first block's sum as it is, even a zero

// `scales` are the products of the two factors' scales. They are stored well ahead of this: where
// it takes two stores to make a vector, a load that follows at once would stall.
MP_INLINE Stored scaled_sum(const Unit<true>& unit, const Job& job, const State& sum,
                            const float* scales) {
  const Stored value = narrow(unit.finish(sum, job, V{})), scale = narrow(load<V>(scales));
  // A block of zeros has a scale near 2^-127, and multiplying a subnormal number is slow.
  return value * (value == 0 && scale < 1 ? 1 : scale);
}

// Rows by panels of columns, as in blocks.h.
class ScaledBlock {
  Stored totals[kPlainRows][kBlockColumns / kWidth];
  Panel panels[kBlockPanels];
  Row nonzero, every;
  Offsets<kPlainRows> rows;
  Offsets<kBlockColumns> columns;
  i64 row_terms[kBlockTerms], column_terms[kBlockTerms];
  i64 row_scales[kPlainRows], column_scale_offsets[kBlockColumns];
  alignas(64) double column_scales[kBlockColumns];
  alignas(64) float both_scales[kBlockColumns];
  int panel_count;

  void add_block(const Job& job, const float* row_data, const double* scales, i64 out_offset,
                 Passes& passes) {
    const auto quick = Unit<false>::of(job);
    const auto unit = Unit<true>::of(job);
    const int terms = job.terms.count;
    bool finite = true;
    for (int p = 0; p < panel_count; p++) finite &= panels[p].finite;
    for (int row = 0; row < rows.count; row++) {
      const float* source = row_data + rows.operand[row];
      nonzero.list<kSkipZeros>(source, row_terms, terms);
      if constexpr (KernelPlan::has_quick) nonzero.prepare_factors(quick);
      if (!finite) every.list<false>(source, row_terms, terms);  // 0 times infinity is NaN
      const double row_scale = scales[row_scales[row]];
      for (int at = 0; at < panel_count * kPanelColumns; at += kScaleWidth)
        store(both_scales + at, load<Doubles>(column_scales + at) * row_scale);
      for (int p = 0, at = 0; p < panel_count; p++, at += kPanelColumns) {
        State sums[kPanelVectors];
        MP_UNROLL
        for (int v = 0; v < kPanelVectors; v++) {
          Indices<V> index{};
          if constexpr (State::stochastic)
            for (int i = 0, column = at + v * kWidth; i < least(kWidth, columns.count - column);
                 i++)
              index[i] = out_offset + rows.out[row] + columns.out[column + i];
          sums[v] = State::start(job.seed, index, V{});
        }
        Panel& panel = panels[p];
        passes.add(job, panel.finite ? nonzero : every, panel, panel.finite, sums, 0, terms);
        MP_UNROLL
        for (int v = 0; v < kPanelVectors; v++)
          totals[row][at / kWidth + v] +=
              scaled_sum(unit, job, sums[v], both_scales + at + v * kWidth);
      }
    }
  }

  void finish(float* out) {
    for (int at = 0; at < columns.count; at += kWidth) {
      const int count = least(kWidth, columns.count - at);
      const bool is_whole_run = count == kWidth && is_run(columns.out + at, kWidth);
      for (int row = 0; row < rows.count; row++) {
        const V total = canonical(widen(totals[row][at / kWidth]));
        float* target = out + rows.out[row];
        if (is_whole_run) store(target + columns.out[at], total);
        else scatter(target, total, count, [&](int i) { return columns.out[at + i]; });
      }
    }
  }

 public:
  __attribute__((noinline)) void compute(Job job, const BlockScales& scales, const Blocking& plan,
                                         i64 task) {
    const i64 rest = task / plan.row_blocks(), batch = rest / plan.column_blocks();
    const i64 first_row = task % plan.row_blocks() * plan.block_rows;
    const i64 first_column = rest % plan.column_blocks() * plan.block_columns;
    const int row_side = plan.rows.tensor, column_side = plan.columns.tensor;
    const Axes* scale_axes[2] = {&scales.rows, &scales.columns};
    rows.list(plan.rows, first_row, plan.block_rows);
    columns.list(plan.columns, first_column, plan.block_columns);
    list_offsets(*scale_axes[row_side], row_side, first_row, rows.count, row_scales);
    list_offsets(*scale_axes[column_side], column_side, first_column, columns.count,
                 column_scale_offsets);
    list_offsets(job.terms, row_side, 0, job.terms.count, row_terms);
    list_offsets(job.terms, column_side, 0, job.terms.count, column_terms);
    panel_count = ceil_div(columns.count, kPanelColumns);
    for (int row = 0; row < rows.count; row++)
      for (int v = 0; v < panel_count * kPanelVectors; v++) totals[row][v] = kNoTotal - Stored{};
    std::memset(column_scales, 0, sizeof column_scales);

    const i64 out_offset = offset_of(job.batch, kOut, batch);
    Passes passes;
    for (i64 block = 0; block < scales.blocks.count; block++, job.seed += scales.seed_step) {
      auto elements_of = [&](const Side& side) {
        return side.data + offset_of(job.batch, side.tensor, batch) +
               offset_of(scales.blocks, side.tensor, block);
      };
      auto scales_of = [&](int side) {
        return (side == kA ? scales.a : scales.b) + offset_of(scales.batch, side, batch) +
               offset_of(scales.blocks, kScalesOf + side, block);
      };
      const float* column_data = elements_of(plan.columns);
      for (int p = 0, at = 0; p < panel_count; p++, at += kPanelColumns) {
        panels[p].pack(column_data, columns.operand + at, least(kPanelColumns, columns.count - at),
                       column_terms, job.terms.count);
        panels[p].survey(job.terms.count, job.careful.product.min_normal * job.careful.unscale);
      }
      const double* source = scales_of(column_side);
      for (int i = 0; i < columns.count; i++) column_scales[i] = source[column_scale_offsets[i]];
      add_block(job, elements_of(plan.rows), scales_of(row_side), out_offset, passes);
    }
    finish(job.out + out_offset);
  }
};

// With the channels in the lanes, as in depthwise.h. A block there is a tap, with a term or a few.
class ScaledDepthwiseBlock {
  static constexpr int kColumns = DepthwiseBlock::kColumns;

  Stored totals[kColumns];
  float both_scales[kColumns][kWidth];
  i64 b_columns[kColumns], out_columns[kColumns], scale_columns[kColumns];

  // Where a vector of channels lies in each tensor.
  struct Channels {
    const float *a, *b;
    const double *a_scales, *b_scales;
    i64 a_scale_step, b_scale_step;
    Indices<V> out;
  };

  MP_INLINE void add_block(const Job& job, const Channels& channels, const i64* block,
                           int columns) {
    const auto unit = Unit<true>::of(job);
    const i64 a_step = job.terms.stride[kA][0], b_step = job.terms.stride[kB][0];
    const float *a = channels.a + block[kA], *b = channels.b + block[kB];
    const double* b_scales = channels.b_scales + block[kScalesOf + kB];
    for (int lane = 0; lane < kWidth; lane += kScaleWidth) {
      auto scales_at = [&](const double* first, i64 step) MP_LAMBDA {
        return load_strided<Doubles>(first + lane * step, step, kScaleWidth);
      };
      const Doubles a_scale =
          scales_at(channels.a_scales + block[kScalesOf + kA], channels.a_scale_step);
      for (int i = 0; i < columns; i++)
        store(both_scales[i] + lane,
              a_scale * scales_at(b_scales + scale_columns[i], channels.b_scale_step));
    }
    for (int i = 0; i < columns; i++) {
      State sum = State::start(job.seed, channels.out + u64(out_columns[i]), V{});
      Tile<1, true> tile(job, &sum, 0);
      for (i64 k = 0; k < job.terms.count; k++) {
        tile.reach(k);
        const V factor = load<V>(b + b_columns[i] + k * b_step);
        tile.unit.guarded_step(tile.sum[0], load<V>(a + k * a_step), factor, k);
      }
      tile.save(&sum, job.terms.count);
      totals[i] += scaled_sum(unit, job, sum, both_scales[i]);
    }
  }

 public:
  static bool fits(const Job& job, const BlockScales& scales) {
    return DepthwiseBlock::fits(job) && scales.batch.rank == 1;
  }

  __attribute__((noinline)) void compute(const Job& given, const BlockScales& scales,
                                         const DepthwiseBlock::Split& split, i64 task) {
    Job job = given;
    const i64 first_channel = task % split.channel_blocks * split.vectors * kWidth;
    const i64 rest = task / split.channel_blocks, row = rest / split.column_blocks;
    const i64 first_column = rest % split.column_blocks * split.columns;
    const int columns = least(split.columns, job.columns.count - first_column);
    list_offsets(job.columns, kB, first_column, columns, b_columns);
    list_offsets(job.columns, kOut, first_column, columns, out_columns);
    list_offsets(scales.columns, kB, first_column, columns, scale_columns);
    const i64 out_step = job.batch.stride[kOut][0], out_row = offset_of(job.rows, kOut, row);
    const i64 end_channel = least(first_channel + split.vectors * kWidth, job.batch.count);
    for (i64 next = first_channel; next < end_channel; next += kWidth) {
      const i64 channel = least(next, job.batch.count - kWidth);  // the last vector overlaps
      Channels channels{
          job.a + offset_of(job.rows, kA, row) + channel,
          job.b + channel,
          scales.a + offset_of(scales.rows, kA, row) + channel * scales.batch.stride[kA][0],
          scales.b + channel * scales.batch.stride[kB][0],
          scales.batch.stride[kA][0],
          scales.batch.stride[kB][0],
          Indices<V>{}};
      if constexpr (State::stochastic)
        for (int i = 0; i < kWidth; i++) channels.out[i] = out_row + (channel + i) * out_step;
      for (int i = 0; i < columns; i++) totals[i] = kNoTotal - Stored{};
      const int last = scales.blocks.rank - 1;
      auto add_blocks = [&](const i64* offsets, i64 first, i64 count) MP_LAMBDA {
        for (i64 at = 0; at < count; at++) {
          i64 block[4];
          for (int i = 0; i < 4; i++) block[i] = offsets[i] + at * scales.blocks.stride[i][last];
          job.seed = given.seed + (first + at) * scales.seed_step;
          add_block(job, channels, block, columns);
        }
      };
      for_each_stretch(scales.blocks, 0, scales.blocks.count, add_blocks);
      float values[kColumns][kWidth];
      for (int i = 0; i < columns; i++) store(values[i], canonical(widen(totals[i])));
      store_channels(values, columns, next - channel, job.out + out_row + channel * out_step,
                     out_step, out_columns);
    }
  }
};

}  // namespace

// Returns false if memory ran out.
MP_EXPORT bool run(const BlockContraction<Real>& whole, const Pool& pool) {
  const auto& [job, scales] = whole;
  if (ScaledDepthwiseBlock::fits(job, scales)) {
    const DepthwiseBlock::Split split(job, pool.threads);
    return run_blocks<ScaledDepthwiseBlock>(pool, split.tasks, job, scales, split);
  }
  const Blocking plan = plan_blocks(job, pool.threads, scales.blocks.count);
  const i64 tasks = job.batch.count * plan.row_blocks() * plan.column_blocks();
  return run_blocks<ScaledBlock>(pool, tasks, job, scales, plan);
}

}  // namespace mpbench
