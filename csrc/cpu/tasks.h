// Runs numbered tasks on PyTorch's thread pool, and walks the offsets of an Axes.
#pragma once

#include "../layout.h"
#include "environment.h"

// All else is hidden: libraries built for two kernel plans use the same names for different things.
#define MP_EXPORT extern "C" __attribute__((visibility("default")))

namespace mpbench {

struct Pool {
  // torch_parallel_for, from libtorch_cpu.
  int (*parallel_for)(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void*), void* context);
  i64 threads;
};

// Threads take the next task as they come free: skipped zeros make tasks uneven.
template <class Task>
void run_tasks(const Pool& pool, i64 count, Task task) {
  struct Queue {
    Task& task;
    i64 count, next;
  } queue{task, count, 0};
  auto drain = [](i64, i64, void* context) {
    auto& queue = *static_cast<Queue*>(context);
    IeeeScope ieee;
    for (i64 i; (i = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) < queue.count;)
      queue.task(i);
  };
  if (count < 2 || pool.threads < 2) drain(0, 0, &queue);
  else pool.parallel_for(0, count < pool.threads ? count : pool.threads, 1, drain, &queue);
}

template <class T>
MP_INLINE T least(T a, T b) {
  return a < b ? a : b;
}
MP_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// The offsets in one tensor of the flat indices from `first` to first + count.
inline void list_offsets(const Axes& axes, int tensor, i64 first, i64 count, i64* offsets) {
  const i64* stride = axes.stride[tensor];
  const int last = axes.rank - 1;
  i64 index[kMaxRank], offset = 0;
  for (int axis = last; axis >= 0; axis--) {
    index[axis] = first % axes.size[axis];
    first /= axes.size[axis];
    offset += index[axis] * stride[axis];
  }
  const i64 step = stride[last];
  while (count > 0) {
    const i64 run = least(count, axes.size[last] - index[last]);
    for (i64 i = 0; i < run; i++) offsets[i] = offset + i * step;
    offsets += run;
    count -= run;
    offset -= index[last] * step;
    index[last] = 0;
    for (int axis = last - 1; axis >= 0; axis--) {
      offset += stride[axis];
      if (++index[axis] < axes.size[axis]) break;
      offset -= index[axis] * stride[axis];
      index[axis] = 0;
    }
  }
}

inline i64 offset_of(const Axes& axes, int tensor, i64 index) {
  i64 offset;
  list_offsets(axes, tensor, index, 1, &offset);
  return offset;
}

// Calls each(offsets, index, count) for the flat indices from `begin` to `end`, one stretch of the
// last axis at a time. `offsets` has the place of `index`, the stretch's first, in each tensor.
template <class Each>
MP_INLINE void for_each_stretch(const Axes& axes, i64 begin, i64 end, Each each) {
  const int last = axes.rank - 1;
  i64 index[kMaxRank], offsets[4] = {};
  auto move = [&](int axis, i64 steps) MP_LAMBDA {
    index[axis] += steps;
    for (int tensor = 0; tensor < 4; tensor++) offsets[tensor] += steps * axes.stride[tensor][axis];
  };
  for (i64 axis = last, rest = begin; axis >= 0; rest /= axes.size[axis--])
    index[axis] = 0, move(axis, rest % axes.size[axis]);
  while (begin < end) {
    const i64 count = least(end - begin, axes.size[last] - index[last]);
    each(offsets, begin, count);
    begin += count;
    move(last, -index[last]);
    for (int axis = last - 1; axis >= 0; axis--) {
      move(axis, 1);
      if (index[axis] < axes.size[axis]) break;
      move(axis, -index[axis]);
    }
  }
}

// Shares `count` items of `weight` elements each among the threads, as work(begin, end). Long spans
// keep two threads from faulting in the same pages of a fresh tensor.
template <class Work>
void run_spans(const Pool& pool, i64 count, i64 weight, Work work) {
  const i64 fewest = ceil_div(ceil_div(1 << 15, weight), 64) * 64;
  const i64 span = ceil_div(ceil_div(count, 4 * pool.threads), fewest) * fewest;
  run_tasks(pool, ceil_div(count, span),
            [&](i64 task) { work(task * span, least(count, (task + 1) * span)); });
}

}  // namespace mpbench
