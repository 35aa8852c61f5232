"""A format from outside the package works wherever a built-in one does."""

import io
import itertools
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import mpbench
from mpbench.analysis.causes import Cause
from mpbench.analysis.tracing import Tracer
from mpbench.errors import InputError
from mpbench.formats import (
    FloatFormat,
    Format,
    SequentialSum,
    Spec,
    Specials,
    expand_grid,
    parse_format,
    parse_spec,
    registered_from_outside,
)

WIDE6 = FloatFormat(3, 2, Specials.NONE, own_bias=1)
NUMBERS = itertools.count()


class HalfSteps(Format):
    """Odd multiples of half a step, so zero is not among its values."""

    bits = 4

    def __init__(self, scale=0.25):
        self.scale = torch.tensor(scale)  # a name that the built-in formats use too

    def round(self, x):
        return x.div_(self.scale).floor_().clamp_(-8, 7).add_(0.5).mul_(self.scale)


def half_steps(x):
    return HalfSteps().round(x.detach().clone())


@pytest.fixture
def register(registry):
    def under_a_new_name(value):
        name = f"own{next(NUMBERS)}"
        mpbench.register_format(name, value)
        return name

    return under_a_new_name


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Flatten(), nn.Linear(48, 2))


def load_in_a_new_process(statement):
    code = f"import mpbench, torch; {statement}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    "pattern", ["{}", "{}:sr/fp16", "fp16/{}:kahan", "fp16/{}/fp16", "{}:scaled/fp16"]
)
def test_a_float_format_works_in_every_position(pattern, register):
    assert parse_spec(pattern.format(register(WIDE6))) == parse_spec(pattern.format(WIDE6))


def test_a_name_that_failed_to_parse_works_once_it_is_registered(registry):
    with pytest.raises(InputError, match="there is no format 'latecomer'"):
        expand_grid(["latecomer/e5m9-10"])
    mpbench.register_format("latecomer", HalfSteps())
    assert expand_grid(["Latecomer/e5m9-10"]) == ["latecomer/e5m9", "latecomer/e5m10"]


def test_quantize_takes_the_name_or_the_value(register):
    definition = HalfSteps()
    x = torch.randn(4, 5, requires_grad=True)
    original = x.detach().clone()
    for target in (register(definition), definition):
        assert torch.equal(mpbench.quantize(x, target), half_steps(x))
    assert torch.equal(x, original)
    mpbench.quantize(x, definition).sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.parametrize("rest", ["fp32", "e5m5", "e5m5/e6m9:chunk4", "unit:terms4:bits9"])
def test_its_operands_go_into_any_sum_in_both_passes(rest, register):
    layer = nn.Conv2d(2, 3, 3, padding=1)
    x = torch.randn(2, 2, 4, 4)
    gradient = torch.randn(2, 3, 4, 4)
    functions = dict.fromkeys(("input", "weight", "bias", "gradient"), half_steps)
    results = []
    for spec in (f"{register(HalfSteps())}/{rest}", {"spec": f"e8m23/{rest}", **functions}):
        model = mpbench.convert(layer, spec)
        leaf = x.clone().requires_grad_()
        out = model(leaf)
        out.backward(gradient)
        results.append((out, leaf.grad, model.weight.grad, model.bias.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_padding_stays_zero_beside_a_scaled_weight(register):
    layer = nn.Conv2d(2, 3, 3, padding=1, bias=False)
    x = torch.randn(2, 2, 4, 4)
    model = mpbench.convert(layer, {"spec": "int8/e8m23", "input": register(HalfSteps())})
    expected = functional.conv2d(half_steps(x), layer.weight, padding=1)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0.03)


def test_it_works_in_a_rule_and_for_other_operators(register):
    definition = HalfSteps()
    x = torch.randn(3, 4)
    name = register(definition)
    pool = mpbench.convert(nn.AvgPool1d(1), f"{name}/fp16", ops="all")
    assert torch.equal(pool(x), half_steps(x))
    layers = nn.Sequential(nn.Linear(4, 2))
    by_name = mpbench.convert(layers, "fp32", layers={"0": f"{name}/fp16"})
    spec = Spec(definition, accumulator=SequentialSum(FloatFormat(5, 10)))
    assert torch.equal(mpbench.convert(layers, "fp32", layers={"0": spec})(x), by_name(x))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("fp16/{}", "rounded by its own code.*only be the operands' format"),
        ("fp16/{}/fp16", "rounded by its own code"),
        ("{}:sr", "'sr' has no meaning"),
        ("{}:scaled", "'scaled' has no meaning"),
        ("{}/int32", "adds the integer codes"),
        ("{}/a100", "no model of a100"),
    ],
)
def test_what_needs_a_kernel_is_refused(pattern, message, register):
    with pytest.raises(InputError, match=message):
        parse_spec(pattern.format(register(HalfSteps())))


@pytest.mark.parametrize(
    "name", ["fp16", "e9m9", "int40", "mxfp4", "a100", "unit", "exact", "wage", "only_here"]
)
def test_a_taken_name_is_refused(name, registry):
    mpbench.register_format("only_here", WIDE6)
    with pytest.raises(InputError, match=f"{name!r} is taken"):
        mpbench.register_format(name, FloatFormat(3, 2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("My/format", WIDE6, "lower-case letters"),
        ("only_here", FloatFormat(9, 3), "2 to 8 exponent bits"),
        ("only_here", Format(), "needs a method round"),
        ("only_here", type("NoBits", (Format,), {"round": lambda self, x: x})(), "needs `bits`"),
        ("only_here", torch.round, "a format is text"),
    ],
)
def test_a_bad_registration_is_refused(name, value, message, registry):
    with pytest.raises(InputError, match=message):
        mpbench.register_format(name, value)
    assert name not in registered_from_outside()


def test_a_value_with_no_name_or_a_wrong_result_is_refused(register):
    with pytest.raises(InputError, match="register_format"):
        mpbench.quantize(torch.ones(2), HalfSteps())
    summing = type("Summing", (HalfSteps,), {"round": lambda self, x: x.sum()})
    with pytest.raises(InputError, match="a tensor of its input's shape"):
        mpbench.quantize(torch.ones(2), register(summing()))


def test_a_description_follows_the_state_and_the_source(register):
    class Clipped(HalfSteps):
        def round(self, x):
            return super().round(x).clamp(-1, 1)

    values = HalfSteps(), HalfSteps(), HalfSteps(0.5), Clipped(), WIDE6
    names = [register(value) for value in values]
    descriptions = [registered_from_outside()[name] for name in names]
    assert descriptions[0] == descriptions[1]
    assert len(set(descriptions)) == 4
    assert registered_from_outside(f"e4m2,weight={names[4]}:sr") == {names[4]: str(WIDE6)}


def test_a_description_follows_code_that_has_no_file(register):
    def typed_at_a_prompt(limit):
        namespace = {"Format": Format, "__name__": "builtins"}
        exec(f"class F(Format):\n bits = 3\n def round(s, x): return x.clamp({limit})", namespace)
        return namespace["F"]()

    names = [register(typed_at_a_prompt(limit)) for limit in (1, 1, 2)]
    first, again, other = (registered_from_outside()[name] for name in names)
    assert first == again != other


def test_the_command_lists_it_and_spells_it_out(register, cli):
    name = register(HalfSteps())
    alias = register(WIDE6)
    assert {name, alias} <= set(cli("formats").out.split())
    assert "rounded by HalfSteps.round; 4 bits" in cli("formats", f"{name}/fp16").out


def test_a_suite_scores_it(register, run, results):
    name = register(HalfSteps())
    run("--grid", f"{name}/fp16")
    row = results()[-1]
    assert (row["format"], row["operand_bits"]) == (f"{name}/fp16", "4")
    assert row["top1"]


def test_an_export_keeps_float32_weights_and_says_which_name_it_needs(register, tmp_path):
    name = register(HalfSteps())
    path = tmp_path / "own.safetensors"
    x = torch.randn(2, 2, 4, 4)
    model = mpbench.convert(network(), f"{name}/fp16")
    mpbench.export(model, path, x)
    assert torch.equal(safetensors.torch.load_file(path)["0.weight"], model[0].weight)
    assert torch.equal(mpbench.load(path, network())(x), model(x))
    assert f"needs the format {name!r}" in load_in_a_new_process(f"mpbench.load({str(path)!r})")


def test_a_pickle_holds_its_name_and_not_its_code(register):
    name = register(HalfSteps())
    x = torch.randn(2, 2, 4, 4)
    file = io.BytesIO()
    model = mpbench.convert(network(), name)
    torch.save(model, file)
    assert HalfSteps.__module__.encode() not in file.getvalue()
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), model(x))
    assert str(parse_format(name)) == name


def test_its_error_is_traced_as_unmeasured(register):
    model = mpbench.convert(nn.Linear(8, 4), f"{register(HalfSteps())}/e8m23")
    with Tracer({}) as tracer:
        model(torch.randn(5, 8))
    causes = {cause for part, cause in tracer.errors.noises if part in ("inputs", "weights")}
    assert causes == {Cause.UNMEASURED}


def test_an_export_is_refused_once_its_format_rounds_otherwise(register, tmp_path):
    definition = HalfSteps()
    path = tmp_path / "own.safetensors"
    model = mpbench.convert(network(), f"{register(definition)}/fp16")
    mpbench.export(model, path, torch.randn(2, 2, 4, 4))
    definition.scale *= 2
    with pytest.raises(InputError, match="now rounds otherwise"):
        mpbench.load(path, network())
