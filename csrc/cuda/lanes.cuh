// The lane types of a CUDA thread: float, double, and a pair of 16-bit floats in one register.
#pragma once

#include "../layout.h"

namespace mpbench {

constexpr bool kHasInexactFlag = false;

template <class V>
struct Lane;
template <>
struct Lane<float> {
  using Scalar = float;
  using Word = u32;
  using Bits = u32;
  using Tally = int;
  using Indices = u64;
};
template <>
struct Lane<double> {
  using Scalar = double;
  using Word = u64;
  using Bits = u64;
  using Tally = double;
  using Indices = u64;
};

MP_INLINE u32 bits_of(float x) { return __float_as_uint(x); }
MP_INLINE u64 bits_of(double x) { return __double_as_longlong(x); }
MP_INLINE float from_bits(u32 x) { return __uint_as_float(x); }
MP_INLINE double from_bits(u64 x) { return __longlong_as_double(x); }
MP_INLINE int mask_of(bool x) { return -int(x); }
MP_INLINE bool any(u64 mask) { return mask; }
template <class B>
MP_INLINE B low_words(u64 word) {
  return B(word);
}

MP_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
MP_INLINE double fma(double a, double b, double c) { return __fma_rn(a, b, c); }
MP_INLINE float truncate(float x) { return truncf(x); }
MP_INLINE double truncate(double x) { return trunc(x); }
MP_INLINE u32 multiply_low(u32 a, u32 b) { return a * b; }
MP_INLINE u64 multiply_low(u64 a, u64 b) { return u32(a) * u32(b); }
MP_INLINE double to_float32(double x) { return float(x); }
MP_INLINE int to_tally(float x) { return x; }
MP_INLINE float from_tally(int x) { return x; }
MP_INLINE float lesser(float a, float b) { return fminf(a, b); }
MP_INLINE double lesser(double a, double b) { return fmin(a, b); }
MP_INLINE float greater(float a, float b) { return fmaxf(a, b); }
MP_INLINE double greater(double a, double b) { return fmax(a, b); }
MP_INLINE float clamp(float x, float top) { return fmaxf(fminf(x, top), -top); }
MP_INLINE double clamp(double x, double top) { return fmax(fmin(x, top), -top); }
MP_INLINE float max_magnitude(float x, float floor) { return fmaxf(fabsf(x), floor); }
MP_INLINE double max_magnitude(double x, double floor) { return fmax(fabs(x), floor); }
// Limits x to a range, and lets a NaN through.
template <class V>
MP_INLINE V within(V x, V lowest, V largest) {
  return x > largest ? largest : x < lowest ? lowest : x;
}
template <class T>
MP_INLINE float look_up(const T* table, u32 index) {
  return table[index];
}
template <class T>
MP_INLINE double look_up(const T* table, u64 index) {
  return table[index];
}

// A GPU's NaN may have every payload bit set, and a rounding increment would carry out of it.
MP_INLINE float settle_nan(float x) { return x != x ? from_bits(0x7fc00000u) : x; }
MP_INLINE double settle_nan(double x) { return x != x ? from_bits(0x7ff8ull << 48) : x; }

using u16 = unsigned short;

// Instructions that have no intrinsic without the toolkit's headers.
#ifdef __CUDACC__
MP_INLINE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
MP_INLINE u16 to_f16(float x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}
MP_INLINE float from_f16(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}
MP_INLINE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
#endif

struct Half2 {
  static constexpr u32 ones = 0x3c003c00;
  static MP_INLINE u16 encode(float x) { return to_f16(x); }
  static MP_INLINE float decode(u16 x) { return from_f16(x); }
  static MP_INLINE u32 fma(u32 a, u32 b, u32 c) { return fma_f16x2(a, b, c); }
};

struct Bfloat2 {
  static constexpr u32 ones = 0x3f803f80;
  static MP_INLINE u16 encode(float x) { return bits_of(x) >> 16; }
  static MP_INLINE float decode(u16 x) { return from_bits(u32(x) << 16); }
  static MP_INLINE u32 fma(u32 a, u32 b, u32 c) { return fma_bf16x2(a, b, c); }
};

}  // namespace mpbench
