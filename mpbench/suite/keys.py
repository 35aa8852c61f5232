"""The keys of a suite, which are the flags of `mpbench run` too. Nothing here imports torch."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mpbench.formats.product_tables import Circuit
from mpbench.suite.definitions import DEFINING_KEYS, FormatDefinition, MultiplierDefinition
from mpbench.suite.energy import BUILT_IN, EnergyFigures, EnergyTable
from mpbench.suite.key_types import (
    AS_LIST,
    AS_LOWER_CASE,
    AS_NONEMPTY_LIST,
    Augmentations,
    Count,
    Finite,
    FormatText,
    LossScale,
    NotNegative,
    Ops,
    OptimizerText,
    Partition,
    Positive,
    PostTrainingSteps,
    Rules,
    RuleText,
    Seeds,
    ShardText,
    Side,
    SpecText,
    TaskName,
    Text,
)
from mpbench.tasks.registry import DEFAULT_TASK

MAX_JOBS = 1000  # the longest array that Slurm takes by default
OWN_METRICS_PREFIX = "own-metrics-"  # of the name of a task that `metric=` makes


def _flag(metavar: str, help_text: str) -> object:
    """Says how `--help` shows a key."""
    return Field(title=metavar, description=help_text)


class _Keys(BaseModel):
    """A group of keys, which takes no others."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class _Arithmetic(_Keys):
    """What a suite sets for its whole grid, and a recipe for itself."""

    ops: Annotated[
        Ops, _flag("A,B", "Also simulate norm, pool, softmax, activation, elementwise, or all.")
    ] = []
    layer: Annotated[
        Rules, _flag("PATTERN=SPEC", "Another spec for some layers. The first match wins.")
    ] = {}
    backward: Annotated[
        SpecText | None, _flag("SPEC", "The backward pass's spec, if not the forward one.")
    ] = None
    fold_bn: Annotated[bool, _flag("", "Fold batch normalisation into the convolutions.")] = False
    calibration: Annotated[
        Literal["minmax", "percentile", "mse", "dynamic"],
        AS_LOWER_CASE,
        _flag("METHOD", "Activation scales: mse, minmax, percentile, or dynamic for each sample."),
    ] = "mse"
    percentile: Annotated[
        Positive, Field(le=100), _flag("P", "The percentile that --calibration percentile keeps.")
    ] = 99.99
    opt_spec: Annotated[
        OptimizerText | None, _flag("FORMAT", "The format of the optimizer's moments and weights.")
    ] = None
    eval_spec: Annotated[
        RuleText | None, _flag("SPEC", "Evaluate in this spec what was trained in the grid's.")
    ] = None
    loss_scale: Annotated[
        LossScale, _flag("dynamic|off|N", "Loss scaling. A number fixes the scale.")
    ] = "dynamic"


class Recipe(_Arithmetic):
    """A spec with its rules, as one grid entry."""

    spec: SpecText
    input: FormatText | None = None
    weight: FormatText | None = None
    bias: FormatText | None = None
    output: FormatText | None = None
    gradient: FormatText | None = None
    steps: PostTrainingSteps = []


class _Experiment(_Keys):
    """What is compared, on which data, and where the results go."""

    grid: Annotated[
        list[str],
        AS_NONEMPTY_LIST,
        _flag(
            "A,B",
            "The specs to compare, as in e4m3fn/fp16,e5m2-10,int8+ptq. A spec is FORMAT, "
            "OPERANDS/SUM or OPERANDS/PRODUCT/SUM; `mpbench formats` lists them. fp32 is added.",
        ),
    ]
    models: Annotated[
        list[str],
        AS_NONEMPTY_LIST,
        _flag("A,B", "Names from `mpbench models`, wildcards, or package.module:factory."),
    ]
    data: Annotated[
        Text,
        _flag(
            "NAME|DIR",
            "A data set's name, a folder, a label file, tar or Parquet shards, an .npz file, or "
            "hf:OWNER/NAME.",
        ),
    ] = "fashion-mnist-subset"
    task: Annotated[
        TaskName, _flag("NAME", "classification, segmentation, detection or a plugin's.")
    ] = DEFAULT_TASK
    plugins: Annotated[
        list[str], AS_LIST, _flag("A,B", "Modules that register formats, transforms or tasks.")
    ] = []
    mode: Annotated[
        Literal["eval", "train"],
        AS_LOWER_CASE,
        _flag("eval|train", "Evaluate, or train in each format."),
    ] = "eval"
    limit: Annotated[
        Count | None, _flag("N", "Evaluate only N samples, spread over the classes.")
    ] = None
    batch_size: Annotated[Count, _flag("N", "Samples in a batch.")] = 64
    seed: Annotated[
        Seeds,
        _flag(
            "N,M",
            "Run once for each seed, which fixes weights, data order and stochastic rounding.",
        ),
    ] = [0]
    energy: Annotated[
        EnergyFigures | None,
        _flag("FILE", "Your own picojoules for each operation, to estimate energy."),
    ] = None
    out: Annotated[Text, _flag("DIR", "Where results go.  [default: mpbench-runs/<suite>]")]


class Definitions(_Keys):
    """The user's own arithmetic, whose names the other keys may hold."""

    formats: Annotated[
        dict[str, FormatDefinition],
        _flag("NAME=VALUES", "Your own format: numbers, their file, or module:function,bits=N."),
    ] = {}
    multipliers: Annotated[
        dict[str, MultiplierDefinition],
        _flag("NAME=FILE", "Your own multiplier: a table of products, and then any ,power=P."),
    ] = {}

    def register(self) -> None:
        """Gives each its name in this process."""
        for key in DEFINING_KEYS:
            for name, definition in getattr(self, key).items():
                definition.register(name)

    def power_of(self, circuit: Circuit) -> float | None:
        """Returns the power that the suite gives a circuit, or else any that it has itself."""
        definition = self.multipliers.get(circuit.name)
        if definition is None or definition.power is None:
            return circuit.power
        return definition.power


class _Inputs(_Keys):
    """A model's weights and outputs, and how its images are prepared."""

    checkpoint: Annotated[
        Text | None, _flag("FILE", "Weights: safetensors, a state dict, or timm's checkpoint.")
    ] = None
    use_ema: Annotated[bool, _flag("", "Take the checkpoint's averaged weights.")] = False
    pretrained: Annotated[
        bool, _flag("", "Train from pretrained weights, or trust a factory's own.")
    ] = False
    class_map: Annotated[
        Text | None, _flag("FILE", "The class of each of the model's outputs, one a line.")
    ] = None
    num_classes: Annotated[Count | None, _flag("N", "How many outputs the model has.")] = None
    in_chans: Annotated[
        Literal[1, 3] | None, BeforeValidator(int), _flag("1|3", "The input's channels.")
    ] = None
    img_size: Annotated[Side | None, _flag("N", "The side of the model's square input.")] = None
    input_size: Annotated[
        tuple[Side, Side, Side] | None, AS_LIST, _flag("C H W", "The model's whole input size.")
    ] = None
    mean: Annotated[list[Finite], AS_LIST, _flag("A,B,C", "Pixel means, from 0 to 1.")] = []
    std: Annotated[list[Positive], AS_LIST, _flag("A,B,C", "Pixel standard deviations.")] = []
    crop_pct: Annotated[
        Annotated[float, Field(ge=0.1, le=2)] | None,
        _flag("SHARE", "The share of the side that the centre crop keeps."),
    ] = None
    data_dtype: Annotated[
        Literal["float32", "uint8", "int8"],
        AS_LOWER_CASE,
        _flag("TYPE", "uint8 or int8 gives an 8-bit first layer the pixels' own codes."),
    ] = "float32"
    mean_image: Annotated[bool, _flag("", "With int8 data, subtract a mean image.")] = False
    calibration_data: Annotated[
        Text | None, _flag("DIR", "Images to calibrate on, which need no labels.")
    ] = None
    calibration_samples: Annotated[Count, _flag("N", "Samples to calibrate on.")] = 128
    allow_chance: Annotated[
        bool, _flag("", "Go on although the float32 model is no better than chance.")
    ] = False


class _Training(_Keys):
    """How a model is trained."""

    epochs: Annotated[Count, _flag("N", "Epochs of training.")] = 3
    opt: Annotated[
        Literal["sgd", "nesterov", "adam", "adamw"],
        AS_LOWER_CASE,
        _flag("NAME", "The optimizer: sgd, nesterov, adam or adamw."),
    ] = "sgd"
    lr: Annotated[
        Positive | None,
        _flag(
            "RATE", "The peak learning rate: 0.05, or 0.001 for Adam; a tenth of that to fine-tune."
        ),
    ] = None
    wage_lr: Annotated[Positive, _flag("RATE", "The peak learning rate of `wage`, its eta.")] = 8
    momentum: Annotated[
        NotNegative, Field(lt=1), _flag("M", "SGD's momentum, or Adam's first beta.")
    ] = 0.9
    weight_decay: Annotated[NotNegative, _flag("W", "Weight decay.")] = 5e-4
    sched: Annotated[
        Literal["cosine", "multistep", "constant"],
        AS_LOWER_CASE,
        _flag("NAME", "The schedule: cosine, multistep or constant."),
    ] = "cosine"
    warmup_epochs: Annotated[
        NotNegative | None, _flag("N", "A linear warm-up: 15% of a cosine run, or else none.")
    ] = None
    decay_milestones: Annotated[
        list[Count], AS_LIST, _flag("N,M", "The epochs at which multistep lowers the rate.")
    ] = []
    decay_rate: Annotated[Positive, _flag("RATE", "What multistep multiplies the rate by.")] = 0.1
    augment: Annotated[Augmentations, _flag("A,B", "Augmentations: crop, flip or none.")] = []
    tensorboard: Annotated[bool, _flag("", "Log training under DIR/tensorboard.")] = False


class _Launch(_Keys):
    """How the cells are spread over processes."""

    device: Annotated[
        list[str],
        AS_NONEMPTY_LIST,
        _flag("D,E", "cpu, cuda, cuda:N or all; auto takes a GPU if it can."),
    ] = ["auto"]
    jobs: Annotated[
        Annotated[int, Field(gt=0, le=MAX_JOBS)] | None,
        _flag("N", "Worker processes, one a device by default; or the tasks of a Slurm array."),
    ] = None
    threads: Annotated[
        Annotated[int, Field(gt=0, le=4096)] | None, _flag("N", "CPU threads for each process.")
    ] = None
    timeout: Annotated[
        Positive | None,
        _flag("SECONDS", "Fail a cell (one model, spec and seed) that takes longer."),
    ] = None
    shard: Annotated[ShardText | None, _flag("I/N", "Run only share I of N, counted from 0.")] = (
        None
    )
    launcher: Annotated[
        Literal["local", "slurm"],
        AS_LOWER_CASE,
        _flag("local|slurm", "Run here, or on a Slurm cluster."),
    ] = "local"
    partition: Annotated[Partition | None, _flag("NAME", "Slurm's partition.")] = None
    time: Annotated[
        Count, _flag("MINUTES", "Slurm's limit for a task, which is then queued again.")
    ] = 240
    gpus: Annotated[Annotated[int, Field(ge=0, le=64)], _flag("N", "GPUs for a Slurm task.")] = 0


class Config(_Launch, _Training, _Inputs, _Arithmetic, Definitions, _Experiment):
    """All the settings of a suite, checked."""

    recipes: dict[Annotated[str, AS_LOWER_CASE], Recipe] = {}
    overrides: dict[str, dict[str, Any]] = {}  # by a pattern of model names
    # The keywords that held objects, in a call from Python. No file or flag can stand for those.
    given_in_python: Annotated[list[str], AS_LIST] = []

    def energy_table(self) -> EnergyTable:
        """Gives the figures that price the suite's MACs."""
        return self.energy.table() if self.energy else BUILT_IN

    def as_yaml(self, **changes: object) -> str:
        """Returns the text of a suite file that repeats the run, with any changes to its keys.

        `out` and `shard` are left out unless `changes` has them, and so is any key that is empty or
        None, or that held an object.
        """
        settings = self.model_dump(mode="json", exclude={"out", "recipes", "shard"})
        settings["recipes"] = {
            name: recipe.model_dump(exclude_unset=True) for name, recipe in self.recipes.items()
        }
        settings |= self.model_dump(include=set(DEFINING_KEYS), exclude_none=True)
        settings |= changes | dict.fromkeys(self.given_in_python)
        if self.task.startswith(OWN_METRICS_PREFIX):
            settings["task"] = None
        nonempty = {key: value for key, value in settings.items() if value not in ([], {}, None)}
        return yaml.safe_dump(nonempty, sort_keys=False, allow_unicode=True)


ENTRY_KEYS = tuple(_Arithmetic.model_fields)  # which a recipe may set too
TRAINING_KEYS = frozenset(_Training.model_fields)
LAUNCH_KEYS = tuple(_Launch.model_fields)
# These spread cells over processes, and mean nothing to a command that works alone.
SPREADING_KEYS = tuple(key for key in LAUNCH_KEYS if key not in ("device", "threads"))
# Each of these has one value for the whole suite, so no override may set them.
SHARED_KEYS = (
    *("models", "data", "calibration_data", "class_map"),
    *("task", "plugins", "mode", "limit", "seed", "energy", "out"),
    *DEFINING_KEYS,
    *LAUNCH_KEYS,
)
FILE_KEYS = ("recipes", "overrides", "given_in_python")  # which have no flags
