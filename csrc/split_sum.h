// An integer sum that wraps, or is wider than float32, held as two float32 parts.
//
// Terms go into the low part. Before that can lose a bit, `carry` moves what it can to the high
// part, which is a multiple of `high_place`. mpbench/kernels/shortcuts.py has the bounds.
#pragma once

#include "rounding.h"

namespace mpbench {

template <class V>
struct SplitSum {
  Scalar<V> last_place, high_place, lowest;

  // Leaves the low part from zero up to `high_place`, so the high one alone decides a wrap.
  MP_INLINE void carry(V& low, V& high) const {
    const V carried = round_down(low * reciprocal_of_power(splat<V>(high_place))) * high_place;
    low -= carried, high += carried;
  }

  // The low part of the saturated sum. A bound is exact unless it is out of that part's reach.
  MP_INLINE V saturated(V low, V high) const {
    return within(low, lowest - high, -lowest - high - last_place);
  }
};

}  // namespace mpbench
