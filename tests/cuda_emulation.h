// Runs a CUDA kernel's own source on the CPU. A block's threads are coroutines that take turns
// between barriers, so a missing barrier shows as a wrong result in one of the two orders.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__ __attribute__((visibility("default")))
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

static struct {
  unsigned x;
} threadIdx, blockIdx;

namespace emulation {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 1 << 17;

static ucontext_t scheduler, threads[kMaxThreads];
static int finished, votes, last_votes;
static void (*body)();

static void thread_main() {
  body();
  finished++;
}

// Returns false if some threads left while others waited at a barrier.
static bool run_block(int count, bool backwards, char* stacks) {
  for (int i = 0; i < count; i++) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], thread_main, 0);
  }
  for (finished = 0; finished == 0; last_votes = votes) {
    votes = 0;
    for (int i = 0; i < count; i++) {
      threadIdx.x = backwards ? count - 1 - i : i;
      swapcontext(&scheduler, &threads[threadIdx.x]);
    }
  }
  return finished == count;
}

template <class Job>
bool launch(void (*kernel)(Job), unsigned blocks, int count, const void* argument, size_t size,
            bool backwards) {
  static Job job;
  static void (*function)(Job);
  if (size != sizeof job || size > 4096 || count > kMaxThreads) return false;
  memcpy(&job, argument, size);
  function = kernel;
  body = [] { function(job); };
  char* stacks = static_cast<char*>(malloc(count * kStackBytes));
  bool whole = true;
  for (blockIdx.x = 0; blockIdx.x < blocks && whole; blockIdx.x++)
    whole = run_block(count, backwards, stacks);
  free(stacks);
  return whole;
}

template <class To, class From>
To reinterpret(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// A 16-bit float with `man` fraction bits.
template <int man>
struct Small {
  static constexpr int top = (1 << (15 - man)) - 1, bias = top / 2;

  static double decode(unsigned code) {
    const int exponent = (code & 0x7fff) >> man, fraction = code & ((1 << man) - 1);
    double size = exponent == 0 ? ldexp(fraction, 1 - bias - man)
                                : ldexp(fraction + (1 << man), exponent - bias - man);
    if (exponent == top) size = fraction ? NAN : INFINITY;
    return code & 0x8000 ? -size : size;
  }

  // Rounds x + error to nearest, where `error` is too small to do more than break a tie.
  static unsigned encode(double x, double error = 0) {
    if (x != x) return 0x7fff;
    const unsigned sign = signbit(x) ? 0x8000 : 0;
    if (fabs(x) >= ldexp(2, bias)) return sign | top << man;
    const int exponent = fabs(x) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(x);
    double steps = ldexp(fabs(x), man - exponent);
    if (steps - floor(steps) == 0.5 && error != 0) steps += (error > 0) == (x > 0) ? 0.25 : -0.25;
    return sign | (((exponent + bias - 1) << man) + unsigned(nearbyint(steps)));
  }

  static unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
    unsigned pair = 0;
    for (int shift = 0; shift < 32; shift += 16) {
      const double product = decode(a >> shift) * decode(b >> shift), addend = decode(c >> shift);
      const double sum = product + addend;
      const double error =
          fabs(product) > fabs(addend) ? addend - (sum - product) : product - (sum - addend);
      pair |= encode(sum, error) << shift;
    }
    return pair;
  }
};

// A GPU's arithmetic may set every payload bit of a NaN.
template <class T, class Bits>
T gpu_nan(T x) {
  return x != x ? reinterpret<T>(~Bits(0) >> 1) : x;
}

}  // namespace emulation

inline void __syncthreads() {
  swapcontext(&emulation::threads[threadIdx.x], &emulation::scheduler);
}
inline int __syncthreads_or(int vote) {
  emulation::votes |= vote;
  __syncthreads();
  return emulation::last_votes;
}

inline float __ldg(const float* address) { return *address; }
inline double __ldg(const double* address) { return *address; }
inline unsigned __float_as_uint(float x) { return emulation::reinterpret<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulation::reinterpret<float>(x); }
inline long long __double_as_longlong(double x) { return emulation::reinterpret<long long>(x); }
inline double __longlong_as_double(long long x) { return emulation::reinterpret<double>(x); }
inline float __fmaf_rn(float a, float b, float c) {
  return emulation::gpu_nan<float, unsigned>(fmaf(a, b, c));
}
inline double __fma_rn(double a, double b, double c) {
  return emulation::gpu_nan<double, unsigned long long>(fma(a, b, c));
}
inline unsigned __vcmpeq2(unsigned a, unsigned b) {
  return ((a ^ b) & 0xffff ? 0 : 0xffff) | ((a ^ b) >> 16 ? 0 : 0xffff0000);
}

// What lanes.cuh writes in PTX.
inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
  return emulation::Small<10>::fma_pair(a, b, c);
}
inline unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
  return emulation::Small<7>::fma_pair(a, b, c);
}
inline unsigned short to_f16(float x) { return emulation::Small<10>::encode(x); }
inline float from_f16(unsigned short half) { return emulation::Small<10>::decode(half); }

#define EMULATE_KERNEL                                                                           \
  extern "C" __global__ bool emulate(unsigned blocks, int threads, const void* job, size_t size, \
                                     bool backwards) {                                           \
    return emulation::launch(mpbench::run, blocks, threads, job, size, backwards);               \
  }
