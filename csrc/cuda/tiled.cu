// A contraction as tiles in shared memory and in registers. Operands are read through offset
// tables, so a convolution or its gradient needs no im2col. The generated prelude defines Real,
// KernelPlan, Shape and Pair (void unless the sums run as 16-bit pairs).
#include "engines.cuh"

namespace mpbench {

template <class P, bool careful>
struct EngineFor {
  using type = PairEngine<P, careful>;
};
template <bool careful>
struct EngineFor<void, careful> {
  using type = ScalarEngine<careful>;
};
template <bool careful>
using Engine = typename EngineFor<Pair, careful>::type;
using Register = Engine<true>::Register;
using Element = Engine<true>::Element;

constexpr int kWidth = Engine<true>::width;
constexpr int kThreadRegisters = Shape::thread_columns / kWidth;
constexpr int kAcross = Shape::columns / Shape::thread_columns;
constexpr int kDown = Shape::rows / Shape::thread_rows;
static_assert(kAcross * kDown <= kThreads && kThreads % Shape::terms == 0);

// A thread's `count` registers of a tile line, as runs of up to 16 bytes that lie side by side with
// those of the other `threads`. Each run is one load, free of bank conflicts.
template <int count, int threads>
struct Strip {
  static constexpr int run = count * sizeof(Register) < 16 ? count : 16 / sizeof(Register);
  struct alignas(run * sizeof(Register)) Run {
    Register value[run];
  };
  Run runs[count / run];

  MP_INLINE Strip(const void* line, int thread) {
#pragma unroll
    for (int i = 0; i < count / run; i++)
      runs[i] = static_cast<const Run*>(line)[i * threads + thread];
  }
  MP_INLINE Register operator[](int i) const { return runs[i / run].value[i % run]; }
  static MP_INLINE int place(int thread, int i) {
    return (i / run * threads + thread) * run + i % run;
  }
};
using RowStrip = Strip<Shape::thread_rows, kDown>;
using ColumnStrip = Strip<kThreadRegisters, kAcross>;

// One operand's part of shared memory. Lines are padded to spread a column over the banks.
template <class T, int extent>
struct Side {
  static constexpr int spare = extent * sizeof(T) < 16 ? 0 : 16 / sizeof(T);
  alignas(16) T tile[Shape::terms][extent + spare];
  i64 operand[extent], out[extent], bias[extent];
  i64 terms[kThreads];

  MP_INLINE void list(const Axes& axes, int tensor, i64 first, const Place& batch, bool add_batch) {
    if (threadIdx.x >= extent) return;
    const Place place = locate(axes, first + threadIdx.x);
    operand[threadIdx.x] = place.at[tensor] + batch.at[tensor];
    out[threadIdx.x] = place.at[kOut] + (add_batch ? batch.at[kOut] : 0);
    bias[threadIdx.x] = place.at[kBias] + (add_batch ? batch.at[kBias] : 0);
  }
};

struct Shared {
  Side<Register, Shape::rows> a;
  Side<Element, Shape::columns> b;
  TermNumbers numbers;
};

// A thread's share of the next tile, in flight while the block works on this one. Neighbouring
// threads read along whichever axis is closer together in memory.
template <int extent, bool along_terms>
struct Prefetch {
  static constexpr int size = extent * Shape::terms, count = (size + kThreads - 1) / kThreads;
  float values[count];

  static MP_INLINE bool idle() { return size < kThreads && threadIdx.x >= size; }
  static MP_INLINE int term(int i) {
    return along_terms ? threadIdx.x % Shape::terms
                       : threadIdx.x / extent + i * (kThreads / extent);
  }
  static MP_INLINE int line(int i) {
    return along_terms ? threadIdx.x / Shape::terms + i * (kThreads / Shape::terms)
                       : threadIdx.x % extent;
  }

  template <class T>
  MP_INLINE void fetch(const float* source, const Side<T, extent>& side, int first) {
    if (idle()) return;
#pragma unroll
    for (int i = 0; i < count; i++)
      values[i] = __ldg(source + side.operand[line(i)] + side.terms[first + term(i)]);
  }

  template <class T, class Convert>
  MP_INLINE void stash(Side<T, extent>& side, Convert convert) const {
    if (idle()) return;
#pragma unroll
    for (int i = 0; i < count; i++) side.tile[term(i)][line(i)] = convert(values[i]);
  }
};

// Computes and stores the block's outputs. The quick pass returns false instead, in every thread,
// if any of them needs the careful one.
template <bool careful>
MP_INLINE bool pass(const Job& job, Shared& shared, int rows, int columns) {
  using E = Engine<careful>;
  E engine(job);
  const bool computes = kAcross * kDown == kThreads || threadIdx.x < kAcross * kDown;
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross % kDown;
  auto row_of = [&](int i) { return RowStrip::place(down, i / kThreadRegisters); };
  auto column_of = [&](int i) { return ColumnStrip::place(across, i % kThreadRegisters) * kWidth; };

  constexpr int count = Shape::thread_rows * kThreadRegisters;
  typename E::Accumulator sums[count];
#pragma unroll
  for (int i = 0; i < count; i++)
    sums[i] = engine.start(shared.a.out[row_of(i)] + shared.b.out[column_of(i)],
                           shared.a.bias[row_of(i)] + shared.b.bias[column_of(i)]);

  Prefetch<Shape::rows, Shape::a_along_terms> a_next;
  Prefetch<Shape::columns, Shape::b_along_terms> b_next;
  for (i64 first = 0; first < job.terms.count; first += kThreads) {
    // Every read of the previous tables came before the last barrier.
    const Place place = locate(job.terms, first + threadIdx.x);
    shared.a.terms[threadIdx.x] = place.at[kA];
    shared.b.terms[threadIdx.x] = place.at[kB];
    shared.numbers.list(job, first, place);
    __syncthreads();
    a_next.fetch(job.a, shared.a, 0);
    b_next.fetch(job.b, shared.b, 0);
    const int listed = at_most(job.terms.count - first, kThreads);
#pragma unroll 1
    for (int at = 0; at < listed; at += Shape::terms) {
      a_next.stash(shared.a, [](float x) { return E::row_factor(x); });
      b_next.stash(shared.b, [](float x) { return E::column_factor(x); });
      __syncthreads();
      if (at + Shape::terms < listed) {
        a_next.fetch(job.a, shared.a, at + Shape::terms);
        b_next.fetch(job.b, shared.b, at + Shape::terms);
      }
      const int terms = computes ? at_most(listed - at, Shape::terms) : 0;
      auto visit = [&](int k, auto each) {
        const RowStrip a(shared.a.tile[k], down);
        const ColumnStrip b(shared.b.tile[k], across);
#pragma unroll
        for (int i = 0; i < count; i++) each(i, a[i / kThreadRegisters], b[i % kThreadRegisters]);
      };
      if constexpr (KernelPlan::matrix_unit) {
        engine.add_instructions(sums, first + at, terms, visit);
      } else {
#pragma unroll(careful ? 1 : Shape::unroll)
        for (int k = 0; k < terms; k++) {
          const i64 number = shared.numbers.at(first, at + k);
          visit(k, [&](int i, Register a, Register b) { engine.step(sums[i], a, b, number); });
          engine.end_term(sums, first + at + k);
        }
      }
      __syncthreads();
    }
  }

  if constexpr (!careful) {
    bool needs_care = false;
#pragma unroll
    for (int i = 0; i < count; i++) needs_care |= engine.needs_care(sums[i]);
    if (__syncthreads_or(needs_care)) return false;
  }
#pragma unroll
  for (int i = 0; i < count * kWidth; i++) {
    const int row = row_of(i / kWidth), column = column_of(i / kWidth) + i % kWidth;
    if (computes && row < rows && column < columns)
      store_result(job, engine.result(sums[i / kWidth], i % kWidth),
                   shared.a.out[row] + shared.b.out[column],
                   shared.a.bias[row] + shared.b.bias[column]);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, Shape::blocks_per_sm)
    run(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  // Blocks that share a tile of b, the larger operand in a convolution, run side by side.
  const u32 row_blocks = (job.rows.count + Shape::rows - 1) / Shape::rows;
  const u32 column_blocks = (job.columns.count + Shape::columns - 1) / Shape::columns;
  const i64 first_row = i64(blockIdx.x % row_blocks) * Shape::rows;
  const i64 first_column = i64(blockIdx.x / row_blocks % column_blocks) * Shape::columns;
  const Place batch = locate(job.batch, blockIdx.x / row_blocks / column_blocks);
  shared.a.list(job.rows, kA, first_row, batch, true);
  shared.b.list(job.columns, kB, first_column, batch, false);
  __syncthreads();

  const int rows = at_most(job.rows.count - first_row, Shape::rows);
  const int columns = at_most(job.columns.count - first_column, Shape::columns);
  if constexpr (Engine<false>::has_quick)
    if (pass<false>(job, shared, rows, columns)) return;
  pass<true>(job, shared, rows, columns);
}

}  // namespace mpbench
