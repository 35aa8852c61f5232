// What the CPU contraction kernels share: their types, and the two passes over a register tile.
#pragma once

#include <cstdlib>

#include "tasks.h"

namespace mpbench {

using V = VectorOf<Real>;
using Job = Contraction<Real>;
using State = Sum<V, Recipe>;
template <bool careful>
using Unit = Mac<V, Recipe, careful>;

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

// `count` vectors of running sums, held in registers over the terms from `first_term` on.
template <int count, bool careful>
struct Tile {
  const Unit<careful> unit;
  State sum[count];
  i64 chunk, chunk_end = 0;

  MP_INLINE Tile(const Job& job, const State* saved, i64 first_term)
      : unit(Unit<careful>::of(job)), chunk(job.chunk) {
    if constexpr (Unit<careful>::trusts_flag) clear_inexact();
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) sum[i] = unit.enter(saved[i]);
    if constexpr (Recipe::summation == Summation::Chunked)
      chunk_end = (first_term / chunk + 1) * chunk;
  }

  // Comes before each term, and closes the chunk that ended before it.
  MP_INLINE void reach(i64 term) {
    if constexpr (Recipe::summation == Summation::Chunked) {
      if (term < chunk_end) return;
#pragma GCC unroll 16
      for (int i = 0; i < count; i++) unit.close_chunk(sum[i], chunk_end / chunk - 1);
      chunk_end = (term / chunk + 1) * chunk;
    }
  }

  // Returns false, and saves nothing, if this is the quick pass and its result may be wrong.
  MP_INLINE bool save(State* saved, i64 end_term) {
    reach(end_term);
    if constexpr (!careful) {
      Bits<V> tainted{};
#pragma GCC unroll 16
      for (int i = 0; i < count; i++) tainted |= mask_of(sum[i].taint() != V{});
      if (any(tainted)) return false;
      if constexpr (Unit<careful>::trusts_flag)
        if (inexact_before(tainted)) return false;
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) saved[i] = unit.leave(sum[i]);
    return true;
  }
};

// Tries the quick pass less and less often while it keeps failing.
class PassChooser {
  int penalty = 0, wait = 0;

 public:
  template <class Quick, class Careful>
  MP_INLINE void run(Quick quick, Careful careful) {
    if constexpr (Recipe::has_quick) {
      if (wait > 0) {
        wait--;
      } else if (quick()) {
        penalty = 0;
        return;
      } else {
        wait = penalty;
        penalty = least(2 * penalty + 1, 63);
      }
    }
    careful();
  }
};

}  // namespace mpbench
