"""A spec: the format of a layer's operands, its multiplier and its accumulator.

A mixed spec, written W@X, has one format for the weights and another for the inputs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from mpbench.errors import InputError
from mpbench.formats.accumulators import PYTORCH, Accumulator
from mpbench.formats.base import Format
from mpbench.formats.float_format import FLOAT32, IntegerStage, Requant
from mpbench.formats.keys import SPEC_KEYS
from mpbench.formats.multipliers import EXACT, FormatChange, Multiplier
from mpbench.formats.pickling import PickledAsText
from mpbench.formats.product_tables import TableMultiplier
from mpbench.formats.table_format import KernelFormat
from mpbench.pickling import Reduction, described

# Raised whenever a spec would compute other bits than before. Stored results then go stale.
ARITHMETIC_VERSION = 3
_QUIRE_SPARE_BITS = 32  # for the sign and the carries, as in the posit standard


@dataclass(frozen=True)
class Spec(PickledAsText):
    """The arithmetic of a sum of products. A stage is the format of its products or its sums.

    Attributes:
        operands: The format of the inputs, and of the weights unless they have their own.
        multiplier: What becomes of a product before it is added.
        accumulator: The format of the running sum, and the order of its terms.
        weights: The weights' own format, or None. `weight_format` reads it either way.

    Example:
        >>> str(Spec(FloatFormat(4, 3), accumulator=KahanSum(FloatFormat(5, 10))))
        'e4m3/e5m10:kahan'
        >>> str(Spec(FloatFormat(5, 2), weights=FloatFormat(4, 3)))
        'e4m3@e5m2/fp32'
    """

    operands: Format
    multiplier: Multiplier = EXACT
    accumulator: Accumulator = PYTORCH
    weights: Format | None = None

    def __post_init__(self) -> None:
        if self.weights == self.operands:  # so that X@X equals X
            object.__setattr__(self, "weights", None)

    @property
    def is_mixed(self) -> bool:
        """Whether the weights and the inputs are in different formats."""
        return self.weights is not None

    @property
    def weight_format(self) -> Format:
        """The format of the weights."""
        return self.operands if self.weights is None else self.weights

    @property
    def sides(self) -> dict[str, Format]:
        """The format of each factor, by its role: "weight", and then "input"."""
        return {"weight": self.weight_format, "input": self.operands}

    def with_sides(self, **sides: Format) -> "Spec":
        """Returns the spec with another format for its `weight`, its `input`, or both."""
        sides = self.sides | sides
        return replace(self, operands=sides["input"], weights=sides["weight"])

    @cached_property
    def unmixed(self) -> "Spec":
        """The same spec with the weights in the inputs' format, unless a table reads both."""
        return replace(self, weights=None) if self.is_mixed and not self.table else self

    @cached_property
    def table(self) -> TableMultiplier | None:
        """The multiplier, if it looks products up."""
        return self.multiplier if isinstance(self.multiplier, TableMultiplier) else None

    @cached_property
    def requant(self) -> Requant | None:
        """How its integer sum is rounded to the output's codes, if it is."""
        return self.sum.requant if isinstance(self.sum, IntegerStage) else None

    @cached_property
    def without_requant(self) -> "Spec":
        """The same spec with its sum scaled in float32, and its output not rounded."""
        if not isinstance(self.sum, IntegerStage):
            return self
        plain_sum = replace(self.sum, requant=None)
        return replace(self, accumulator=self.accumulator.map_format(lambda _: plain_sum))

    @property
    def for_gradients(self) -> "Spec":
        """The same spec for a backward pass: with exact products for a table's, and no requant."""
        return (self.with_exact_products if self.table else self).without_requant

    @property
    def is_scaled(self) -> bool:
        """Whether the weights or the inputs have scales."""
        return self.operands.is_scaled or self.weight_format.is_scaled

    @property
    def bias_format(self) -> Format:
        """The format of the bias, which is added after the scales if either side has any."""
        if self.weight_format.is_scaled:
            return self.weight_format.for_bias()
        return self.operands.for_bias()

    @cached_property
    def product(self) -> KernelFormat | None:
        """The format of each product, or None where products are exact."""
        return self.multiplier.format

    @cached_property
    def sum(self) -> KernelFormat | None:
        """The format of the running sum, or None where PyTorch's kernel multiplies and adds."""
        return self.accumulator.format

    @property
    def stages(self) -> list[KernelFormat]:
        """Those of `product` and `sum` that it has."""
        return [stage for stage in (self.product, self.sum) if stage is not None]

    @property
    def is_float32(self) -> bool:
        """Whether this is plain `fp32`, which leaves a layer as it is."""
        return self.sum is None and self.operands == FLOAT32 and not self.is_mixed

    @cached_property
    def stochastic(self) -> bool:
        """Whether any of its roundings takes random bits."""
        return any(target.stochastic for target in (*self.sides.values(), *self.stages))

    @property
    def hides_overflow(self) -> bool:
        """Whether an overflow can pass without leaving an infinity or a NaN."""
        if self.operands.is_opaque or self.weight_format.is_opaque:  # as far as we know
            return True
        parts = self.operands.element, self.weight_format.element, self.multiplier, self.accumulator
        return any(part.hides_overflow for part in parts)

    @property
    def bits(self) -> tuple[int | float, int]:
        """The bits of an operand, without its share of any scale, and those of the running sum.

        A mixed spec's operand has the mean of the two widths. An exact sum is as wide as a quire.
        """
        both = self.weight_format.bits + self.operands.bits
        operand_bits = both / 2 if both % 2 else both // 2
        if not self.accumulator.is_exact:
            return operand_bits, self.accumulator.bits
        terms = [self.product] if self.product else [side.element for side in self.sides.values()]
        span = sum(target.max_exponent - target.step_exponent for target in terms)
        return operand_bits, span + _QUIRE_SPARE_BITS

    @cached_property
    def key(self) -> str:
        """The spec's text, to pass to a torch operation, since those take no objects."""
        return SPEC_KEYS.key_for(self)

    @cached_property
    def with_exact_products(self) -> "Spec":
        """The same spec with no rounding of its products."""
        return replace(self, multiplier=EXACT)

    def spelled_out(self) -> dict[str, str]:
        """Returns the text of the operands, of each product and of each sum."""
        operands = "fp32" if self.is_float32 else self._operands_text()
        product = self.accumulator if self.sum is None else self.multiplier
        return {"operands": operands, "product": str(product), "sum": str(self.accumulator)}

    def map_stages(self, change: FormatChange) -> "Spec":
        """Returns the spec with the format of each stage changed. A matrix unit stays as it is."""
        multiplier = self.multiplier.map_format(change)
        return replace(self, multiplier=multiplier, accumulator=self.accumulator.map_format(change))

    def for_factors(self, a: KernelFormat, b: KernelFormat) -> "Spec":
        """Returns the spec for one contraction, whose factors may not be in the operands' format.

        Args:
            a: The format of one factor's elements.
            b: The format of the other's.

        Returns:
            The spec with each intN stage as fixed point, in steps of these factors' products.

        Raises:
            InputError: A stage is intN, and a factor has no integer codes.
        """
        if not any(stage.counts_codes for stage in self.stages):
            return self
        for factor in (a, b):
            if not factor.has_integer_codes:
                raise InputError(
                    f"{self} works on integer codes, in both passes, and a factor in {factor.name} "
                    "has none; give it an integer format, or use a float sum such as e8m23"
                )
        return self.map_stages(lambda stage: stage.for_factors(a, b))

    def __str__(self) -> str:
        """The shortest text that parses to this spec."""
        if self.is_float32:
            return "fp32"
        operands = self._operands_text()
        could_be_stages = self.operands.kernel_format is not None and not self.is_scaled
        if self.sum is None:
            return f"{operands}/fp32" if could_be_stages and self.operands != FLOAT32 else operands
        if could_be_stages and self.operands == self.product == self.accumulator.own_format:
            weights = "" if self.weights is None else f"{_side_text(self.weights)}@"
            return f"{weights}{self.accumulator}"
        if self.multiplier == EXACT:
            return f"{operands}/{self.accumulator}"
        return f"{operands}/{self.multiplier}/{self.accumulator}"

    def _operands_text(self) -> str:
        if self.weights is None:
            return str(self.operands)
        return f"{_side_text(self.weights)}@{_side_text(self.operands)}"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The hash, cached because every launch of a kernel looks its plan up by the spec."""
        return hash((self.operands, self.multiplier, self.accumulator, self.weights))

    def __reduce__(self) -> Reduction:
        return described("spec", text=str(self))


def _side_text(target: Format) -> str:
    return "fp32" if target == FLOAT32 else str(target)
