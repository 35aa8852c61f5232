"""A record's key changes with all that decides its numbers, and with nothing else."""

from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from rich.console import Console

from mpbench.models.small import mlp
from mpbench.report.progress import ProgressDisplay
from mpbench.suite import identity
from mpbench.suite.entries import entries_of
from mpbench.suite.keys import Config
from mpbench.suite.plan import Run
from mpbench.suite.plugins import import_plugins

SETTINGS = {
    "models": "mlp",
    "grid": "int8",
    "mode": "train",
    "device": "cpu",
    "threads": 1,
    "calibration": "percentile",
}
# For each setting: its new value, and what else both sides need for it to have a meaning.
CHANGES = {
    "grid": ("int4", {}),
    "models": ("lenet5", {}),
    "data": ("fashion-mnist-subset", {}),
    "task": ("brightness", {"plugins": "brightness_task"}),
    "plugins": ("brightness_task", {}),
    "mode": ("eval", {}),
    "limit": (50, {}),
    "batch_size": (32, {}),
    "seed": (1, {}),
    "ops": ("activation", {}),
    "layer": ("fc1=fp32", {}),
    "backward": ("bf16", {}),
    "fold_bn": (True, {"mode": "eval"}),
    "calibration": ("mse", {}),
    "percentile": (99.99999, {"percentile": 100}),
    "opt_spec": ("bf16", {}),
    "eval_spec": ("bf16", {}),
    "loss_scale": (8, {}),
    "checkpoint": ("other.pt", {"checkpoint": "weights.pt"}),
    "use_ema": (True, {"checkpoint": "weights.pt"}),
    "pretrained": (True, {"models": "helpers:Residual"}),
    "class_map": ("reversed.txt", {}),
    "num_classes": (1000, {"mode": "eval"}),
    "in_chans": (3, {}),
    "img_size": (20, {}),
    "input_size": ((1, 20, 24), {}),
    "mean": (0.5, {}),
    "std": (0.5, {}),
    "crop_pct": (0.9, {}),
    "data_dtype": ("uint8", {}),
    "mean_image": (True, {"data_dtype": "int8"}),
    "calibration_data": ("fashion-mnist-subset", {}),
    "calibration_samples": (16, {}),
    "allow_chance": (True, {}),
    "epochs": (2, {}),
    "opt": ("adam", {}),
    "lr": (0.01, {}),
    "wage_lr": (4, {"models": "wage_small", "grid": "wage"}),
    "momentum": (0.5, {}),
    "weight_decay": (0, {}),
    "sched": ("constant", {}),
    "warmup_epochs": (1, {}),
    "decay_milestones": (2, {"sched": "multistep", "decay_milestones": 1}),
    "decay_rate": (0.5, {"sched": "multistep", "decay_milestones": 1}),
    "augment": ("flip", {}),
    "device": ("another", {}),
    "threads": (2, {}),
    "recipes": ({"r": {"spec": "fp16"}}, {"grid": "r", "recipes": {"r": {"spec": "bf16"}}}),
    "overrides": ({"mlp": {"epochs": 2}}, {}),
}
HARMLESS = {
    "out": "elsewhere",
    "tensorboard": True,
    "energy": {"add": {"int32": 1}},
    "jobs": 2,
    "timeout": 5,
    "shard": "1/2",
    "launcher": "slurm",
    "partition": "main",
    "time": 5,
    "gpus": 1,
}


@pytest.fixture
def key(cli, small_data):
    """The key of a suite's last cell, found with no training."""
    threads = torch.get_num_threads()
    first, second, averaged = (mlp((1, 28, 28), 10).state_dict() for _ in range(3))
    torch.save({"state_dict": first, "state_dict_ema": averaged}, "weights.pt")
    torch.save(second, "other.pt")
    Path("reversed.txt").write_text("\n".join("9876543210"))

    def key(**changes):
        settings = SETTINGS | {"data": str(small_data), "out": "out"} | changes
        is_on_another = settings["device"] == "another"
        import_plugins(["brightness_task"])
        run = Run.check(Config(**settings | {"device": "cpu", "launcher": "local"}))
        if is_on_another:
            run.slots[0] = replace(run.slots[0], hardware="another processor")
        group = run.group(0, ProgressDisplay(Console(quiet=True)))
        return identity.identity_of(group, group.plan.entries[-1], group.model.digest).key

    yield key
    torch.set_num_threads(threads)


def test_every_setting_is_tried_here():
    # test_definitions.py tries definitions, whose contents count for the cells that use them.
    # tests/api tries the objects that `given_in_python` lists.
    tried_elsewhere = {"formats", "multipliers", "given_in_python"}
    assert {*CHANGES, *HARMLESS, *tried_elsewhere} == set(Config.model_fields)
    assert set(HARMLESS) == identity.HARMLESS_KEYS


@pytest.mark.parametrize("setting", CHANGES)
def test_each_setting_changes_the_key(setting, key):
    value, others = CHANGES[setting]
    before = key(**others)
    assert key(**others) == before
    assert key(**others | {setting: value}) != before


def test_harmless_settings_leave_the_key_alone(key):
    pytest.importorskip("tensorboard")
    assert key(**HARMLESS) == key()


def test_each_field_of_a_step_is_in_its_key():
    settings = {"models": "mlp", "out": "out", "grid": "int8,wage,native-fp16", "mode": "train"}
    settings |= {"opt_spec": "bf16", "eval_spec": "int4"}
    steps = [step for entry in entries_of(Config(**settings)) for step in entry.steps]
    assert len({type(step) for step in steps}) == 7
    for step in steps:
        for item in fields(step):
            assert replace(step, **{item.name: "another"}).key() != step.key()


def test_another_release_of_a_library_is_another_record(key, monkeypatch):
    before = key()
    monkeypatch.setitem(identity.library_versions(), "PIL", "0")
    assert key() != before


def test_renamed_classes_are_another_record(key):
    for name in ("train/a", "train/b", "val/a", "val/b"):
        Path("images", name).mkdir(parents=True)
        Image.effect_noise((8, 8), 50).save(f"images/{name}/x.png")
    before = key(data="images")
    for split in ("train", "val"):
        Path("images", split, "b").rename(f"images/{split}/bag")
    assert key(data="images") != before
