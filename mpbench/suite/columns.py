"""The columns of a row of results that are known before its cell runs."""

from dataclasses import dataclass

from mpbench.formats.native import NATIVE_TYPES

BASELINE = "fp32"

# Besides the names of steps, the `method` column has these words for how weights met their format.
DIRECT_CAST = "direct cast"
FINE_TUNED = "fine-tuned"
TRAINED = "trained"

# The columns that every task has. Its own go between these three groups.
OPENING_COLUMNS = (
    *("model", "format", "mode", "dataset", "seed"),
    *("operands", "product", "sum", "backward", "rules", "ops"),
    *("status", "error"),
)
THROUGHPUT_COLUMNS = (
    *("samples", "batch_size", "device", "threads"),
    *("samples_per_sec", "slowdown", "slowdown_spread", "noisy"),
)
CLOSING_COLUMNS = (
    *("mac_coverage", "fold_bn", "opt_spec", "eval_spec", "calibration", "fallbacks", "data_dtype"),
    *("operand_bits", "sum_bits", "weight_bytes", "shared_device", "notes", "sample_id"),
    *("weights_id", "input_size", "crop_pct", "mean", "std", "method"),
    *("multiplier_error", "multiplier_power"),
    *("macs", "mac_weight_bits", "mac_input_bits", "mac_sum_bits", "bits_per_mac"),
    *("energy_uj", "energy_source"),
)


@dataclass(frozen=True)
class ArithmeticColumns:
    """What an entry's steps say of its arithmetic. The defaults are the baseline's."""

    operands: str = BASELINE
    product: str = "pytorch"
    sum: str = "pytorch"
    backward: str = BASELINE
    own_backward: str | None = None  # the `backward` setting as typed, or None if it was not set
    rules: str = ""
    ops: str = ""
    fold_bn: bool = False
    opt_spec: str | None = None
    eval_spec: str | None = None
    calibration: str | None = None
    operand_bits: int | float = 32  # the mean of a weight's and an input's
    sum_bits: int = 32
    outputs_tie: bool = False  # the outputs are so coarse that several often share the top value

    @property
    def is_simulated(self) -> bool:
        """False for the baseline, for PyTorch's own types and for WAGE, which have no spec."""
        has_no_spec = self.operands in NATIVE_TYPES or self.operands.startswith("wage:")
        return bool(self.ops) and not has_no_spec

    def describe_settings(self, training: bool) -> str:
        """Lists the settings that the entry's name leaves out, as in "rules fc=fp32; ..."."""
        settings = {
            "rules": self.rules,
            "operators": self.ops.partition(",")[2],  # besides the products
            "backward": self.own_backward if training else None,
            "optimizer": self.opt_spec,
            "evaluated in": self.eval_spec,
            "batch normalisation": "folded" if self.fold_bn else None,
        }
        return "; ".join(f"{name} {value}" for name, value in settings.items() if value)


@dataclass(frozen=True)
class CellColumns:
    """The columns that say which cell a row is: its model, grid entry, data and seed."""

    model: str
    format: str  # the grid entry, as typed
    mode: str
    dataset: str
    seed: int
    sample_id: str
    arithmetic: ArithmeticColumns
    calibration_data: str | None = None  # the name of `--calibration-data`, if the cell uses it
    experiment: str = ""  # a hash that is shared by cells that differ only in their seed
    # Of a table multiplier in the entry's own spec.
    multiplier_error: float | None = None  # the mean magnitude, over all pairs of codes
    multiplier_power: float | None = None  # as the user gave it
