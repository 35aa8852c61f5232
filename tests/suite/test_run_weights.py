"""Where the weights of a run's models come from: checkpoints, factories and downloads."""

import argparse
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import SHARED_IMAGES
from helpers import Residual
from PIL import Image

from mpbench.models.timm_models import TimmModel


def test_checkpoints_as_people_save_them(run, results):
    state = Residual().state_dict()
    safetensors.torch.save_file(state, "a.safetensors")
    torch.save({f"module._orig_mod.{name}": t for name, t in state.items()}, "b.pth")
    other = {"state_dict": Residual().state_dict(), "args": argparse.Namespace(lr=1), "epoch": 3}
    torch.save(other | {"state_dict_ema": state}, "c.pth.tar")

    def messages(*checkpoint):
        flags = ["--grid=e4m2", "--allow-chance", "--checkpoint", *checkpoint]
        return run(*flags, models="helpers:Residual").err

    assert "2 cells computed" in messages("a.safetensors")
    assert "0 cells computed" in messages("b.pth")
    assert "0 cells computed" in messages("c.pth.tar", "--use-ema")
    assert "2 cells computed" in messages("c.pth.tar")
    assert "lacks 'fc1.weight'" in run("--checkpoint=b.pth", status=2).err
    torch.save(Residual(), "whole.pt")
    assert "could run code" in run("--checkpoint=whole.pt", status=2).err


def test_a_checkpoints_class_order_is_never_guessed(run):
    for name in ("2", "10"):
        Path("data", name).mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(f"data/{name}/x.png")
    torch.save(Residual(2).state_dict(), "two.pt")
    settings = {"models": "helpers:Residual", "data": "data"}
    flags = ["--checkpoint=two.pt"]
    assert "give --class-map" in run(*flags, status=2, **settings).err
    Path("map.txt").write_text("2\n10\n")
    run(*flags, "--class-map=map.txt", "--fold-bn", "--ops=all", "--grid=fp16", **settings)
    Path("data/2/bad.jpg").write_text("not a picture")
    assert "data/2/bad.jpg" in run(*flags, "--class-map=map.txt", status=2, **settings).err


def test_a_factory_in_the_working_folder_with_weights_of_its_own(run, results, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("my_models.py").write_text(
        "from torch import nn\n"
        "def flat():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 10))\n"
    )
    assert "cannot take 3x28x28 images" in run(models="my_models:flat", status=2).err
    flags = ["--in-chans=1", "--img-size=14", "--pretrained", "--grid=fp16", "--allow-chance"]
    assert "training" not in run(*flags, models="my_models:flat").err
    refused = run(*flags, "--num-classes=12", models="my_models:flat", status=2)
    assert "where 12 classes" in refused.err
    assert "did you mean 'flat'" in run(models="my_models:flot", status=2).err


def test_a_change_anywhere_in_a_users_model_is_noticed(run, monkeypatch):
    flags = ["--grid=fp16", "--epochs=1", "--allow-chance"]
    run(*flags, models="helpers:Residual")
    monkeypatch.setattr(Residual, "forward_features", lambda self, x: self.block(self.stem(x)))
    assert "2 cells computed" in run(*flags, models="helpers:Residual").err
    assert "no float32 baseline" in run(models="mpbench.quant:Quantizer", status=2).err


def test_a_failed_download_is_never_random_weights(run, results, monkeypatch):
    def unreachable(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(TimmModel, "_download", unreachable)
    Path("data/n01443537").mkdir(parents=True)
    Image.new("RGB", (9, 9)).save("data/n01443537/x.png")
    run(models="resnet18", data="data", status=1)
    assert {row["top1"] for row in results()} == {""}
    assert all("cannot fetch the weights" in row["error"] for row in results())


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_IMAGES.is_dir(), reason="needs the 250 ImageNet images")
def test_pretrained_models_score_as_the_prototype_did(run, results):
    models = "timm:resnet18.a1_in1k,timm:mobilenetv3_small_100.lamb_in1k"
    run("--grid=e5m10,e8m7,e4m2/fp32,e4m2", models=models, data=SHARED_IMAGES)
    correct = [round(2.5 * float(row["top1"])) for row in results()]
    assert correct == pytest.approx([207, 207, 209, 187, 1, 203, 202, 199, 9, 0], abs=3)
    assert correct[::5] == [207, 203]


def test_flags_of_training_are_pointed_out_where_nothing_is_trained(run):
    assert "no effect" not in run("--grid=fp16", "--epochs=1").err
    (weights,) = Path("mpbench-runs/default/weights").iterdir()
    printed = run("--grid=fp16", "--checkpoint", weights, "--lr=0.1", "--epochs=1", "--dry-run")
    assert "no effect: --epochs, --lr. Add --mode train" in " ".join(printed.err.split())
