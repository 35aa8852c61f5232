"""Small models and readings that several tests share."""

import os
import signal
import subprocess
import sys
import time

import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Residual(nn.Module):
    """Its layers are defined in another order than they run in."""

    def __init__(self, num_classes=10, in_chans=3):
        super().__init__()
        self.fc = nn.Linear(8, num_classes)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.stem = nn.Conv2d(in_chans, 8, 3, stride=2)

    def forward_features(self, x):
        x = self.stem(x)
        return x + self.block(x)

    def forward(self, x):
        return self.fc(self.forward_features(x).mean((2, 3)))


class Leaky(nn.Module):
    """One of its products hides from function modes."""

    def __init__(self, in_chans=3):
        super().__init__()
        self.inner = Residual(10, in_chans)
        self.hidden = Function(square_unseen)

    def forward(self, x):
        return self.hidden(self.inner(x))


def square_unseen(x):
    with torch._C.DisableTorchFunction():
        return x @ torch.eye(x.shape[-1])


def outputs_and_gradients(model, inputs, gradient=None):
    """The output, then the gradients of the inputs and weights that it depends on."""
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    model.zero_grad()
    out = model(*inputs)
    if gradient is None:
        gradient = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    out.backward(gradient)
    leaves = [*inputs, *model.parameters()]
    return [out.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def start(*arguments, **settings):
    """`mpbench` in a process group of its own, as a terminal would start it."""
    command = [sys.executable, "-m", "mpbench", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | settings.pop("env", {})
    # Under a shell's `&`, the tests inherit a Ctrl-C that is ignored.
    settings.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **settings,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def accuracy_figures(rows):
    names = (
        "model",
        "format",
        "seed",
        "status",
        "top1",
        "top5",
        "top1_diff",
        "agreement",
        "p_value",
    )
    return [[row[name] for name in names] for row in rows]
