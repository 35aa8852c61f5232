"""A model under test that takes whole images, and whose outputs are matched to named classes."""

from dataclasses import dataclass

from mpbench.data.dataset import Data
from mpbench.files import Json
from mpbench.models.under_test import ModelUnderTest

NO_OUTPUT = -1  # for a class that the model lacks, and that no sample has


@dataclass(frozen=True, kw_only=True)
class WholeImageModel(ModelUnderTest):
    """A segmentation model or a detector. An output is one's channel, and the other's label."""

    class_outputs: tuple[int, ...] = ()  # the model's output for each class of the data
    names: tuple[str, ...] = ()  # of its outputs, if they are known

    def output_names(self, data: Data) -> list[str]:
        """Names each output as its weights do, or else after its class in the data."""
        names = dict(enumerate(self.names or data.classes))
        return [names.get(output, f"unused {output}") for output in range(self.output_count)]

    def describe_outputs(self, data: Data) -> Json:
        """Gives the outputs' names, and the name and output of each class."""
        return [self.output_count, self.names, data.classes, self.class_outputs]
