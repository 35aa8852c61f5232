"""Works out the products of a table multiplier, and prices it."""

import math
from functools import cache

import numpy as np
from torch import Tensor

from mpbench.formats import Spec
from mpbench.kernels.launch import Operand
from mpbench.kernels.product_tables import CODES, differences_of, differences_on
from mpbench.ops.packed_operands import decoded


def exact_and_table_products(spec: Spec, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Multiplies coded operands element by element: exactly, and as the spec's table does."""
    exact = decoded(a).tensor.double() * decoded(b).tensor
    both_codes = ((a.tensor.remainder(1) + b.tensor.remainder(1)) * CODES**2).long()
    differences = differences_on(spec, exact.device).flatten()[both_codes]
    return exact, exact + differences * 2.0 ** (a.format.step_exponent + b.format.step_exponent)


@cache
def bits_given_up(spec: Spec) -> float:
    """Gives how many bits narrower an exact multiplier could be, and err as much as the table.

    The errors are mean squares over all pairs of the operands' codes. Taking d bits off both
    factors adds (4^d - 1) / 12 to the variance of each.
    """
    assert spec.table is not None
    formats = spec.operands, spec.weight_format
    reading = spec.table.reading_for(*formats)
    inputs, weights = reading.factors(tuple(2**target.bits for target in formats))
    error = np.square(differences_of(spec)[inputs, weights]).mean()
    power = np.square(inputs).mean() + np.square(weights).mean()
    return min(math.log(1 + 12 * error / power, 4), min(target.bits for target in formats))
