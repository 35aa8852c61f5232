// Rounding to a table of values, and products from a table.
// mpbench/kernels/value_tables.py and product_tables.py build what is read here.
#pragma once

#include "rounding.h"

namespace mpbench {

// A Direct table has an output for each pattern of a float32's leading bits.
template <Mode M, bool Direct>
struct TableStyle {
  static constexpr bool native = false, on_grid = false;
  static constexpr Mode mode = M;
  static constexpr Overflow overflow = Overflow::Mixed;
};

// The table holds the rounding mode and the ends of the range, so there is only a careful pass.
template <class V, Mode M, bool direct, bool careful, bool lagging>
struct Rounder<V, TableStyle<M, direct>, careful, lagging> {
  using E = Encoding<V>;
  using Word = typename E::Word;
  static constexpr bool can_stay_high = false;
  static constexpr int kBucketFractionBits = 6;
  static constexpr i64 kBuckets = i64(1)
                                  << (8 * sizeof(Word) - E::fraction_bits + kBucketFractionBits);
  Grid<Scalar<V>> grid;

  template <bool normal = false>
  MP_INLINE V round(V x, Bits<V> random) const {
    if constexpr (direct) return look_up(grid.table.outputs, leading_bits(x));
    Bits<V> index = search(x);
    if constexpr (M == Mode::Stochastic) index += goes_up(x, index, random) & 1;
    return x != x ? x : look_up(grid.table.outputs, index);
  }

  template <bool normal, bool factor_splits>
  MP_INLINE V product(Factor<V> a, V b, Bits<V> random) const {
    return round(a.plain * b, random);
  }

 private:
  // The sign, the exponent and `man` fraction bits, of which the last is set if any after it is.
  MP_INLINE Bits<V> leading_bits(V x) const {
    const int dropped = E::fraction_bits - grid.man;
    const Word low = (Word(1) << dropped) - 1;
    return (bits_of(x) | ((bits_of(x) & low) + low)) >> dropped;
  }

  // The last entry whose start is at most x. Before the starts lies a bucket for each pattern of
  // leading bits, with the first entry to consider, and `size` entries from there are searched.
  MP_INLINE Bits<V> search(V x) const {
    const Bits<V> bucket = bits_of(x) >> (E::fraction_bits - kBucketFractionBits);
    Bits<V> index = bits_of(look_up(grid.table.starts - kBuckets, bucket));
    for (Word step = grid.table.size / 2; step > 0; step /= 2)
      index += mask_of(x >= look_up(grid.table.starts + step, index)) & step;
    return index;
  }

  // Under stochastic rounding the starts are the values. As in a float, noise moves x outward.
  MP_INLINE Bits<V> goes_up(V x, Bits<V> index, Bits<V> random) const {
    const V low = look_up(grid.table.starts, index), high = look_up(grid.table.starts + 1, index);
    const V share = noise<V>(random, grid.noise_mask), rest = 1.0 - share;
    const Bits<V> negative = mask_of(x < V{});
    const Bits<V> if_negative = mask_of(x > add_to_odd(low * rest, high * share));
    const Bits<V> if_positive = mask_of(x >= add_to_odd(low * share, high * rest));
    return ((negative & if_negative) | (~negative & if_positive)) & mask_of(is_finite(high - low));
  }
};

// A table multiplier's operand is its code less the zero point, plus a fraction that holds the code
// itself: over 2^8 for an input, and over 2^16 for a weight. So the sum of two has both codes.
template <class V>
struct CodedProduct {
  static constexpr double kToInteger = 0x1.8p52;  // whose last place is 1

  static MP_INLINE Bits<V> codes(V x) { return bits_of(x * 0x1p16 + kToInteger) & 0xffff; }

  // The table multiplies the codes, and the zero points' terms are exact.
  static MP_INLINE V of(V a, V b, const float* differences) {
    return fma(whole(a), whole(b), look_up(differences, codes(a + b)));
  }

 private:
  static MP_INLINE V whole(V x) { return x - (0.5 - 0x1p-17) + kToInteger - kToInteger; }
};

}  // namespace mpbench
