"""The "Methods" paragraph, which users paste into papers."""

import re
from pathlib import Path

import torch
from conftest import RELEASED_RUN
from PIL import Image
from safetensors.torch import save_file

import mpbench
from mpbench.data.sources import load_data
from mpbench.models.small import mlp


def methods_in(markdown):
    return re.search(r"### Methods\n\n(.*)", Path(markdown).read_text())[1]


def test_it_states_what_was_run(run, results):
    flags = ("--epochs=2", "--lr=0.02", "--calibration=minmax", "--calibration-samples=16")
    run("--grid=e4m3fn/fp16,int8", *flags)
    methods = methods_in("mpbench-runs/default/results.md")
    row = results()[0]
    for statement in [
        "In e4m3fn/fp16, the operands were e4m3fn, the products exact and the sums e5m10.",
        "multiplied and added by PyTorch in float32",
        "rounded as they were (a direct cast)",
        "Training: 2 epochs in float32, optimizer sgd, peak learning rate 0.02,",
        f"evaluated on {row['samples']} samples of {row['dataset']}, with seed 0.",
        f"Preprocessing: {row['input_size']} images",
        "Calibration: for int8, minmax on 16 training samples.",
        "Intervals are 95% Wilson intervals.",
        "an exact McNemar test",
        f"mpbench {mpbench.__version__}, PyTorch {torch.__version__},",
    ]:
        assert statement in methods


def test_it_names_only_the_versions_that_the_records_hold(cli):
    cli("report", RELEASED_RUN, "--out=shown", "--write=md")
    assert "The software was PyTorch 2.14.1+cu130, on AMD EPYC." in methods_in("shown/report.md")


def test_a_splits_folder_is_named_with_its_data_set(cli, small_data, results):
    split = load_data(str(small_data)).test
    for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        folder = Path("clothes", "val", str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(folder / f"{number}.png")
    save_file(mlp((1, 28, 28), 10).state_dict(), "mlp.safetensors")
    model = ("--models=mlp", "--checkpoint=mlp.safetensors", "--input-size", "1", "28", "28")
    cli("run", *model, "--data=clothes/val", "--grid=fp16", "--allow-chance", "--device=cpu")
    cli("report", "mpbench-runs/default", "--out=paper", "--write=tex")
    assert results()[0]["dataset"] == "clothes/val"
    assert "samples of clothes/val" in Path("paper/tables/clothes-val-methods.tex").read_text()
