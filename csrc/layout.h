// The arguments that Python passes to a kernel. mpbench/kernels/layout.py mirrors every struct.
#pragma once

#ifdef __CUDACC__
#define MP_INLINE __device__ __forceinline__
#define MP_LAMBDA
#define MP_SELDOM __device__ __noinline__
#define MP_UNROLL _Pragma("unroll")
#define MP_NO_UNROLL _Pragma("unroll 1")
#else
#define MP_INLINE inline __attribute__((always_inline))
#define MP_LAMBDA __attribute__((always_inline))
#define MP_SELDOM __attribute__((noinline, cold))
#define MP_UNROLL _Pragma("GCC unroll 16")
#define MP_NO_UNROLL _Pragma("GCC unroll 1")
#endif

#define MP_LIKELY(condition) __builtin_expect(condition, true)

namespace mpbench {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

constexpr int kMaxRank = 8;

// The tensors that an axis steps through, in a contraction and in a rounding pass.
enum { kA, kB, kOut, kBias };
enum { kSource, kTarget, kOther, kLogical };

// Several tensor axes seen as one flat index, slowest first.
struct Axes {
  i64 count;
  i64 rank;
  i64 size[kMaxRank];
  i64 stride[4][kMaxRank];
};

// A format that is a table of values. See csrc/tables.h.
template <class Real>
struct Table {
  const Real* starts;
  const Real* outputs;
  i64 size;  // a power of two
};

// One format's constants, already multiplied by the working scale. With s the number of fraction
// bits that the lane has beyond the format's, `shift` is 2^s under ties-to-even and 2^-man under
// the other modes.
template <class Real>
struct Grid {
  u64 noise_mask;  // the random bits in use, which lead the low 32
  i64 man;
  Real shift;
  Real shift_less_one;
  Real low, high;  // the smallest and the largest normal binade, times shift
  Real gap;        // stands in for the binade below min_normal when there are no subnormals
  Real min_normal, largest, lowest;
  Real overflow;          // what a magnitude past `largest` becomes
  Real to_top, from_top;  // a trip that the lane overflows on if the format does
  Table<Real> table;
};

template <class Real>
struct MacConstants {
  Grid<Real> product, sum;
  Real scale, unscale;
};

// A matrix unit, which adds its terms in runs. See csrc/matrix_unit.h.
template <class Real>
struct UnitConstants {
  i64 terms;
  i64 group;    // terms that are added exactly before they are aligned
  Real places;  // two to the number of bits that alignment keeps
  Real a_min_normal, b_min_normal, sum_min_normal, scale_min_normal;
  Real floor;  // the least binade that a run is aligned to
};

// out[batch, row, column] = sum over terms of a[batch, row, term] * b[batch, column, term], + bias.
// Under a kernel plan that `starts`, the bias comes before the terms instead.
// The operands are already rounded, and their zeros are +0. Where `padded` is set, a -0 in b is
// padding: a zero term even when it meets an infinity or a NaN. `out` is contiguous, so an offset
// into it is the logical index that keys stochastic rounding.
template <class Real>
struct Contraction {
  const float* a;
  const float* b;
  float* out;
  const float* bias;
  const float* differences;  // of a table multiplier, from the exact products of the codes
  u64 seed;
  i64 chunk;
  i64 padded;
  // On a GPU, a job may be one phase of a contraction, with some of its outputs and terms. These
  // keep their random bits: a term's number is then `first_term` plus its kOut offset.
  i64 is_phase, first_output, first_term;
  Axes batch, rows, columns, terms;
  MacConstants<Real> quick, careful;
  UnitConstants<Real> unit;
  Real product_step;  // what the product of two codes of 1 stands for
  Real last_place;    // of an exact sum, or of a split one
  Real high_place;    // the last place of a split sum's high part
};

// Makes a contraction one for each block. Each sum is multiplied by its factors' scales, and these
// are added in order, all in float32.
struct BlockScales {
  const double* a;
  const double* b;
  u64 seed_step;              // from one block's sums to the next one's
  Axes batch, rows, columns;  // through the scales, as kA and kB
  Axes blocks;                // through the elements, as kA and kB, and then through their scales
};
constexpr int kScalesOf = 2;  // added to kA or kB, in `blocks`

template <class Real>
struct BlockContraction {
  Contraction<Real> block;  // the first
  BlockScales scales;
};

// target = source, or source with other, rounded once. Narrow has a float64 source. Scale and
// Rescale divide by a float64 other of 28 bits at most, and Rescale then multiplies by it again.
// With zero points, which lie as `other` does, the result plus its zero point is kept from 0 to
// `top_code`.
enum class Operation { Round, Narrow, Add, Multiply, Divide, Scale, Rescale };

template <class Real>
struct Rounding {
  const void* source;
  float* target;
  const void* other;
  const float* zero_points;
  u64 seed;
  i64 keep_zero_sign;
  Axes axes;
  Grid<Real> grid;
  Real top_code;
};

// target = source, rounded to the operands' format and taken through a chain of steps. See
// csrc/fusion.h. Normalise has four others, `other_gap` apart, and LookUp's other is its table.
enum class Chain { Add, Multiply, Normalise, LookUp };

template <class Real>
struct Fusing {
  const float* source;
  float* target;
  const float* other;
  i64 other_gap;
  Axes axes;
  Grid<Real> operand, sum;
};

// The lowest and the highest finite value in each of a group's slices, or zero if that is further
// out. Which members make up a slice is the kernel's choice.
struct Extremes {
  const float* source;
  float* ends;  // [group, slice, 2]
  i64 slices;
  Axes axes, members;  // `axes` counts the groups
};

// Finds the scale of each block, and rounds the block under it. See csrc/scales.h.
struct Scaling {
  const float* source;
  float* target;                // null for the scales alone
  double* scales;               // in the order of `axes`, or null
  float* zero_points;           // likewise
  const double* tensor_scales;  // nvfp4's, which is the kOther of `axes`
  u64 seed;
  i64 keep_zero_sign;
  i64 rescales;  // the target gets elements times their scale
  i64 rounds_up;
  Axes axes, members;  // across the blocks, and the one axis within a block
  Grid<double> grid, scale_grid;
  double steps;    // how many scales a block's range spans
  double if_zero;  // takes the place of a scale of zero
  double largest;  // element
};

}  // namespace mpbench
