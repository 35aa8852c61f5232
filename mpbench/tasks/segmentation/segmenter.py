"""A segmentation model under test, and how it is matched to a data set."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from mpbench.data.dataset import Data
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError
from mpbench.models.settings import ModelRequest
from mpbench.tasks.whole_images.fitting import Fit, check_is_for
from mpbench.tasks.whole_images.model import NO_OUTPUT, WholeImageModel
from mpbench.tasks.whole_images.preprocessing import as_stored, for_channels


@dataclass(frozen=True, kw_only=True)
class Segmenter(WholeImageModel):
    """A model with a logit for each class at each pixel, or with one logit for two classes."""

    has_named_classes: bool  # in its data. Unnamed ones may be fewer than the outputs

    @property
    def scored_outputs(self) -> tuple[int, ...] | None:
        """The outputs that are classes of the data, or None if any may be."""
        if not self.has_named_classes:
            return None
        return tuple(output for output in self.class_outputs if output != NO_OUTPUT)

    def run_example_on_cpu(self, network: nn.Module) -> Tensor:
        """Runs a network on one example, and refuses it unless its logits suit the classes."""
        logits = super().run_example_on_cpu(network)
        if logits.dim() != 4 or not logits.is_floating_point():
            raise InputError(
                f"{self.label} gives outputs of shape {tuple(logits.shape)} in {logits.dtype}, and "
                "segmentation needs logits as [image, class, height, width]"
            )
        classes = max(logits.shape[1], 2)
        expected = max(self.output_count, 2)
        is_count_known = self.has_named_classes or bool(self.names)
        if classes < expected or (is_count_known and classes > expected):
            raise InputError(
                f"{self.label} gives {logits.shape[1]} logits a pixel where {expected} classes are "
                "expected; give --class-map, with the class of each output"
            )
        return logits


def fit_segmenter(request: ModelRequest, data: Data) -> Segmenter:
    """Chooses a segmentation model's weights, inputs and outputs.

    Raises:
        InputError: It is a classifier, or has no weights for the data and nothing to train on.
    """
    check_is_for("segmentation", request)
    architecture = request.architecture
    preprocessing = as_stored(architecture, data, for_channels(architecture, data, Preprocessing()))
    has_named_classes = bool(data.classes) and not data.numbered
    fresh = Segmenter(
        request.label,
        architecture,
        request.settings,
        weights="fresh",
        preprocessing=preprocessing,
        output_count=len(data.classes),
        has_named_classes=has_named_classes,
    )
    one_logit = (1,) if len(data.classes) == 2 else ()
    model = Fit(fresh, data, can_train=True, other_counts=one_logit).model()
    if request.settings.num_classes and not model.names:  # so the numbers are those of the outputs
        return replace(model, has_named_classes=False)
    if model.needs_training or model.names or not has_named_classes:
        return model
    if max(model.output_count, 2) != len(data.classes):
        raise InputError(
            f"the weights have {model.output_count} outputs and {data.name} has "
            f"{len(data.classes)} classes, so which is which is unknown; give --class-map, with "
            "the class of each output"
        )
    return model
