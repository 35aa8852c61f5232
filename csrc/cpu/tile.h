// What the CPU contraction kernels share: their types, and the two passes over a register tile.
#pragma once

#include <cstdlib>

#include "tasks.h"
#include "transpose.h"

namespace mpbench {

using V = VectorOf<Real>;
using Job = Contraction<Real>;
using State = Sum<V, KernelPlan>;
template <bool careful, bool may_fail = !careful>
using Unit = Mac<V, KernelPlan, careful, may_fail>;
using Stored = Lane<V>::Stored;  // a vector of sums, as float32

constexpr int kWidth = kLanes<V>;

// One block of working memory for each thread, too large for the stack. Null if memory ran out.
template <class T>
T* thread_scratch() {
  static thread_local struct Owner {
    void* memory = nullptr;
    ~Owner() { std::free(memory); }
  } owner;
  if (!owner.memory) owner.memory = std::aligned_alloc(64, ceil_div(sizeof(T), 64) * 64);
  return static_cast<T*>(owner.memory);
}

// Calls compute(arguments..., task) of each thread's own Worker. Returns false if memory ran out.
template <class Worker, class... Arguments>
bool run_blocks(const Pool& pool, i64 tasks, const Arguments&... arguments) {
  bool enough_memory = true;
  run_tasks(pool, tasks, [&](i64 task) {
    if (Worker* worker = thread_scratch<Worker>()) worker->compute(arguments..., task);
    else __atomic_store_n(&enough_memory, false, __ATOMIC_RELAXED);
  });
  return enough_memory;
}

// `count` vectors of running sums, held in registers over the terms from `first_term` on.
template <int count, bool careful, bool may_fail = !careful>
struct Tile {
  using Own = Unit<careful, may_fail>;
  const Own unit;
  State sum[count];
  i64 chunk, chunk_end = 0;

  MP_INLINE Tile(const Job& job, const State* saved, i64 first_term)
      : unit(Own::of(job)), chunk(job.chunk) {
    if constexpr (Own::trusts_flag) clear_inexact();
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) sum[i] = unit.enter(saved[i]);
    if constexpr (kHasChunks<KernelPlan>) chunk_end = (first_term / chunk + 1) * chunk;
  }

  // Comes before each term, and closes the chunk that ended before it.
  MP_INLINE void reach(i64 term) {
    if constexpr (kHasChunks<KernelPlan>) {
      if (term < chunk_end) return;
#pragma GCC unroll 16
      for (int i = 0; i < count; i++) unit.close_chunk(sum[i], chunk_end / chunk - 1);
      chunk_end = (term / chunk + 1) * chunk;
    }
  }

  // Adds the terms of a matrix unit's instruction, which start at term number `first`.
  template <class Instruction, class Terms>
  MP_INLINE void add_instruction(const Instruction& instruction, const Terms& terms, i64 first) {
    reach(first);
    V totals[count];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) totals[i] = sum[i].part[0];
    instruction.add(totals, terms);
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) sum[i].part[0] = totals[i];
  }

  // Returns false, and saves nothing, if the result may be wrong.
  MP_INLINE bool save(State* saved, i64 end_term) {
    reach(end_term);
    if constexpr (may_fail) {
      Bits<V> tainted{};
#pragma GCC unroll 16
      for (int i = 0; i < count; i++) tainted |= mask_of(sum[i].taint() != V{}) & ~saved[i].lost();
      if (!careful && any(tainted)) return false;
      if constexpr (Own::trusts_flag)
        if (inexact_before(tainted)) return false;
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) saved[i] = unit.leave(sum[i]);
    return true;
  }
};

// Tries a pass less and less often while it keeps failing.
class Attempts {
  int penalty = 0, wait = 0;

 public:
  template <class Pass>
  MP_INLINE bool succeed(Pass pass) {
    if (wait > 0) return wait--, false;
    if (pass()) return penalty = 0, true;
    wait = penalty;
    penalty = least(2 * penalty + 1, 63);
    return false;
  }
};

}  // namespace mpbench
