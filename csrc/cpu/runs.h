// The inner kernel of a matrix unit: one row's instructions against a packed panel.
#pragma once

#include "panel.h"

namespace mpbench {

constexpr int kUnitVectors = kPanelVectors / 2;
constexpr int kUnitColumns = kUnitVectors * kWidth;
constexpr int kUnitTerms = KernelPlan::matrix_unit ? kBlockTerms : 1;

// Half a panel, as a unit reads it.
struct UnitPanel {
  V value[kUnitTerms][kUnitVectors], binade[kUnitTerms][kUnitVectors];

  void list(const Job& job, const Panel& panel, int column, int terms, Real min_normal) {
    for (int k = 0; k < terms; k++)
      for (int i = 0; i < kUnitVectors; i++) {
        const V operand = load<V>(panel.value[k] + column + i * kWidth);
        const auto factor = unit_factor<KernelPlan>(operand, min_normal, job.unit);
        value[k][i] = factor.value, binade[k][i] = factor.binade;
      }
  }
};

// A row, as a unit reads it.
struct alignas(64) UnitRow {
  static constexpr int kRoom = kUnitTerms + kWidth;
  Real value[kRoom], binade[kRoom];
  float operand[kRoom];
  int term[kRoom];
  int entry_from[kRoom];  // the first entry whose term is this one or later
  bool finite;

  void list(const Job& job, const float* source, const i64* term_offsets, int terms,
            Real min_normal, bool keep_zeros) {
    i64 count = 0;
#pragma GCC unroll 4
    for (int k = 0; k < terms; k++) {
      const u32 bits = bits_in(source[term_offsets[k]]);
      std::memcpy(operand + count, &bits, sizeof bits);
      term[count] = k, entry_from[k] = count;
      count += kTakesEachTerm<KernelPlan> || (keep_zeros | (bits << 1 != 0));
    }
    entry_from[terms] = count;
    store(operand + count, V{});
    Bits<V> wild{};
    for (int at = 0; at < count; at += kWidth) {
      const auto factor = unit_factor<KernelPlan>(load<V>(operand + at), min_normal, job.unit);
      std::memcpy(value + at, &factor.value, sizeof(V));
      std::memcpy(binade + at, &factor.binade, sizeof(V));
      wild |= ~mask_of(is_finite(factor.value));
    }
    finite = !any(wild);
  }
};

// The terms of one instruction. See csrc/matrix_unit.h.
struct UnitTerms {
  const UnitRow& row;
  const UnitPanel& panel;
  int first, length;

  template <class Each>
  MP_INLINE void at(int k, Each each) const {
    read(first + k, first + k, each);
  }

  template <class Pick, class Each>
  MP_INLINE void visit(int from, int to, Pick pick, Each each) const {
    const i64 end = row.entry_from[first + to];
    for (i64 entry = row.entry_from[first + from]; entry < end; entry++)
      if (pick(row.term[entry] - first)) read(entry, row.term[entry], each);
  }

 private:
  template <class Each>
  MP_INLINE void read(i64 entry, i64 k, Each each) const {
    const UnitFactor<V> a{splat<V>(row.value[entry]), splat<V>(row.binade[entry])};
#pragma GCC unroll 16
    for (int i = 0; i < kUnitVectors; i++) each(i, a, {panel.value[k][i], panel.binade[k][i]});
  }
};

// A block of terms starts where an instruction does.
template <bool careful>
__attribute__((noinline)) void add_instructions(const Job& job, const UnitRow& row,
                                                const UnitPanel& panel, State* saved,
                                                i64 first_term, int terms) {
  const Instruction<V, KernelPlan, careful, kUnitVectors> instruction{job};
  Tile<kUnitVectors, true> tile(job, saved, first_term);
  for (int from = 0, length = job.unit.terms; from < terms; from += length) {
    const UnitTerms taken{row, panel, from, least(length, terms - from)};
    tile.add_instruction(instruction, taken, first_term + from);
  }
  tile.save(saved, first_term + terms);
}

}  // namespace mpbench
