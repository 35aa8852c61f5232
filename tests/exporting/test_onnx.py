"""ONNX exports, as ONNX Runtime computes them. The exporter is slow, so a model has many specs."""

import json
import sys
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from onnx_checks import outputs_of, relative_error, session_for
from torch import nn

import mpbench
import mpbench.quant as qpt
from mpbench.conversion.adjustments import ADDED_BIAS, INPUT_GAIN, INPUT_ROTATION, set_adjustment
from mpbench.errors import InputError
from mpbench.formats import parse_format
from mpbench.transforms.native import to_native
from mpbench.transforms.steps import Calibrate

X = torch.randn(3, 8, 5, 5, generator=torch.Generator().manual_seed(1))
FLOAT32_ACCURACY = 2e-6


class Standardised(nn.Conv2d):
    """Computes its weight, as the layers of NFNet do."""

    def forward(self, x):
        return nn.functional.conv2d(x, self.weight / self.weight.std(), self.bias)


class Mixer(nn.Module):
    """Has its weight as the first factor."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 5))

    def forward(self, x):
        return self.weight @ x


class Square(nn.Module):
    def forward(self, x):
        return x @ x.mT


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(8, 40, 2)

    def forward(self, x):
        return self.layer(x) + self.layer(x.flip(-1))


class SideBySide(nn.ModuleDict):
    """Gives every layer the same input, so that no layer's error changes another's codes."""

    def forward(self, x):
        return [layer(x) for layer in self.values()]


def layers_and_specs():
    return {
        "w8a8": (nn.Conv2d(8, 3, 3, stride=2, padding=1), "w8a8/int32"),
        "int4": (nn.Conv2d(8, 6, (2, 3), padding="same", groups=2), "int4"),
        "uint4": (nn.Conv2d(8, 3, 2, dilation=2, bias=False), "uint4"),
        "int16": (nn.Linear(5, 3), "int16@int8,bias=int16"),
        "int8": (nn.Linear(5, 3), "int8"),
        "uint16": (nn.Conv2d(8, 1, 1), "uint16@uint8"),
        "depthwise": (nn.Conv2d(8, 16, 3, groups=8), "int8"),
        "depthwise_unsigned": (nn.Conv2d(8, 8, 3, groups=8), "uint8,output=uint8"),
        "blocks": (nn.Conv2d(8, 3, 2), "uint4:block3@uint8"),
        "weights_only": (nn.Linear(5, 3), "int4:block2@fp32"),
        "float_blocks": (nn.Conv2d(8, 3, 1), "e4m3fn:scaled:block4@e5m2:scaled"),
        "unscaled": (nn.Conv2d(8, 3, 2), "e4m3fnuz@e5m2fnuz/fp32,output=e4m3fn"),
        "transposed": (nn.ConvTranspose2d(8, 3, 3, 2, 1, output_padding=1), "w8a8"),
        "transposed_groups": (nn.ConvTranspose2d(8, 6, 2, groups=2), "uint8"),
        "transposed_blocks": (nn.ConvTranspose2d(8, 6, 2, groups=2), "int4:block3@fp32"),
        "transposed_depthwise": (nn.ConvTranspose2d(8, 8, 2, groups=8), "w4a8"),
        "computed": (Standardised(8, 3, 1), "w4a8"),
        "first_factor": (Mixer(), "int4@uint8:range-3..3"),
        "no_weight": (Square(), "int8:range-2..2"),
        "twice": (Twice(), "w8a8"),
        "adjusted": (nn.Conv2d(8, 3, 1, bias=False), "w8a8"),
        "kept": (nn.Conv2d(8, 3, 2), "fp32"),
    }


def side_by_side(layers_and_specs):
    model = SideBySide({name: layer for name, (layer, _) in layers_and_specs.items()})
    rules = {name: spec for name, (_, spec) in layers_and_specs.items()}
    return mpbench.convert(model.eval(), "fp32", layers=rules)


@pytest.fixture(scope="module")
def many_specs(tmp_path_factory):
    """A model that has been exported from one sample, and the file."""
    torch.manual_seed(0)
    model = side_by_side(layers_and_specs())
    set_adjustment(model["adjusted"], INPUT_GAIN, torch.arange(-4.0, 4).exp2())
    set_adjustment(model["adjusted"], INPUT_ROTATION, torch.tensor([1.0, -1, -1, 1]))
    set_adjustment(model["adjusted"], ADDED_BIAS, torch.randn(3))
    model = mpbench.calibrate(model, [X * 0.5])  # so that X saturates, at both ends
    path = tmp_path_factory.mktemp("onnx") / "many.onnx"
    mpbench.export(model, path, X[:1])
    return model, path


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_layer_gives_our_output_at_any_batch_size(many_specs):
    model, path = many_specs
    session = session_for(path)
    assert session.get_inputs()[0].shape == ["batch", 8, 5, 5]
    for x in (X, X[:1]):
        with torch.no_grad():
            pairs = zip(model, outputs_of(session, x), model(x), strict=True)
        errors = {name: relative_error(actual, expected) for name, actual, expected in pairs}
        assert not {name: error for name, error in errors.items() if not error < FLOAT32_ACCURACY}


def test_the_runtimes_default_options_give_nearly_the_same(many_specs):
    model, path = many_specs
    plain, optimised = (outputs_of(session_for(path, optimised), X) for optimised in (False, True))
    errors = dict(zip(model, map(relative_error, optimised, plain), strict=True))
    assert not {name: error for name, error in errors.items() if not error < 0.02}


def test_weights_are_stored_once_as_codes_of_their_own_type(many_specs):
    model, path = many_specs
    stored = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    types = {
        "w8a8": "INT8",
        "int4": "INT4",
        "uint4": "UINT4",
        "int16": "INT16",
        "uint16": "UINT16",
        "float_blocks": "FLOAT8E4M3FN",
        "unscaled": "FLOAT8E4M3FNUZ",
        "computed": "INT4",
    }
    for layer, type_name in types.items():
        codes = stored[f"{layer}.weight.codes"]
        assert onnx.TensorProto.DataType.Name(codes.data_type) == type_name
        assert sorted(codes.dims) == sorted(model[layer].weight.shape)  # MatMul's is transposed
        assert stored[f"{layer}.weight.zero_point"].data_type == codes.data_type
    assert len(stored["int4.weight.codes"].raw_data) == model["int4"].weight.numel() // 2
    assert [name for name in stored if name.endswith(".weight")] == ["kept.weight"]
    assert [tuple(tensor.dims) for tensor in stored.values()].count((40, 8, 2, 2)) == 1
    assert Path(__file__).name.encode() not in path.read_bytes()


def test_the_runtimes_optimiser_keeps_a_chain_of_unusual_types_right(tmp_path):
    specs = ["uint4", "e4m3fn:scaled", "int4", "e5m2/fp32", "uint16"]
    between = [nn.ReLU(), nn.MaxPool2d(2, 1), nn.ReLU6(), nn.ReLU(), nn.ReLU6()]
    blocks = (nn.Sequential(before, nn.Conv2d(8, 8, 1)) for before in between)
    rules = {str(number): spec for number, spec in enumerate(specs)}
    model = mpbench.convert(nn.Sequential(*blocks), "fp32", layers=rules)
    model = mpbench.calibrate(model, [X])
    mpbench.export(model, tmp_path / "m.onnx", X)
    (actual,) = outputs_of(session_for(tmp_path / "m.onnx", optimised=True), X)
    assert relative_error(actual, model(X).detach()) < 1e-4


def identity():
    layer = nn.Conv1d(1, 1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def test_inputs_round_to_our_values_at_every_tie_and_limit(tmp_path):
    floats = [
        f"{name}{option}"
        for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
        for option in ("", ":sat")
    ]
    floats += ["e4m3fn:scaled:range-112..112", "e5m2fnuz:scaled:range-7..7"]
    # Their scales are powers of two, so the runtime's float32 quotient is exact.
    integers = ["int4:range-14..14", "int8:range-127..127", "int16:range-32767..32767"]
    integers += ["uint4:range-3..12", "uint8:range-32..95.5", "uint16:range-100..65435"]
    formats = [*floats, *integers]
    model = side_by_side({f"n{n}": (identity(), f"input={name}") for n, name in enumerate(formats)})
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = halves[halves.isfinite()]  # fp16 holds every tie of these formats, but some of int16's
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    x = torch.cat([ties, *beside, torch.tensor([-1e30, 1e30, -torch.inf, torch.inf, torch.nan])])
    x = x.view(1, 1, -1)
    mpbench.export(model, tmp_path / "m.onnx", x)
    wrong = {}
    for name, actual in zip(formats, outputs_of(session_for(tmp_path / "m.onnx"), x), strict=True):
        expected = mpbench.quantize(x, name)
        is_right = actual.isclose(expected, rtol=0, atol=0, equal_nan=True)
        if name in ("e4m3fn", "e5m2"):  # the runtime departs from ONNX just past their limits
            is_right |= ~expected.isfinite() & (x.abs() < 1.2 * parse_format(name).largest)
        if name in integers:  # which have no code for NaN
            is_right |= x.isnan()
        if not is_right.all():
            wrong[name] = x[~is_right][[0, -1]].tolist(), actual[~is_right][[0, -1]].tolist()
    assert not wrong


def test_a_code_differs_only_where_the_float32_quotient_is_a_false_tie(tmp_path):
    model = mpbench.convert(identity(), "fp32,input=int16:range-3..3")
    x = torch.rand(1, 1, 50_000) * 6 - 3
    mpbench.export(model, tmp_path / "m.onnx", x)
    (actual,) = outputs_of(session_for(tmp_path / "m.onnx"), x)
    scale = torch.tensor(3 / 32767)
    gaps = ((actual - model(x)) / scale).round().abs()
    assert gaps.max() == 1
    assert ((x / scale)[gaps > 0] % 1 == 0.5).all()


def test_a_loaded_model_keeps_the_files_codes(tmp_path):
    plain = nn.Sequential(nn.Conv2d(8, 64, 2), nn.Flatten(0))
    mpbench.export(mpbench.convert(plain, "uint4:block3@fp32"), tmp_path / "m.safetensors", X)
    loaded = mpbench.load(tmp_path / "m.safetensors", plain)
    mpbench.export(loaded, tmp_path / "m.onnx", X)
    stored = {tensor.name: tensor for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer}
    scale = onnx.numpy_helper.to_array(stored["0.weight.scale"])
    parts = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert scale.flatten().tolist() == parts["0.weight:scale"].flatten().tolist()
    (actual,) = outputs_of(session_for(tmp_path / "m.onnx"), X)
    assert relative_error(actual, loaded(X).detach()) < FLOAT32_ACCURACY


class Overwriting(nn.Module):
    """Writes its input into a constant, through a view, and takes only one sample."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(201, 2)

    def forward(self, x, *, gain):
        row = torch.ones(1, 201)
        row[:, 1:] = x.view(1, 200)
        return self.layer(row) * gain


def test_a_model_with_a_fixed_batch_is_exported_quietly_and_left_unchanged(tmp_path, capfd):
    model = mpbench.convert(Overwriting(), "int8@int8:range-4..4")
    gain = torch.tensor(2.0)
    expected = model(X[1:2], gain=gain).detach()
    mpbench.export(model, tmp_path / "m.onnx", X[:1], gain=gain)
    assert capfd.readouterr() == ("", "")
    assert model.training
    assert torch.equal(model(X[1:2], gain=gain), expected)
    session = session_for(tmp_path / "m.onnx")
    assert session.get_inputs()[0].shape == [1, 8, 5, 5]
    assert relative_error(*outputs_of(session, X[1:2], gain), expected) < FLOAT32_ACCURACY


@pytest.mark.parametrize(
    ("rule", "feature"),
    [
        ("int8/int16", "a sum in int16"),
        ("e4m3fn", "a sum in e4m3fn"),
        ("e4m3fn/exact", "a sum in exact"),
        ("e4m3fn:scaled/h100", "the matrix unit"),
        ("int8/int12/int32", "products in int12"),
        ("int8/mitchell/int32", "the table multiplier mitchell"),
        ("w8a8/int32:requant", "the integer multiplier and shift of int32:requant"),
        ("int8:sr", r"its input in int8:sr \(rounded stochastically"),
        ("int8:rz@fp32", r"its weight in int8:rz \(rounded toward zero"),
        ("e5m2:ftz/fp32", "its input in e5m2:ftz .*flushed"),
        ("int6", "its input in int6"),
        ("e4m3/fp32", "its input in e4m3"),
        ("mxfp8_e4m3@fp32", "its weight in mxfp8_e4m3"),
        ("uint8row@fp32", "its weight in uint8row"),
        ("nf4@fp32", "its weight in nf4"),
        ("fp32,bias=bf16", "its bias in e8m7"),
        ("fp32,output=posit8", "its output in posit8"),
        ("w8a8", "dynamic scales for its input in uint8.*mpbench.calibrate"),
        ("int8:block4", "dynamic scales for its input in int8:block4.*no blocks"),
        ("int16:range-1..1/int32", r"a sum in int32 that can overflow \(it may need 3\d bits"),
        (qpt.QAffineFormats(weight_quant=torch.sign), "its weight rounded by the function sign"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(rule, feature, tmp_path):
    plain = nn.Sequential(nn.ReLU(), nn.Conv2d(8, 2, 3))
    model = mpbench.convert(plain, "fp32", layers={"1": rule})
    with pytest.raises(InputError, match=rf"^layer '1' \(Conv2d\) has {feature}"):
        mpbench.export(model, tmp_path / "m.onnx", X)
    assert not list(tmp_path.iterdir())


class Einsum(nn.Module):
    def forward(self, x):
        return torch.einsum("ncij,ncjk->nik", x, x)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def with_nan():
    layer = nn.Conv2d(8, 2, 1)
    layer.weight.data[0, 0] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mpbench.convert(nn.ReLU(), "int8", ops="all"), "a simulated activation operator"),
        (lambda: mpbench.convert(Einsum(), "e5m2/fp32"), "a simulated einsum"),
        (lambda: mpbench.convert(Square(), "int8"), "dynamic scales.*'op:matmul=fp32'"),
        (lambda: mpbench.convert(with_nan(), "int8@fp32"), "a NaN in its weight"),
        (lambda: nn.Sequential(qpt.Quantizer("e5m2")), r"'0' \(Quantizer\) has a rounding"),
        (lambda: to_native(nn.Linear(5, 2), "native-bf16"), "the type native-bf16"),
        (Branching, "torch.export cannot trace the model"),
    ],
)
def test_other_models_are_refused_in_one_line(build, cause, tmp_path, capfd):
    with pytest.raises(InputError, match=cause) as refusal:
        mpbench.export(build(), tmp_path / "m.onnx", X)
    assert "\n" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_the_command_writes_a_fitted_model_with_its_origin(cli, small_data):
    flags = "--models=mlp", "--data", small_data, "--grid=w8a8+bias", "--calibration-samples=32"
    cli("export", *flags, "--out=m.safetensors")
    loaded = mpbench.load("m.safetensors")
    mpbench.export(loaded, "loaded.onnx", torch.zeros(1, 1, 28, 28))
    Path("m.onnx").write_bytes(Path("loaded.onnx").read_bytes())  # an earlier export
    assert "Saved m.onnx" in cli("export", *flags, "--out=m.onnx").out
    x = torch.randn(5, 1, 28, 28)
    for path in ("m.onnx", "loaded.onnx"):
        session = session_for(path)
        metadata = session.get_modelmeta().custom_metadata_map
        assert json.loads(metadata["mpbench_origin"]) == loaded.origin
        assert session.get_outputs()[0].name == "output"
        assert relative_error(*outputs_of(session, x), loaded(x).detach()) < FLOAT32_ACCURACY
    with pytest.raises(InputError, match="is an ONNX file"):
        mpbench.load("m.onnx")


@pytest.mark.parametrize(
    ("flags", "feature"),
    [
        (["--grid=w8a8/int20+ptq"], "a sum in int20"),
        (["--grid=w8a8+ptq", "--calibration=dynamic"], "dynamic scales"),
    ],
)
def test_the_command_refuses_before_it_calibrates(flags, feature, study, monkeypatch):
    monkeypatch.setattr(Calibrate, "apply", lambda *_: pytest.fail("calibration began"))
    assert feature in " ".join(study("export", "mlp", *flags, "--out=m.onnx", status=2).err.split())
    assert not Path("m.onnx").exists()


def test_another_programs_onnx_file_is_not_replaced(cli):
    theirs = onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch").SerializeToString()
    Path("m.onnx").write_bytes(theirs)
    with pytest.raises(InputError, match="not an earlier ONNX export"):
        mpbench.export(nn.ReLU(), "m.onnx", X)
    assert "not an earlier" in cli("export", "--data=missing", "--out=m.onnx", status=2).err
    assert Path("m.onnx").read_bytes() == theirs


def test_a_safetensors_export_loads_under_any_name(tmp_path):
    mpbench.export(mpbench.convert(nn.Linear(5, 2), "int8"), tmp_path / "m.safetensors", X)
    renamed = (tmp_path / "m.safetensors").rename(tmp_path / "m.onnx")
    assert mpbench.load(renamed, nn.Linear(5, 2))(X).shape == (3, 8, 5, 2)


def test_a_missing_extra_is_told_first(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnx onnxscript"):
        mpbench.export(nn.ReLU(), "m.onnx", X)
    assert "the onnx extra" in cli("export", "--data=missing", "--out=m.onnx", status=2).err
