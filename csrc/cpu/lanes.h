// The lane types of a CPU: the widest vectors that the compiler was told it may use.
#pragma once

#include <cstring>

#include "../layout.h"

// Plain vector extensions serve where there are no intrinsics below. Defining MP_PLAIN_BYTES forces
// them, which lets any machine test any vector width.
#if defined(MP_PLAIN_BYTES)
#define MP_VECTOR_BYTES MP_PLAIN_BYTES
#elif defined(__AVX512DQ__)
#include <immintrin.h>
#define MP_AVX512
#define MP_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define MP_AVX2
#define MP_VECTOR_BYTES 32
#elif defined(__aarch64__)
#include <arm_neon.h>
#define MP_NEON
#define MP_VECTOR_BYTES 16
#else
#define MP_VECTOR_BYTES 16
#endif

namespace mpbench {

constexpr int kVectorBytes = MP_VECTOR_BYTES;
constexpr bool kHasInexactFlag = true;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef u32 Words __attribute__((vector_size(kVectorBytes)));
typedef int Integers __attribute__((vector_size(kVectorBytes)));
typedef u64 LongWords __attribute__((vector_size(kVectorBytes)));
typedef u64 TwiceLongWords __attribute__((vector_size(2 * kVectorBytes)));
typedef float HalfOfFloats __attribute__((vector_size(kVectorBytes / 2)));

template <class V>
struct Lane;
template <>
struct Lane<Floats> {
  using Scalar = float;
  using Word = u32;
  using Bits = Words;
  using Stored = Floats;
  using Tally = Integers;
  using Indices = TwiceLongWords;
};
template <>
struct Lane<Doubles> {
  using Scalar = double;
  using Word = u64;
  using Bits = LongWords;
  using Stored = HalfOfFloats;
  using Tally = Doubles;
  using Indices = LongWords;
};

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(typename Lane<V>::Scalar);

Floats vector_of(float);
Doubles vector_of(double);
template <class Real>
using VectorOf = decltype(vector_of(Real{}));

MP_INLINE Words bits_of(Floats x) { return (Words)x; }
MP_INLINE LongWords bits_of(Doubles x) { return (LongWords)x; }
MP_INLINE Floats from_bits(Words x) { return (Floats)x; }
MP_INLINE Doubles from_bits(LongWords x) { return (Doubles)x; }

template <class Comparison>
MP_INLINE auto mask_of(Comparison x) {
  if constexpr (sizeof(x[0]) == 4) return (Words)x;
  else return (LongWords)x;
}

// x86 and Arm make quiet NaNs with an empty payload, which no rounding increment can carry out of.
template <class V>
MP_INLINE V settle_nan(V x) {
  return x;
}

// As much of each 64-bit word as a lane of B holds.
template <class B, class Long>
MP_INLINE B low_words(const Long& words) {
  return __builtin_convertvector(words, B);
}

#if defined(MP_AVX512)
MP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
MP_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
MP_INLINE Floats truncate(Floats x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}
MP_INLINE Doubles truncate(Doubles x) {
  return _mm512_roundscale_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}
MP_INLINE Doubles widen(HalfOfFloats x) { return _mm512_cvtps_pd(x); }
MP_INLINE LongWords multiply_low(LongWords a, LongWords b) {
  return (LongWords)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}
MP_INLINE bool any(Words mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
#elif defined(MP_AVX2)
MP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MP_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
MP_INLINE Floats truncate(Floats x) {
  return _mm256_round_ps(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}
MP_INLINE Doubles truncate(Doubles x) {
  return _mm256_round_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}
MP_INLINE Doubles widen(HalfOfFloats x) { return _mm256_cvtps_pd(x); }
MP_INLINE LongWords multiply_low(LongWords a, LongWords b) {
  return (LongWords)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}
MP_INLINE bool any(Words mask) { return _mm256_movemask_ps((__m256)mask); }
#else
#if defined(MP_NEON)
MP_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MP_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
MP_INLINE Floats truncate(Floats x) { return vrndq_f32(x); }
MP_INLINE Doubles truncate(Doubles x) { return vrndq_f64(x); }
#else
MP_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes<Floats>; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
MP_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) {
  for (int i = 0; i < kLanes<Doubles>; i++) c[i] = __builtin_fma(a[i], b[i], c[i]);
  return c;
}
MP_INLINE Floats truncate(Floats x) {
  for (int i = 0; i < kLanes<Floats>; i++) x[i] = __builtin_truncf(x[i]);
  return x;
}
MP_INLINE Doubles truncate(Doubles x) {
  for (int i = 0; i < kLanes<Doubles>; i++) x[i] = __builtin_trunc(x[i]);
  return x;
}
#endif
MP_INLINE Doubles widen(HalfOfFloats x) { return __builtin_convertvector(x, Doubles); }
MP_INLINE LongWords multiply_low(LongWords a, LongWords b) { return a * b; }
MP_INLINE bool any(Words mask) {
  u32 all = 0;
  for (int i = 0; i < kLanes<Floats>; i++) all |= mask[i];
  return all;
}
#endif

MP_INLINE Floats widen(Floats x) { return x; }
MP_INLINE Doubles widen(Doubles x) { return x; }
MP_INLINE bool any(LongWords mask) { return any((Words)mask); }
MP_INLINE Words multiply_low(Words a, Words b) { return a * b; }

// With a NaN, `lesser` and `greater` give b, and what the others give does not matter. GCC would
// make a comparison and a blend of each.
#if defined(MP_AVX512)
MP_INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
MP_INLINE Doubles lesser(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
MP_INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
MP_INLINE Doubles greater(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
constexpr int kSmallerWithOwnSign = 0b0010, kLargerMagnitude = 0b1011;
MP_INLINE Floats clamp(Floats x, Floats top) {
  return _mm512_range_ps(x, top, kSmallerWithOwnSign);
}
MP_INLINE Doubles clamp(Doubles x, Doubles top) {
  return _mm512_range_pd(x, top, kSmallerWithOwnSign);
}
MP_INLINE Floats max_magnitude(Floats x, Floats floor) {
  return _mm512_range_ps(x, floor, kLargerMagnitude);
}
MP_INLINE Doubles max_magnitude(Doubles x, Doubles floor) {
  return _mm512_range_pd(x, floor, kLargerMagnitude);
}
#else
#if defined(MP_AVX2)
MP_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
MP_INLINE Doubles lesser(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
MP_INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
MP_INLINE Doubles greater(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
#else
template <class V>
MP_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
MP_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}
#endif
template <class V>
MP_INLINE V clamp(V x, V top) {
  return greater(lesser(x, top), -top);
}
template <class V>
MP_INLINE V max_magnitude(V x, V floor) {
  return greater(from_bits(bits_of(x) & ~typename Lane<V>::Word(0) >> 1), floor);
}
#endif

// Limits x to a range, and lets a NaN through.
template <class V>
MP_INLINE V within(V x, V lowest, V largest) {
  return greater(lowest, lesser(largest, x));
}

// A vector's worth of a tensor's elements, which may be narrower than the lanes.
template <class V>
typename Lane<V>::Stored stored_as(const float*);
template <class V>
V stored_as(const double*);

template <class V, class T>
MP_INLINE V load(const T* source) {
  decltype(stored_as<V>(source)) stored;
  std::memcpy(&stored, source, sizeof stored);
  return widen(stored);
}

// Each lane's element of a table.
#if defined(MP_AVX512)
MP_INLINE Floats look_up(const float* table, Words index) {
  return _mm512_i32gather_ps((__m512i)index, table, 4);
}
MP_INLINE Doubles look_up(const float* table, LongWords index) {
  return widen(_mm512_i64gather_ps((__m512i)index, table, 4));
}
MP_INLINE Doubles look_up(const double* table, LongWords index) {
  return _mm512_i64gather_pd((__m512i)index, table, 8);
}
#elif defined(MP_AVX2)
MP_INLINE Floats look_up(const float* table, Words index) {
  return _mm256_i32gather_ps(table, (__m256i)index, 4);
}
MP_INLINE Doubles look_up(const float* table, LongWords index) {
  return widen(_mm256_i64gather_ps(table, (__m256i)index, 4));
}
MP_INLINE Doubles look_up(const double* table, LongWords index) {
  return _mm256_i64gather_pd(table, (__m256i)index, 8);
}
#else
template <class T, class Index>
MP_INLINE auto look_up(const T* table, Index index) {
  auto found = from_bits(Index{});
  for (int i = 0; i < kLanes<decltype(found)>; i++) found[i] = table[index[i]];
  return found;
}
#endif

template <class V>
MP_INLINE auto narrow(V x) {
  return __builtin_convertvector(x, typename Lane<V>::Stored);
}

template <class V>
MP_INLINE V to_float32(V x) {
  return widen(narrow(x));
}

// Rounds to IEEE's binary16, ties to even, where the processor has an instruction for that.
#if defined(MP_AVX512)
#define MP_HAS_FLOAT16
MP_INLINE Floats to_float16(Floats x) {
  return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(MP_AVX2) && defined(__F16C__)
#define MP_HAS_FLOAT16
MP_INLINE Floats to_float16(Floats x) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

MP_INLINE Integers to_tally(Floats x) { return __builtin_convertvector(x, Integers); }
MP_INLINE Floats from_tally(Integers x) { return __builtin_convertvector(x, Floats); }

template <class V>
MP_INLINE void store(float* target, V x) {
  auto stored = narrow(x);
  std::memcpy(target, &stored, sizeof stored);
}

// Lane i comes from source[offset(i)]. Lanes from `count` on are zero.
template <class V, class T, class Offset>
MP_INLINE V gather(const T* source, int count, Offset offset) {
  decltype(stored_as<V>(source)) stored{};
  if (count == kLanes<V>) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<V>; i++) stored[i] = source[offset(i)];
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<V>; i++) stored[i] = i < count ? source[offset(i)] : 0.f;
  }
  return widen(stored);
}

template <class V, class Offset>
MP_INLINE void scatter(float* target, V x, int count, Offset offset) {
  auto stored = narrow(x);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<V>; i++)
    if (i < count) target[offset(i)] = stored[i];
}

}  // namespace mpbench
