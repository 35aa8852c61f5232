"""Writes a contraction's prelude, which is the C++ that specialises its kernel."""

import math

from mpbench.formats import Accumulator
from mpbench.formats.matrix_units import Adder
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.layout import Lane

_OPTIONAL_FLAGS = (
    "fused",  # products are exact
    "sticky",  # each addition is rounded to odd, before it is rounded to the sum's format
    "factor_splits",
    "has_quick",
    "few_values",
    "coded",  # products come from a table multiplier
    "zeros_count",  # a factor of zero may change the sum, although padding is a term of zero
    "aligns_to_nearest",
    "rounds_sum",
    "interleaved",
    "even_odd",
    "block_scaled",
    "grouped",
)
_LIMB_BITS = 44  # of an exact sum, as in csrc/exact_sum.h


def sum_values(arithmetic: Arithmetic) -> int:
    """Returns how many numbers a running sum holds."""
    accumulator = arithmetic.spec.accumulator
    if accumulator.is_exact:
        return 1 + math.ceil((arithmetic.term_top - arithmetic.term_step) / _LIMB_BITS)
    if accumulator.tree:
        return accumulator.tree.bit_length()
    return 2 if accumulator.compensated or accumulator.chunk else 1


def contraction_prelude(
    arithmetic: Arithmetic,
    lane: Lane,
    product_style: str,
    sum_style: str,
    splits: bool = False,
    **chosen_flags: bool,
) -> str:
    """Returns the C++ struct that csrc/arithmetic.h reads. A flag that is not chosen is off.

    With `splits`, the sum is held as in csrc/split_sum.h.
    """
    accumulator = arithmetic.spec.accumulator
    summation = "Split" if splits else _summation(accumulator)
    values = 2 if splits else sum_values(arithmetic)
    flags = dict.fromkeys(_OPTIONAL_FLAGS, False) | chosen_flags
    flags["starts"] = arithmetic.starts and not accumulator.is_exact  # which has no order
    flags["matrix_unit"] = accumulator.unit is not None
    adder = accumulator.unit.adder if accumulator.unit else Adder.ALIGNED
    # An adder that takes its terms one by one holds them all in registers.
    unit_terms = accumulator.unit.terms if accumulator.unit and not adder.cuts_terms else 0
    return "\n".join(
        [
            f"using Real = {lane.name};",
            "struct KernelPlan {",
            f"  using Product = {product_style};",
            f"  using Sum = {sum_style};",
            f"  static constexpr Summation summation = Summation::{summation};",
            f"  static constexpr int sum_values = {values};",
            f"  static constexpr Adder adder = Adder::{adder.title()};",
            f"  static constexpr int unit_terms = {unit_terms};",
            *(f"  static constexpr bool {name} = {int(value)};" for name, value in flags.items()),
            "};",
        ]
    )


def _summation(accumulator: Accumulator) -> str:
    if accumulator.is_exact:
        return "Exact"
    if accumulator.tree:
        return "Tree"
    if accumulator.compensated:
        return "Kahan"
    return "Chunked" if accumulator.chunk else "Plain"
