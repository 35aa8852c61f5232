"""The tracer measures the rounding errors of one layer, on the tensors that its kernels get."""

import pytest
import torch
from planted_faults import filled, uneven_convolution
from torch import nn

import mpbench
from mpbench.analysis.tracing import Tracer
from mpbench.ops import contractions
from mpbench.training.tensorboard import Board


def traced(layer, x, spec, backward=False, **settings):
    model = mpbench.convert(layer, spec, **settings)
    with Tracer({}) as tracer:
        output = model(x)
        if backward:
            output.backward(torch.ones_like(output))
    return tracer.errors


def test_one_overflow_in_many_sums_is_counted_even_if_the_sum_comes_back():
    x = torch.ones(20_000, 4)
    x[777] = torch.tensor([100, 100, -100, -100])
    errors = traced(filled(nn.Linear(4, 1, bias=False), 1), x, "fixed16.8")
    assert errors.shares["sums overflow"] == 100 / 20_000
    assert errors.worst() == ("sums", "saturation")


@pytest.mark.parametrize("spec", ["int8/int17", "uint8/int17", "int16/int32"])
def test_the_share_of_integer_sums_that_saturate_is_exact(spec):
    """With terms of one sign, a sum saturates if and only if its exact total is out of range."""
    layer = nn.Conv2d(4, 6, 3, padding=1, groups=2, bias=False)
    nn.init.uniform_(layer.weight)
    x = torch.rand(3, 4, 5, 5) ** (4 if spec.startswith("uint") else 2)
    largest_code = {"int8": 127, "uint8": 255, "int16": 32767}[spec.partition("/")[0]]

    def codes_of(tensor):
        return (tensor.double() * largest_code / tensor.amax((1, 2, 3), keepdim=True)).round()

    totals = nn.functional.conv2d(codes_of(x), codes_of(layer.weight.detach()), padding=1, groups=2)
    expected = 100 * (totals >= 2 ** (int(spec[-2:]) - 1)).double().mean().item()
    assert 0 < expected < 100
    assert traced(layer, x, spec).shares["sums overflow"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spec", "least", "most"), [("fp16", 45, 55), ("fp16:kahan", 0, 0), ("fp16:chunk64", 0, 0)]
)
def test_terms_that_a_sum_keeps_out_of_sight_are_not_swallowed(spec, least, most):
    errors = traced(filled(nn.Linear(4096, 1, bias=False), 1), torch.ones(1, 4096), spec)
    assert least <= errors.shares["terms swallowed"] <= most


@pytest.mark.parametrize(
    ("spec", "swamped_channels"),
    [("fp16/e5m2/fp16", 1), ("fp16/bf16", 100), ("e4m3fn:scaled/bf16", 1), ("mxint8/e8m1", 1)],
)
def test_the_few_sums_that_carry_the_error_are_traced(spec, swamped_channels):
    layer = nn.Linear(4096, 1000, bias=False)
    nn.init.normal_(layer.weight, std=0.01)
    layer.weight.data[:swamped_channels] = 1
    errors = traced(layer, torch.ones(2, 4096), spec)
    assert errors.worst() == ("sums", "swamping")


def test_the_rounding_of_a_sum_with_its_bias_is_traced():
    layer = filled(nn.Linear(8, 4), 1)
    nn.init.constant_(layer.bias, 0.375)
    assert traced(layer, torch.ones(2, 8), "fp16/fixed8.0").worst() == ("sums", "precision")


def test_error_that_the_traced_sums_do_not_show_is_unmeasured(monkeypatch):
    monkeypatch.setattr(
        contractions, "_elements_at", lambda tensor, offsets: torch.zeros(offsets.shape)
    )
    errors = traced(filled(nn.Linear(4096, 1, bias=False), 1), torch.ones(1, 4096), "fp16")
    assert errors.worst() == ("sums", "unmeasured")


def test_kahans_compensation_can_swallow_terms_too():
    x = torch.tensor([[2**28, 2**19, *[1.0] * 510]])
    errors = traced(filled(nn.Linear(512, 1, bias=False), 1), x, "bf16:kahan")
    assert errors.shares["terms swallowed"] > 95


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(2, 2), (64, 2)),
        (nn.Conv2d(2, 2, 1), (1, 2, 8, 8)),
        (nn.ConvTranspose2d(2, 2, 2, stride=2), (1, 2, 8, 8)),
        (nn.Linear(2, 64), (1, 2)),
        (nn.Conv2d(2, 64, 2, stride=2, padding=1), (1, 2, 2, 2)),
    ],
)
@pytest.mark.parametrize("spec", ["int8/int17", "fixed6.0", "mxfp4/fixed8.2"])
def test_sums_of_the_backward_pass_are_traced(layer, shape, spec):
    errors = traced(filled(layer, 1), torch.ones(shape, requires_grad=True), spec, backward=True)
    assert errors.worst() == ("gradient sums", "saturation")


def test_the_sums_of_other_operators_are_traced():
    errors = traced(nn.AdaptiveAvgPool2d(1), torch.full((1, 2, 16, 16), 300.0), "fp16", ops="pool")
    assert errors.worst() == ("sums", "overflow")


def test_a_calibrated_range_saturates_where_the_kernel_clips():
    x = torch.tensor([[-3, -1, 0.5, 2, 2.002, 2.5, 9, 0]])
    errors = traced(filled(nn.Linear(8, 1), 1), x, "uint8,input=uint8:range-1..2")
    assert errors.shares["inputs overflow"] == 100 * 3 / 8
    assert errors.worst() == ("inputs", "saturation")


def test_an_infinite_mask_overflows_a_format_with_no_infinity():
    errors = traced(nn.Softmax(1), torch.tensor([[0.3, -torch.inf]]), "e4m3fn/fp32", ops="softmax")
    assert errors.worst() == ("inputs", "overflow")


def test_tensorboard_rounds_weights_in_the_kernels_blocks(tmp_path):
    pytest.importorskip("tensorboard")
    board = Board(tmp_path, 0)
    logged = {}
    board._histogram = lambda tag, tensor, step: logged.update({tag: tensor})
    model = mpbench.convert(uneven_convolution()[3], "mxfp4")
    gradient = torch.tensor([1, *[2**-6] * 4] * 2).view(1, 10, 1, 1)
    with board.writer, board.histograms(model, 0):
        model(torch.ones(1, 8, 14, 14)).backward(gradient)
    assert torch.equal(logged["model/weight_rounded"], model.weight * (model.weight == 1 / 64))
    assert torch.equal(logged["model/gradient_rounded"], gradient * (gradient == 1))
