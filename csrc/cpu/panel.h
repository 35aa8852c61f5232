// The inner kernel of a matrix product: the nonzero factors of one row against a packed panel.
#pragma once

#include "tile.h"

namespace mpbench {

constexpr int kPanelVectors = 8;  // enough independent sums to cover the latency of a step
constexpr int kPanelColumns = kPanelVectors * kWidth;
constexpr int kBlockTerms = 256;

constexpr double kStepCycles = KernelPlan::coded                               ? 10
                               : sizeof(Real) == 8                             ? 5
                               : KernelPlan::fused && !KernelPlan::matrix_unit ? 1.8
                                                                               : 3;

// A zero term moves Kahan's compensation into the total, and takes up a leaf of a tree.
constexpr bool kSkipZeros = !KernelPlan::zeros_count && KernelPlan::summation != Summation::Kahan &&
                            KernelPlan::summation != Summation::Tree;
constexpr bool kHasNormalPath = KernelPlan::has_quick && !KernelPlan::fused &&
                                !KernelPlan::Product::native && !KernelPlan::Product::on_grid;

MP_INLINE u32 bits_in(const float& x) {
  u32 bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}
MP_INLINE u32 magnitude_bits(const float& x) { return bits_in(x) & 0x7fffffff; }

struct alignas(64) Panel {
  float value[kBlockTerms][kPanelColumns];
  // A factor whose magnitude has at least these bits makes no subnormal product with this term.
  u32 normal_from[kBlockTerms];
  int columns;
  float poison[kPanelColumns];  // if not finite: NaN for each column that holds one, and else 0
  bool finite, finite_but_for_poison;
  int tested, subnormal;  // how the test against normal_from has gone so far

  int half_panels() const { return columns > kPanelColumns / 2 ? 2 : 1; }

  void pack(const float* source, const i64* column_offsets, int column_count,
            const i64* term_offsets, int terms) {
    constexpr int width = kLanes<Floats>, stretch = 16;  // a cache line of each source row
    columns = column_count;
    const int padded = half_panels() * kPanelColumns / 2;
    bool runs[kPanelColumns / width];
    for (int at = 0; at < padded; at += width)
      runs[at / width] = at + width <= columns && is_run(column_offsets + at, width);
    for (int first = 0; first < terms; first += stretch) {
      const int end = least(terms, first + stretch);
      for (int at = 0; at < padded; at += width) {
        const i64* offsets = column_offsets + at;
        if (runs[at / width]) {
          for (int k = first; k < end; k++)
            store(value[k] + at, load<Floats>(source + offsets[0] + term_offsets[k]));
        } else if (at + width <= columns && end - first == stretch &&
                   is_run(term_offsets + first, stretch)) {
          for (int k = first; k < end; k += width)
            transpose<Floats>([&](int i) { return source + offsets[i] + term_offsets[k]; },
                              [&](int i) { return value[k + i] + at; });
        } else {
          const int count = least(width, columns - at);
          for (int k = first; k < end; k++)
            store(value[k] + at, gather<Floats>(source + term_offsets[k], count,
                                                [&](int i) { return offsets[i]; }));
        }
      }
    }
  }

  void survey(int terms, float min_normal) {
    const int padded = half_panels() * kPanelColumns / 2;
    tested = subnormal = 0;
    Words largest{};
    for (int k = 0; k < terms; k++) {
      Words below_smallest = ~Words{};  // a zero wraps around, and so does not count
      for (int at = 0; at < padded; at += kLanes<Floats>) {
        Words bits = bits_of(magnitude(load<Floats>(value[k] + at)));
        largest = bits > largest ? bits : largest;
        below_smallest = bits - 1 < below_smallest ? bits - 1 : below_smallest;
      }
      if constexpr (kHasNormalPath) {
        u32 bits = ~0u;
        for (int i = 0; i < kLanes<Floats>; i++) bits = least<u32>(bits, below_smallest[i]);
        const float smallest = from_bits(Words{} + (bits + 1))[0];
        normal_from[k] = smallest == 0 ? 0 : magnitude_bits(min_normal / smallest) + 1;
      }
    }
    finite = finite_but_for_poison = !any(mask_of(largest >= Encoding<Floats>::exponent));
    if (!finite) find_poison(terms, padded);
  }

 private:
  void find_poison(int terms, int padded) {
    Words infinite{};
    for (int at = 0; at < padded; at += kLanes<Floats>) {
      Words largest{};
      for (int k = 0; k < terms; k++) {
        const Words bits = bits_of(magnitude(load<Floats>(value[k] + at)));
        largest = bits > largest ? bits : largest;
      }
      const Words nan = mask_of(largest > Encoding<Floats>::exponent);
      store(poison + at, from_bits(nan & Encoding<Floats>::nan));
      infinite |= mask_of(largest == Encoding<Floats>::exponent);
    }
    finite_but_for_poison = !any(infinite);
  }
};

// The factors of one row in one block of terms.
struct alignas(64) Row {
  static constexpr int kRoom = kBlockTerms + kWidth;
  Real plain[kRoom], shifted[kRoom], split[kRoom];
  float value[kRoom];
  int term[kRoom];
  int count;

  template <bool skip_zeros>
  MP_INLINE void list(const float* source, const i64* term_offsets, int terms) {
    i64 kept = 0;
#pragma GCC unroll 4
    for (int k = 0; k < terms; k++) {
      const u32 bits = bits_in(source[term_offsets[k]]);
      std::memcpy(value + kept, &bits, sizeof bits);
      term[kept] = k;
      kept += !skip_zeros || bits << 1 != 0;
    }
    count = kept;
    store(value + kept, V{});
  }

  bool has_padding() const {
    u32 found = 0;
    for (int i = 0; i < count; i++) found |= bits_in(value[i]) == Encoding<Floats>::sign;
    return found;
  }

  MP_INLINE Factor<V> factor(i64 entry) const {
    return {splat<V>(plain[entry]), splat<V>(shifted[entry]), splat<V>(split[entry])};
  }

  MP_INLINE void prepare_factors(const Unit<false>& unit) {
    for (int at = 0; at < count; at += kWidth) {
      const Factor<V> factor = unit.factor(load<V>(value + at));
      std::memcpy(plain + at, &factor.plain, sizeof(V));
      if constexpr (!KernelPlan::fused) {
        std::memcpy(shifted + at, &factor.shifted, sizeof(V));
        std::memcpy(split + at, &factor.split, sizeof(V));
      }
    }
  }
};

// Hides a pointer from the compiler, which would otherwise load all that two branches share ahead
// of them, and spill the sums to make room.
MP_INLINE const float* opaque(const float* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// No term takes a sum back from NaN. An open chunk, though, still has to reach the total.
template <int vectors>
MP_INLINE bool all_nan(const State* sums) {
  Bits<V> numbers{};
  for (int i = 0; i < vectors; i++) numbers |= mask_of(sums[i].part[0] == sums[i].part[0]);
  return !any(numbers) && KernelPlan::summation != Summation::Chunked;
}

template <int vectors, bool careful, bool may_fail>
__attribute__((noinline)) bool steps(const Job& job, const Row& row, Panel& panel, State* saved,
                                     i64 first_term, i64 end_term) {
  if (all_nan<vectors>(saved)) return true;
  Tile<vectors, careful, may_fail> tile(job, saved, first_term);
  // Where both outcomes of the test are common, wrong guesses cost more than a shorter step saves.
  const bool test = sizeof(Real) == 8 || panel.subnormal * 4 <= panel.tested + 64;
  const u32 considered = test ? 0x7fffffff : 0;
  int subnormal = 0;
  for (i64 entry = 0, count = row.count; entry < count; entry++) {
    const i64 k = row.term[entry], term = first_term + k;
    const float* b = panel.value[k];
    const u32 bits = bits_in(row.value[entry]);
    const Factor<V> a = careful ? tile.unit.factor(splat<V>(row.value[entry])) : row.factor(entry);
    tile.reach(term);
    // Padding differs from a plain zero only where a zero meets a factor that is not finite.
    if (careful && (bits & 0x7fffffff) - 1 >= Encoding<Floats>::exponent - 1) {
      const V plain = splat<V>(row.value[entry]);
      b = opaque(b);
#pragma GCC unroll 16
      for (int i = 0; i < vectors; i++)
        tile.unit.guarded_step(tile.sum[i], plain, load<V>(b + i * kWidth), term);
    } else if (kHasNormalPath && (bits & considered) >= panel.normal_from[k]) {
      b = opaque(b);
#pragma GCC unroll 16
      for (int i = 0; i < vectors; i++)
        tile.unit.template step<true>(tile.sum[i], a, load<V>(b + i * kWidth), term);
    } else {
      subnormal++;
#pragma GCC unroll 16
      for (int i = 0; i < vectors; i++)
        tile.unit.step(tile.sum[i], a, load<V>(b + i * kWidth), term);
    }
  }
  panel.tested += row.count, panel.subnormal += subnormal;
  return tile.save(saved, end_term);
}

// Adds a row's products with a panel, by the cheapest pass that turns out to be exact.
class Passes {
  // A trip to the lane's top raises the inexact flag by itself.
  static constexpr bool kHasFlaggedPass = Unit<true, true>::trusts_flag &&
                                          KernelPlan::Product::overflow != Overflow::Infinite &&
                                          KernelPlan::Sum::overflow != Overflow::Infinite;
  Attempts quick, flagged;

 public:
  // `finite` promises that each column of the panel is, or else has a sum that is NaN already.
  MP_INLINE void add(const Job& job, const Row& row, Panel& panel, bool finite, State* saved,
                     i64 first_term, i64 end_term) {
    auto pass = [&](auto whole, auto half) {
      return (panel.half_panels() == 2 ? whole : half)(job, row, panel, saved, first_term,
                                                       end_term);
    };
    constexpr int whole = kPanelVectors, half = whole / 2;
    if constexpr (KernelPlan::has_quick)
      if (finite &&
          quick.succeed([&] { return pass(steps<whole, false, true>, steps<half, false, true>); }))
        return;
    if constexpr (kHasFlaggedPass)
      if (flagged.succeed([&] { return pass(steps<whole, true, true>, steps<half, true, true>); }))
        return;
    pass(steps<whole, true, false>, steps<half, true, false>);
  }
};

}  // namespace mpbench
