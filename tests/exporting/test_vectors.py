"""Test vectors, read back by exact fractions, by Icarus Verilog and by C."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SHARED_IMAGES
from helpers import Function
from torch import nn
from vector_reader import read_layers

import mpbench
from mpbench.errors import InputError

CHIP = Path(__file__).parents[2] / "examples" / "chip"
REQUANT = "w8a8/int32:requant"


def small_model():
    return nn.Sequential(
        nn.Conv2d(6, 4, (2, 3), stride=(2, 1), padding=1, groups=2),
        nn.ReLU6(),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4, bias=False),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


def calibrated(model, spec, x):
    return mpbench.calibrate(mpbench.convert(model, spec), [x])


@pytest.mark.parametrize(
    "spec",
    [
        "e4m3",
        "e5m10:kahan",
        "e4m3fn/fp16:chunk4",
        "e4m3fn/fp16:tree4",
        "e4m3fn/exact",
        "e5m10:rz",
        "fixed8.4/fixed16.8",
        "posit8",
        "e4m3fn:scaled/e6m9",
        "mxfp4:block2/fp16",
        "nvfp4/fp16",
        "mxint8:block2/int24",
        "uint4:block2@uint8/int32",
        "int4@e5m10/fp16",
        "uint8/int14:wrap",
        "int8:sr/int32",
        "uint8/mitchell/int32",
        "uint8/int32:requant1",
    ],
)
def test_a_reader_with_only_the_manifest_finds_the_same_bits(spec, tmp_path):
    x = 3 * torch.randn(2, 6, 3, 5)
    model = small_model()
    model.insert(3, nn.ConvTranspose2d(4, 4, (1, 2), stride=(1, 2), padding=(0, 3), groups=2))
    model = calibrated(model, spec, x) if "requant" in spec else mpbench.convert(model, spec)
    written = mpbench.write_vectors(model, tmp_path, x, running_sums=3)
    layers = read_layers(tmp_path)
    assert [layer.check() for layer in layers] == [np.prod(each.output_shape) for each in written]
    last = layers[-1].tensors
    if "requant" in spec:
        last["output"] = (last["output"] - last["output_zero_point"]) * last["output_scale"]
    if ":sr" not in spec:
        assert np.array_equal(last["output"].astype("float32"), model(x).detach())


def test_a_product_of_two_activations_has_vectors_too(tmp_path):
    a, b = torch.randn(2, 3, 5), torch.randn(2, 5, 4)
    mpbench.write_vectors(mpbench.convert(Function(torch.matmul), "int8/int32"), tmp_path, a, b)
    assert [layer.check() for layer in read_layers(tmp_path)] == [24]


@pytest.mark.parametrize("spec", ["e4m3fn/e6m5:sr", "fp16/a100", "mxfp4/b200"])
def test_the_last_running_sum_is_the_output(spec, tmp_path):
    model = mpbench.convert(nn.Conv2d(5, 7, 3, padding=1, bias=False), spec)
    mpbench.write_vectors(model, tmp_path, torch.randn(2, 5, 4, 4), running_sums=9)
    (layer,) = read_layers(tmp_path)
    outputs = [layer.tensors["output"][tuple(index)] for index in layer.entry["followed_outputs"]]
    assert layer.tensors["running_sums"][:, -1].tolist() == outputs
    assert len(set(outputs)) > 5


def run_c(folder):
    program = folder / "program"
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["cc", *flags, "-I", folder, "-o", program, CHIP / "layer.c"], check=True)
    return subprocess.run([program], capture_output=True, text=True)


def run_verilog(folder):
    if not shutil.which("iverilog"):
        pytest.skip("needs Icarus Verilog")
    sources = [CHIP / "testbench.v", CHIP / "mac.v"]
    subprocess.run(["iverilog", "-I", folder, "-o", folder / "bench", *sources], check=True)
    command = ["vvp", folder / "bench", f"+vectors={folder}"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("check", [run_c, run_verilog])
@pytest.mark.parametrize("spec", [REQUANT, "int8/int15:requant1", "uint8/int14:wrap:requant"])
def test_the_example_hardware_matches_every_output(check, spec, tmp_path):
    x = 5 * torch.randn(3, 6, 3, 5)
    for layer in mpbench.write_vectors(calibrated(small_model(), spec, x[:1]), tmp_path, x):
        result = check(layer.folder)
        assert result.stdout == f"All {np.prod(layer.output_shape)} outputs match.\n"

    (layer.folder / "bias.memh").write_text("0000ffff\n" * 3)
    header = layer.folder / "layer.h"
    header.write_text(header.read_text().replace("_bias[3] = {", "_bias[4] = {65535,"))
    result = check(layer.folder)
    assert result.returncode == 1
    assert "outputs differ" in result.stdout


def test_the_example_hardware_says_which_layers_it_takes(tmp_path, capfd):
    model = mpbench.convert(nn.Linear(2, 2), "int8/int32")
    (layer,) = mpbench.write_vectors(model, tmp_path, torch.ones(1, 2))
    with pytest.raises(subprocess.CalledProcessError):
        run_c(layer.folder)
    assert "with :requant" in capfd.readouterr().err
    assert "under :requant" in run_verilog(layer.folder).stdout


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_IMAGES.exists(), reason="needs ImageNet's samples")
def test_the_example_hardware_matches_layers_of_mobilenet(cli, tmp_path):
    flags = ["--models=timm:mobilenetv2_100.ra_in1k", "--data", SHARED_IMAGES, f"--grid={REQUANT}"]
    cli("vectors", *flags, "--calibration-samples=16", "--only=blocks.5.0.conv_dw,last")
    for folder, count in (("blocks.5.0.conv_dw", 28224), ("classifier", 1000)):
        for check in (run_c, run_verilog):
            assert check(tmp_path / "vectors" / folder).stdout == f"All {count} outputs match.\n"


def test_one_layers_output_is_the_next_ones_input(tmp_path):
    x = 5 * torch.randn(2, 6, 3, 5)
    mpbench.write_vectors(calibrated(small_model(), "int8/int32:requant", x), tmp_path, x)
    first, second, third = (layer.tensors for layer in read_layers(tmp_path))
    assert np.array_equal(first["output"], second["input"])
    pooled = nn.functional.max_pool2d(torch.from_numpy(second["output"].astype(float)), 2)
    assert np.array_equal(pooled.flatten(1), third["input"].astype(float))


def test_any_names_and_repeated_calls_get_folders_of_their_own(tmp_path):
    shared = nn.Linear(2, 2)
    model = nn.Sequential()
    for name in ("a/*", "A__", "again"):
        model.add_module(name, nn.Linear(2, 2) if name == "a/*" else shared)
    written = mpbench.write_vectors(
        mpbench.convert(model, "int8/int32"), tmp_path, torch.ones(1, 2)
    )
    assert [layer.folder.name for layer in written] == ["a__", "A__.2", "A__.3"]
    assert [layer.entry["name"] for layer in read_layers(tmp_path)] == ["a/*", "A__", "A__"]


def test_new_vectors_replace_only_the_earlier_ones(tmp_path):
    model, x = mpbench.convert(small_model(), "e4m3"), torch.randn(1, 6, 3, 5)
    mpbench.write_vectors(model, tmp_path, x)
    (tmp_path / "0" / "mine.v").write_text("kept")
    with pytest.raises(InputError, match="matches no layer"):
        mpbench.write_vectors(model, tmp_path, x, only="missing")
    assert len(read_layers(tmp_path)) == 3
    mpbench.write_vectors(model, tmp_path, x, only="last")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "5", "manifest.json"]
    assert [path.name for path in (tmp_path / "0").iterdir()] == ["mine.v"]
    with pytest.raises(InputError, match="holds other files"):
        mpbench.write_vectors(model, tmp_path / "0", x)


def test_the_command_writes_the_chosen_layers(study, tmp_path):
    flags = [f"--grid={REQUANT}+bias", "--epochs=1", "--samples=3", "--running-sums=2"]
    printed = study("vectors", "mlp", *flags, "--only=last")
    manifest = json.loads((tmp_path / "vectors" / "manifest.json").read_text())
    (layer,) = manifest["layers"]
    assert layer["tensors"]["output"] == {"shape": [3, 10], "encoding": "uint8"}
    assert "3x10" in printed.out
    assert run_c(tmp_path / "vectors" / layer["folder"]).stdout == "All 30 outputs match.\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--grid=w8a8"], "give it a spec with a sum"),
        (["--grid=e4m3,e5m2"], "one model in one spec"),
        (["--grid=e4m3", "--only=nothing"], "matches no layer"),
        (["--grid=e4m3", "--only=last", "--layer=last=fp32"], "with a sum of its own"),
        (["--grid=int8/int32", "--data-dtype=uint8"], "leave --data-dtype out"),
        (["--grid=e4m3", "--samples=101"], "has 100"),
        ([f"--grid={REQUANT}", "--calibration=dynamic"], "no fixed multipliers"),
    ],
)
def test_the_command_refuses_before_any_work(study, flags, cause, tmp_path):
    assert cause in study("vectors", "mlp", *flags, status=2).err
    assert not list(tmp_path.rglob("*.safetensors"))
    assert not (tmp_path / "vectors").exists()
