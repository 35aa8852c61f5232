"""Small models and readings that several tests share."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from mpbench.conversion.convert import precisions_in


class Function(nn.Module):
    """A layer that calls any function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Residual(nn.Module):
    """A small CNN whose layers are defined in another order than they run in."""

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
    """A CNN with one product that hides from function modes, and so escapes the simulation."""

    def __init__(self, in_chans=3):
        super().__init__()
        self.inner = Residual(10, in_chans)
        self.hidden = Function(square_unseen)

    def forward(self, x):
        return self.hidden(self.inner(x))


def square_unseen(x):
    """Multiplies by an identity matrix where no function mode sees it."""
    with torch._C.DisableTorchFunction():
        return x @ torch.eye(x.shape[-1])


def outputs_and_gradients(model, inputs, gradient=None):
    """Lists a model's output, and then the gradients of the inputs and weights that have one."""
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    model.zero_grad()
    out = model(*inputs)
    if gradient is None:
        gradient = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    out.backward(gradient)
    leaves = [*inputs, *model.parameters()]
    return [out.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def start(*arguments, **settings):
    """Starts `mpbench` in a process group of its own, as a terminal would."""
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


def has_booktabs():
    """Says whether LaTeX is installed, with the package that our tables need."""
    finder = shutil.which("kpsewhich")
    return finder and subprocess.run([finder, "booktabs.sty"], capture_output=True).stdout


def wait_until(condition, seconds=120):
    """Polls a condition, and fails the test if it does not come to hold in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def accuracy_figures(rows):
    """Picks from a run's rows the figures that do not depend on timing."""
    cell_names = ("model", "format", "seed", "status")
    figure_names = ("top1", "top5", "top1_diff", "agreement", "p_value")
    return [[row[name] for name in cell_names + figure_names] for row in rows]


def assert_same_weights(folder, other_folder):
    """Checks that each weights file of one run is in another run too, byte for byte."""
    for path in Path(folder, "weights").iterdir():
        assert path.read_bytes() == Path(other_folder, "weights", path.name).read_bytes()


def change_last_byte(path):
    """Alters one pixel of a file of images."""
    path = Path(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")


def simulated_spec(model):
    """Gives the spec of a model that is converted to just one, or else an empty string."""
    return str(next(iter(precisions_in(model)), ""))
