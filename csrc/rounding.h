// Rounding, written over a lane type V: a CPU vector or a CUDA thread's scalar,
// of float or double. cpu/lanes.h or cuda/lanes.cuh comes first and supplies Lane<V>, bits_of,
// from_bits, mask_of, any, fma, truncate, multiply_low, low_words, lesser, greater, clamp, within,
// max_magnitude, look_up, to_float32, Tally, settle_nan and kHasInexactFlag.
//
// mpbench/kernels/plans.py chooses the lane type and the styles, and shortcuts.py beside it holds
// the conditions under which each shortcut here is exact.
//
// Every routine has two passes. The careful one is right for all input. The quick one leaves out
// overflow: its values are scaled so that the lane itself overflows before the format can, which
// leaves a non-finite sum. The caller sees that and repeats the work on the careful pass.
#pragma once

#include "layout.h"

namespace mpbench {

// EvenCode is ties-to-even with no fraction bits. Exact is for input that needs no rounding. Listed
// is any mode but Stochastic, in a table of values.
enum class Mode { Even, Away, Zero, Up, Down, Odd, Stochastic, EvenCode, Exact, Listed };
enum class Underflow { Gradual, NoSubnormals, Flush };
// What every overflow gives. Stopped keeps infinities. Clamped and Wrapped are two's complement.
enum class Overflow { Infinite, NotANumber, Stopped, Mixed, Clamped, Wrapped };

template <bool Native, Mode M, Underflow U, bool OnGrid, Overflow O, bool Fraction = true>
struct Style {
  static constexpr bool native = Native;  // the lane's own rounding is the format's
  static constexpr Mode mode = M;
  static constexpr Underflow underflow = U;
  static constexpr bool on_grid = OnGrid;  // input is a multiple of the smallest step
  static constexpr Overflow overflow = O;
  static constexpr bool has_fraction = Fraction;  // without one, cutting bits would lose a NaN
};

template <class V>
using Scalar = typename Lane<V>::Scalar;
template <class V>
using Bits = typename Lane<V>::Bits;
template <class V>
using Tally = typename Lane<V>::Tally;  // holds whole numbers
template <class V>
using Indices = typename Lane<V>::Indices;  // 64 bits in each lane

template <class V>
struct Encoding {
  using Word = typename Lane<V>::Word;
  static constexpr int fraction_bits = sizeof(Word) == 4 ? 23 : 52;
  static constexpr Word sign = Word(1) << (8 * sizeof(Word) - 1);
  static constexpr Word exponent = sign - (Word(1) << fraction_bits);
  static constexpr Word one = exponent >> 1 & exponent;
  static constexpr Word nan = exponent | Word(1) << (fraction_bits - 1);
};

template <class V>
MP_INLINE V splat(Scalar<V> x) {
  return x - V{};
}
template <class V>
MP_INLINE V splat_bits(typename Lane<V>::Word x) {
  return from_bits(Bits<V>{} + x);
}
template <class V>
MP_INLINE V magnitude(V x) {
  return from_bits(bits_of(x) & ~Encoding<V>::sign);
}
template <class V>
MP_INLINE V add_sign(V positive, V x) {
  return from_bits(bits_of(positive) | (bits_of(x) & Encoding<V>::sign));
}
template <class V>
MP_INLINE V zero_where(Bits<V> mask, V x) {
  return from_bits(bits_of(x) & ~mask);
}
template <class V>
MP_INLINE auto is_finite(V x) {
  return magnitude(x) < splat_bits<V>(Encoding<V>::exponent);
}
template <class V>
MP_INLINE Bits<V> padding_mask(V x) {
  return mask_of(bits_of(x) == Encoding<V>::sign);
}

template <class V>
MP_INLINE V round_down(V x) {
  const V whole = truncate(x);
  return whole > x ? whole - 1.f : whole;
}
template <class V>
MP_INLINE V reciprocal_of_power(V power_of_two) {
  return from_bits(2 * Encoding<V>::one - bits_of(power_of_two));
}

// Devices differ in the NaN that they produce; stored results all have this one.
template <class V>
MP_INLINE V canonical(V x) {
  return x != x ? splat_bits<V>(Encoding<V>::nan) : x;
}

// What the lane's sum of a and b lacks, by TwoSum.
template <class V>
MP_INLINE V error_of_sum(V a, V b) {
  const V sum = a + b, b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

// The error of `nearest`, as a positive number if the exact result is further from zero.
template <class V>
MP_INLINE V outward_error(V nearest, V error) {
  return from_bits(bits_of(error) ^ (bits_of(nearest) & Encoding<V>::sign));
}

// An exact result rounded to odd, from its nearest lane value and the sign of what that lacks.
// Rounding it again, to at least two bits fewer, equals rounding once. A NaN error counts as none.
template <class V>
MP_INLINE V to_odd(V nearest, V error) {
  V outward = outward_error(nearest, error);
  Bits<V> too_far = mask_of(outward < V{}), too_short = mask_of(outward > V{});
  return from_bits((bits_of(nearest) + too_far) | ((too_far | too_short) & 1));
}

template <class V>
MP_INLINE V add_to_odd(V a, V b) {
  return to_odd(a + b, error_of_sum(a, b));
}

// The value that a rounding pass rounds. Two operands are in float64 lanes.
template <Operation operation, class V>
MP_INLINE V operate(V a, V b) {
  if constexpr (operation == Operation::Add) return add_to_odd(a, b);
  else if constexpr (operation == Operation::Multiply) return a * b;
  else if constexpr (operation >= Operation::Divide) return to_odd(a / b, fma(-(a / b), b, a) * b);
  else return a;
}

// The random bits that `mask` keeps of the low 32, as a number from 0 up to 1.
template <class V>
MP_INLINE V noise(Bits<V> random, u64 mask) {
  if constexpr (sizeof(Scalar<V>) == 8)
    return from_bits((random & mask) << 20 | Encoding<V>::one) - 1.0;
  else return from_tally(Tally<V>((random & u32(mask)) >> 8)) * 0x1p-24f;
}

// The SplitMix64 output for one counter.
template <class U>
MP_INLINE U random_word(u64 seed, U counter) {
  U x = counter * 0x9e3779b97f4a7c15ull + seed;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// The factor that a kernel holds still while others stream past, with the multiples of it that
// rounding a product uses.
template <class V>
struct Factor {
  V plain, shifted, split;
};

// `lagging` is for a quick pass whose scale suits a ties-to-even format beside this one, and so
// leaves this one short of the lane's top.
template <class V, class S, bool careful, bool lagging = false>
struct Rounder {
  using E = Encoding<V>;
  Grid<Scalar<V>> grid;

  // The low 32 bits of `random` drive stochastic rounding. `normal` promises that x is zero or not
  // below the smallest normal value. The sign of a zero result is unspecified.
  template <bool normal = false>
  MP_INLINE V round(V x, Bits<V> random) const {
    constexpr bool fixed_precision = normal || S::on_grid;
    if constexpr (S::native) return x;
    else if constexpr (S::mode == Mode::Even) return settle<normal>(to_even<fixed_precision>(x), x);
    else if constexpr (S::mode == Mode::Exact) return settle<normal>(x, x);
    else if constexpr (fixed_precision && S::has_fraction)
      return settle<normal>(by_bits(x, random), x);
    else if constexpr (S::underflow == Underflow::NoSubnormals && S::mode <= Mode::Odd &&
                       S::has_fraction)
      return settle<normal>(magnitude(x) < grid.min_normal ? in_gap(x) : by_bits(x, random), x);
    else return settle<normal>(by_steps(x, random), x);
  }

  // Rounds a + b stochastically in float32 lanes. There the random bits reach below the lane's last
  // place, so a sum that was rounded to odd would not do.
  MP_INLINE V round_sum(V a, V b, Bits<V> random) const {
    const V nearest = a + b;
    if constexpr (S::on_grid && S::has_fraction) {
      // The error is under one last place, and so is the noise that the lane drops. Neither matters
      // unless the noisy value is a value of the format, or one last place short of one.
      const Bits<V> noisy = bits_of(settle_nan(nearest)) + noise_bits(random);
      if (MP_LIKELY(!any(mask_of(((noisy + 1) & (dropped_bits() - 1)) == 0))))
        return settle<false>(from_bits(noisy & ~dropped_bits()), nearest);
    }
    return settle<false>(by_steps_with_error(nearest, error_of_sum(a, b), random), nearest);
  }

  // Whether a product's trip to the lane's top can end in the multiply-add that takes it.
  static constexpr bool can_stay_high =
      careful && !S::native && S::mode == Mode::Even && S::overflow == Overflow::Infinite;

  // The rounded product, for factors whose product has at least two bits fewer than the lane.
  // With `stay_high`, it is still to be multiplied by from_top.
  template <bool normal, bool factor_splits, bool stay_high = false>
  MP_INLINE V product(Factor<V> a, V b, Bits<V> random) const {
    if constexpr (S::native || S::mode != Mode::Even) {
      return round<normal>(a.plain * b, random);
    } else if constexpr (!careful && (normal || S::on_grid) && factor_splits) {
      // The first case of to_even, with its constants folded into the factor.
      return settle<normal>(fma(a.shifted, b, -(a.split * b)), b);
    } else {
      // |ab| 2^s is an even multiple of the format's step at ab, and that step is its last place.
      // The addition is fused, so a product that underflows the lane is still rounded once.
      V shifted = a.shifted * b;
      const V low = splat<V>(grid.low * Scalar<V>(1.5)),
              high = splat<V>(grid.high * Scalar<V>(1.5));
      V offset = careful && normal ? clamp(shifted, high) : max_magnitude(shifted, low);
      if constexpr (careful && !normal) offset = lesser(offset, high);
      if constexpr (S::underflow == Underflow::NoSubnormals && !normal)
        offset = magnitude(shifted) < grid.low ? splat<V>(grid.gap * Scalar<V>(1.5)) : offset;
      V rounded = fma(a.plain, b, offset) - offset;
      return settle<normal, stay_high>(rounded, rounded);
    }
  }

 private:
  using Word = typename E::Word;

  // The bits of the lane's encoding that a normal value of the format lacks.
  MP_INLINE Word dropped_bits() const { return (Word(1) << (E::fraction_bits - grid.man)) - 1; }

  // The leading random bits, in the place of those.
  MP_INLINE Bits<V> noise_bits(Bits<V> random) const {
    const Bits<V> kept = random & Word(grid.noise_mask);
    if constexpr (sizeof(Word) == 8) return kept << 20 >> grid.man;
    else return kept >> Word(9 + grid.man);
  }

  // The power of two at or below |x| shift, kept within the format's range.
  MP_INLINE V shifted_binade(V x) const {
    V binade = from_bits(bits_of(x * grid.shift) & E::exponent);
    if constexpr (careful) binade = lesser(binade, splat<V>(grid.high));
    if constexpr (S::underflow == Underflow::NoSubnormals)
      return binade < grid.low ? splat<V>(grid.gap) : binade;
    else return greater(binade, splat<V>(grid.low));
  }

  template <bool fixed_precision>
  MP_INLINE V to_even(V x) const {
    if constexpr (fixed_precision && !careful) {
      // x (2^s - 1) has the format's step as its last place, and x 2^s is an even multiple of it.
      // Just above a power of two the last place halves, which is harmless while s > man + 2.
      return fma(x, splat<V>(grid.shift), -(x * grid.shift_less_one));
    } else if constexpr (fixed_precision) {
      // The same, from a copy of x that stays finite, so that an infinity comes through.
      V shift = splat<V>(grid.shift);
      V bounded = clamp(x, splat<V>(grid.high / grid.shift * Scalar<V>(1.5)));
      return fma(bounded, shift, fma(-bounded, shift, x));
    } else {
      // x + 1.5 2^s binade stays in one binade of the lane, whose last place is the format's step.
      V binade = shifted_binade(x);
      return fma(binade, splat<V>(-1.5), fma(binade, splat<V>(1.5), x));
    }
  }

  // Rounds at a fixed bit of the encoding; a carry moves into the exponent by itself.
  MP_INLINE V by_bits(V x, Bits<V> random) const {
    const Word dropped = dropped_bits();
    Bits<V> bits = bits_of(settle_nan(x));
    if constexpr (S::mode == Mode::Away) bits += dropped / 2 + 1;
    if constexpr (S::mode == Mode::Up) bits += mask_of(x > V{}) & dropped;
    if constexpr (S::mode == Mode::Down) bits += mask_of(x < V{}) & dropped;
    if constexpr (S::mode == Mode::Odd) bits |= (bits & dropped) + dropped;
    if constexpr (S::mode == Mode::Stochastic) bits += noise_bits(random);
    return from_bits(bits & ~dropped);
  }

  // With no subnormals, a small value becomes zero or the smallest normal one.
  MP_INLINE V in_gap(V x) const {
    Bits<V> outward{};
    if constexpr (S::mode == Mode::Away) outward = mask_of(magnitude(x) >= grid.min_normal / 2);
    if constexpr (S::mode == Mode::Up) outward = mask_of(x > V{});
    if constexpr (S::mode == Mode::Down) outward = mask_of(x < V{});
    if constexpr (S::mode == Mode::Odd) outward = mask_of(x != V{});
    return zero_where(~outward, add_sign(splat<V>(grid.min_normal), x));
  }

  // Counts the whole steps in x, and decides from the rest whether to take one more.
  MP_INLINE V by_steps(V x, Bits<V> random) const {
    V step = shifted_binade(x);
    V steps = x * reciprocal_of_power(step);
    if constexpr (S::mode == Mode::Odd) {
      // Whatever lies strictly between two even counts becomes the odd one.
      V even = truncate(steps * 0.5f) * 2.f;
      return (even == steps ? even : even + add_sign(splat<V>(1), x)) * step;
    }
    V whole = truncate(steps), rest = magnitude(steps - whole);
    if constexpr (S::mode == Mode::Zero) return whole * step;
    Bits<V> outward{};
    if constexpr (S::mode == Mode::Away) outward = mask_of(rest >= 0.5f);
    if constexpr (S::mode == Mode::Up) outward = mask_of(steps > whole);
    if constexpr (S::mode == Mode::Down) outward = mask_of(steps < whole);
    if constexpr (S::mode == Mode::EvenCode) {
      // The codes count binades, from 1 for the smallest normal one.
      Bits<V> binades = (bits_of(step) ^ bits_of(splat<V>(grid.low))) >> E::fraction_bits;
      Bits<V> odd_code = mask_of((binades & 1) == 0) & mask_of(whole != V{});
      outward = mask_of(rest > 0.5f) | (mask_of(rest == 0.5f) & odd_code);
    }
    if constexpr (S::mode == Mode::Stochastic)
      outward = mask_of(rest >= 1.f - noise<V>(random, grid.noise_mask));
    return (whole + add_sign(from_bits(outward & E::one), x)) * step;
  }

  // The same under stochastic rounding, for nearest + error. `margin` is exact, or else it
  // outweighs the error both before and after it is rounded.
  MP_INLINE V by_steps_with_error(V nearest, V error, Bits<V> random) const {
    const V lacking = outward_error(nearest, error);
    const V inner = from_bits(bits_of(nearest) + mask_of(lacking < V{}));  // the sum, cut short
    const V step = shifted_binade(inner), per_step = reciprocal_of_power(step);
    const V whole = truncate(inner * per_step), rest = magnitude(fma(nearest, per_step, -whole));
    const V margin = rest - (1.f - noise<V>(random, grid.noise_mask));
    const Bits<V> outward = mask_of(fma(lacking, per_step, margin) >= V{});
    return (whole + add_sign(from_bits(outward & E::one), nearest)) * step;
  }

  // Applies the ends of the range to `rounded`, which came from x.
  template <bool normal, bool stay_high = false>
  MP_INLINE V settle(V rounded, V x) const {
    if constexpr (S::underflow == Underflow::Flush && !normal)
      rounded = zero_where(mask_of(magnitude(rounded) < grid.min_normal), rounded);
    if constexpr (careful ? S::overflow == Overflow::Infinite : lagging) {
      return stay_high ? rounded * grid.to_top : rounded * grid.to_top * grid.from_top;
    } else if constexpr (!careful) {
      return rounded;
    } else if constexpr (S::overflow == Overflow::NotANumber) {
      return magnitude(rounded) > grid.largest ? splat_bits<V>(E::nan) : rounded;
    } else if constexpr (S::overflow == Overflow::Stopped) {
      return is_finite(x) ? clamp(rounded, splat<V>(grid.largest)) : x;
    } else if constexpr (S::overflow == Overflow::Clamped) {
      return within(rounded, splat<V>(grid.lowest), splat<V>(grid.largest));
    } else if constexpr (S::overflow == Overflow::Wrapped) {
      const V turns = round_down((rounded - grid.lowest) * (-0.5f / grid.lowest));
      return fma(turns, splat<V>(2 * grid.lowest), rounded);
    } else {
      // A finite value that is rounded toward zero stops at the largest finite one.
      V limit = splat<V>(grid.overflow), largest = splat<V>(grid.largest);
      V stopped = is_finite(x) ? largest : limit;
      if constexpr (S::mode == Mode::Zero || S::mode == Mode::Odd) limit = stopped;
      if constexpr (S::mode == Mode::Up) limit = x < V{} ? stopped : limit;
      if constexpr (S::mode == Mode::Down) limit = x > V{} ? stopped : limit;
      return magnitude(rounded) > largest ? add_sign(limit, rounded) : rounded;
    }
  }
};

// The elements that an unsigned format's codes stand for, once its zero point is taken off.
template <class V>
struct CodeRange {
  V zero_point;
  Scalar<V> top_code;

  MP_INLINE V limit(V element) const {
    const V lowest = V{} - zero_point, largest = top_code - zero_point;
    element = element < lowest ? lowest : element;
    return element > largest ? largest : element;
  }
};

// A float32 value over a scale of 28 bits at most is either a number of 24 bits, or more than 2^-52
// of itself from any. So the quotient in float64 decides each rounding to 22 bits or fewer as the
// exact one does. It does not decide one by random bits, or by a table's longer thresholds.
template <class S>
constexpr bool kPlainQuotient = S::mode != Mode::Stochastic&& S::mode != Mode::Listed;

// One element of a rounding pass; `index` is its place in the source tensor's logical order.
template <class S, Operation operation, bool has_zero_point = false, class V>
MP_INLINE V round_element(const Grid<Scalar<V>>& grid, V source, V other, u64 seed, Bits<V> index,
                          bool keep_zero_sign, CodeRange<V> codes = CodeRange<V>()) {
  Bits<V> random{};
  if constexpr (S::mode == Mode::Stochastic) random = random_word(seed, index);
  const bool is_plain = operation >= Operation::Scale && kPlainQuotient<S> && grid.man < 22;
  const V x = is_plain ? source / other : operate<operation>(source, other);
  V rounded = Rounder<V, S, true>{grid}.round(x, random);
  rounded = keep_zero_sign ? add_sign(rounded, x) : rounded + V{};
  if constexpr (has_zero_point) rounded = codes.limit(rounded);
  return canonical(operation == Operation::Rescale ? rounded * other : rounded);
}

}  // namespace mpbench
