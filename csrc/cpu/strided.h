// A vector's worth of elements that lie a fixed step apart. Lanes from `count` on are not touched.
#pragma once

#include "../rounding.h"

namespace mpbench {

template <class V, class T>
MP_INLINE V load_strided(const T* source, i64 step, int count) {
  if (step == 0) return splat<V>(*source);
  if (step == 1 && count == kLanes<V>) return load<V>(source);
  return gather<V>(source, count, [&](int i) { return i * step; });
}

template <class V>
MP_INLINE void store_strided(float* target, V x, i64 step, int count) {
  if (step == 1 && count == kLanes<V>) store(target, x);
  else scatter(target, x, count, [&](int i) { return i * step; });
}

}  // namespace mpbench
