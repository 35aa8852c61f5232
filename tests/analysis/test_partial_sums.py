"""The partial sums that samples reach, and the bound on those of any input."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import mpbench
from mpbench.analysis.accumulators import measure_accumulators
from mpbench.analysis.more_range import with_unbounded_sum
from mpbench.analysis.sum_widths import sum_format, width_to_hold, with_sum_width
from mpbench.formats import parse_format, parse_spec
from mpbench.kernels import reference
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.layout import Axis, Loops, pack_axes
from mpbench.kernels.partial_sums import partial_sums
from mpbench.transforms.model_inputs import ModelInputs


def measured(model, spec, *batches, **rules):
    converted = mpbench.convert(model, spec, layers=rules).eval()
    return measure_accumulators(converted, [ModelInputs((x,), {}) for x in batches])


def only_layer(model, spec, *batches):
    (layer,) = measured(model, spec, *batches).layers
    return layer


def with_codes(layer, top, channel_axis=0):
    """Gives a layer whole weights, with `top` in each output channel so that its scale is 1."""
    weight = torch.randint(-top, top + 1, layer.weight.shape).float()
    weight.movedim(channel_axis, 0)[(slice(None), *[0] * (weight.dim() - 1))] = top
    layer.weight.data = weight
    return layer


def every_input(values, terms):
    return torch.tensor(list(itertools.product(values, repeat=terms)), dtype=torch.float32)


def values_of(text):
    target = parse_format(text)
    grid = torch.arange(target.lowest, target.largest + target.smallest / 2, target.smallest)
    return mpbench.quantize(grid, text).unique().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "e3m2/e3m3",
        "e3m2/e3m3:chunk4",
        "e3m2/e3m3:tree8",
        "e3m2/e3m3:kahan",
        "e3m2/e5m1:sr/e3m3:sr",
        "e3m2/fixed7.2",
    ],
)
def test_the_kernel_sees_each_addition_of_the_exact_reference(text, monkeypatch):
    spec = parse_spec(text)
    operands = spec.operands
    rows, columns, terms, seed = 2, 35, 13, 5
    a, b = (mpbench.quantize(2 * torch.randn(n, terms), operands) + 0 for n in (rows, columns))
    bias = mpbench.quantize(4 * torch.randn(columns), operands) + 0
    loops = Loops(
        (rows, columns),
        batch=pack_axes([]),
        rows=pack_axes([Axis(rows, a=terms, out=columns)]),
        columns=pack_axes([Axis(columns, b=terms, out=1, bias=1)]),
        terms=pack_axes([Axis(terms, a=1, b=1)]),
    )
    found = partial_sums(loops, Arithmetic(operands, operands, spec), a, b, bias, seed)

    additions = []
    add = reference._Rounder.sum

    def noting(*arguments):
        additions[-1].append(add(*arguments))
        return additions[-1][-1]

    monkeypatch.setattr(reference._Rounder, "sum", noting)
    unbounded = Arithmetic(operands, operands, with_unbounded_sum(spec))
    sums = []
    for index, (row, column) in enumerate(itertools.product(range(rows), range(columns))):
        additions.append([])
        pairs = list(zip(a[row].tolist(), b[column].tolist(), strict=True))
        sums.append(reference.dot(pairs, float(bias[column]), unbounded, seed, index))
    overflows = [min(each) < spec.sum.lowest or max(each) > spec.sum.largest for each in additions]
    assert found.sums.flatten().tolist() == sums
    assert (found.lowest, found.highest) == (min(map(min, additions)), max(map(max, additions)))
    assert 0 < found.overflows == sum(overflows) < len(sums)


@pytest.mark.parametrize("groups", [1, 3])
def test_integer_sums_are_exact_past_float32_and_in_the_kernels_order(groups):
    top = 2**15 - 1
    conv = with_codes(nn.Conv2d(6, 9, (3, 2), stride=(2, 1), padding=1, groups=groups), top)
    x = torch.randint(-top, top + 1, (3, 6, 7, 5)).float()
    layer = only_layer(
        conv, f"int16:range-{top}..{top}@int16:range-{top}..{top}/int32", x[:2], x[2:]
    )

    patches = functional.unfold(x, (3, 2), padding=1, stride=(2, 1)).long()
    patches = patches.view(3, groups, 1, -1, patches.shape[-1])
    weights = conv.weight.long().view(groups, 9 // groups, -1, 1)
    running = (patches * weights).cumsum(3)
    assert layer.observed == (running.min(), running.max())
    assert layer.sums == running[:, :, :, 0].numel()
    assert layer.overflows == ((running < -(2**31)) | (running >= 2**31)).any(3).sum() > 0
    reach = int(weights.abs().sum(2).max()) * top
    assert layer.worst == (-reach, reach)
    assert layer.safe_width == reach.bit_length() + 1


def test_a_block_format_has_a_sum_for_each_block_and_tap():
    conv = nn.Conv1d(6, 5, 2, bias=False)
    conv.weight.data = torch.randint(-7, 8, (5, 6, 2)).float()
    x = torch.randint(-7, 8, (2, 6, 9)).float()
    conv.weight.data[:, ::4] = x[:, ::4] = 7  # so that each block's scale is 1
    layer = only_layer(conv, "int4:block4/int8", x)

    terms = x.unfold(2, 2, 1)[:, None] * conv.weight[:, :, None]  # [sample, out, in, pixel, tap]
    running = [block.cumsum(2) for block in terms.split(4, dim=2)]
    assert layer.observed == (min(map(torch.min, running)), max(map(torch.max, running)))
    assert (layer.terms, layer.sums) == (4, 2 * 5 * 8 * 2 * 2)
    assert layer.worst[1] == 7 * conv.weight[:, :4].abs().sum(1).max()


@pytest.mark.parametrize(
    "text", ["e2m1/e3m3", "e2m1/e3m3:chunk4", "e2m1/e3m3:tree8", "e2m1/fixed7.1"]
)
def test_a_rounding_sums_bound_is_the_most_that_any_input_reaches(text):
    linear = nn.Linear(5, 4)
    linear.weight.data, linear.bias.data = 1.2 * torch.randn(4, 5).clamp(-2, 2), torch.randn(4)
    layer = only_layer(linear, text, every_input(values_of("e2m1"), 5))
    assert layer.worst == layer.observed


@pytest.mark.parametrize(
    "text", ["e2m1/e3m3:kahan", pytest.param("e2m1/e5m1:sr/e3m3:sr", marks=pytest.mark.slow)]
)
def test_kahans_and_stochastic_sums_stay_within_their_bounds(text):
    linear = nn.Linear(5, 4)
    linear.weight.data, linear.bias.data = 1.2 * torch.randn(4, 5).clamp(-2, 2), torch.randn(4)
    layer = only_layer(linear, text, every_input(values_of("e2m1"), 5))
    assert layer.worst[0] <= layer.observed[0] < 0 < layer.observed[1] <= layer.worst[1]
    assert max(map(abs, layer.worst)) < 2 * max(map(abs, layer.observed))


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("int3@uint3:range-2..5/int8", range(-2, 6)),
        ("int3@uint3:range-2..5/trunc2/int8", range(-2, 6)),
        ("int3@int3:range-3..3/trunc2/int8", range(-3, 4)),
        ("int3@uint3/int8", range(-7, 8)),  # whose zero point follows each sample
    ],
)
def test_an_integer_sums_bound_is_the_most_that_any_codes_reach(text, codes):
    layer = only_layer(with_codes(nn.Linear(4, 3), 3), text, every_input(codes, 4))
    assert layer.worst == layer.observed


@pytest.mark.slow
def test_products_that_wrap_are_bounded_by_their_format():
    linear = with_codes(nn.Linear(4, 3), 3)
    layer = only_layer(linear, "int3/int3:wrap/int8", every_input(range(-3, 4), 4))
    assert layer.worst == (-16, 16)
    assert layer.worst[0] <= layer.observed[0] < layer.observed[1] <= layer.worst[1]


def test_a_depthwise_layer_has_a_zero_point_for_each_channel():
    conv = with_codes(nn.Conv1d(2, 4, 3, groups=2), 3)
    codes = every_input(range(8), 3)
    x = torch.stack([codes - 1, codes - 6], dim=1)
    layer = only_layer(conv, "int3@uint3:range-1..6_-6..1/int8", x)
    assert layer.worst == layer.observed


def test_a_transposed_convolution_adds_only_the_taps_that_its_stride_leaves():
    conv = with_codes(nn.ConvTranspose1d(2, 3, 5, stride=2), 3, channel_axis=1)
    x = every_input([-3, 3], 6).view(-1, 2, 3)
    layer = only_layer(conv, "int3/int8", x)
    assert layer.worst == layer.observed


class Products(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[3.0, -1, 0, 1], [1, 3, 0, 0]]))
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(x, self.weight)


@pytest.mark.parametrize(
    ("multiply", "from_weights"),
    [
        (lambda x, weight: functional.linear(x, weight / weight.norm()), True),
        (lambda x, weight: weight @ x.T, True),
        (lambda x, weight: functional.linear(x, weight * x[:2]), False),
        (lambda x, weight: functional.linear(x, weight.clone().add_(x[0])), False),
        (lambda x, weight: x @ x.T, False),
    ],
)
def test_only_factors_that_no_input_changes_count_as_weights(multiply, from_weights):
    layer = only_layer(Products(multiply), "int3/int8", torch.randn(5, 4))
    reach = 3 * 5 if from_weights else 3 * 3 * 4
    assert (layer.from_weights, layer.worst) == (from_weights, (-reach, reach))


@pytest.mark.parametrize(
    "text",
    ["int8/int32", "w8a8/int32:wrap", pytest.param("fixed6.2/fixed24.4", marks=pytest.mark.slow)],
)
def test_an_input_built_to_overflow_fits_the_safe_width_and_no_less(text):
    linear = nn.Linear(70, 5)
    linear.weight.data *= 30
    signs = linear.weight.detach().sign()
    x = 100 * torch.cat([signs, -signs, signs.relu(), -signs.relu(), (-signs).relu()])
    spec = parse_spec(text)
    width = only_layer(linear, spec, torch.randn(1, 70)).safe_width

    def output(spec):
        return mpbench.convert(linear, spec)(x)

    assert output(with_sum_width(spec, width)).equal(output(spec))
    assert not output(with_sum_width(spec, width - 1)).equal(output(spec))


def test_later_layers_get_the_outputs_of_sums_that_did_not_overflow():
    model = nn.Sequential(nn.Linear(40, 9), nn.ReLU(), nn.Linear(9, 3))
    x = torch.randn(7, 40)
    narrow, wide = (measured(model, spec, x).layers for spec in ("int8/int12", "int8/int32"))
    assert [layer.observed for layer in narrow] == [layer.observed for layer in wide]
    assert narrow[0].overflows > 0 == wide[0].overflows


def test_sums_with_a_term_that_is_not_finite_are_counted_apart():
    x = torch.ones(3, 4)
    x[0, 1] = math.inf
    layer = only_layer(with_codes(nn.Linear(4, 2, bias=False), 3), "e3m2/e3m3", x)
    assert layer.nonfinite == 2
    assert all(map(math.isfinite, layer.observed + layer.worst))


def test_layers_with_no_width_to_choose_are_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    found = measured(model, "int8/int32", torch.randn(2, 4), **{"1": "int8"})
    assert [layer.name for layer in found.layers] == ["0"]
    assert "PyTorch adds" in found.left_out["1"]


@pytest.mark.parametrize(
    ("text", "lowest", "highest", "width"),
    [
        ("int8/int32", -128, 127, 8),
        ("int8/int32", -129, 0, 9),
        ("int8/int32", 0, 128, 9),
        ("int8/int32", 0, 0, 2),
        ("fixed8.4", -8, 7.9375, 8),
        ("fixed8.4:symmetric", -8, 0, 9),
        ("fp16", -65504, 0, 5),
        ("fp16", 0, 65536, 6),
        ("e4m3fn", 0, 448, 4),
        ("e5m10:bias20", 0, 2048, 6),
        ("fp16", 0, math.inf, None),
    ],
)
def test_the_least_width_that_holds_two_values(text, lowest, highest, width):
    assert width_to_hold(sum_format(parse_spec(text)), lowest, highest) == width


@pytest.mark.parametrize(
    ("text", "width", "resized"),
    [
        ("int8/int32:wrap:chunk8", 17, "int8/int17:wrap:chunk8"),
        ("int16/int20", 40, "int16/int32"),
        ("fixed8.4", 30, "fixed8.4/fixed8.4/fixed25.4"),
        ("e4m3/fp16:kahan", None, "e4m3/e8m10:kahan"),
        ("e4m3/e4m3fn", 8, "e4m3/e7m3:nanonly"),
    ],
)
def test_a_new_width_keeps_the_options_and_stops_at_the_widest_that_runs(text, width, resized):
    assert with_sum_width(parse_spec(text), width) == parse_spec(resized)
