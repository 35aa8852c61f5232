"""A detector under test, and how it is matched to a data set."""

from dataclasses import dataclass

from torch import Tensor, nn

from mpbench.data.dataset import Data
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError
from mpbench.models.behaviour import behaviour_digest
from mpbench.models.factories import FactoryModel
from mpbench.models.settings import ModelRequest
from mpbench.tasks.whole_images.fitting import Fit, check_is_for
from mpbench.tasks.whole_images.model import WholeImageModel
from mpbench.tasks.whole_images.preprocessing import as_stored, for_channels
from mpbench.transforms.detections import COLUMNS

_FROM_0_TO_1 = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3)  # as torchvision's detectors take


@dataclass(frozen=True, kw_only=True)
class Detector(WholeImageModel):
    """A model that gives boxes, scores and labels for each image."""

    def run_example_on_cpu(self, network: nn.Module) -> Tensor:
        """Runs a network on one example, and refuses it unless it gives detections."""
        detections = super().run_example_on_cpu(network)
        if detections.dim() != 3 or detections.shape[2] != COLUMNS:
            raise InputError(
                f"{self.label} gives outputs of shape {tuple(detections.shape)}, and detection "
                "needs a dict of boxes, scores and labels for each image; wrap it in a module that "
                "gives those"
            )
        return detections

    def _behaviour_digest(self, network: nn.Module) -> str:
        return behaviour_digest(network, self.example(), trains=False)


def fit_detector(request: ModelRequest, data: Data) -> Detector:
    """Chooses a detector's weights and inputs, and the label of each class.

    Raises:
        InputError: It is a classifier, or has no weights for the data.
    """
    check_is_for("detection", request)
    architecture = request.architecture
    preprocessing = architecture.preprocessing
    if isinstance(architecture, FactoryModel) or not architecture.task:
        preprocessing = as_stored(
            architecture, data, for_channels(architecture, data, _FROM_0_TO_1)
        )
    fresh = Detector(
        request.label,
        architecture,
        request.settings,
        weights="fresh",
        preprocessing=preprocessing,
        output_count=len(data.classes),
    )
    return Fit(fresh, data, can_train=False).model()
