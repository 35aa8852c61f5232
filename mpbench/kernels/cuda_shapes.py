"""Chooses a CUDA kernel and its tile for a contraction. The choice changes the speed only.

A contraction is a sum of products: out[row, column] = sum over terms of a[row, term] b[column,
term].
"""

import ctypes
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.cache import translation_unit
from mpbench.kernels.layout import FLOAT, Axes
from mpbench.kernels.plans import KernelPlan
from mpbench.kernels.preludes import sum_values

THREADS = 256  # in every block, as in csrc/cuda/places.cuh
_ROUNDED_PER_BLOCK = 4 * THREADS  # as in csrc/cuda/round.cu
_WARP = 32  # threads
_SCHEDULERS = 4  # in a multiprocessor, each of which issues one warp's instruction a cycle
_FAR_APART = 1e18  # more than any stride
_FIRST_BFLOAT2_ARCH = 80
_MOST_VALUES_IN_TILE = 3  # of each sum; with more, a medium tile would run out of registers
_A, _B = 0, 1  # the two factors' indices in `Axes.stride`


@dataclass(frozen=True)
class Tile:
    """The rows, columns and terms that a block takes at once, and each thread's share of them."""

    rows: int
    columns: int
    terms: int
    thread_rows: int
    thread_columns: int
    unroll: int  # of the loop over terms
    blocks_per_sm: int  # caps the registers


# Fields: rows, columns, terms, thread_rows, thread_columns, unroll, blocks_per_sm.
# For kernels that work on two 16-bit values at once.
_PAIR_TILES = (Tile(128, 128, 16, 8, 8, 4, 2), Tile(64, 256, 16, 8, 8, 4, 2))
# For sums that take one or two float32 registers each.
_LIGHT_TILES = (Tile(128, 128, 16, 8, 8, 1, 1), Tile(64, 256, 16, 8, 8, 1, 1))
_MEDIUM_TILE = Tile(64, 64, 16, 4, 4, 2, 1)
_LONG_RUN_TILE = Tile(32, 32, 64, 2, 2, 1, 1)  # for a matrix unit that takes 64 terms
# For few outputs with long sums, as in weight gradients.
_SMALL_TILES = (Tile(16, 32, 32, 1, 2, 4, 2), Tile(1, 16, 128, 1, 2, 4, 2))
# For the sums of blocks, in which only the rows and the columns count.
_BLOCK_SUMS_TILE = Tile(32, 128, 1, 4, 4, 1, 1)
_DEPTHWISE_BLOCK_SUMS_TILE = Tile(1, 1024, 1, 1, 4, 1, 1)


@dataclass(frozen=True)
class Kernel:
    """A CUDA kernel's source, and the rows and columns of output that one block of it computes."""

    source: str
    rows: int = 1
    columns: int = THREADS

    def blocks(self, job: ctypes.Structure) -> int:
        """Returns how many blocks cover a job's output."""
        if hasattr(job, "axes"):  # no contraction, so its elements or slices count as one row
            return _ceil_div(job.axes.count * getattr(job, "slices", 1), self.columns)
        job = getattr(job, "block", job)  # every block of scaled factors has the same outputs
        row_blocks = _ceil_div(job.rows.count, self.rows)
        column_blocks = _ceil_div(job.columns.count, self.columns)
        return int(job.batch.count * row_blocks * column_blocks)


class _Counts(NamedTuple):
    """The size of a contraction."""

    batch: int
    rows: int
    columns: int
    terms: int


def tiles_for(plan: KernelPlan, arch: int) -> list[Tile]:
    """Returns the tiles that can compute a plan on an architecture, largest first."""
    run_length = plan.job.unit.terms  # zero unless there is a matrix unit
    if run_length:
        tiles = [replace(_MEDIUM_TILE, terms=32), *_SMALL_TILES]
        if run_length > tiles[0].terms:
            tiles.insert(0, _LONG_RUN_TILE)
        # The terms that a matrix unit adds at once must not straddle two tiles.
        return [tile for tile in tiles if tile.terms % run_length == 0]
    if isinstance(plan.computes, Arithmetic) and sum_values(plan.computes) > _MOST_VALUES_IN_TILE:
        return list(_SMALL_TILES)
    if _pair_type(plan, arch):
        return [*_PAIR_TILES, _MEDIUM_TILE, *_SMALL_TILES]
    if plan.light:
        return [*_LIGHT_TILES, _MEDIUM_TILE, *_SMALL_TILES]
    return [_MEDIUM_TILE, *_SMALL_TILES]


@lru_cache(maxsize=1024)
def rounding_kernel(plan: KernelPlan) -> Kernel:
    """Returns the kernel that rounds a tensor element by element."""
    return Kernel(translation_unit("cuda/round.cu", plan.prelude), columns=_ROUNDED_PER_BLOCK)


@lru_cache(maxsize=1024)
def fusion_kernel(plan: KernelPlan) -> Kernel:
    """Returns the kernel that takes each element through a chain of steps."""
    return Kernel(translation_unit("cuda/fuse.cu", plan.prelude))


@cache
def extremes_kernel() -> Kernel:
    """Returns the kernel that finds the range of each slice of a group of elements."""
    return Kernel(translation_unit("cuda/extremes.cu", prelude=""))


@lru_cache(maxsize=1024)
def scaling_kernel(plan: KernelPlan) -> Kernel:
    """Returns the kernel that finds the scale of each block, and rounds its elements."""
    return Kernel(translation_unit("cuda/scale.cu", plan.prelude))


def direct_kernel(plan: KernelPlan) -> Kernel:
    """Returns the contraction kernel with one thread for each output, and no tiles."""
    return Kernel(translation_unit("cuda/direct.cu", plan.prelude))


def tiled_kernel(plan: KernelPlan, arch: int, tile: Tile, along_terms: tuple[bool, bool]) -> Kernel:
    """Returns the contraction kernel that loads its operands into shared memory, tile by tile.

    Args:
        plan: The contraction's plan.
        arch: The GPU's compute capability, as 90 for sm_90.
        tile: One of `tiles_for(plan, arch)`.
        along_terms: For a and for b, whether neighbouring threads load neighbouring terms. If
            not, they load neighbouring rows of a, or columns of b.
    """
    shape = _shape_struct(tile, a_along_terms=along_terms[0], b_along_terms=along_terms[1])
    prelude = f"{plan.prelude}\nusing Pair = {_pair_type(plan, arch) or 'void'};\n{shape}"
    return Kernel(translation_unit("cuda/tiled.cu", prelude), tile.rows, tile.columns)


@lru_cache(maxsize=1024)
def block_sums_kernel(plan: KernelPlan, has_one_row: bool) -> Kernel:
    """Returns the kernel that sums each block of two factors, and adds up the scaled sums."""
    tile = _DEPTHWISE_BLOCK_SUMS_TILE if has_one_row else _BLOCK_SUMS_TILE
    prelude = f"{plan.prelude}\n{_shape_struct(tile)}"
    return Kernel(translation_unit("cuda/block_sums.cu", prelude), tile.rows, tile.columns)


def _shape_struct(tile: Tile, **flags: bool) -> str:
    fields = asdict(tile) | flags
    constants = ", ".join(f"{name} = {int(value)}" for name, value in fields.items())
    return f"struct Shape {{ static constexpr int {constants}; }};"


def contraction_kernel(
    plan: KernelPlan, job: ctypes.Structure, arch: int, multiprocessors: int
) -> Kernel:
    """Returns the kernel that should be fastest for a job's sizes and strides on a GPU."""
    a_along_terms = _spacing(job.terms, _A) <= _spacing(job.rows, _A)
    b_along_terms = _spacing(job.terms, _B) < _spacing(job.columns, _B)
    # A plain tuple is the cheapest key for the cache, and this runs for every launch.
    counts = job.batch.count, job.rows.count, job.columns.count, job.terms.count
    return _fastest(plan, arch, multiprocessors, counts, (a_along_terms, b_along_terms))


@lru_cache(maxsize=4096)
def _fastest(
    plan: KernelPlan,
    arch: int,
    multiprocessors: int,
    sizes: tuple[int, int, int, int],
    along_terms: tuple[bool, bool],
) -> Kernel:
    """Returns the kernel with the fewest cycles, by a rough count."""
    counts = _Counts(*sizes)
    # Instructions for each multiply-accumulate. Only the tiled kernels work on 16-bit pairs.
    scalar_cost = 7 if plan.lane is FLOAT else 40
    tiled_cost = 1 if _pair_type(plan, arch) else scalar_cost
    tiles = tiles_for(plan, arch)
    if not tiles:
        return direct_kernel(plan)
    cycles = {tile: _tiled_cycles(tile, counts, tiled_cost, multiprocessors) for tile in tiles}
    best_tile = min(tiles, key=lambda tile: cycles[tile])
    # A warp's loads of b coalesce only along the columns.
    load_cost = 60 if along_terms[1] else 8
    if _direct_cycles(counts, scalar_cost + load_cost, multiprocessors) < cycles[best_tile]:
        return direct_kernel(plan)
    return tiled_kernel(plan, arch, best_tile, along_terms)


def _tiled_cycles(tile: Tile, counts: _Counts, mac_cost: int, multiprocessors: int) -> float:
    """Estimates a tiled kernel's cycles, if a multiply-accumulate takes `mac_cost` instructions."""
    thread_outputs = tile.thread_rows * tile.thread_columns
    warps = _ceil_div(tile.rows * tile.columns // thread_outputs, _WARP)
    padded_terms = _ceil_div(counts.terms, tile.terms) * tile.terms
    computing = counts.terms * warps * (thread_outputs * mac_cost + 6)
    loading = 10 * (tile.rows + tile.columns) / _WARP * padded_terms
    overhead = 8 * (200 + 25 * thread_outputs)
    row_blocks = _ceil_div(counts.rows, tile.rows)
    column_blocks = _ceil_div(counts.columns, tile.columns)
    resident_blocks = tile.blocks_per_sm
    if thread_outputs < 64:  # few enough registers to leave room for another block
        resident_blocks += 1
    return _cycles(
        queued_blocks=_ceil_div(counts.batch * row_blocks * column_blocks, multiprocessors),
        resident_blocks=resident_blocks,
        instructions=computing + loading + overhead,
        latency=counts.terms * (12 + 2 * thread_outputs * mac_cost) + 2000,
    )


def _direct_cycles(counts: _Counts, term_cost: int, multiprocessors: int) -> float:
    """Estimates the direct kernel's cycles, if a term takes `term_cost` instructions."""
    blocks = counts.batch * counts.rows * _ceil_div(counts.columns, THREADS)
    warps = THREADS // _WARP
    return _cycles(
        queued_blocks=_ceil_div(blocks, multiprocessors),
        resident_blocks=6,
        instructions=warps * (200 + counts.terms * term_cost),
        latency=counts.terms * 100 + 1000,
    )


def _cycles(queued_blocks: int, resident_blocks: int, instructions: float, latency: float) -> float:
    """Returns a multiprocessor's cycles, bound by issuing instructions or by a sum's latency.

    Args:
        queued_blocks: How many blocks it must run.
        resident_blocks: How many it runs at once.
        instructions: How many all the warps of one block issue.
        latency: The cycles that one block takes alone.
    """
    issue_bound = queued_blocks * instructions / _SCHEDULERS
    latency_bound = _ceil_div(queued_blocks, resident_blocks) * latency
    return max(issue_bound, latency_bound)


def _pair_type(plan: KernelPlan, arch: int) -> str | None:
    """Returns the plan's type of 16-bit pairs, if it has one and the architecture has it too."""
    if plan.pair == "Bfloat2" and arch < _FIRST_BFLOAT2_ARCH:
        return None
    return plan.pair


def _spacing(axes: Axes, tensor: int) -> float:
    """Returns how far apart neighbouring indices lie in one factor, `_A` or `_B`.

    A short last axis counts as further, since a warp's loads run past its end.
    """
    last = axes.rank - 1
    size = axes.size[last]
    if size <= 1:
        return _FAR_APART
    return float(abs(axes.stride[tensor][last]) + _WARP / size)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
