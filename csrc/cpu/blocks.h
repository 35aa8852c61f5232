// A contraction as blocks of rows by panels of columns. Either operand may supply the rows: zeros
// are skipped in the rows, and the columns fill the vector lanes.
#pragma once

#include "lookup.h"
#include "runs.h"

namespace mpbench {

constexpr int kPlainRows = 256;
constexpr int kBlockRows = KernelPlan::few_values ? kLookupRows : kPlainRows;
constexpr int kBlockPanels = 4;  // with kBlockTerms, keeps a block's panels in the L2 cache
constexpr int kBlockColumns = kBlockPanels * kPanelColumns;

// One operand, and the output axes that it spans.
struct Side {
  const float* data;
  int tensor;
  const Axes* axes;
};

struct Blocking {
  Side rows, columns;
  i64 block_rows, block_columns;
  bool lookup;

  i64 row_blocks() const { return ceil_div(rows.axes->count, block_rows); }
  i64 column_blocks() const { return ceil_div(columns.axes->count, block_columns); }
};

// Where a block's rows or columns lie in their operand, the output and the bias.
template <int room>
struct Offsets {
  i64 operand[room], out[room], bias[room];
  int count;

  void list(const Side& side, i64 first, i64 most) {
    count = least(most, side.axes->count - first);
    list_offsets(*side.axes, side.tensor, first, count, operand);
    list_offsets(*side.axes, kOut, first, count, out);
    list_offsets(*side.axes, kBias, first, count, bias);
  }
};

class Block {
  State sums[kBlockRows * kBlockPanels * kPanelVectors];
  Panel panels[kBlockPanels];
  Row nonzero, every;
  UnitPanel unit_panels[kBlockColumns / kUnitColumns];
  UnitRow unit_row;
  Offsets<kBlockRows> rows;
  Offsets<kBlockColumns> columns;
  i64 row_terms[kBlockTerms], column_terms[kBlockTerms];
  int panel_count;
  Lookup lookup;
  bool lookup_pays, lookup_overflows;
  unsigned char pending[kBlockRows];  // a bit for each panel that a row has yet to add

  State* sums_at(int row, int column) {
    return sums + row * panel_count * kPanelVectors + column / kWidth;
  }

  void start(const Job& job, i64 out_offset, const float* bias) {
    const auto unit = Unit<true>::of(job);
    for (int row = 0; row < rows.count; row++)
      for (int at = 0; at < panel_count * kPanelColumns; at += kWidth) {
        Indices<V> index{};
        if constexpr (State::stochastic)
          for (int i = 0; i < least(kWidth, columns.count - at); i++)
            index[i] = out_offset + rows.out[row] + columns.out[at + i];
        V initial{};
        if constexpr (KernelPlan::starts)
          initial = gather<V>(bias + rows.bias[row], least(kWidth, columns.count - at),
                              [&](int i) { return columns.bias[at + i]; });
        *sums_at(row, at) = State::start(job.seed, index, unit.hold(initial));
      }
  }

  void add_by_lookup(const Job& job, const float* row_data, int terms, bool finite) {
    const bool keep_zeros = !finite || !kSkipZeros;
    lookup_pays = lookup.list(row_data, rows.operand, rows.count, row_terms, terms, keep_zeros);
    for (int p = 0; p < panel_count && lookup_pays; p++) {
      if (panels[p].half_panels() < 2) continue;
      State* saved = sums_at(0, p * kPanelColumns);
      const int stride = panel_count * kPanelVectors;
      int left = 0;
      for (int row = 0; row < rows.count; row++) {
        if (all_nan<kPanelVectors>(saved + row * stride)) pending[row] &= ~(1 << p);
        else left++;
      }
      auto keep = [&](int row) {
        if (!(pending[row] >> p & 1)) return false;
        pending[row] &= ~(1 << p), left--;
        return true;
      };
      // A few rows are cheaper one by one, with no table.
      auto many_left = [&] { return 3 * left > rows.count; };
      if (KernelPlan::has_quick && many_left() && panels[p].finite && !lookup_overflows) {
        lookup.run<false>(job, panels[p], saved, stride, keep);
        lookup_overflows = many_left();
      }
      if (many_left()) lookup.run<true>(job, panels[p], saved, stride, keep);
    }
  }

  void add_terms(const Job& job, const float* row_data, i64 first, int terms, Passes& passes) {
    std::memset(pending, (1 << panel_count) - 1, rows.count);
    bool finite = true;
    for (int p = 0; p < panel_count; p++) finite &= panels[p].finite;
    if constexpr (KernelPlan::few_values)
      if (lookup_pays) add_by_lookup(job, row_data, terms, finite);

    const auto quick = Unit<false>::of(job);
    const i64 end = first + terms;
    for (int row = 0; row < rows.count; row++) {
      if (!pending[row]) continue;
      const float* source = row_data + rows.operand[row];
      nonzero.list<kSkipZeros>(source, row_terms, terms);
      if constexpr (KernelPlan::has_quick) nonzero.prepare_factors(quick);
      if (!finite) every.list<false>(source, row_terms, terms);  // 0 times infinity is NaN
      const bool padded = !finite && every.has_padding();
      for (int p = 0; p < panel_count; p++) {
        if (!(pending[row] >> p & 1)) continue;
        Panel& panel = panels[p];
        State* saved = sums_at(row, p * kPanelColumns);
        // Only padding escapes a column's NaN. Once that is in the sum, zeros can be skipped again.
        const bool poisons = !panel.finite && panel.finite_but_for_poison && !padded;
        for (int i = 0; poisons && i < panel.half_panels() * kPanelVectors / 2; i++)
          saved[i].part[0] += load<V>(panel.poison + i * kWidth);
        const bool tame = panel.finite || poisons;
        passes.add(job, tame ? nonzero : every, panel, tame, saved, first, end);
      }
    }
  }

  void add_by_unit(const Job& job, const float* row_data, bool a_is_rows, i64 first, int terms) {
    const Real min_normals[2] = {job.unit.b_min_normal, job.unit.a_min_normal};
    bool finite = true;
    for (int at = 0; at < columns.count; at += kUnitColumns) {
      const Panel& panel = panels[at / kPanelColumns];
      unit_panels[at / kUnitColumns].list(job, panel, at % kPanelColumns, terms,
                                          min_normals[!a_is_rows]);
      finite &= panel.finite;
    }
    const bool keep_zeros = !finite;  // 0 times infinity is NaN
    for (int row = 0; row < rows.count; row++) {
      unit_row.list(job, row_data + rows.operand[row], row_terms, terms, min_normals[a_is_rows],
                    keep_zeros);
      const auto add = unit_row.finite && finite ? add_instructions<false> : add_instructions<true>;
      for (int at = 0; at < columns.count; at += kUnitColumns)
        add(job, unit_row, unit_panels[at / kUnitColumns], sums_at(row, at), first, terms);
    }
  }

  void finish(const Job& job, float* out, const float* bias) {
    const auto unit = Unit<true>::of(job);
    constexpr int stretch = 16;  // a cache line of the output, where the rows are its last axis
    bool runs[kBlockColumns / kWidth], bias_by_column = false;
    for (int i = 0; i < columns.count; i++) bias_by_column |= columns.bias[i] != 0;
    for (int at = 0; at < columns.count; at += kWidth)
      runs[at / kWidth] = at + kWidth <= columns.count && is_run(columns.out + at, kWidth);
    for (int first = 0; first < rows.count; first += stretch)
      for (int at = 0; at < columns.count; at += kWidth) {
        const int count = least(kWidth, columns.count - at);
        V addend{};
        for (int row = first; row < least(rows.count, first + stretch); row++) {
          if (bias && !bias_by_column) addend = splat<V>(bias[rows.bias[row]]);
          else if (bias && (row == first || rows.bias[row] != rows.bias[row - 1]))
            addend = gather<V>(bias + rows.bias[row], count,
                               [&](int i) { return columns.bias[at + i]; });
          const V value = unit.finish(*sums_at(row, at), job, addend);
          float* target = out + rows.out[row];
          if (runs[at / kWidth]) store(target + columns.out[at], value);
          else scatter(target, value, count, [&](int i) { return columns.out[at + i]; });
        }
      }
  }

 public:
  __attribute__((noinline)) void compute(const Job& job, const Blocking& plan, i64 task) {
    const i64 row_block = task % plan.row_blocks(), rest = task / plan.row_blocks();
    const i64 batch = rest / plan.column_blocks();
    rows.list(plan.rows, row_block * plan.block_rows, plan.block_rows);
    columns.list(plan.columns, rest % plan.column_blocks() * plan.block_columns,
                 plan.block_columns);
    panel_count = ceil_div(columns.count, kPanelColumns);
    const float* row_data = plan.rows.data + offset_of(job.batch, plan.rows.tensor, batch);
    const float* column_data = plan.columns.data + offset_of(job.batch, plan.columns.tensor, batch);
    const i64 out_offset = offset_of(job.batch, kOut, batch);
    const float* bias = job.bias ? job.bias + offset_of(job.batch, kBias, batch) : nullptr;

    start(job, out_offset, bias);
    Passes passes;
    lookup_pays = plan.lookup, lookup_overflows = false;
    const i64 total = job.terms.count;
    for (i64 first = 0, terms; first < total; first += terms) {
      terms = ceil_div(total - first, ceil_div(total - first, kBlockTerms));
      if constexpr (KernelPlan::matrix_unit)
        terms = least(total - first, kBlockTerms - kBlockTerms % job.unit.terms);
      list_offsets(job.terms, plan.rows.tensor, first, terms, row_terms);
      list_offsets(job.terms, plan.columns.tensor, first, terms, column_terms);
      for (int p = 0, at = 0; p < panel_count; p++, at += kPanelColumns) {
        panels[p].pack(column_data, columns.operand + at, least(kPanelColumns, columns.count - at),
                       column_terms, terms);
        panels[p].survey(terms, job.careful.product.min_normal * job.careful.unscale);
      }
      if constexpr (KernelPlan::matrix_unit)
        add_by_unit(job, row_data, plan.rows.tensor == kA, first, terms);
      else add_terms(job, row_data, first, terms, passes);
    }
    finish(job, job.out + out_offset, bias);
  }
};

}  // namespace mpbench
