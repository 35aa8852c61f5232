"""The "Methods" paragraph, which users paste into papers."""

import re
from pathlib import Path

import pytest
import torch
import yaml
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
        "In int8, the operands were rounded, and PyTorch multiplied and added them in float32.",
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


def test_it_gives_the_specs_that_rules_and_named_entries_hide(run):
    recipes = {"mine": {"spec": "e4m3"}, "mixed": {"spec": "w4a8/int32", "layer": {"fc1": "int8"}}}
    Path("named.yaml").write_text(yaml.safe_dump({"grid": list(recipes), "recipes": recipes}))
    run("named.yaml", "--epochs=1", "--calibration=minmax", "--out=named")
    methods = methods_in("named/results.md")
    assert (
        "In mine, the operands, every product and every partial sum were rounded to e4m3."
        in methods
    )
    assert (
        "In mixed, these layers had their own specs: fc1=int8. In any other layer, the weights "
        "were int4 and the inputs uint8, the products exact and the sums int32."
    ) in methods


@pytest.mark.parametrize(
    ("flags", "statements"),
    [
        (
            ["--grid=fp8-hybrid,fp16", "--calibration=minmax"],
            [
                "fp8-hybrid has scaled e4m3fn operands.",
                "for fp8-hybrid, simulated like the forward pass, but with scaled e5m2 gradients;",
                "for fp16, simulated like the forward pass.",
                "The optimizer's weights and moments: in float32.",
                "Loss scale: for fp8-hybrid, none; for fp16, dynamic.",
                "Weights: trained in the format from random ones.",
                "It came after the training",
            ],
        ),
        (
            ["--grid=fp16", "--backward=fp32", "--loss-scale=256"],
            ["Backward pass: in float32.", "Loss scale: 256.", "No format was calibrated."],
        ),
    ],
)
def test_it_says_how_the_backward_pass_ran(run, flags, statements):
    run("--mode=train", "--epochs=1", *flags)
    methods = methods_in("mpbench-runs/default/results.md")
    for statement in statements:
        assert statement in methods


def test_it_claims_no_gradients_that_were_not_used(run):
    flags = ("--backward=fp32", "--opt-spec=bf16", "--ops=activation", "--calibration=dynamic")
    run("--mode=train", "--epochs=1", "--grid=fp8-hybrid", *flags)
    methods = methods_in("mpbench-runs/default/results.md")
    assert "e5m2" not in methods
    assert "weights and moments: rounded as momentum=bf16,acc=bf16." in methods
    assert "Further settings: activation operators were simulated too." in methods


@pytest.mark.parametrize(
    ("grid", "said", "unsaid"),
    [
        ("native-bf16", ["no simulation"], ["ties to even"]),
        ("e4m3fn/fp16", ["ties to even"], ["Under :", "intN", "scaled formats"]),
        ("e5m2:sr:tree16", ["is stochastic", "added pairwise"], ["Under :chunkN"]),
        ("int4:block32,uint8row", ["ties to even"], ["scaled formats", "intN"]),
        ("int8:range-3..3", ["ties to even"], ["Under :ra", "scaled formats"]),
        ("int8:pertensor", ["input has one scale."], ["depthwise"]),
        ("int8,int8:pertensor", ["depthwise and not :pertensor"], ["intN"]),
        (
            "int8/mitchell/int18",
            ["approximate multiplier mitchell", "intN saturates", "if the layer is depthwise"],
            ["Under :"],
        ),
    ],
)
def test_it_defines_the_terms_that_it_uses_and_no_others(run, grid, said, unsaid):
    run(f"--grid={grid}", "--epochs=1")
    methods = methods_in("mpbench-runs/default/results.md")
    assert [text for text in said if text not in methods] == []
    assert [text for text in unsaid if text in methods] == []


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
    rows = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in folder.glob("../*/*")]
    Path("clothes/val/labels.csv").write_text("\n".join(rows))
    assert load_data("clothes/val/labels.csv").name == "clothes/val"
