"""Exports: packed weights that give the model's own outputs."""

import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import FIXTURES
from exported import converted_inception, tensors_and_header
from helpers import Residual
from oracle import assert_same_bits
from torch import nn

import mpbench
import mpbench.quant as qpt
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError
from mpbench.exporting.file_format import digest_of
from mpbench.exporting.origin import Origin
from mpbench.exporting.writing import weight_bytes
from mpbench.models.small import MODELS
from mpbench.transforms.native import to_native

RELEASED = FIXTURES / "released"
X = torch.randn(3, 3, 9, 9, generator=torch.Generator().manual_seed(0))
REPEATABLE_SPECS = """
    e4m2 bf16 e4m3fnuz/fp16 fixed8.4 binary8p4 int4 uint5:rz e4m3fn:scaled/h100 uint8/int32
    bfp3:block5 mxfp4 mxint8/fp16 mxfp8_e5m2:ceil/fp16 nvfp4 nvfp4/fp16 uint4row uint8row
    fp16,weight=int8:rz
"""


class Mixed(Residual):
    """Has each kind of layer whose weight can be packed."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 3, 2, groups=3)
        self.table = nn.Embedding(4, 10)

    def forward(self, x):
        return super().forward(self.up(x)) + self.table(x[:, 0, 0, :4].argmax(1))


def seeded_output(model, x):
    torch.manual_seed(0)
    return model(x)


@pytest.mark.parametrize("spec", [*REPEATABLE_SPECS.split(), "e4m2:sr"])
def test_a_loaded_model_gives_the_same_bits(spec, tmp_path, device):
    layers = {"last": "weight=e5m2"} if spec == "int4" else {}
    converted = mpbench.convert(Mixed().eval(), spec, layers=layers).to(device)
    model = mpbench.calibrate(converted, [X])
    path = tmp_path / "m.safetensors"
    mpbench.export(model, path, X[:1].to(device))
    loaded = mpbench.load(path, Mixed()).to(device)
    assert_same_bits(seeded_output(loaded, X.to(device)), seeded_output(model, X.to(device)))
    tensors = safetensors.torch.load_file(path)
    assert sum(tensor.nbytes for tensor in tensors.values()) == weight_bytes(model, X.to(device))
    packed = [key for key in tensors if key.endswith(":codes")]
    assert len(packed) == (0 if spec.endswith(":sr") else 5)


def test_folded_and_native_models_load(tmp_path):
    folded = mpbench.fold_batch_norm(Residual(), X)
    for model in (mpbench.convert(folded, "int8", ops="all"), to_native(folded, "native-bf16")):
        mpbench.export(model, tmp_path / "m", X)
        assert_same_bits(mpbench.load(tmp_path / "m", Residual())(X), model(X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtypes_of_the_given_model_do_not_matter(dtype, tmp_path):
    model = mpbench.convert(Mixed().eval(), "int8")
    mpbench.export(model, tmp_path / "m", X)
    assert_same_bits(mpbench.load(tmp_path / "m", Mixed().to(dtype))(X), model(X))


class WithExtraState(nn.Linear):
    def __init__(self, state=None):
        super().__init__(9, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_is_exported(tmp_path):
    state = {"steps": 1, 2: (None, [0.5, "text"]), "gain": torch.ones(3)}
    model = mpbench.convert(WithExtraState(state), "int8")
    path = tmp_path / "m"
    mpbench.export(model, path, X)
    assert repr(mpbench.load(path, WithExtraState()).state) == repr(state)
    tensors = safetensors.torch.load_file(path)
    assert sum(tensor.nbytes for tensor in tensors.values()) == weight_bytes(model, X)
    model.state = Path("anything")
    with pytest.raises(InputError, match=r"'_extra_state' holds a \w+Path"):
        mpbench.export(model, path, X)


def logits_of_export(path, x):
    return mpbench.load(path)(x).detach()


def test_the_command_writes_an_eighth_that_a_new_process_loads(cli, small_data, results):
    flags = ["--models=mlp", "--data", small_data, "--grid=int4"]
    cli("run", *flags)
    assert "training" not in cli("export", *flags, "--out=m.safetensors").err
    assert Path("m.safetensors").stat().st_size / int(results()[0]["weight_bytes"]) < 1 / 7
    x = torch.randn(4, 1, 28, 28)
    model = mpbench.load("m.safetensors")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert_same_bits(process.submit(logits_of_export, "m.safetensors", x).result(), model(x))
    assert model.origin["preprocessing"]["input_size"] == [1, 28, 28]
    assert "one model in one spec" in cli("export", "--grid=int4,int8", status=2).err


def test_files_that_cannot_be_loaded(tmp_path):
    path = tmp_path / "m.safetensors"
    mpbench.export(mpbench.convert(Residual(), "int4"), path, X)
    whole = path.read_bytes()
    tensors, header = tensors_and_header(path)

    def saved(tensors, **changes):
        changed = header | changes
        changed["digest"] = digest_of(changed, tensors)
        return safetensors.torch.save(tensors, {"mpbench_export": json.dumps(changed)})

    for contents, model, message in [
        (whole[:-9], Residual(), "not a whole safetensors file"),
        (whole[:-9] + b"123456789", Residual(), "does not match its digest"),
        (whole.replace(b"int4", b"int5", 1), Residual(), "does not match its digest"),
        (b"text", Residual(), "not a whole safetensors file"),
        (safetensors.torch.save(tensors), Residual(), "not written by `mpbench export`"),
        (saved(tensors, version=3), Residual(), "format version 3"),
        (saved(tensors | {"fc.weight:codes": torch.ones(3).byte()}), Residual(), "damaged export"),
        (saved(tensors, origin={"name": "os:getcwd"}), None, "os:getcwd is not in the registry"),
        (whole, Residual(num_classes=3), "does not fit the model"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(InputError, match=re.escape(message)):
            mpbench.load(path, model)


def test_what_would_load_differently_is_not_written(tmp_path):
    class Peeking(Residual):
        def forward(self, x):
            return super().forward(x) + self.fc.weight.amax()

    with pytest.raises(InputError, match="keep that layer in fp32"):
        mpbench.export(mpbench.convert(Peeking(), "e4m2"), tmp_path / "m", X)
    with pytest.raises(InputError, match="give it as a format"):
        mpbench.export(qpt.QLinear(9, 2, qpt.QAffineFormats(input_quant=abs)), tmp_path / "m", X)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    model = mpbench.convert(Residual(), "int4")
    path = tmp_path / "m.safetensors"
    for contents in (safetensors.torch.save(model.state_dict()), b"notes"):
        path.write_bytes(contents)
        with pytest.raises(InputError, match="is not an earlier export"):
            mpbench.export(model, path, X)
        assert path.read_bytes() == contents
    path.write_bytes((RELEASED / "export-int4.safetensors").read_bytes())
    for _ in range(2):
        mpbench.export(model, path, X)
    assert_same_bits(mpbench.load(path, Residual())(X), model.eval()(X))


def test_the_command_leaves_its_checkpoint_alone(cli, small_data):
    safetensors.torch.save_file(MODELS["mlp"]((1, 28, 28), 10).state_dict(), "model.safetensors")
    before = Path("model.safetensors").read_bytes()
    flags = "--models=mlp", "--data", small_data, "--grid=int4", "--checkpoint=model.safetensors"
    assert "not an earlier export" in cli("export", *flags, status=2).err
    assert Path("model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["q.ort", "q.PT", "q.tflite"])
def test_a_name_of_another_format_is_refused_before_any_work(name, cli):
    with pytest.raises(InputError, match="names another format"):
        mpbench.export(mpbench.convert(Residual(), "int4"), name, X)
    assert "q.safetensors" in cli("export", "--data=missing", "--out", name, status=2).err
    assert not list(Path().iterdir())


def test_the_check_builds_the_model_that_the_origin_names(tmp_path):
    origin = Origin("lenet5", list("abc"), Preprocessing((1, 28, 28)))
    model = MODELS["lenet5"]((1, 28, 28), 3)
    x = torch.randn(2, 1, 28, 28)
    mpbench.export(mpbench.convert(model, "int8"), tmp_path / "kept", x, origin=origin)
    model.register_forward_pre_hook(lambda module, args: args[0] * 2)  # which no file holds
    with pytest.raises(InputError, match="other outputs"):
        mpbench.export(mpbench.convert(model, "int8"), tmp_path / "lost", x, origin=origin)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_without_an_origin_the_file_must_supply_the_weights(tmp_path):
    class Forgetful(Residual):
        def _load_from_state_dict(self, state, *arguments):
            state["fc.bias"] = self.fc.bias.detach().clone()
            super()._load_from_state_dict(state, *arguments)

    with pytest.raises(InputError, match="other outputs"):
        mpbench.export(mpbench.convert(Forgetful(), "int8"), tmp_path / "m", X)


@pytest.mark.parametrize(("name", "side"), [("googlenet", 32), ("inception_v3", 75)])
def test_an_inception_loads_with_its_own_input_transform(name, side, tmp_path):
    model = converted_inception(name, transform_input=True, aux_logits=name != "googlenet")
    x = torch.randn(1, 3, side, side)
    origin = Origin(f"torchvision:{name}", list("abc"), Preprocessing((3, side, side)))
    mpbench.export(model, tmp_path / "m", x, origin=origin)
    assert_same_bits(mpbench.load(tmp_path / "m")(x), model(x))


def sgd_step(model):
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()


@pytest.mark.parametrize("spec", [*REPEATABLE_SPECS.split(), "int4/int32", "int8:rz/int32"])
def test_a_loaded_model_exports_and_trains_as_a_converted_one(spec, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    converted = mpbench.convert(Mixed().eval(), spec)
    mpbench.export(converted, first, X)
    loaded = mpbench.load(first, Mixed())
    mpbench.export(loaded, second, X)
    assert second.read_bytes() == first.read_bytes()

    sgd_step(loaded)
    converted.load_state_dict(loaded.state_dict())
    assert_same_bits(loaded(X), converted(X))
    mpbench.export(loaded, second, X)
    assert second.stat().st_size == first.stat().st_size


@pytest.mark.parametrize("spec", ["int4:rz", "uint4", "nvfp4", "mxint8"])
def test_a_loaded_model_has_the_gradients_of_the_exported_one(spec, tmp_path):
    model = mpbench.convert(Mixed().eval(), spec)
    mpbench.export(model, tmp_path / "m", X)
    loaded = mpbench.load(tmp_path / "m", Mixed())
    model(X).square().sum().backward()
    loaded(X).square().sum().backward()
    for weight, expected in zip(loaded.parameters(), model.parameters(), strict=True):
        assert_same_bits(weight.grad, expected.grad)


@pytest.mark.parametrize("spec", ["uint4row", "uint8row", "int4:rz", "uint3", "nvfp4", "mxfp4"])
def test_a_loaded_table_rounds_only_the_rows_that_change(spec, tmp_path):
    table = mpbench.convert(nn.Embedding(6, 64), spec)
    rows = torch.arange(6)
    mpbench.export(table, tmp_path / "m", rows)
    loaded = mpbench.load(tmp_path / "m", nn.Embedding(6, 64))
    loaded.weight.data[2] = table.weight.data[2] = torch.randn(64)
    assert torch.equal(loaded(rows), table(rows))
    mpbench.export(table, tmp_path / "m", rows)
    mpbench.export(loaded, tmp_path / "again", rows)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "m").read_bytes()


def test_a_second_export_keeps_the_origin_while_it_is_true(tmp_path):
    origin = Origin("mlp", list("abc"), Preprocessing((3, 9, 9)))
    model = mpbench.convert(MODELS["mlp"]((3, 9, 9), 3), "int4")
    path = tmp_path / "m"
    mpbench.export(model, path, X, origin=origin)
    loaded = mpbench.load(path)
    mpbench.export(loaded, path, X)
    assert_same_bits(mpbench.load(path)(X), model(X))
    loaded.register_buffer("added", torch.ones(1))
    mpbench.export(loaded, path, X)
    assert mpbench.load(path, loaded).origin is None


def test_weights_that_are_passed_by_keyword_are_packed(tmp_path):
    class Keywords(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(input=x, weight=self.weight, bias=self.bias)

    mpbench.export(mpbench.convert(Keywords(9, 2), "int4"), tmp_path / "m", X)
    assert "weight:codes" in safetensors.torch.load_file(tmp_path / "m")


class TwoInputs(Residual):
    def forward(self, x, gain):
        return super().forward(x) * gain


class ImageList(Residual):
    def forward(self, images):
        return [{"logits": Residual.forward(self, image[None])} for image in images]

    def forward_features(self, x):
        return self.block(self.stem(x))


GAIN = torch.full((1,), 3.0)
IMAGES = [X[0, :, :7]]


@pytest.mark.parametrize(
    ("network", "args", "kwargs", "batch"),
    [
        (TwoInputs, (X, GAIN), {}, {"x": X, "gain": GAIN}),
        (TwoInputs, (), {"x": X, "gain": GAIN}, ({"x": X, "gain": GAIN}, None)),
        (TwoInputs, ({"x": X, "gain": GAIN},), {}, {"x": X, "gain": GAIN}),
        (ImageList, (IMAGES,), {}, (IMAGES, None)),
        (ImageList, (IMAGES,), {}, IMAGES),
    ],
)
def test_every_step_takes_any_signature(network, args, kwargs, batch, tmp_path):
    def run(model):
        return model(X, GAIN) if network is TwoInputs else model(IMAGES)[0]["logits"]

    folded = mpbench.fold_batch_norm(network(), *args, **kwargs)
    assert isinstance(folded.block[1], nn.Identity)
    model = mpbench.calibrate(mpbench.convert(folded, "int8", layers={"last": "int4"}), [batch])
    assert not torch.equal(run(model), run(mpbench.convert(folded, "int8", layers={"fc": "int4"})))
    mpbench.export(model, tmp_path / "m", *args, **kwargs)
    _, header = tensors_and_header(tmp_path / "m")
    assert header["folded"] == ["block.0", "block.1"]
    assert_same_bits(run(mpbench.load(tmp_path / "m", network())), run(model))


def test_the_command_checks_a_factorys_export_on_a_new_model(cli, small_data):
    flags = (
        "--data",
        small_data,
        "--grid=int8",
        "--fold-bn",
        "--in-chans=1",
        "--epochs=6",
        "--batch-size=16",
    )
    assert "not folded: 4" in cli("export", "--models=test_export:small_network", *flags).out
    assert isinstance(mpbench.load("model.safetensors", small_network())[1], nn.Identity)
    error = cli("export", "--models=test_export:Unrepeatable", *flags, status=2).err
    assert "other outputs" in " ".join(error.split())


def small_network(in_chans=1):
    return nn.Sequential(
        nn.Conv2d(in_chans, 4, 7, 7),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Linear(64, 10),
        nn.BatchNorm1d(10),
    )


class Unrepeatable(nn.Sequential):
    """It has a random constant that is not in its state."""

    def __init__(self, in_chans=1):
        super().__init__(*small_network(in_chans))
        self.shift = torch.rand(10)

    def forward(self, x):
        return super().forward(x) + self.shift
