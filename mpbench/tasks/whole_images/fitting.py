"""Matches a segmentation model or a detector to a data set: its inputs, outputs and weights.

Classes are matched to outputs by name wherever both have names. Otherwise a class's number, in the
masks or among the categories, is its output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from mpbench.data.dataset import Data
from mpbench.data.inputs import STORED_SIZE, Preprocessing
from mpbench.errors import InputError, nearest
from mpbench.models.factories import FactoryModel
from mpbench.models.recorded import read_recorded
from mpbench.models.settings import ModelRequest
from mpbench.models.small import OwnModel
from mpbench.models.timm_models import TimmModel
from mpbench.models.torchvision_models import TorchvisionModel
from mpbench.models.weights import Weights, read_weights
from mpbench.tasks.whole_images.class_names import outputs_by_name, unknown_class
from mpbench.tasks.whole_images.model import WholeImageModel
from mpbench.tasks.whole_images.preprocessing import SQUASH, as_stored, settled

Fitted = TypeVar("Fitted", bound=WholeImageModel)


def check_is_for(task: str, request: ModelRequest) -> None:
    """Refuses a library's classifier."""
    architecture = request.architecture
    if isinstance(architecture, OwnModel | TimmModel | TorchvisionModel) and not architecture.task:
        raise InputError(
            f"{request.label} is a classifier; give --models one of torchvision's models for "
            f"{task}, or a factory of your own"
        )


@dataclass(frozen=True)
class Fit(Generic[Fitted]):
    """Chooses a model's weights, inputs and outputs. It fetches and trains nothing.

    Attributes:
        fresh: The model with random weights, an output for each class, and the preprocessing that
            it has if nothing says otherwise.
        data: The data set.
        can_train: Whether a model that has no weights for the data may be trained on it.
        other_counts: Further numbers of outputs that weights with no names may have.
    """

    fresh: Fitted
    data: Data
    can_train: bool
    other_counts: tuple[int, ...] = ()

    def model(self) -> Fitted:
        """Gives the fitted model, or raises InputError if it has no weights for the classes."""
        model = self._with_weights()
        return replace(model, preprocessing=settled(model.preprocessing, model.settings, self.data))

    def _with_weights(self) -> Fitted:
        settings = self.fresh.settings
        if settings.checkpoint:
            path = Path(settings.checkpoint).expanduser()
            weights = read_weights(path, settings.use_ema)
            if weights.preprocessing and weights.classes:
                return self._as_we_trained_it(weights)
            return self._from_foreign_checkpoint(path, weights)
        if settings.pretrained and isinstance(self.fresh.architecture, FactoryModel):
            return replace(self._with_outputs(self.data.output_classes), weights="pretrained")
        if settings.pretrained and not self.fresh.architecture.pretrained_classes:
            raise InputError(f"{self.fresh.label} has no pretrained weights")
        if self.data.synthetic:  # on which only the speed means anything
            known = self.fresh.architecture.pretrained_classes
            model = self._published() if known else self._with_outputs(())
            return replace(model, weights="pretrained" if settings.pretrained else "untrained")
        return self._pretrained_or_trainable()

    def _pretrained_or_trainable(self) -> Fitted:
        """Takes the published weights if they know the data's classes, or else plans a training."""
        fresh, data = self.fresh, self.data
        cause = self._why_not_published()
        if cause is None and (fresh.settings.pretrained or fresh.settings.mode == "eval"):
            return replace(self._published(), weights="pretrained")
        if not self.can_train:
            raise InputError(f"{cause}; give --checkpoint")
        if data.train is None:
            raise InputError(f"{cause}, and {data.name} has no training split; give --checkpoint")
        model = self._with_outputs(data.output_classes)
        if fresh.settings.pretrained:
            return replace(model, weights="features", preprocessing=self._published_preprocessing)
        return model

    def _why_not_published(self) -> str | None:
        """Says why the architecture's published weights cannot score the data, if they cannot."""
        fresh, data = self.fresh, self.data
        label, known = fresh.label, fresh.architecture.pretrained_classes
        if isinstance(fresh.architecture, FactoryModel):
            return f"{label} has no weights without --pretrained, which trusts those that it loads"
        if not known:
            return f"{label} has no pretrained weights"
        if fresh.settings.num_classes not in (None, len(known)):
            return f"{label}'s weights have {len(known)} classes, not {fresh.settings.num_classes}"
        if data.numbered and not data.output_classes:
            if len(data.classes) > len(known):
                return f"{label}'s weights have no class {len(data.classes) - 1}"
            if self.can_train and not fresh.settings.num_classes:
                return (
                    f"{label}'s weights take unnamed classes only with --num-classes {len(known)}, "
                    "which says that the numbers are those of its outputs"
                )
        elif not data.numbered and (name := unknown_class(data, data.output_classes or known)):
            return f"{label}'s weights have no class {name!r}"
        return None

    def _published(self) -> Fitted:
        """Gives the model with the outputs and the preprocessing of its published weights."""
        known = self.fresh.architecture.pretrained_classes
        if self.data.synthetic:
            model = replace(self.fresh, output_count=len(known), class_outputs=(0,))
        else:
            model = self._with_outputs(self.data.output_classes or known)
        if model.output_count != len(known):
            raise InputError(
                f"--class-map has {model.output_count} classes, and {model.label}'s weights have "
                f"{len(known)}"
            )
        return replace(model, preprocessing=self._published_preprocessing)

    @property
    def _published_preprocessing(self) -> Preprocessing:
        return self.fresh.architecture.preprocessing

    def _with_outputs(self, names: Sequence[str], count: int | None = None) -> Fitted:
        """Matches the classes to outputs with these names, or by number if there are none."""
        fresh, data = self.fresh, self.data
        count = count or fresh.settings.num_classes or len(names) or max(len(data.classes), 1)
        if data.synthetic:  # whose one class is output 0
            return replace(fresh, output_count=count, class_outputs=(0,), names=tuple(names))
        if count < len(names):
            raise InputError(f"--num-classes is {count}, and {len(names)} outputs are named")
        if names and not data.numbered:
            if name := unknown_class(data, names):
                raise InputError(
                    f"{fresh.label} has no output for the class {name!r} of {data.name}"
                    f"{nearest(name, names) or '; give --class-map, with the class of each output'}"
                )
            class_outputs = outputs_by_name(data, names)
        else:
            class_outputs = tuple(range(len(data.classes)))
            needed = max(data.annotated_classes(), default=0) + 1
            if count < needed and count not in self.other_counts:
                raise InputError(
                    f"{fresh.label} has {count} outputs, and the classes of {data.name} count up "
                    f"to {needed - 1}; give --class-map, with the class of each output"
                )
        return replace(fresh, output_count=count, class_outputs=class_outputs, names=tuple(names))

    def _as_we_trained_it(self, weights: Weights) -> Fitted:
        assert weights.preprocessing
        assert weights.classes
        are_numbers = all(
            name.isdecimal() or name.startswith("unused ") for name in weights.classes
        )
        names = self.data.output_classes or (() if are_numbers else weights.classes)
        preprocessing = weights.preprocessing
        if preprocessing.crop_mode == STORED_SIZE:
            preprocessing = as_stored(self.fresh.architecture, self.data, preprocessing)
        model = replace(
            self._with_outputs(names, len(weights.classes)),
            preprocessing=preprocessing,
            fine_tuning=weights.fine_tuning,
        )
        model, cause = self._loaded(model, weights)
        if cause:
            raise InputError(f"the checkpoint does not fit {model.label}: {cause}")
        return model

    def _from_foreign_checkpoint(self, path: Path, weights: Weights) -> Fitted:
        """Tries each number of outputs that another program's weights may have, until they load."""
        fresh, data = self.fresh, self.data
        recorded = read_recorded(path, weights, fresh.architecture)
        names = data.output_classes or tuple(recorded.classes())
        known = fresh.architecture.pretrained_classes
        counts = [len(data.classes), len(known), *self.other_counts]
        if stated := fresh.settings.num_classes or len(names):
            counts = [stated]
        causes = []
        for count in dict.fromkeys(filter(None, counts)):
            is_published = count == len(known) and not unknown_class(data, known)
            base = self._published_preprocessing if is_published else fresh.preprocessing
            preprocessing = replace(recorded.applied_to(base), crop_pct=1.0)
            crop_mode = SQUASH if recorded.size else base.crop_mode
            preprocessing = replace(preprocessing, crop_mode=crop_mode)
            model, cause = self._loaded(
                replace(fresh, output_count=count, preprocessing=preprocessing), weights
            )
            if cause is None:
                matched = self._with_outputs(names or (known if is_published else ()), count)
                return replace(model, class_outputs=matched.class_outputs, names=matched.names)
            causes.append(cause)
        cause = causes[0] if causes else "it does not name its classes"
        raise InputError(
            f"the checkpoint does not fit {fresh.label} on {data.name}: {cause}; if it has other "
            "classes than the data, give --class-map or --num-classes"
        )

    def _loaded(self, model: Fitted, weights: Weights) -> tuple[Fitted, str | None]:
        """Gives the model with a file's weights, and why they do not fit, or None."""
        preprocessing = settled(model.preprocessing, model.settings, self.data)
        return replace(model, preprocessing=preprocessing).with_state(weights.state)
