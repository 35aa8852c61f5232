"""Layers in scaled formats, 8-bit data and native half precision."""

import cases
import numpy as np
import oracle
import pytest
import torch
from cases import assert_all_same
from emulation import EmulatedBackend, EmulatedCard
from helpers import Residual, outputs_and_gradients
from oracle import assert_same_bits
from torch import nn

import mpbench
from mpbench import quantize
from mpbench.data.batches import Coding
from mpbench.data.inputs import Preprocessing
from mpbench.formats import parse_spec
from mpbench.kernels.launch import using_backend
from mpbench.transforms.native import to_native

PHOTOS = Preprocessing((3, 9, 9))


def by_first_axis(x, spec):
    """Rounds with a scale for each index of the first axis."""
    return torch.stack([quantize(part, spec) for part in x])


def by_channel(x, spec, groups=1):
    """Rounds in blocks that run along the channels of each group."""
    blocks = x.unflatten(1, (groups, -1)).movedim(2, -1)
    return quantize(blocks, spec).movedim(-1, 2).flatten(1, 2)


def in_int8(x):
    """Returns the elements and the scale of a whole tensor."""
    scale = (x.abs().max().double() / 127).float()
    return (x.double() / scale).round().long(), scale


def rows_with_own_scales(x):
    return [in_int8(row) for row in x]


def rows_with_one_scale(x):
    elements, scale = in_int8(x)
    return [(row, scale) for row in elements]


def scaled_products(a_rows, b_rows, spec):
    """Sums the elements' products for each pair of rows, and then applies their scales."""
    out = torch.empty(len(a_rows), len(b_rows))
    for i, (a, a_scale) in enumerate(a_rows):
        for j, (b, b_scale) in enumerate(b_rows):
            terms = zip(a.tolist(), b.tolist(), strict=True)
            out[i, j] = np.float32(oracle.accumulate(terms, spec)) * (a_scale * b_scale)
    return out


@pytest.mark.parametrize("spec", ["int4", "uint4", "fp8-hybrid", "mxfp4", "bfp4:block2"])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 8, 1), (6, 6, 6), (80, 4, 2)])
def test_with_fp32_sums_the_operands_are_rounded_and_the_bias_is_not(spec, inputs, outputs, groups):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)
    x = torch.randn(2, inputs, 4, 4)
    gradient = torch.randn(2, outputs, 4, 4)
    results = outputs_and_gradients(mpbench.convert(layer, spec), [x], gradient)
    with torch.no_grad():
        if parse_spec(spec).operands.block:
            layer.weight.copy_(by_channel(layer.weight, spec))
            x = by_channel(x, spec, groups)
            gradient = by_channel(gradient, spec, groups)
        else:
            layer.weight.copy_(by_first_axis(layer.weight, spec))
            scaled_apart = x.flatten(0, 1) if groups == inputs else x
            x = by_first_axis(scaled_apart, spec).view_as(x)
            gradient = quantize(gradient, "e5m2:scaled" if spec == "fp8-hybrid" else spec)
    torch.testing.assert_close(results, outputs_and_gradients(layer, [x], gradient))


@pytest.mark.parametrize("total", ["int32", "int16", "int16:wrap", "int12:wrap:chunk7", "e5m4"])
def test_sums_run_over_the_elements_and_the_scales_follow(total, device):
    spec = parse_spec(f"int8/{total}")
    layer = nn.Linear(50, 3)
    x = torch.rand(4, 50)
    nn.init.uniform_(layer.weight, -0.2, 1)
    gradient = torch.randn(4, 3)
    weight = layer.weight.detach()

    model = mpbench.convert(layer, str(spec)).to(device)
    results = outputs_and_gradients(model, [x.to(device)], gradient.to(device))
    expected = [
        scaled_products(rows_with_own_scales(x), rows_with_own_scales(weight), spec) + layer.bias,
        scaled_products(rows_with_one_scale(gradient), rows_with_own_scales(weight.T), spec),
        scaled_products(rows_with_one_scale(gradient.T), rows_with_one_scale(x.T), spec),
    ]
    assert_all_same(results[:3], expected)
    torch.testing.assert_close(results[3].cpu(), gradient.sum(0))


def block_in_bfp4(block):
    """Returns the elements of one block, and their scale."""
    scale = 2.0 ** block.abs().max().log2().floor().item()
    return (quantize(block, "bfp4:block4").double() / scale).tolist(), scale


def test_each_blocks_sum_is_scaled_and_added_tap_by_tap(device):
    layer = nn.Conv1d(6, 1, 2, bias=False)
    x = torch.randn(1, 6, 2)
    total = np.float32(0)
    for channels in (slice(0, 4), slice(4, 6)):
        for tap in range(2):
            a, a_scale = block_in_bfp4(x[0, channels, tap])
            b, b_scale = block_in_bfp4(layer.weight.detach()[0, channels, tap])
            block_sum = oracle.accumulate(zip(a, b, strict=True), parse_spec("fp16/e5m2"))
            total += np.float32(block_sum * a_scale * b_scale)
    assert mpbench.convert(layer, "bfp4:block4/e5m2").to(device)(x.to(device)).item() == total


@pytest.mark.parametrize("shape", [*cases.AWKWARD, cases.Product((5, 16), (10, 16))], ids=repr)
def test_wide_scaled_formats_give_float32s_results_in_every_geometry(shape, device):
    _, expected = cases.compute(shape, "e8m23/fp32")
    for spec in ("int16", "bfp16:block2", "uint16/e8m23", "bfp16:block2/e8m23"):
        _, results = cases.compute(shape, spec, device=device, like="fp32")
        torch.testing.assert_close(results, expected, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("spec", ["uint8/int32", "nvfp4/fp16", "e4m3fn:scaled/h100", "mxfp4:sr"])
def test_the_cuda_kernels_give_the_same_bits(spec, device):
    _, expected = cases.compute(cases.SMALL_CONV, spec, like="fp32")
    with using_backend("cpu", EmulatedBackend(EmulatedCard())):
        _, results = cases.compute(cases.SMALL_CONV, spec, device=device, like="fp32")
    if "/" in spec:
        torch.testing.assert_close(results[:3], expected[:3], atol=0, rtol=0)
    else:  # PyTorch's own sums have no fixed order
        torch.testing.assert_close(results[:3], expected[:3])


@pytest.mark.parametrize("spec", ["int8/int32", "uint4/fp16", "nvfp4/fp16", "mxfp4/fp16"])
def test_no_scale_comes_from_the_batch(spec):
    model = mpbench.convert(Residual().eval(), spec, ops="all")
    x = torch.randn(3, 3, 9, 9)
    x[0] *= 77
    assert_same_bits(model(x), torch.cat([model(sample[None]) for sample in x]))


def test_attention_takes_no_scale_from_the_batch():
    attention = mpbench.convert(nn.MultiheadAttention(8, 2, batch_first=True), "int8/int32")
    x = torch.randn(3, 4, 8) * torch.tensor([1, 50, 50]).view(3, 1, 1)
    in_batch, _ = attention(x, x, x)
    first = x[:1]
    alone, _ = attention(first, first, first)
    assert_same_bits(in_batch[0], alone[0])


@pytest.mark.parametrize(
    ("dtype", "centre"),
    [("uint8", None), ("int8", None), ("int8", torch.randint(110, 140, (3, 9, 9)))],
)
@pytest.mark.parametrize(
    "make", [lambda: nn.Conv2d(3, 6, 3, 2, 1, groups=3), lambda: nn.Linear(243, 4)]
)
def test_an_8_bit_first_layer_takes_the_codes_as_they_are(make, dtype, centre, device):
    pixels = torch.randint(20, 220, (2, 3, 9, 9), dtype=torch.uint8)
    layer = make()
    codes = Coding(PHOTOS, dtype, None if centre is None else centre.float()).encode(pixels)
    assert codes.codes.dtype is getattr(torch, dtype)
    plain = Coding(PHOTOS).encode(pixels).to(device)
    assert torch.equal(codes.to(device), plain)
    model = nn.Sequential(nn.Flatten(), layer) if isinstance(layer, nn.Linear) else layer
    # With wide weights, all the error that is left would be the input's.
    converted = mpbench.convert(model, "int8/e8m23,weight=e8m23").to(device)
    expected = model.to(device)(plain)
    assert (converted(codes.to(device)) - expected).abs().max() < 1e-5
    assert (converted(plain) - expected).abs().max() > 1e-3
    narrow = mpbench.convert(model, "int8/int32")(codes.to(device))
    assert 1e-5 < (narrow - expected).abs().max() < 0.03


def test_int8_codes_saturate():
    codes = Coding(PHOTOS, "int8").encode(torch.full((1, 3, 1, 1), 255, dtype=torch.uint8))
    assert codes.codes.flatten().tolist() == [127] * 3


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_native_half_precision(name, dtype, device):
    model = Residual().to(device).eval()
    x = torch.randn(2, 3, 9, 9, device=device)
    native = to_native(model, f"native-{name}")
    assert (native.stem.weight.dtype, native.block[1].weight.dtype) == (dtype, torch.float32)
    out = native(x)
    assert_same_bits(out, quantize(out, name))
    torch.testing.assert_close(out, model(x), atol=0.02, rtol=0)


def test_a_native_model_casts_its_keyword_inputs():
    native = to_native(Residual().eval(), "native-bf16")
    x = torch.randn(2, 3, 9, 9)
    assert_same_bits(native(x=x), native(x))


def test_suites_say_how_they_calibrated(cli, results, small_data):
    flags = ["--models=lenet5", "--data", small_data, "--epochs=4", "--batch-size=16", "--lr=0.02"]
    cli(
        "run",
        *flags,
        "--grid=int8,mxfp4,native-bf16",
        "--data-dtype=int8",
        "--mean-image",
        "--calibration=mse",
    )
    rows = results()
    methods = [row["calibration"].removesuffix(" on 128 training samples") for row in rows]
    assert methods == ["mean image", "mse", "mean image", "mean image"]
    assert all(float(row["top1"]) > 35 and float(row["agreement"]) > 70 for row in rows)
    sizes = [int(row["weight_bytes"]) / int(rows[0]["weight_bytes"]) for row in rows]
    assert sizes == pytest.approx([1, 0.257, 0.138, 0.5], abs=0.005)
    cli("run", *flags, "--mode=train", "--grid=fp8-hybrid,native-bf16", "--calibration=dynamic")
    assert [(row["calibration"], float(row["top1"]) > 35) for row in results()[1:]] == [
        ("dynamic", True),
        ("", True),
    ]


def test_synthetic_data_measures_throughput_alone(cli, results):
    assert "training" not in cli("run", "--models=lenet5", "--data=synthetic", "--grid=int8").err
    for row in results():
        assert row["top1"] == row["top5"] == row["top1_diff"] == row["agreement"] == ""
        assert float(row["samples_per_sec"]) > 0


@pytest.mark.parametrize("spec", ["nvfp4", "nvfp4/e8m23"])
def test_a_product_of_two_batches_gives_each_sample_what_it_gets_alone(spec):
    a, b = torch.randn(3, 2, 4, 20), torch.randn(3, 2, 20, 5)
    alone = torch.cat([mpbench.matmul(a[i : i + 1], b[i : i + 1], spec) for i in range(3)])
    torch.testing.assert_close(mpbench.matmul(a, b, spec), alone)


@pytest.mark.parametrize("spec", ["int8", "mxfp4/fp16", "e4m3fn/fp32"])
def test_an_empty_batch_may_be_changed_in_place(spec):
    model = mpbench.convert(nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True)), spec)
    assert model(torch.randn(0, 3, 5, 5)).shape == (0, 6, 3, 3)
