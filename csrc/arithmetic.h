// All of mpbench's arithmetic: rounding, matrix units, and here the sums that are built on them.
#pragma once

#include "exact_sum.h"
#include "fusion.h"
#include "matrix_unit.h"
#include "scales.h"
#include "split_sum.h"
#include "tables.h"

namespace mpbench {

enum class Summation { Plain, Chunked, Kahan, Tree, Exact, Split };

// Whether a kernel must call close_chunk after every `chunk` terms.
template <class R>
constexpr bool kHasChunks = R::summation == Summation::Chunked ||
                            R::summation == Summation::Exact || R::summation == Summation::Split;

// A running sum: its value, then the chunks' total, Kahan's compensation or the node that waits at
// each level of a tree, then its random key. An exact sum has its limbs in place of the values,
// and a split sum its low and high parts.
template <class V, class R>
struct Sum {
  static constexpr int values = R::sum_values;
  static constexpr bool stochastic =
      R::Product::mode == Mode::Stochastic || R::Sum::mode == Mode::Stochastic;
  V part[values + stochastic];

  static MP_INLINE Sum start(u64 seed, Indices<V> output_index, V initial) {
    Sum sum{};
    if constexpr (R::starts) sum.part[R::summation == Summation::Chunked] = initial;
    if constexpr (stochastic)
      sum.part[values] = from_bits(low_words<Bits<V>>(random_word(seed, output_index)) | 1);
    return sum;
  }

  MP_INLINE Sum times(Scalar<V> scale) const {
    Sum scaled = *this;
    for (int i = 0; i < values; i++) scaled.part[i] *= scale;
    return scaled;
  }

  // The lanes whose result is NaN whatever follows.
  MP_INLINE Bits<V> lost() const {
    const V total = part[R::summation == Summation::Chunked];
    return mask_of(part[0] != part[0]) | mask_of(total != total);
  }

  // Zero in the lanes that are finite, and NaN in the others.
  MP_INLINE V taint() const {
    V taint = part[0] - part[0];
    for (int i = 1; i < values; i++) taint += part[i] - part[i];
    return taint;
  }
};

// The multiply-accumulate unit of kernel plan R. Sums are in its working scale from enter to leave.
template <class V, class R, bool careful, bool may_fail = !careful>
struct Mac {
  using State = Sum<V, R>;
  static constexpr bool any_even = R::Product::mode == Mode::Even || R::Sum::mode == Mode::Even;
  template <class S>
  using Stage = Rounder<V, S, careful, any_even && S::mode != Mode::Even>;
  // Whether an addition's error can matter to its random bits. See Rounder::round_sum.
  static constexpr bool rounds_pairs =
      R::sticky && R::Sum::mode == Mode::Stochastic && sizeof(Scalar<V>) == 4;
  // Only ties-to-even rounds with the lane's own arithmetic. Under the other modes an addition is
  // the one operation that can be inexact, and it seldom is. Where the processor flags that, a
  // pass that may fail adds plainly, and its caller treats the flag as it treats overflow.
  static constexpr bool trusts_flag =
      kHasInexactFlag && may_fail && R::sticky && !any_even && !rounds_pairs;
  static constexpr bool sticky = R::sticky && !trusts_flag;

  Stage<typename R::Product> products;
  Stage<typename R::Sum> sums;
  Scalar<V> scale, unscale;
  u64 seed;
  const float* differences;
  Scalar<V> product_step;
  ExactSum<V, State::values - 1> limbs;
  SplitSum<V> parts;

  static MP_INLINE Mac of(const Contraction<Scalar<V>>& job) { return of(job, job.seed); }
  static MP_INLINE Mac of(const Contraction<Scalar<V>>& job, u64 seed) {
    const auto& constants = careful ? job.careful : job.quick;
    const SplitSum<V> parts{job.last_place, job.high_place * constants.scale, constants.sum.lowest};
    return {{constants.product},
            {constants.sum},
            constants.scale,
            constants.unscale,
            seed,
            job.differences,
            job.product_step,
            {job.last_place},
            parts};
  }

  // A sum's initial value, as it is held. With chunks it starts their total, outside a matrix unit.
  MP_INLINE V hold(V initial) const {
    if constexpr (R::rounds_sum && R::summation == Summation::Plain)
      return to_unit_output<R>(initial, products.grid);
    else return initial;
  }

  MP_INLINE State enter(State sum) const { return sum.times(scale); }
  MP_INLINE State leave(State sum) const { return sum.times(unscale); }

  MP_INLINE Factor<V> factor(V a) const {
    a *= scale;
    return {a, a * products.grid.shift, a * products.grid.shift_less_one};
  }

  // Adds term number k. `normal` promises that no product is subnormal in the product's format.
  template <bool normal = false>
  MP_INLINE void step(State& sum, Factor<V> a, V b, i64 k) const {
    if constexpr (R::summation == Summation::Exact) {
      limbs.add(sum.part, term<normal>(a, b, draw(sum, k, kProduct)));
    } else if constexpr (R::summation == Summation::Split) {
      set_low_part(sum, fma(a.plain, b, sum.part[0]));
    } else if constexpr (R::summation == Summation::Tree) {
      add_leaf(sum, term<normal>(a, b, draw(sum, k, kProduct)), k);
    } else if constexpr (R::summation == Summation::Kahan) {
      compensate(sum, multiply_add<normal>(sum, a, b, -sum.part[1], k), k);
    } else {
      sum.part[0] = multiply_add<normal>(sum, a, b, sum.part[0], k);
    }
  }

  // Adds a term that is already a rounded product.
  MP_INLINE void add_term(State& sum, V term, i64 k) const {
    sum.part[0] = add(sum.part[0], term, draw(sum, k, kSum));
  }

  // The term that add_term takes. On the careful pass the operands may hold padding.
  MP_INLINE V rounded_product(V a, V b) const {
    if constexpr (careful) guard(a, b);
    return term<false, false>(factor(a), b, Bits<V>{});
  }

  // The careful step, for operands that may hold padding.
  MP_INLINE void guarded_step(State& sum, V a, V b, i64 k) const {
    guard(a, b);
    step(sum, factor(a), b, k);
  }

  // Closing an empty chunk changes nothing, so a kernel may pass over chunks of skipped zeros.
  MP_INLINE void close_chunk(State& sum, i64 chunk_number) const {
    if constexpr (R::summation == Summation::Exact) limbs.carry(sum.part);
    if constexpr (R::summation == Summation::Split) {
      parts.carry(sum.part[0], sum.part[1]);
      if constexpr (R::Sum::overflow == Overflow::Wrapped)
        sum.part[1] = Rounder<V, typename R::Sum, true>{sums.grid}.round(sum.part[1], Bits<V>{});
    }
    if constexpr (R::summation == Summation::Chunked) {
      sum.part[1] = add_result(sum.part[1], sum.part[0], draw(sum, chunk_number, kChunk));
      sum.part[0] = V{};
    }
  }

  // The value to store, from a sum that has left the working scale.
  MP_INLINE V finish(State sum, const Contraction<Scalar<V>>& job, V bias) const {
    static_assert(careful);
    sum = enter(sum);
    if constexpr (R::summation == Summation::Exact) {
      limbs.add(sum.part, bias);
      limbs.carry(sum.part);
      return canonical(sums.round(limbs.total(sum.part), draw(sum, 0, kBiasAdd)) + V{});
    }
    if constexpr (R::summation == Summation::Split) {
      if (!R::starts && job.bias) set_low_part(sum, sum.part[0] + bias);
      close_chunk(sum, 0);
      return canonical(sum.part[1] + sum.part[0] + V{});
    }
    if constexpr (R::summation == Summation::Tree) close_tree(sum, job.terms.count);
    if constexpr (R::summation == Summation::Chunked) {
      close_chunk(sum, job.terms.count / job.chunk);
      sum.part[0] = sum.part[1];
    }
    V value = sum.part[0];
    if (!R::starts && job.bias) value = add_result(value, bias * scale, draw(sum, 0, kBiasAdd));
    return canonical(value * unscale + V{});
  }

 private:
  enum Use { kProduct, kSum, kKahanSum, kKahanGain, kKahanLoss, kChunk, kBiasAdd, kNode, kUses };
  static constexpr int kLevels = State::values - 1;  // of a tree

  // An odd key for the output times a fresh word for the step. Each output sees uniform,
  // independent draws, and the leading bits of two outputs' draws are a universal hash.
  MP_INLINE Bits<V> draw(const State& sum, i64 k, Use use) const {
    if constexpr (State::stochastic) {
      Bits<V> word = Bits<V>{} + typename Lane<V>::Word(random_word(~seed, u64(k) * kUses + use));
      return multiply_low(bits_of(sum.part[State::values]), word);
    } else {
      return Bits<V>{};
    }
  }

  // Keeps padding from meeting an infinity or a NaN. Where zeros count, `term` sees to padding.
  static MP_INLINE void guard(V& a, V& b) {
    if constexpr (R::zeros_count) return;
    const Bits<V> a_is_padding = padding_mask(a), b_is_padding = padding_mask(b);
    a = zero_where(b_is_padding, a), b = zero_where(a_is_padding, b);
  }

  // What is added for the product of a and b.
  template <bool normal, bool factor_splits = R::factor_splits>
  MP_INLINE V term(Factor<V> a, V b, Bits<V> random) const {
    V term;
    if constexpr (R::coded) term = CodedProduct<V>::of(a.plain, b, differences) * product_step;
    else if constexpr (R::fused) term = a.plain * b;
    else term = products.template product<normal, factor_splits>(a, b, random);
    if constexpr (R::zeros_count) term = zero_where(padding_mask(a.plain) | padding_mask(b), term);
    return term;
  }

  // `base` plus the product of a and b, rounded.
  template <bool normal>
  MP_INLINE V multiply_add(const State& sum, Factor<V> a, V b, V base, i64 k) const {
    V total;
    if constexpr (!R::fused && !sticky && Stage<typename R::Product>::can_stay_high) {
      V high = products.template product<normal, false, true>(a, b, Bits<V>{});
      total = fma(high, splat<V>(products.grid.from_top), base);
    } else if constexpr (R::fused && !sticky && !R::coded && !R::zeros_count) {
      total = fma(a.plain, b, base);
    } else {
      return add(base, term<normal>(a, b, draw(sum, k, kProduct)), draw(sum, k, kSum));
    }
    return sums.round(total, draw(sum, k, kSum));
  }

  // A split sum saturates at each step, but wraps only when it carries.
  MP_INLINE void set_low_part(State& sum, V low) const {
    constexpr bool saturates = careful && R::Sum::overflow == Overflow::Clamped;
    sum.part[0] = saturates ? parts.saturated(low, sum.part[1]) : low;
  }

  // Leaf k joins the nodes that wait for it, as a carry runs through the bits of k. A node's random
  // bits are those of the first leaf on its right.
  MP_INLINE void add_leaf(State& sum, V node, i64 k) const {
    MP_UNROLL
    for (int level = 0; level < kLevels; level++) {
      if (!(k >> level & 1)) {
        sum.part[1 + level] = node;
        return;
      }
      node = add(sum.part[1 + level], node, draw(sum, k >> level << level, kNode));
    }
    sum.part[0] = add(sum.part[0], node, draw(sum, k >> kLevels, kChunk));
  }

  // Ends a short last tree with zeros, which change no node that has been rounded.
  MP_INLINE void close_tree(State& sum, i64 count) const {
    if (count % (1 << kLevels) == 0) return;
    V node{};
    MP_UNROLL
    for (int level = 0; level < kLevels; level++)
      if (count >> level & 1)
        node = add(sum.part[1 + level], node, draw(sum, count >> level << level, kNode));
    sum.part[0] = add(sum.part[0], node, draw(sum, count >> kLevels, kChunk));
  }

  MP_INLINE V add(V x, V y, Bits<V> random) const {
    if constexpr (rounds_pairs) return sums.round_sum(x, y, random);
    else if constexpr (sticky) return sums.round(add_to_odd(x, y), random);
    else return sums.round(x + y, random);
  }

  // What leaves a matrix unit is added in float32. Going through float64 changes no such sum.
  MP_INLINE V add_result(V x, V y, Bits<V> random) const {
    if constexpr (R::matrix_unit) return to_float32(x + y);
    else return add(x, y, random);
  }

  MP_INLINE void compensate(State& sum, V term, i64 k) const {
    V next = add(sum.part[0], term, draw(sum, k, kKahanSum));
    V gain = add(next, -sum.part[0], draw(sum, k, kKahanGain));
    sum.part[1] = add(gain, -term, draw(sum, k, kKahanLoss));
    sum.part[0] = next;
  }
};

}  // namespace mpbench
