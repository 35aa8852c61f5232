"""Fixtures that all the tests may use."""

import csv
import os
from pathlib import Path

import ninja
import numpy as np
import pytest
import torch
from PIL import Image

from mpbench.cli import main
from mpbench.data.arrays import read_subset
from mpbench.data.sources import load_data
from mpbench.formats.names import FORMATS
from mpbench.training import timing

# Each worker has about one core, and OpenMP's threads would spin against the others.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# mmasim builds an extension when it is imported, and the environment may not have been activated.
os.environ["PATH"] += os.pathsep + ninja.BIN_DIR

FIXTURES = Path(__file__).with_name("fixtures")
RELEASED_RUN = FIXTURES / "released" / "run"
SHARED_IMAGES = Path(__file__).parents[2] / "shared" / "data" / "imagenet-250"


def pytest_runtest_setup(item):
    """Skips the tests marked `gpu` where there is none."""
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on a GPU if there is one."""
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(timing, "_FREE_SECONDS", 0)
    threads = torch.get_num_threads()

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        torch.set_num_threads(threads)
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err + printed.out
        return printed

    return run


@pytest.fixture
def run(cli, small_data):
    """Runs `mpbench run` on the CPU, by default with the smallest model and data."""

    def run(*flags, status=0, models="mlp", data=small_data):
        return cli("run", "--models", models, "--data", data, "--device=cpu", *flags, status=status)

    return run


@pytest.fixture
def results(tmp_path):
    """Reads the rows of a run's results.csv."""

    def read(folder="mpbench-runs/default"):
        with (tmp_path / folder / "results.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture
def study(cli, small_data):
    """Runs a command on the CPU, with `mlp` or with a model from planted_faults.py."""

    def study(command, model, *flags, status=0):
        model_flags = ["--models=mlp"]
        if model != "mlp":
            model_flags = [f"--models=planted_faults:{model}", "--pretrained", "--in-chans=1"]
        return cli(
            command, *model_flags, "--data", small_data, "--device=cpu", *flags, status=status
        )

    return study


@pytest.fixture
def no_remedies(monkeypatch):
    """Leaves `explain` no remedy to try."""
    monkeypatch.setattr("mpbench.analysis.remedies.candidates_for", lambda *_: [])


@pytest.fixture
def validation_only(small_data, tmp_path):
    """The test images in class folders, with nothing else to calibrate on."""
    test = load_data(str(small_data), None).test
    for number, (image, label) in enumerate(zip(test.images, test.labels, strict=True)):
        folder = tmp_path / "val" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(folder / f"{number}.png")
    return tmp_path / "val"


def _write_idx(path, array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
    path.write_bytes(header + array.astype(np.uint8).tobytes())


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """320 training and 100 test images of Fashion-MNIST, as IDX files."""
    folder = tmp_path_factory.mktemp("small")
    data = read_subset()
    splits = {"train": data.train.sample(320, 0), "t10k": data.test.sample(100, 0)}
    for prefix, split in splits.items():
        _write_idx(folder / f"{prefix}-images-idx3-ubyte", split.images[:, 0])
        _write_idx(folder / f"{prefix}-labels-idx1-ubyte", split.labels)
    return folder


@pytest.fixture
def registry(monkeypatch):
    """Takes back the formats that a test registers. Parsed text is cached, so use new names."""
    monkeypatch.setattr(FORMATS, "_entries", FORMATS.entries())
    monkeypatch.setattr(FORMATS, "_descriptions", FORMATS.added_from_outside())
