// Transposes a square of floats in registers, which is several times as fast as one by one.
#pragma once

#include <utility>

#include "lanes.h"

namespace mpbench {

// Interleaves the halves of a and b that start at lane `from`.
template <int from, class Row, int... lane>
MP_INLINE Row zip(Row a, Row b, std::integer_sequence<int, lane...>) {
  constexpr int width = sizeof...(lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, from + lane / 2 + lane % 2 * width...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){from + lane / 2 + lane % 2 * width...});
#endif
}

// Element j at the address read(i) becomes element i at write(j), in rows of the vector type Row.
template <class Row, class Read, class Write>
MP_INLINE void transpose(Read read, Write write) {
  constexpr int width = sizeof(Row) / sizeof(float), half = width / 2;
  constexpr auto lanes = std::make_integer_sequence<int, width>{};
  Row rows[width], next[width];
  MP_UNROLL
  for (int i = 0; i < width; i++) std::memcpy(&rows[i], read(i), sizeof(Row));
  MP_UNROLL
  for (int round = 0; round < __builtin_ctz(width); round++) {
    MP_UNROLL
    for (int i = 0; i < half; i++) {
      next[2 * i] = zip<0>(rows[i], rows[half + i], lanes);
      next[2 * i + 1] = zip<half>(rows[i], rows[half + i], lanes);
    }
    MP_UNROLL
    for (int i = 0; i < width; i++) rows[i] = next[i];
  }
  MP_UNROLL
  for (int i = 0; i < width; i++) std::memcpy(write(i), &rows[i], sizeof(Row));
}

MP_INLINE bool is_run(const i64* offsets, int count) {
  bool run = true;
  for (int i = 1; i < count; i++) run &= offsets[i] == offsets[0] + i;
  return run;
}

}  // namespace mpbench
