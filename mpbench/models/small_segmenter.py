"""The small segmentation model that comes with mpbench."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mpbench.models.small import OwnModel


class SmallUNet(nn.Module):
    """A U-Net that works at a quarter of the image's resolution, and takes any size."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.stem = _convolution(channels, 16, stride=2)
        self.down1 = nn.Sequential(_convolution(16, 32, stride=2), _convolution(32, 32))
        self.down2 = nn.Sequential(_convolution(32, 64, stride=2), _convolution(64, 64))
        self.down3 = nn.Sequential(_convolution(64, 96, stride=2), _convolution(96, 96, dilation=2))
        self.up2 = nn.Sequential(_convolution(96 + 64, 48, size=1), _convolution(48, 48))
        self.up1 = nn.Sequential(_convolution(48 + 32, 32, size=1), _convolution(32, 32))
        self.head = nn.Conv2d(32, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Gives a logit for each class at each pixel."""
        quarter = self.down1(self.stem(images))
        eighth = self.down2(quarter)
        features = self.down3(eighth)
        features = self.up2(torch.cat([_enlarged(features, like=eighth), eighth], 1))
        features = self.up1(torch.cat([_enlarged(features, like=quarter), quarter], 1))
        return _enlarged(self.head(features), like=images)


def _convolution(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Module:
    padding = size // 2 * dilation
    layers = OrderedDict[str, nn.Module](
        conv=nn.Conv2d(inputs, outputs, size, stride, padding, dilation, bias=False),
        norm=nn.BatchNorm2d(outputs),
        relu=nn.ReLU(),
    )
    return nn.Sequential(layers)


def _enlarged(features: Tensor, like: Tensor) -> Tensor:
    return interpolate(features, like.shape[2:], mode="bilinear")


class OwnSegmenter(OwnModel):
    """`unet_small`, which has no pretrained weights."""

    task = "segmentation"

    @classmethod
    def names(cls) -> list[str]:
        """Lists the one model."""
        return ["unet_small"]

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        """Builds the network with fresh weights."""
        return SmallUNet(input_size[0], classes)
