"""The kernels' arguments, mirroring csrc/layout.h.

A contraction is any sum of products, such as a matrix product or a convolution.
"""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from mpbench.errors import InputError

MAX_RANK = 8
ELEMENT_BYTES = 4  # operands and results are float32

Ints = tuple[int, ...]

_OUT, _BIAS = 2, 3  # among the tensors that a loop has strides for
_I64 = ctypes.c_int64
_U64 = ctypes.c_uint64
_POINTER = ctypes.c_void_p


class Axis(NamedTuple):
    """One loop of a contraction, and its strides in elements."""

    size: int
    a: int = 0
    b: int = 0
    out: int = 0
    bias: int = 0


class Axes(ctypes.Structure):
    """Nested loops, slowest first, that walk up to four tensors together."""

    _fields_ = (
        ("count", _I64),  # the product of the sizes
        ("rank", _I64),
        ("size", _I64 * MAX_RANK),
        ("stride", (_I64 * MAX_RANK) * 4),  # by tensor, and then by axis
    )


def pack_axes(axes: Iterable[Sequence[int]]) -> Axes:
    """Packs (size, *strides) rows, slowest first, merging neighbours that walk as one axis.

    Raises:
        InputError: More than `MAX_RANK` axes are left.
    """
    merged: list[list[int]] = []
    for size, *strides in axes:
        if size == 1:
            continue
        # Two axes walk as one if, in each tensor, a step of the outer spans all of the inner.
        spans = [stride * size for stride in strides]
        if merged and merged[-1][1:] == spans:
            outer_size = merged.pop()[0]
            size *= outer_size
        merged.append([size, *strides])
    if len(merged) > MAX_RANK:
        raise InputError(f"a tensor has over {MAX_RANK} dimensions that cannot be merged")
    if not merged:  # kernels expect at least one axis
        merged.append([1])
    packed = Axes(count=math.prod(axis[0] for axis in merged), rank=len(merged))
    for i, (size, *strides) in enumerate(merged):
        packed.size[i] = size
        for tensor, stride in enumerate(strides):
            packed.stride[tensor][i] = stride
    return packed


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Ints) -> Ints:
    """Returns the strides, in elements, of a row-major tensor of this shape."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Loops:
    """The loops of a contraction, in four groups.

    out[batch, row, column] = sum over terms of a[batch, row, term] b[batch, column, term].
    """

    out_shape: tuple[int, ...]
    batch: Axes
    rows: Axes
    columns: Axes
    terms: Axes
    b_start: int = 0  # where b's first element lies in its buffer
    padded: bool = False  # b holds padding
    phases: tuple["Phase", ...] = ()  # the same sums in parts, less terms that meet only padding

    def with_bias_like_output(self) -> "Loops":
        """Returns the loops for a bias that has a value for each sum, laid out as the result is."""

        def changed(group: Axes) -> Axes:
            duplicate = Axes.from_buffer_copy(group)
            duplicate.stride[_BIAS] = group.stride[_OUT]
            return duplicate

        batch, rows, columns = map(changed, (self.batch, self.rows, self.columns))
        return replace(self, batch=batch, rows=rows, columns=columns, phases=())


@dataclass(frozen=True)
class Phase:
    """Some of a contraction's outputs, with the terms at which they meet more than padding.

    A term's number in the whole contraction is `first_term` plus its `out` offset in the loops.
    """

    loops: Loops
    a_start: int
    first_output: int
    first_term: int


@dataclass(frozen=True, eq=False)
class Lane:
    """The type that a kernel computes in, float or double, with the structs that hold it.

    The name is that of one element of a CPU's vector.
    """

    name: str  # in C++
    precision: int  # significant bits
    max_exponent: int
    grid: type[ctypes.Structure]  # the constants that round to one format
    mac_constants: type[ctypes.Structure]  # the grids of a product and of a sum
    contraction: type[ctypes.Structure]  # a contraction kernel's argument
    block_contraction: type[ctypes.Structure]  # the same with the scales of its blocks
    rounding: type[ctypes.Structure]  # a rounding kernel's argument
    fusing: type[ctypes.Structure]  # the argument of a kernel that runs a chain of steps


def _fields(c_type: type, names: str) -> list[tuple[str, type]]:
    """Returns ctypes' entries for fields of one type, whose names are separated by spaces."""
    return [(name, c_type) for name in names.split()]


def _struct(name: str, *groups: list[tuple[str, type]]) -> type[ctypes.Structure]:
    """Returns a new struct type, with the fields of each group in turn."""
    return type(name, (ctypes.Structure,), {"_fields_": list(chain(*groups))})


BLOCK_SCALES = _struct(
    "BlockScales",
    _fields(_POINTER, "a b"),
    _fields(_U64, "seed_step"),
    _fields(Axes, "batch rows columns blocks"),
)


def _lane(name: str, real: type, precision: int, max_exponent: int) -> Lane:
    """Instantiates the header's struct templates with `real` as their type Real."""
    table = _struct("Table", _fields(_POINTER, "starts outputs"), _fields(_I64, "size"))
    grid = _struct(
        "Grid",
        _fields(_U64, "noise_mask"),
        _fields(_I64, "man"),
        _fields(real, "shift shift_less_one low high gap"),
        _fields(real, "min_normal largest lowest overflow to_top from_top"),
        _fields(table, "table"),
    )
    mac_constants = _struct(
        "MacConstants", _fields(grid, "product sum"), _fields(real, "scale unscale")
    )
    unit_constants = _struct(
        "UnitConstants",
        _fields(_I64, "terms group"),
        _fields(real, "places a_min_normal b_min_normal sum_min_normal scale_min_normal floor"),
    )
    contraction = _struct(
        "Contraction",
        _fields(_POINTER, "a b out bias differences"),
        _fields(_U64, "seed"),
        _fields(_I64, "chunk padded is_phase first_output first_term"),
        _fields(Axes, "batch rows columns terms"),
        _fields(mac_constants, "quick careful"),
        _fields(unit_constants, "unit"),
        _fields(real, "product_step last_place high_place"),
    )
    block_contraction = _struct(
        "BlockContraction", _fields(contraction, "block"), _fields(BLOCK_SCALES, "scales")
    )
    rounding = _struct(
        "Rounding",
        _fields(_POINTER, "source target other zero_points"),
        _fields(_U64, "seed"),
        _fields(_I64, "keep_zero_sign"),
        _fields(Axes, "axes"),
        _fields(grid, "grid"),
        _fields(real, "top_code"),
    )
    fusing = _struct(
        "Fusing",
        _fields(_POINTER, "source target other"),
        _fields(_I64, "other_gap"),
        _fields(Axes, "axes"),
        _fields(grid, "operand sum"),
    )
    arguments = contraction, block_contraction, rounding, fusing
    return Lane(name, precision, max_exponent, grid, mac_constants, *arguments)


FLOAT = _lane("float", ctypes.c_float, precision=24, max_exponent=127)
DOUBLE = _lane("double", ctypes.c_double, precision=53, max_exponent=1023)

EXTREMES = _struct(
    "Extremes",
    _fields(_POINTER, "source ends"),
    _fields(_I64, "slices"),
    _fields(Axes, "axes members"),
)
SCALING = _struct(
    "Scaling",
    _fields(_POINTER, "source target scales zero_points tensor_scales"),
    _fields(_U64, "seed"),
    _fields(_I64, "keep_zero_sign rescales rounds_up"),
    _fields(Axes, "axes members"),
    _fields(DOUBLE.grid, "grid scale_grid"),
    _fields(ctypes.c_double, "steps if_zero largest"),
)
