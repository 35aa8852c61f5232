// A run of a matrix unit. It aligns products to the largest exponent among them, cuts each short,
// and adds them exactly. NVIDIA's units align the running sum with them, and AMD's add it after.
#pragma once

#include "rounding.h"

namespace mpbench {

template <class V>
MP_INLINE V power_below(V x) {
  return from_bits(bits_of(x) & Encoding<V>::exponent);
}

// Two to a factor's exponent. A subnormal has the smallest normal one, and a zero has none.
template <class V>
MP_INLINE V binade_of(V x, Scalar<V> min_normal) {
  return zero_where(mask_of(x == V{}), greater(power_below(x), splat<V>(min_normal)));
}

// Makes both factors zero if either is padding.
template <class V>
MP_INLINE void clear_padding(V& a, V& b) {
  const Bits<V> padding = padding_mask(a) | padding_mask(b);
  a = zero_where(padding, a), b = zero_where(padding, b);
}

// What a unit does with its terms, as in mpbench/formats/matrix_units.py.
enum class Adder { Aligned, Staged, Exact, Pairwise };

// `start`, `see` each product's binades, `align`, `add` each `product`, and take a result.
// Only a careful run allows infinities, NaN and padding among the factors.
template <class V, class R, bool careful>
struct Run {
  using E = Encoding<V>;
  static constexpr bool in_float32 = sizeof(Scalar<V>) == 4;
  static constexpr int kGuardBits = 7;  // that a staged unit keeps of the products' sum, beyond c's

  V place;  // the largest binade, and then the reciprocal of the last place that is kept
  Tally<V> tally;
  V wild;  // a plain sum, which is the result if it is not finite

  MP_INLINE void start(V sum, const UnitConstants<Scalar<V>>& unit) {
    place = greater(binade_of(sum, unit.sum_min_normal), splat<V>(unit.floor));
    tally = Tally<V>{};
    wild = sum;
  }

  MP_INLINE void see(V a_binade, V b_binade) { place = greater(a_binade * b_binade, place); }

  MP_INLINE void align(const UnitConstants<Scalar<V>>& unit) {
    if constexpr (careful) place = is_finite(place) ? place : splat<V>(1);
    place = reciprocal_of_power(place) * unit.places;
  }

  MP_INLINE V product(V a, V b) {
    if constexpr (careful) clear_padding(a, b);
    // A staged unit's product overflows where float32 does. None in float32 lanes is that large.
    if constexpr (R::adder == Adder::Staged && !in_float32)
      wild = fma(a * b * 0x1p896, splat<V>(0x1p-896), wild);
    else if constexpr (careful) wild = fma(a, b, wild);
    return a * b;
  }

  MP_INLINE void add(V term) { tally += cut(term * place); }

  // The total of a run that started from `sum`.
  MP_INLINE V result(V sum, const Grid<Scalar<V>>& grid) const {
    const V last_place = reciprocal_of_power(place);
    V found;
    if constexpr (in_float32) {
      // The products fit 32 bits, and with the sum they may not. Each half here is exact.
      const Tally<V> own = cut(sum * place);
      const V high = from_tally(tally & ~0xfff) + from_tally(own & ~0xfff);
      const V low = from_tally((tally & 0xfff) + (own & 0xfff));
      const V total = high + low, error = low - (total - high);
      const Bits<V> too_far = mask_of(from_bits(bits_of(error) ^ (bits_of(total) & E::sign)) < V{});
      found = from_bits((bits_of(total) + too_far) & ~0u << (23 - grid.man)) * last_place;
    } else {
      const V total = (tally + cut(sum * place)) * last_place;
      found = Rounder<V, typename R::Sum, true>{grid}.round(total, Bits<V>{});
    }
    return is_finite(wild) ? found : wild;
  }

  // Takes in another run. Both sums are rounded down to the larger of their last places.
  MP_INLINE void merge(const Run& other) {
    const V common = lesser(place, other.place);
    tally = tally_at(common) + other.tally_at(common);
    place = common;
    wild += other.wild;
  }

  // Adds `sum` to a run that started from zero. Both are rounded down, and the total to nearest.
  MP_INLINE V staged_result(V sum, const UnitConstants<Scalar<V>>& unit) const {
    const V binade = greater(power_below(sum), splat<V>(unit.sum_min_normal));
    const V common = lesser(place, reciprocal_of_power(binade) * unit.places);
    V own = sum * common;
    if constexpr (R::even_odd) own = zero_where(mask_of(magnitude(own) < Scalar<V>(0.5)), own);
    constexpr Scalar<V> guard_steps = 1 << kGuardBits;
    V total;
    if constexpr (in_float32) {
      // With the guard bits it passes 32 bits. Each half here is exact, so their sum rounds once.
      const Tally<V> whole = tally_at(common) + round_down(own);
      const Bits<V> shift = shift_to(common), kept = at_most_of(shift, kGuardBits);
      const Bits<V> guard = Bits<V>(shifted_down(shift - kept)) << (kGuardBits - kept);
      const Tally<V> low = (whole & 0xfff) << kGuardBits | Tally<V>(guard & ~(~0u << kGuardBits));
      total = fma(from_tally(low), splat<V>(1 / guard_steps), from_tally(whole & ~0xfff));
    } else {
      total = fma(tally_at(common * guard_steps), splat<V>(1 / guard_steps), round_down(own));
    }
    const V plain = wild + sum;
    return is_finite(plain) ? V(to_float32(total * reciprocal_of_power(common))) : plain;
  }

 private:
  static MP_INLINE Tally<V> cut(V x) {
    if constexpr (in_float32) return to_tally(x);
    else if constexpr (R::aligns_to_nearest) return x + 0x1.8p52 - 0x1.8p52;
    else return truncate(x);
  }

  static MP_INLINE Tally<V> round_down(V x) {
    if constexpr (in_float32) return cut(x) + Tally<V>(mask_of(from_tally(cut(x)) > x));
    else return truncate(x) - from_bits(mask_of(truncate(x) > x) & E::one);
  }

  // The tally, rounded down, under another `place`.
  MP_INLINE Tally<V> tally_at(V other_place) const {
    if constexpr (in_float32) return shifted_down(shift_to(other_place));
    else return round_down(tally * (other_place * reciprocal_of_power(place)));
  }

  MP_INLINE Bits<V> shift_to(V other_place) const {
    return (bits_of(place) - bits_of(other_place)) >> E::fraction_bits;
  }

  MP_INLINE Tally<V> shifted_down(Bits<V> shift) const {
    return tally >> Tally<V>(at_most_of(shift, 31));
  }

  static MP_INLINE Bits<V> at_most_of(Bits<V> count, u32 most) {
    const Bits<V> limit = Bits<V>{} + most;
    return count < limit ? count : limit;
  }
};

}  // namespace mpbench
