// Several steps of an operator on one element, with no trip to memory between them.
// mpbench/kernels/fusion.py holds the conditions under which they give the bits of separate passes.
#pragma once

#include "rounding.h"

namespace mpbench {

constexpr int kTabledFractionBits = 10;  // fusion.py has the same

// The formats of a plan: its Operand and its Sum.
template <class S, bool NegativeZero, bool Float16>
struct FusedFormat {
  using Style = S;
  static constexpr bool has_negative_zero = NegativeZero, is_float16 = Float16;
};

template <class V, class Plan>
struct Fused {
  static constexpr Chain chain = Plan::chain;
  // Each takes one other operand.
  static constexpr int steps = chain == Chain::Normalise ? 4 : chain == Chain::LookUp ? 0 : 1;
  Grid<Scalar<V>> operand, sum;
  const float* table;

  MP_INLINE V enter(V x) const {
    return round<typename Plan::Operand>(operand, x);
  }

  MP_INLINE V step(int number, V x, V other) const {
    if constexpr (chain == Chain::Add) return add(x, enter(other));
    else if constexpr (chain == Chain::Multiply) return to_sum(x * enter(other));
    else if (number == 0) return add(x, -other);
    else if (number == 3) return add(x, other);
    else return to_sum(x * other);
  }

  MP_INLINE V leave(V x) const {
    if constexpr (chain == Chain::LookUp)
      return look_up(table, bits_of(canonical(x)) >> (23 - kTabledFractionBits));
    else return canonical(x);
  }

 private:
  MP_INLINE V add(V a, V b) const { return to_sum(Plan::sticky ? add_to_odd(a, b) : a + b); }

  MP_INLINE V to_sum(V x) const { return round<typename Plan::Sum>(sum, x); }

  template <class F>
  static MP_INLINE V round(const Grid<Scalar<V>>& grid, V x) {
#ifdef MP_HAS_FLOAT16
    if constexpr (F::is_float16 && sizeof(Scalar<V>) == 4) return to_float16(x);
#endif
    V rounded = Rounder<V, typename F::Style, true>{grid}.round(x, Bits<V>{});
    rounded = F::has_negative_zero ? add_sign(rounded, x) : rounded + V{};
    // Ties-to-even keeps any NaN. Another mode may add to its bits, so it needs the canonical one.
    return Plan::Sum::Style::mode == Mode::Even ? rounded : canonical(rounded);
  }
};

}  // namespace mpbench
