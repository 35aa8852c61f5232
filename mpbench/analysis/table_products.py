"""Works out the products of a table multiplier."""

from torch import Tensor

from mpbench.formats import Spec
from mpbench.kernels.launch import Operand
from mpbench.kernels.product_tables import CODES, differences_on
from mpbench.ops.packed_operands import decoded


def exact_and_table_products(spec: Spec, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Multiplies coded operands element by element: exactly, and as the spec's table does."""
    exact = decoded(a).tensor.double() * decoded(b).tensor
    both_codes = ((a.tensor.remainder(1) + b.tensor.remainder(1)) * CODES**2).long()
    differences = differences_on(spec, exact.device).flatten()[both_codes]
    return exact, exact + differences * 2.0 ** (a.format.step_exponent + b.format.step_exponent)
