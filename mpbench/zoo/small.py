"""The two models that are mpbench's own. Both fit themselves to the input's size."""

import math
from collections import OrderedDict

from torch import nn


def lenet5(input_size: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = input_size
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(channels, 6, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
    )
    features = 16 * math.prod(max((side // 2 - 4) // 2, 1) for side in sides)
    return nn.Sequential(layers | _perceptron(features, 120, 84, classes, first_relu=3))


def mlp(input_size: tuple[int, ...], classes: int) -> nn.Module:
    """784-128-96-10 on MNIST's images."""
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
    return nn.Sequential(
        layers | _perceptron(math.prod(input_size), 128, 96, classes, first_relu=1)
    )


def _perceptron(a: int, b: int, c: int, d: int, first_relu: int) -> dict[str, nn.Module]:
    return {
        "fc1": nn.Linear(a, b),
        f"relu{first_relu}": nn.ReLU(),
        "fc2": nn.Linear(b, c),
        f"relu{first_relu + 1}": nn.ReLU(),
        "fc3": nn.Linear(c, d),
    }


MODELS = {"lenet5": lenet5, "mlp": mlp}
