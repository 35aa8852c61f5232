"""What every step of a grid entry can do, and the names of users' own steps.

A step is a `Transform`, which takes a model to a model, and is a frozen dataclass. Three things
follow from its fields, so that a new field cannot be forgotten in any: its part of the hash under
which a result is stored (the record's key), its columns in the results, and the flags that
`explain` prints for it. Nothing here imports torch.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, TypeVar

from mpbench.errors import InputError, nearest
from mpbench.files import Json
from mpbench.transforms.post_training.names import STEP_NAMES

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from mpbench.transforms.fine_tuning import FineTuning

Value = TypeVar("Value")


@dataclass(frozen=True)
class Spelled(Generic[Value]):
    """A parsed value with the text that the user typed. Keys use the value, and tables the text."""

    value: Value
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


def spelled(value: Value) -> Spelled[Value]:
    """Gives a value that nobody typed its own shortest text."""
    return Spelled(value, str(value))


class Phase(Enum):
    """When a step is applied. A suite that only evaluates applies both phases, in this order."""

    BEFORE_TRAINING = 1
    AFTER_TRAINING = 2


class Fitting(Enum):
    """How the post-training steps leave a model: to be used, or to be studied layer by layer."""

    DEPLOYED = 1
    UNFOLDED = 2  # the same outputs, but each input gain stays in its own layer
    EACH_ALONE = 3  # unfolded too, and each layer is fitted as if the others were in float32


# Takes the name of some work and its size. The block is given a function that counts what is done.
Working = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@contextmanager
def working_unseen(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Stands in for a progress bar where none is shown."""
    yield lambda count: None


@dataclass(frozen=True)
class Context:
    """What a step may use besides the model.

    Attributes:
        example: A batch of one random image, on the model's device.
        calibration_batches: Pairs of images and targets, apart from those that the model will be
            scored on. They are given only after training, and only if a step asks for them with
            `needs_calibration_data`. The targets are empty under `--calibration-data`.
        working: Shows a progress bar, as in `with context.working("pruning", 20) as advance:`,
            where `advance(1)` counts one of the 20 parts as done.
        fine_tuning: What the model's weights were fine-tuned with, if they were.
        fitting: What the post-training steps are for.
    """

    example: Tensor
    calibration_batches: Iterable[object] = ()
    working: Working = working_unseen
    fine_tuning: FineTuning | None = None
    fitting: Fitting = Fitting.DEPLOYED


@dataclass(frozen=True)
class TrainingSetup:
    """The parts of training that a step may replace. The scales are as in `trainer`."""

    optimizer: Optimizer
    loss: Callable[[Tensor, Tensor], Tensor]
    init_scale: float | Literal["auto"] | None = None
    dynamic_scale: bool = False


@dataclass(frozen=True)
class Transform:
    """One step from a model to a model. A subclass overrides only what it changes.

    Example:
        >>> @dataclass(frozen=True)
        ... class Halve(Transform):
        ...     def apply(self, model, context):
        ...         halved = copy.deepcopy(model)
        ...         for weight in halved.parameters():
        ...             weight.data /= 2
        ...         return halved
        >>> register_transform("halve", Halve())  # a grid can now hold e4m2+halve
    """

    phase: ClassVar[Phase] = Phase.BEFORE_TRAINING
    simulates: ClassVar[bool] = False  # if so, no product of its model may escape simulation
    # The mean and deviation of every channel of the images, if the step needs its own.
    pixel_statistics: ClassVar[tuple[float, float] | None] = None

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns the model after this step, and leaves the one that it is given unchanged."""
        return model

    def adapt_training(self, setup: TrainingSetup, model: nn.Module) -> TrainingSetup:
        """Returns the optimizer, loss and loss scale with which the model is trained."""
        return setup

    @property
    def needs_calibration_data(self) -> bool:
        """Whether `apply` reads the context's calibration batches."""
        return False

    def is_needed(self, steps: Sequence[Transform]) -> bool:
        """Tells whether the step has anything to do among these steps."""
        return True

    def check_mode(self, mode: str) -> None:
        """Raises InputError if the step has no meaning in a suite of this mode."""

    def check_weights(self, are_trained: bool) -> None:
        """Raises InputError if the step cannot start from such weights."""

    @property
    def may_refuse_model(self) -> bool:
        """Whether the step should be tried on each model before any long work."""
        return False

    def notes(self, model: nn.Module) -> list[str]:
        """Says what the step had to leave undone in the finished model."""
        return []

    def weight_bytes(self, model: nn.Module) -> int | None:
        """Gives the bytes of the stored weights, or None for the size that `export` gives them."""
        return None

    def settings(self) -> Mapping[str, object]:
        """Gives the step's fields by name. Those named like a suite's settings become flags."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def columns(self) -> Mapping[str, object]:
        """Gives values for the results' columns. Names that are not columns are passed over."""
        settings = self.settings().items()
        return {
            name: str(value) if isinstance(value, Spelled) else value for name, value in settings
        }

    def key(self) -> Json:
        """Describes the step for a record's key, alike for all spellings of its fields."""
        return _described(self)


def _described(value: object) -> Json:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Spelled):
        return str(value.value)
    if isinstance(value, Mapping):  # as a list, since the order of rules counts
        return [[str(name), _described(item)] for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if is_dataclass(value):
        described = {item.name: _described(getattr(value, item.name)) for item in fields(value)}
        return [type(value).__qualname__, described]
    raise InputError(
        f"a transform's fields hold numbers, text, lists, tuples, mappings and dataclasses, not a "
        f"{type(value).__name__}, which a record's key could not cover"
    )


_REGISTERED: dict[str, Transform] = {}


def register_transform(name: str, transform: Transform) -> None:
    """Makes a step available in a grid, as `SPEC+name`.

    It is applied after the built-in steps of its phase.

    Args:
        name: Lower-case letters, digits and underscores, starting with a letter.
        transform: The step, with its settings in its fields.

    Raises:
        InputError: The name is malformed or taken, or a key cannot cover the step's attributes.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"a transform's name is a letter and then a-z, 0-9 or _, unlike {name!r}")
    if name in STEP_NAMES:
        raise InputError(f"+{name} is a post-training step; give the transform another name")
    if not isinstance(transform, Transform):
        raise InputError(f"register_transform takes a Transform, not {transform!r}")
    if attributes := set(vars(transform)) - {item.name for item in fields(transform)}:
        raise InputError(
            f"a record's key would miss {min(attributes)!r} of the transform {name!r}; make it a "
            "field, under @dataclass(frozen=True)"
        )
    transform.key()
    if _REGISTERED.setdefault(name, transform) != transform:
        raise InputError(f"there is already a transform {name!r}")


def find_transform(name: str) -> Transform:
    """Returns the step that was registered under a name, or raises InputError."""
    if name not in _REGISTERED and name.startswith("requant"):
        raise InputError(f"{name} is an option of an integer sum, as in w8a8/int32:{name}")
    if name not in _REGISTERED:
        hint = nearest(name, [*STEP_NAMES, *_REGISTERED]) or (
            f"; the built-in steps are {', '.join(STEP_NAMES)}, and --plugins imports a module "
            "that registers others"
        )
        raise InputError(f"there is no step or transform {name!r}{hint}")
    return _REGISTERED[name]


def registered_name(transform: Transform) -> str | None:
    """Returns the name of a user's step, and None for a built-in one."""
    for name, registered in _REGISTERED.items():
        if registered is transform:
            return name
    return None
