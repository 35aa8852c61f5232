// The scale of a block of elements, over a lane type V of doubles. Each lane has a block of its
// own.
#pragma once

#include "tables.h"

namespace mpbench {

enum class ScaleRule { Symmetric, ZeroPoint, PowerOfTwo, Nvfp4 };

// The range of some values, widened to hold zero. It leaves out those that are not finite, so that
// an infinity saturates and a NaN spoils no neighbour.
template <class V>
struct Range {
  V low{}, high{};

  MP_INLINE void take(V x) {
    x = is_finite(x) ? x : V{};
    low = lesser(low, x), high = greater(high, x);
  }
};

template <class V, ScaleRule rule, class ElementStyle, class ScaleStyle>
struct BlockScale {
  V scale, zero_point;

  static MP_INLINE BlockScale of(const Scaling& job, Range<V> range, V tensor_scale) {
    const V largest = greater(magnitude(range.low), magnitude(range.high));
    if constexpr (rule == ScaleRule::Symmetric) {
      return {nonzero(to_float32(largest / job.steps), job), V{}};
    } else if constexpr (rule == ScaleRule::ZeroPoint) {
      const V scale = nonzero(to_float32((range.high - range.low) / job.steps), job);
      const V nearest_code = magnitude(range.low) / scale + 0x1p52 - 0x1p52;
      return {scale, lesser(nearest_code, splat<V>(job.steps))};
    } else if constexpr (rule == ScaleRule::PowerOfTwo) {
      V scale = from_bits(bits_of(largest) & Encoding<V>::exponent) * inverse(splat<V>(job.steps));
      if (job.rounds_up) scale = largest > scale * job.largest ? scale * 2.0 : scale;
      return {lesser(greater(scale, splat<V>(0x1p-127)), splat<V>(0x1p127)), V{}};
    } else {
      // A block whose scale is zero is zeros, as it is under any scale too large for its elements.
      const V own = round_element<ScaleStyle, Operation::Scale>(
          job.scale_grid, largest, tensor_scale * job.steps, 0, Bits<V>{}, false);
      return {nonzero(own, job) * tensor_scale, V{}};
    }
  }

  // What the target gets for x, whose place in the source's logical order is `index`.
  MP_INLINE V round(const Scaling& job, V x, Bits<V> index) const {
    constexpr bool multiplies = rule == ScaleRule::PowerOfTwo;
    constexpr Operation operation = multiplies ? Operation::Multiply : Operation::Scale;
    const V element = round_element<ElementStyle, operation, rule == ScaleRule::ZeroPoint>(
        job.grid, x, multiplies ? inverse(scale) : scale, job.seed, index, job.keep_zero_sign,
        CodeRange<V>{zero_point, job.steps});
    return job.rescales ? canonical(element * scale) : element;
  }

 private:
  static MP_INLINE V nonzero(V scale, const Scaling& job) {
    return scale > V{} ? scale : splat<V>(job.if_zero);
  }
  static MP_INLINE V inverse(V power_of_two) {
    return from_bits(2 * Encoding<V>::one - bits_of(power_of_two));
  }
};

}  // namespace mpbench
