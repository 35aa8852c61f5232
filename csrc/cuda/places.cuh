// Turns a flat index into offsets in each tensor.
#pragma once

#include "../layout.h"

namespace mpbench {

constexpr int kThreads = 256;  // in every block; mpbench/kernels/cuda_shapes.py has the same

struct Place {
  i64 at[4];
};

template <class Index>
MP_INLINE Place locate_as(const Axes& axes, Index index) {
  Place place{};
#pragma unroll 1
  for (int axis = axes.rank - 1; axis > 0; axis--) {
    const Index size = axes.size[axis], outer = index / size, inner = index - outer * size;
#pragma unroll
    for (int tensor = 0; tensor < 4; tensor++)
      place.at[tensor] += i64(inner) * axes.stride[tensor][axis];
    index = outer;
  }
#pragma unroll
  for (int tensor = 0; tensor < 4; tensor++)
    place.at[tensor] += i64(index) * axes.stride[tensor][0];
  return place;
}

// An index past the end stands for the last one, so the edge of a tile needs no test before a load.
MP_INLINE Place locate(const Axes& axes, i64 index) {
  if (index >= axes.count) index = axes.count - 1;
  // A 64-bit division takes several times as long.
  return axes.count >> 32 ? locate_as<u64>(axes, index) : locate_as<u32>(axes, index);
}

MP_INLINE int at_most(i64 count, int limit) { return count < limit ? count : limit; }

}  // namespace mpbench
