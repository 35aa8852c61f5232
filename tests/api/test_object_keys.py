"""An object's record is reused only while the object's contents are the same."""

import subprocess
import sys

import pytest
import torch
from user_objects import record_count

import mpbench
from mpbench.models.contents import contents_of

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder

NOTEBOOK = """
import threading

import torch
from torch import nn

GAIN = 1.0
POWER = {"of the error": 1}

def activation(x):
    return x.relu()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.kind = "plain"

    def forward(self, x):
        if x.abs().max() > 50:  # which no example of mpbench's own reaches
            x = activation(x) * GAIN if self.kind == "plain" else -x
        return self.layer(x)

def gap(outputs, targets):
    return (outputs - targets).abs() ** POWER["of the error"]

torch.manual_seed(0)
model = Net()
inputs, targets = 100 * torch.randn(8, 4), torch.randn(8, 2)
"""
CHANGES = {
    "a weight": "model.layer.weight.data[0, 0] += 1",
    "an attribute": "model.kind = 'negated'",
    "a global": "GAIN = 2.0",
    "a function that it calls": "def activation(x): return x.abs()",
    "a class": NOTEBOOK.replace("self.layer(x)", "self.layer(x) + (x.max() > 50)"),
    "a hook": "model.layer.register_forward_hook(lambda _, inputs, output: 2 * output)",
    "an input": "inputs[7] += 1",
    "a target": "targets[7] += 1000",
    "the metric": "def gap(outputs, targets): return (outputs - targets).abs() + 1",
    "what the metric reads": "POWER['of the error'] = 2",
}


def notebook():
    cells = {"__name__": "__main__"}
    exec(NOTEBOOK, cells)
    return cells


def figure(cells):
    data = cells["inputs"], cells["targets"]
    keys = {"metric": cells["gap"], "grid": "fp32", "progress": False}
    return mpbench.run(models=cells["model"], data=data, **keys).gap[0]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_computed_again(change):
    cells = notebook()
    before = figure(cells)
    exec(change, cells)
    expected = eval("gap(model(inputs), targets).mean().item()", cells)
    assert figure(cells) == pytest.approx(expected, rel=1e-6) != before


def test_running_the_same_cells_again_computes_nothing():
    assert figure(notebook()) == figure(notebook())
    assert record_count() == 1


def test_what_cannot_be_read_is_never_reused():
    cells = notebook()
    exec("lock = threading.Lock()\ndef activation(x):\n with lock: return x.relu()", cells)
    figure(cells)
    figure(cells)
    assert record_count() == 2


def test_another_process_finds_the_same_contents():
    ending = "from mpbench.models.contents import *; print(contents_of([model, gap]).digest)"
    command = [sys.executable, "-c", NOTEBOOK + ending]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cells = notebook()
    assert printed.strip() == contents_of([cells["model"], cells["gap"]]).digest


def test_a_changed_loss_trains_again():
    cells = notebook()
    samples = cells["inputs"], cells["targets"]
    keys = {"models": cells["model"], "data": {"train": samples, "test": samples}, "grid": "fp32"}
    keys |= {"metric": cells["gap"], "mode": "train", "epochs": 2, "progress": False}
    first, second = (
        mpbench.run(loss=torch.nn.HuberLoss(delta=delta), **keys).gap[0] for delta in (1, 5)
    )
    assert first != second
