"""The segmentation models and the detectors of torchvision."""

from typing import Any

import torchvision
from torch import nn
from torchvision.models import WeightsEnum
from torchvision.ops import FrozenBatchNorm2d

from mpbench.data.inputs import SHORTER_SIDE, STORED_SIZE, Preprocessing
from mpbench.models.base import Model

# The shorter side that each detector resizes its images to, where that is not 800.
_DETECTOR_SIDES = {
    "fasterrcnn_mobilenet_v3_large_320_fpn": 320,
    "ssd300_vgg16": 300,
    "ssdlite320_mobilenet_v3_large": 320,
}
_USUAL_DETECTOR_SIDE = 800
# torchvision freezes these backbones' batch normalisations, with this epsilon, only when it loads
# weights. No state dict records that.
_FROZEN_EPSILONS = {
    "fasterrcnn_resnet50_fpn": 0.0,
    "maskrcnn_resnet50_fpn": 0.0,
    "keypointrcnn_resnet50_fpn": 0.0,
    "retinanet_resnet50_fpn": 0.0,
    "fcos_resnet50_fpn": 1e-5,
    "fasterrcnn_mobilenet_v3_large_fpn": 1e-5,
    "fasterrcnn_mobilenet_v3_large_320_fpn": 1e-5,
}


class _WithDefaultWeights(Model):
    """A model of torchvision's whose default weights name their classes."""

    prefix = "torchvision:"

    @property
    def library_version(self) -> str:
        """The version of torchvision."""
        return torchvision.__version__

    @property
    def pretrained_classes(self) -> list[str]:
        """The names of Pascal VOC's or COCO's classes."""
        return list(self._weights.meta["categories"])

    @property
    def _weights(self) -> WeightsEnum:
        return torchvision.models.get_model_weights(self.name).DEFAULT

    def _build(self, **options: Any) -> nn.Module:
        """Builds the network. It never fetches a backbone's weights, as by default it would."""
        return torchvision.models.get_model(
            self.name, weights_backbone=None, progress=False, **options
        )


class TorchvisionSegmenter(_WithDefaultWeights):
    """FCN, DeepLabV3 or LR-ASPP, without the auxiliary head that only training would use."""

    task = "segmentation"
    auxiliary_layers = ("aux_classifier",)

    @classmethod
    def names(cls) -> list[str]:
        """Lists torchvision's segmentation models."""
        return torchvision.models.list_models(torchvision.models.segmentation)

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing that comes with the default weights."""
        preset = self._weights.transforms()
        (side,) = preset.resize_size
        return Preprocessing(
            input_size=(3, side, side),
            mean=tuple(preset.mean),
            std=tuple(preset.std),
            interpolation=preset.interpolation.value,
            crop_mode=SHORTER_SIDE,
        )

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        """Builds the network with fresh weights."""
        return self._build(num_classes=classes)

    def _download(self, input_size: tuple[int, ...]) -> nn.Module:
        network = self._build(weights=self._weights)
        network.aux_classifier = None  # type: ignore[assignment]
        return network


class TorchvisionDetector(_WithDefaultWeights):
    """One of torchvision's detectors, which normalises and resizes its images itself."""

    task = "detection"

    @classmethod
    def names(cls) -> list[str]:
        """Lists torchvision's detectors."""
        return torchvision.models.list_models(torchvision.models.detection)

    @property
    def preprocessing(self) -> Preprocessing:
        """Whole images from 0 to 1. The size is the one that the model resizes them to."""
        side = _DETECTOR_SIDES.get(self.name, _USUAL_DETECTOR_SIDE)
        return Preprocessing((3, side, side), (0.0,) * 3, (1.0,) * 3, crop_mode=STORED_SIZE)

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        """Builds the network with fresh weights, and with the layers of the pretrained one."""
        network = self._build(num_classes=classes, **self._size_options(input_size))
        if self.name in _FROZEN_EPSILONS:
            _freeze_norms(network, _FROZEN_EPSILONS[self.name])
        return network

    def _download(self, input_size: tuple[int, ...]) -> nn.Module:
        return self._build(weights=self._weights, **self._size_options(input_size))

    def _size_options(self, input_size: tuple[int, ...]) -> dict[str, int]:
        """Keeps the model from resizing images whose size the user chose. An SSD has one size."""
        if input_size == self.preprocessing.input_size or self.name.startswith("ssd"):
            return {}
        return {"min_size": min(input_size[1:]), "max_size": max(input_size[1:])}


def _freeze_norms(network: nn.Module, epsilon: float) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            network.set_submodule(name, FrozenBatchNorm2d(module.num_features, epsilon))
