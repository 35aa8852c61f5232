"""Small modules and data sets, as a user hands them to `mpbench.run`."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

SPEC = "e5m2"


def small_cnn(outputs=4):
    """Takes 3x6x6 images."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, outputs)
    )


def classified_by(model, count=40):
    """Draws images, and labels each as the model does."""
    images = torch.randn(count, 3, 6, 6)
    with torch.no_grad():
        return TensorDataset(images, model.eval()(images).argmax(1))


def measured_by(model, count=40):
    """Draws images, with the model's outputs and a little noise as their targets."""
    images = torch.randn(count, 3, 6, 6)
    with torch.no_grad():
        outputs = model.eval()(images)
    return TensorDataset(images, outputs + 0.01 * torch.randn_like(outputs))


def record_count():
    return len(list(Path("mpbench-runs/default/records").iterdir()))
