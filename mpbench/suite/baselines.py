"""The float32 copies of a model that its cells are timed against."""

from functools import cache

import torch
from torch import Tensor, nn

from mpbench.conversion.copies import copy_of
from mpbench.models.outputs import main_output
from mpbench.optim.scaling import LossScaler
from mpbench.suite.group import CellGroup
from mpbench.suite.training import schedule_of
from mpbench.training.timing import Baseline


def evaluating_baseline(network: nn.Module) -> Baseline:
    """Makes a baseline whose turn is a forward pass. It leaves `network` as it is."""

    @cache  # on the first turn, so that a lack of memory costs only the turns
    def model() -> nn.Module:
        return copy_of(network).eval()

    return Baseline(lambda images, _targets: main_output(model(), images), prepare=model)


def training_baseline(group: CellGroup, network: nn.Module) -> Baseline:
    """Makes a baseline whose turn is a training step. It leaves `network` as it is."""
    loss = group.task.loss
    scaler = LossScaler(1.0, dynamic=False)

    @cache
    def model_and_optimizer() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = copy_of(network).train()
        optimizer = schedule_of(group).optimizer(model.parameters())
        for settings in optimizer.param_groups:
            settings["lr"] = 0.0  # the same work, and it cannot diverge
        return model, optimizer

    def step(images: Tensor, targets: Tensor) -> None:
        model, optimizer = model_and_optimizer()
        scaler.step(loss(main_output(model, images), targets).mean(), optimizer)
        optimizer.zero_grad()  # which frees the gradients until the next turn

    return Baseline(step, prepare=model_and_optimizer)
