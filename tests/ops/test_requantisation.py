"""Integer-only layers, against LiteRT's reference kernels and exact integers."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from helpers import Function
from litert import ACTIVATIONS, Graph
from torch import nn

import mpbench
from mpbench.conversion.adjustments import INPUT_GAIN, layers_with
from mpbench.conversion.routing import route_of
from mpbench.errors import InputError
from mpbench.formats import parse_spec
from mpbench.formats.float_format import Requant
from mpbench.ops.requantisation import multiplier_and_shift, rescaled

TWICE, ONCE = "w8a8/int32:requant", "w8a8/int32:requant1"


def calibrated(model, spec, x, method="minmax", layers=None, **settings):
    converted = mpbench.convert(model.eval(), spec, layers=layers)
    return mpbench.calibrate(converted, [x], method, **settings)


def range_of(layer, role):
    kind = "linear" if isinstance(layer, nn.Linear) else "conv"
    return route_of(layer).precisions[kind].format(role).calibrated


def scale_and_zero_point(layer, role):
    """Gives those of LiteRT's int8, which is our uint8 less 128."""
    low, high = range_of(layer, role)
    scale = float(np.float32((high - low) / 255))
    return scale, round(-low / scale) - 128


def codes_of(values, scale, zero_point):
    codes = (values.detach().double() / scale).round() + zero_point
    return codes.clamp(-128, 127).numpy().astype("int8")


def add_layer(graph, layer, activation):
    weight = layer.weight.detach()
    scales = (weight.flatten(1).abs().amax(1).double() / 127).float().double()
    codes = codes_of(weight.movedim(0, -1) / scales, 1, 0)  # with the output channels last
    bias = (layer.bias.detach() / (scales * graph.last.scale)).round().int().numpy()
    fused = {"fusedActivationFunction": ACTIVATIONS[activation]}
    if isinstance(layer, nn.Linear):
        kind, options, codes = "FULLY_CONNECTED", schema.FullyConnectedOptionsT(**fused), codes.T
    else:
        rows, columns = layer.padding
        graph.move("PAD", constant=[[0, 0], [rows, rows], [columns, columns], [0, 0]])
        settings = fused | {"padding": schema.Padding.VALID}
        settings |= dict(zip(("strideH", "strideW"), layer.stride, strict=True))
        settings |= dict(zip(("dilationHFactor", "dilationWFactor"), layer.dilation, strict=True))
        if layer.groups == 1:
            kind, options = "CONV_2D", schema.Conv2DOptionsT(**settings)
            codes = codes.transpose(3, 1, 2, 0)
        else:
            settings["depthMultiplier"] = layer.out_channels // layer.groups
            kind, options = "DEPTHWISE_CONV_2D", schema.DepthwiseConv2DOptionsT(**settings)
    graph.layer(kind, options, codes, scales.numpy(), bias, *scale_and_zero_point(layer, "output"))


def check_against_litert(model, x):
    """LiteRT gets the first layer's input codes, and runs the whole chain in integers."""
    first = scale_and_zero_point(model[0], "input")
    graph = Graph(x.movedim(1, -1).shape, *first)
    for layer, following in zip(model, [*model[1:], None], strict=True):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            is_fused = isinstance(following, nn.ReLU | nn.ReLU6)
            add_layer(graph, layer, type(following).__name__.lower() if is_fused else None)
        elif isinstance(layer, nn.MaxPool2d):
            graph.move("MAX_POOL_2D", schema.Pool2DOptionsT(schema.Padding.VALID, 2, 2, 2, 2))
    expected = graph.run(codes_of(x.movedim(1, -1), *first))
    out = model(x).detach().movedim(1, -1)
    actual = codes_of(out, graph.last.scale, graph.last.zero_point)
    np.testing.assert_array_equal(actual, expected)
    assert len(np.unique(expected)) > 50


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(5, 7, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))],
        lambda: [nn.Conv2d(5, 10, 3, padding=1, groups=5), nn.ReLU()],
        lambda: [
            *(nn.Conv2d(5, 12, 3, padding=1), nn.ReLU6(), nn.MaxPool2d(2)),
            *(nn.Conv2d(12, 12, 3, padding=1, groups=12), nn.ReLU(inplace=True)),
            *(nn.Conv2d(12, 6, 1), nn.Conv2d(6, 9, 3, stride=2, padding=1)),
        ],
    ],
    ids=["convolution", "depthwise", "chain"],
)
def test_convolutions_give_the_bits_of_litert(layers):
    samples = 8 * torch.randn(12, 5, 19, 17) + 2
    model = calibrated(nn.Sequential(*layers()), TWICE, samples[:2], "mse")
    check_against_litert(model, samples)


def test_linear_layers_give_the_bits_of_litert_when_rounded_once():
    x = torch.randn(600, 37) + 0.5
    model = nn.Sequential(nn.Linear(37, 50), nn.ReLU(), nn.Linear(50, 41))
    check_against_litert(calibrated(model, ONCE, x[:50]), x)
    with pytest.raises(AssertionError, match="Mismatched"):
        check_against_litert(calibrated(model, TWICE, x[:50]), x)


def test_sums_past_the_integers_of_float32_keep_their_last_bits():
    layer = nn.Linear(2001, 8)
    x = torch.randint(250, 256, (40, 2001)).float()
    with torch.no_grad():
        layer.weight.copy_(torch.randint(120, 128, (8, 2001)))
        layer.weight[:, 0] = 127
        x[1:, 1:] = x[0, 1:]
        sums = x.double() @ layer.weight.double().T
        layer.bias.copy_(-sums[0])
    rule = f"{ONCE},input=uint8:range0..255,output=int16:range-32767..32767"
    assert not torch.equal(sums.float().double(), sums)
    assert torch.equal(mpbench.convert(layer, rule)(x).double(), sums + layer.bias.double())


@pytest.mark.parametrize("rule", Requant)
def test_rescaling_equals_exact_fractions(rule):
    totals = torch.randint(-(2**31), 2**31, (3000,)) >> torch.randint(32, (3000,))
    ratios = torch.exp2(torch.rand(3000, dtype=torch.float64) * 40 - 36)
    ratios[:1000] = ratios[:1000].log2().round().exp2()  # which give many ties
    ratios[1000] = 1 - 2.0**-40
    multipliers, shifts = multiplier_and_shift(ratios)
    results = rescaled(totals, multipliers, shifts, rule)
    columns = (tensor.tolist() for tensor in (totals, ratios, multipliers, shifts, results))
    half = Fraction(1, 2)
    for total, ratio, multiplier, shift, result in zip(*columns, strict=True):
        if ratio < 2**-32:
            assert result == multiplier == 0
            continue
        assert 2**30 <= multiplier < 2**31
        assert abs(multiplier - Fraction(ratio) * 2 ** (31 - shift)) <= half
        exact = Fraction(total * multiplier, 2 ** (31 - shift))
        expected = math.floor(exact + half)
        if rule is Requant.TWICE and shift < 0:
            first = Fraction(math.floor(exact * 2**-shift + half), 2**-shift)
            expected = int(math.copysign(math.floor(abs(first) + half), first))
        assert result == expected or min(abs(result), abs(expected)) > 2**29


@pytest.mark.parametrize("spec", [TWICE, "uint8/trunc1/int32:requant", "int8/int24:requant1"])
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_outputs_are_within_a_code_of_those_scaled_in_float32(spec, is_calibrated):
    layer = nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2)
    with torch.no_grad():  # as folding and pruning leave them, each beside a bias
        layer.weight[:2, 0] *= 1e-12
        layer.weight[:2, 1] = 0
    x = 20 * torch.randn(3, 4, 5, 5)
    plain = str(parse_spec(spec).without_requant)
    integer, scaled = (
        calibrated(layer, text, x) if is_calibrated else mpbench.convert(layer, text)
        for text in (spec, plain)
    )
    out, expected = integer(x), scaled(x)
    assert (out - expected).abs().max() <= 0.6 * expected.abs().max() / 127
    assert all(len(sample.unique()) <= 256 for sample in out)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer, self.after_sum = (nn.Conv2d(4, 4, 1) for _ in range(4))
        self.head = nn.Linear(36, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.outer(self.inner(x.relu()).relu())
        return self.head(nn.functional.max_pool2d(self.after_sum(x), 2).relu().flatten(1))


@pytest.mark.parametrize("spec", [TWICE, "int8/int32:requant"])
@pytest.mark.parametrize("steps", [None, "ptq"])
def test_codes_pass_on_and_only_a_relu_that_takes_them_all_is_in_the_clamp(spec, steps):
    x = torch.randn(16, 4, 6, 6) * torch.tensor([30, 1, 1, 0.1]).view(4, 1, 1)
    model = calibrated(Branching(), spec, x, "mse", steps=steps)
    for giver, taker in (("stem", "inner"), ("inner", "outer"), ("after_sum", "head")):
        assert range_of(getattr(model, giver), "output") == range_of(getattr(model, taker), "input")
    assert range_of(model.outer, "output") != range_of(model.after_sum, "input")
    assert range_of(model.stem, "output")[0] < 0  # which the residual addition reads too
    assert model.inner(x).min() == model.after_sum(x).min() == 0
    assert not layers_with(model, INPUT_GAIN)


def test_equalisation_is_kept_where_it_folds():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    gains = torch.tensor([64.0, 1, 1, 1, 1, 1, 1, 1])
    with torch.no_grad():
        model[0].weight *= gains[:, None]
        model[2].weight /= gains
    x = torch.randn(64, 8)
    cast, fitted = (calibrated(model, TWICE, x, steps=steps) for steps in (None, ["equalize"]))
    assert not layers_with(fitted, INPUT_GAIN)
    assert (fitted(x) - model(x)).norm() < (cast(x) - model(x)).norm() / 3


def test_exports_pickles_and_states_keep_the_bits(tmp_path):
    x = torch.randn(4, 4, 6, 6)
    original = Branching()
    with torch.no_grad():
        original.inner.weight[0] *= 1e-7
    model = calibrated(original, TWICE, x)
    mpbench.export(model, tmp_path / "model.safetensors", x)
    fresh = mpbench.convert(Branching(), TWICE)
    fresh.load_state_dict(model.state_dict())
    loaded = mpbench.load(tmp_path / "model.safetensors", Branching())
    for other in (fresh, loaded, pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


def test_a_clamped_output_passes_no_gradient():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    rule = "int8/int32:requant,input=int8:range-9..9,output=int8:range0..4,backward=fp32"
    x = torch.tensor([[-2.0], [2.0], [7.0]], requires_grad=True)
    mpbench.convert(layer, rule)(x).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0]


def test_a_nan_stays_and_a_product_of_activations_is_scaled_in_float32():
    x = torch.randn(3, 4)
    x[1, 2] = torch.nan
    assert mpbench.convert(nn.Linear(4, 2), TWICE)(x).isnan().any(1).tolist() == [
        False,
        True,
        False,
    ]
    product, a, b = Function(torch.matmul), torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    expected = mpbench.convert(product, "w8a8/int32")(a, b)
    assert torch.equal(mpbench.convert(product, TWICE)(a, b), expected)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("w8a8:requant", "belongs on an integer sum"),
        ("int8/fp16:requant", "belongs on an integer sum"),
        ("mxint8/int32:requant", "intN or uintN with no blocks"),
        ("int4:block32@uint8/int32:requant", "each weight in intN"),
        ("w8a8:sr/int32:requant", "rounded to nearest"),
        (f"{TWICE},output=e4m3", "each output in intN"),
        (f"{TWICE}:requant1", "keep one"),
    ],
)
def test_what_integers_cannot_do_is_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        mpbench.convert(nn.Linear(2, 2), spec)


def test_a_suite_folds_calibrates_and_explains_it(run, results, study):
    run(f"--grid={TWICE}", "--epochs=1", "--allow-chance", models="helpers:Residual")
    row = results()[1]
    assert (row["sum"], row["fold_bn"], row["backward"]) == (
        "int32:requant",
        "True",
        "int8@uint8/int32",
    )
    assert row["calibration"].startswith("mse")
    assert "outputs" in study("explain", "mlp", "--grid=w8a2/int32:requant", "--epochs=1").out
