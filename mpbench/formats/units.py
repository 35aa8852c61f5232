"""Matrix units: sums that align a run of products, cut them short, and add them at once."""

from dataclasses import dataclass, replace

from mpbench.errors import InputError
from mpbench.formats.floats import FLOAT32, NAMED_FORMATS, FloatFormat, Rounding

TERMS = range(1, 129)
BITS = range(1, 41)

# The terms of a run and the bits kept, from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor
# Cores". Each row is the spec OPERANDS/unit:termsN:bitsF.
GPUS = {
    "v100": {"fp16": (4, 23)},
    "a100": {"fp16": (8, 24), "bf16": (8, 24), "tf32": (4, 24)},
    "ada": {
        "fp16": (8, 24),
        "bf16": (8, 24),
        "tf32": (4, 24),
        "e4m3fn": (16, 13),
        "e5m2": (16, 13),
    },
    "h100": {
        "fp16": (16, 25),
        "bf16": (16, 25),
        "tf32": (8, 25),
        "e4m3fn": (32, 13),
        "e5m2": (32, 13),
    },
    "b200": {"fp16": (16, 25), "bf16": (16, 25), "tf32": (8, 25)},
}
_OPERANDS = NAMED_FORMATS | {"e5m2": FloatFormat(5, 2)}


@dataclass(frozen=True)
class MatrixUnit:
    terms: int
    bits: int  # kept below the largest exponent of a run
    nearest: bool = False  # or else it cuts toward zero
    out: FloatFormat | None = None  # by default float32, with no more fraction bits than are kept

    @property
    def result(self) -> FloatFormat:
        values = self.out or FloatFormat(FLOAT32.exp, min(self.bits, FLOAT32.man))
        return replace(values, rounding=Rounding.EVEN if self.nearest else Rounding.ZERO)

    def __str__(self) -> str:
        out = f":out-{self.out.name}" if self.out else ""
        return f"unit:terms{self.terms}:bits{self.bits}{':nearest' * self.nearest}{out}"


def unit_of(gpu: str, operands: FloatFormat) -> MatrixUnit:
    for name, (terms, bits) in GPUS[gpu].items():
        if _OPERANDS[name] == operands.values:
            return MatrixUnit(terms, bits)
    pairs = ", ".join(f"{name}/{card}" for card, names in GPUS.items() for name in names)
    raise InputError(f"there is no model of {gpu} with these operands; the pairs are {pairs}")
