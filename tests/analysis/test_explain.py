"""`explain` names the faults that are planted in small networks, in every kind of sum."""

import random
import re
import shlex

import planted_faults
import pytest
import torch
from planted_faults import Planted, filled, planted, uneven_convolution
from studies import saved_finding, unwrapped
from torch import nn


@pytest.fixture
def plant(study, monkeypatch):
    """Runs a command on a model that `build` makes, and gives what it printed on one line."""

    def run(build, command, *flags):
        # A factory is passed what its signature takes, so this one takes nothing.
        monkeypatch.setattr(planted_faults, "built", lambda: build(), raising=False)
        return unwrapped(study(command, "built", *flags).out)

    return run


@pytest.mark.parametrize("model", ["Twice", "twice_as_a_function"])
def test_explain_sees_every_use_of_a_layer(model, study):
    printed = study("explain", model, "--grid=fp16", "--layer=body=fp32").out
    assert "in fp16 (rules body=fp32)" in printed
    assert "`suspect` (Linear) does the most harm, and its inputs overflow" in unwrapped(printed)


@pytest.mark.parametrize(
    ("model", "rules", "cause", "share"),
    [
        ("overflowing", ["--layer=fc=fp32"], "its products overflow", "products overflow"),
        ("underflowing", ["--layer=fc=fp32"], "its weights underflow", "weights vanish"),
        ("swamped", [], "its sums are swamped", "terms swallowed"),
    ],
)
def test_explain_names_the_planted_fault_and_a_remedy_that_works(
    model, rules, cause, share, study, results
):
    printed = study("explain", model, "--grid=fp16", *rules).out
    assert f"`suspect` (Linear) does the most harm, and {cause}" in unwrapped(printed)
    finding = saved_finding("explain")
    assert finding.layers[0].shares[share] > 5
    assert finding.first_nonfinite == (
        "the output of 'suspect'" if model == "overflowing" else None
    )
    assert max(map(len, printed.splitlines()[:-1])) <= 80

    study("run", model, *shlex.split(printed.splitlines()[-1]))
    baseline, remedied = (float(row["top1"]) for row in results())
    assert (finding.goal, finding.remedy.score) == (baseline, remedied)
    assert finding.score + 10 < baseline - 5 < remedied


def test_explain_leaves_a_harmless_spec_alone(study):
    assert "needs no remedy" in unwrapped(
        study("explain", "planted", "--grid=e8m15", "--ops=all").out
    )
    layers = {layer.name: layer for layer in saved_finding("explain").layers}
    assert 60 < layers["fc"].snr_so_far < layers["fc"].snr_alone


@pytest.mark.parametrize(("scale", "cause"), [("1e-6", "underflow"), ("1e9", "overflow")])
def test_explain_finds_the_loss_scales_that_fit(scale, cause, study):
    study("explain", "mlp", "--mode=train", "--grid=fp16", f"--loss-scale={scale}")
    finding = saved_finding("explain")
    assert finding.layers[0].cause == cause
    assert finding.layers[0].part.startswith("gradient")
    assert (finding.first_nonfinite is None) == (cause == "underflow")
    offered = float(re.search(r"--loss-scale (\S+)", finding.remedy.flags)[1])
    for layer in finding.layers:
        low, high = layer.loss_scales
        assert 2**low <= offered <= 2**high
    assert finding.score < 10 < 20 < finding.remedy.score


LONG = {"copies": 64}
LARGE = {"copies": 64, "input_gain": 16, "weight_gain": 64}
TINY = {"copies": 4, "input_gain": 2**-14, "weight_gain": 2**-20}
AFTER_A_LARGE_TERM = {"copies": 64, "leading": [(448, 448)]}
BESIDE_OUTLIERS = {"copies": 4, "leading": [(2**14, 0), (0, 2**11)]}
FAULTS = [
    ("fp16", LARGE, "sums", "overflow"),
    ("fp16/fp16", TINY, "sums", "underflow"),
    ("fp16", {"copies": 64, "leading": [(256, 192)]}, "sums", "swamping"),
    ("fixed16.8", LONG, "sums", "saturation"),
    ("fixed16.8/fixed16.8", {"input_gain": 2**-5, "weight_gain": 2**-8}, "sums", "underflow"),
    # Fixed point has one step everywhere, so a large term hides later ones only by saturating.
    ("fixed16.8", {"copies": 2, "leading": [(127, 1)]}, "sums", "saturation"),
    ("e4m3fn:scaled/e5m10:bias11", LONG, "sums", "overflow"),
    ("e4m3fn:scaled/e4m7:bias-5", BESIDE_OUTLIERS, "sums", "underflow"),
    ("e4m3fn:scaled/e6m9", AFTER_A_LARGE_TERM, "sums", "swamping"),
    ("int8/int17", LONG, "sums", "saturation"),
    # An integer sum is exact, so small terms are lost before it, to a scale that a large one sets.
    ("int8/int32", {"leading": [(2**14, 0)]}, "inputs", "underflow"),
    ("int8/int32", {"copies": 64, "leading": [(8, 448)]}, "weights", "underflow"),
    ("mxfp8_e4m3/e5m10:bias11", LONG, "sums", "overflow"),
    ("mxfp8_e4m3:block64/e4m7:bias-5", BESIDE_OUTLIERS, "sums", "underflow"),
    ("mxfp8_e4m3:block1024/e6m9", AFTER_A_LARGE_TERM, "sums", "swamping"),
    ("fp16/a100:out-fp16", LARGE, "sums", "overflow"),
    ("fp16/a100:out-fp16", TINY, "sums", "underflow"),
    ("e4m3fn/h100", AFTER_A_LARGE_TERM, "sums", "swamping"),
    ("mxint8/int17", LONG, "sums", "saturation"),
    ("int8/int17:wrap", LONG, "sums", "wrapping"),
    ("fp16:sat", LARGE, "sums", "saturation"),
    ("fp16:kahan", LARGE, "sums", "overflow"),
    ("fp16:chunk1024", {"copies": 64, "leading": [(256, 192)]}, "sums", "swamping"),
]


@pytest.mark.parametrize(("spec", "fault", "part", "cause"), FAULTS)
def test_a_planted_fault_is_named_in_each_family(spec, fault, part, cause, plant, no_remedies):
    printed = plant(lambda: Planted(**fault), "explain", f"--grid={spec}", "--layer=match=fp32")
    worst, *others = saved_finding("explain").layers
    assert (worst.name, worst.part, worst.cause) == ("suspect", part, cause)
    assert f"`suspect` (Linear) does the most harm, and its {part} " in printed
    if part == "sums":
        share = "terms swallowed" if cause in ("underflow", "swamping") else "sums overflow"
        assert worst.shares[share] > 5
        assert [layer.shares[share] for layer in others] == [0, 0]


class WithDropout(nn.Module):
    """Drops values after a layer and inside attention, and draws from Python's generator too."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(28, 2, 16, dropout=0.5, batch_first=True)
        self.head = nn.Linear(784, 10)

    def forward(self, images):
        return self.head(self.encoder(images[:, 0]).flatten(1)) * random.uniform(0.5, 1)


def test_stochastic_rounding_leaves_the_dropout_masks_alone(plant, no_remedies):
    flags = "--mode=train", "--grid=e8m22:sr/fp32", "--batch-size=8", "--allow-chance"
    plant(WithDropout, "explain", *flags)
    assert max(layer.harm for layer in saved_finding("explain").layers) < 1e-9


def test_a_rounded_output_is_told_apart_from_the_inputs(plant, no_remedies):
    printed = plant(Planted, "explain", "--grid=fp16/fp32", "--layer=suspect=output=fixed4.2")
    assert "`suspect` (Linear) does the most harm, and its outputs saturate" in printed


class RootOfDifference(nn.Module):
    """The difference is negative once the weight has been rounded to 1.5."""

    def __init__(self):
        super().__init__()
        self.body = planted()
        self.suspect = filled(nn.Linear(1, 1, bias=False), 1.4)

    def forward(self, images):
        return self.body(images) + (1.45 - self.suspect(torch.ones(1, 1))).sqrt()


def test_a_nan_that_no_trace_accounts_for_gets_no_cause(plant, no_remedies):
    printed = plant(RootOfDifference, "explain", "--grid=e5m1/fp32", "--layer=body=fp32")
    assert "for a reason that was not measured" in printed


def test_blocks_run_along_a_convolutions_input_channels(plant, no_remedies):
    printed = plant(
        uneven_convolution, "explain", "--grid=mxfp4", "--layer=1=fp32", "--allow-chance"
    )
    assert saved_finding("explain").layers[0].shares["weights vanish"] == 75
    assert "not traced: PyTorch's float32 sums" in printed


@pytest.mark.parametrize("command", ["explain", "search"])
def test_the_preprocessing_is_printed_once_as_a_run_prints_it(command, study):
    flags = ["--grid=fp16/fp32,bf16/fp32", "--mean=0.3", "--std=0.4"]
    caption = "planted_faults:planted: 1x28x28 images, mean 0.3, std 0.4."
    assert unwrapped(study(command, "planted", *flags).out).count(caption) == 1
    assert caption in unwrapped(study("run", "planted", *flags).out)


@pytest.mark.parametrize("command", ["explain", "search"])
def test_a_model_that_only_guesses_is_not_studied(command, study):
    assert "no better than chance" in study(command, "guessing", "--grid=fp16", status=2).err
    study(command, "guessing", "--grid=fp16/fp32", "--allow-chance")
