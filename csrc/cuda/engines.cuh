// How a thread holds operands and sums: as scalars through arithmetic.h, or as pairs in the GPU's
// own 16-bit arithmetic where that is the kernel plan's arithmetic.
#pragma once

#include "places.cuh"

namespace mpbench {

using Job = Contraction<Real>;
using State = Sum<Real, KernelPlan>;

// The numbers that key the random bits of a stretch of terms. A phase has only some of the numbers.
struct TermNumbers {
  i64 listed[State::stochastic ? kThreads : 1];

  // Each thread lists one term, at `place`.
  MP_INLINE void list(const Job& job, i64 first, const Place& place) {
    if constexpr (State::stochastic)
      listed[threadIdx.x] = job.is_phase ? job.first_term + place.at[kOut] : first + threadIdx.x;
  }
  MP_INLINE i64 at(i64 first, int k) const { return State::stochastic ? listed[k] : first + k; }
};

// The terms of one instruction of a matrix unit. See csrc/matrix_unit.h.
template <class Read>
struct UnitTerms {
  const Job& job;
  Read read;
  int first, length;

  template <class Each>
  MP_INLINE void at(int k, Each each) const {
    read(first + k, [&](int i, Real a, Real b) {
      each(i, unit_factor<KernelPlan>(a, job.unit.a_min_normal, job.unit),
           unit_factor<KernelPlan>(b, job.unit.b_min_normal, job.unit));
    });
  }

  template <class Pick, class Each>
  MP_INLINE void visit(int from, int to, Pick pick, Each each) const {
#pragma unroll 1
    for (int k = from; k < to; k++)
      if (pick(k)) at(k, each);
  }
};

template <bool careful>
struct ScalarEngine {
  static constexpr int width = 1;  // columns in one Register
  static constexpr bool has_quick = KernelPlan::has_quick;
  using Register = Real;
  using Element = Real;
  using Accumulator = State;

  const Job& job;
  const Mac<Real, KernelPlan, careful> unit;
  i64 chunk_end;

  MP_INLINE ScalarEngine(const Job& job) : ScalarEngine(job, job.seed) {}
  MP_INLINE ScalarEngine(const Job& job, u64 seed)
      : job(job), unit(unit.of(job, seed)), chunk_end(job.chunk) {}

  static MP_INLINE Register row_factor(float a) { return a; }
  static MP_INLINE Element column_factor(float b) { return b; }
  MP_INLINE Accumulator start(i64 output_index, i64 bias_offset) const {
    const Real initial = KernelPlan::starts ? unit.hold(job.bias[bias_offset]) : 0;
    return unit.enter(State::start(unit.seed, job.first_output + output_index, initial));
  }

  // A matrix unit's terms from `first` on. `read(k, each)` calls each(i, a, b) for every sum.
  template <int count, class Read>
  MP_INLINE void add_instructions(Accumulator (&sums)[count], i64 first, int terms, Read read) {
    const Instruction<Real, KernelPlan, true, count> instruction{job};
    for (int from = 0; from < terms; from += job.unit.terms) {
      const int length = at_most(job.unit.terms, terms - from);
      Real totals[count];
#pragma unroll
      for (int i = 0; i < count; i++) totals[i] = sums[i].part[0];
      instruction.add(totals, UnitTerms<Read>{job, read, from, length});
#pragma unroll
      for (int i = 0; i < count; i++) sums[i].part[0] = totals[i];
      end_term(sums, first + from + length - 1);
    }
  }

  MP_INLINE void step(Accumulator& sum, Register a, Register b, i64 k) const {
    if constexpr (careful) unit.guarded_step(sum, a, b, k);
    else unit.step(sum, unit.factor(a), b, k);
  }

  // Comes after term k has gone into all of the thread's sums.
  template <int count>
  MP_INLINE void end_term(Accumulator (&sums)[count], i64 k) {
    if constexpr (kHasChunks<KernelPlan>) {
      if (k + 1 < chunk_end) return;
#pragma unroll
      for (int i = 0; i < count; i++) unit.close_chunk(sums[i], k / job.chunk);
      chunk_end += job.chunk;
    }
  }

  MP_INLINE bool needs_care(const Accumulator& sum) const { return sum.taint() != 0; }
  MP_INLINE State result(const Accumulator& sum, int) const { return unit.leave(sum); }
};

// The hardware deals with overflow and subnormals, so only padding needs the careful pass.
template <class Pair, bool careful>
struct PairEngine {
  static constexpr int width = 2;
  static constexpr bool has_quick = true;
  static constexpr u32 minus_zeros = 0x80008000;
  using Register = u32;
  using Element = u16;
  using Accumulator = u32;

  const Job& job;

  MP_INLINE PairEngine(const Job& job) : job(job) {}

  static MP_INLINE Register row_factor(float a) { return Pair::encode(a) * 0x10001u; }
  static MP_INLINE Element column_factor(float b) { return Pair::encode(b); }
  MP_INLINE Accumulator start(i64, i64) const { return 0; }

  MP_INLINE void step(Accumulator& sum, Register a, Register b, i64) const {
    if constexpr (careful) a &= ~__vcmpeq2(b, minus_zeros);
    if constexpr (KernelPlan::fused) sum = Pair::fma(a, b, sum);
    else sum = Pair::fma(Pair::fma(a, b, minus_zeros), Pair::ones, sum);
  }

  template <int count>
  MP_INLINE void end_term(Accumulator (&)[count], i64) {}

  MP_INLINE bool needs_care(Accumulator sum) const {
    const float low = Pair::decode(sum), high = Pair::decode(sum >> 16);
    return job.padded && (low != low || high != high);
  }
  MP_INLINE State result(Accumulator sum, int half) const {
    return {{Pair::decode(sum >> 16 * half)}};
  }
};

MP_INLINE void store_result(const Job& job, State sum, i64 out_offset, i64 bias_offset) {
  const Real bias = job.bias ? job.bias[bias_offset] : 0.f;
  job.out[out_offset] =
      canonical(float(Mac<Real, KernelPlan, true>::of(job).finish(sum, job, bias)));
}

}  // namespace mpbench
