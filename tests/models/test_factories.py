"""Users' own models: how they are built, and what counts as a change in one."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Residual
from pictures import classes_in, plan

from mpbench.models.behaviour import behaviour_digest

SUBSET = "fashion-mnist-subset"
SOURCE = """
import random
import torch
from torch import nn
import settings
from settings import LATE_FACTOR

def rare_extra():
    from settings import RARE_RATES
    return RARE_RATES["extra"]

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * settings.GRADIENT_FACTOR

class Net(nn.Module):
    def __init__(self, num_classes=10, in_chans=1):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(in_chans, 2, 3, bias=False), nn.Linear(2, num_classes)
        self.register_buffer("gain", torch.tensor(settings.BUFFER), persistent=False)
        self.skip_rate, self.late = settings.SKIP_RATE, False

    def forward(self, x):
        x = self.conv(x * settings.FACTOR) / settings.FACTOR
        x = x * self.gain / self.gain * settings.TABLE[1] / settings.TABLE[1]
        x = nn.functional.dropout(Scaled.apply(x), settings.DROPOUT, self.training)
        if self.training and random.random() < self.skip_rate:
            x = x.detach()
        if self.late:
            x = x * LATE_FACTOR
        if self.training and random.random() < settings.RARE_RATE + rare_extra():
            x = x * 2
        return self.fc(x.mean((2, 3)))

class Late(Net):
    def forward(self, x):
        if self.training and random.random() < 1e-9:
            from late_settings import FACTOR
            x = x * FACTOR
        return super().forward(x)

class Named(Net):
    def forward(self, x):
        return {"scores": super().forward(x)}
"""
SETTINGS = {
    "FACTOR": "2.0",
    "DROPOUT": "0.1",
    "BUFFER": "2.0",
    "TABLE": "torch.tensor([1.0, 2.0])",
    "GRADIENT_FACTOR": "1.0",
    "SKIP_RATE": "0.001",
    "LATE_FACTOR": "1.0",
    "RARE_RATE": "0.001",
    "RARE_RATES": "{'extra': 0.001}",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the model's two files, to be imported anew."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def forget():
        for module in ("users_net", "settings", "late_settings"):
            sys.modules.pop(module, None)

    def write(**changes):
        lines = [f"{name} = {value}" for name, value in (SETTINGS | changes).items()]
        Path("settings.py").write_text("\n".join(["import torch", *lines]))
        Path("users_net.py").write_text(SOURCE)
        forget()

    write()
    yield write
    forget()


@pytest.mark.parametrize(
    "change",
    [
        {"FACTOR": "65536.0"},
        {"DROPOUT": "0.9"},
        {"BUFFER": "65536.0"},
        {"TABLE": "torch.tensor([1.0, 65536.0])"},
        {"GRADIENT_FACTOR": "0.5"},
        {"SKIP_RATE": "0.002"},
        {"LATE_FACTOR": "2.0"},
        {"RARE_RATE": "0.002"},
        {"RARE_RATES": "{'extra': 0.002}"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_constant_from_another_file_changes_the_digest(write, change):
    before = plan("users_net:Net", SUBSET).digest
    write(**change)
    assert plan("users_net:Net", SUBSET).digest != before
    write()
    assert plan("users_net:Net", SUBSET).digest == before


def test_a_setting_that_a_script_changes_in_memory_changes_the_digest(write):
    digests = {plan("users_net:Net", SUBSET).digest}
    sys.modules["settings"].RARE_RATE = 0.002
    digests.add(plan("users_net:Net", SUBSET).digest)
    sys.modules["settings"].RARE_RATES["extra"] = 0.002
    digests.add(plan("users_net:Net", SUBSET).digest)
    assert len(digests) == 3


def test_a_module_that_only_a_rare_branch_imports_counts(write):
    digests = set()
    for factor in (1.0, 2.0):
        write()
        Path("late_settings.py").write_text(f"FACTOR = {factor}")
        digests.add(plan("users_net:Late", SUBSET).digest)
    assert len(digests) == 2


def test_the_digest_leaves_the_generators_alone(write):
    def draws(with_digest):
        model = plan("users_net:Net", SUBSET)
        torch.manual_seed(5)
        random.seed(5)
        np.random.seed(5)
        if with_digest:
            assert model.digest
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(True) == draws(False)


def test_the_digest_is_the_same_in_another_process(write, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")  # as on another machine
    program = f"from pictures import plan; print(plan('users_net:Net', {SUBSET!r}).digest)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == plan("users_net:Net", SUBSET).digest


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_no_computed_value_counts_in_a_scripted_models_digest():
    network = torch.jit.script(torch.nn.Linear(4, 2))
    assert len({behaviour_digest(network, torch.randn(2, 4)) for _ in range(2)}) == 1


def test_a_grey_factory_gets_grey_data_as_it_is(write):
    assert plan("users_net:Net", SUBSET).create(0).conv.in_channels == 1
    classes_in("grey/train", "ab", mode="L")
    classes_in("grey/val", "ab", mode="L")
    assert plan("users_net:Net", "grey").preprocessing.input_size == (1, 8, 8)
    classes_in("colour/train", "ab")
    classes_in("colour/val", "ab")
    assert plan("users_net:Net", "colour").preprocessing.input_size == (3, 8, 8)
    assert plan("helpers:Residual", SUBSET).preprocessing.input_size == (3, 28, 28)


def test_a_checkpoint_shows_its_channels(write):
    torch.save(Residual(10, in_chans=1).state_dict(), "grey.pt")
    model = plan("helpers:Residual", SUBSET, checkpoint="grey.pt")
    assert model.preprocessing.input_size == (1, 28, 28)


def test_a_model_that_returns_a_dict_gets_one_line(write, cli):
    printed = cli("run", "--models=users_net:Named", "--grid=fp16", "--device=cpu", status=2)
    assert "returns a dict with the keys ['scores']" in " ".join(printed.err.split())
