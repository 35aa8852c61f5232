"""The other commands, bad input to all of them, and the package's shape."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import RELEASED_RUN

import mpbench
from mpbench.diagnostics import bench
from mpbench.diagnostics.timing import Comparison

# A folder imports only from those before it.
ORDER = """
    errors attributes fingerprints files heap torch_internals pickling
    migrations formats kernels ops conversion quant optim transforms data
    models tasks training exporting suite analysis diagnostics report api cli
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --grid e4m2,e5m100", "--grid: bad spec 'e5m100'.*did you mean 'e5m23'"),
        ("run --models lenet", "did you mean 'lenet5'"),
        ("run --models timm:resnet18.a1", "did you mean 'timm:resnet18.a1"),
        ("run --models tim:resnet18", "did you mean 'timm:'"),
        ("run --models nothing*", "there is no model"),
        ("run --models lenet5 --layer conv=fp32", "in lenet5, .*did you mean 'conv[12]'"),
        ("run --layer fc", "a rule is PATTERN=SPEC"),
        ("run --data cifar", "did you mean 'cifar-10'"),
        ("run imagenet-cnns", "give --data a folder"),
        ("run --data .", "holds no data set"),
        ("run --device cpus", "did you mean 'cpu'"),
        ("run --epochs many", "--epochs: it should be a valid integer"),
        ("run --mode test", "'eval' or 'train'"),
        ("run --checkpoint none.pt", "no checkpoint file"),
        ("run --models torchvision:alexnet", "cannot take 3x28x28 images.*--img-size"),
        ("run --grid wage", "wage needs --mode train"),
        ("run --grid wage:2-8 --mode train", "as in 'wage:2-8-8-8'"),
        ("run --grid wage --mode train", "in lenet5, WAGE has no biases"),
        ("run --models timm:* --grid e2-8m1-23", "more than 100,000 cells"),
        ("run --grid e4m2 e5m10", "takes its specs with commas"),
        ("run --grid half", "did you mean 'fp16'"),
        ("run --shard 3/3", "I from 0 to N - 1"),
        ("run --launcher slurm --partition a;b", "only letters"),
        ("run --partition gpu", "need --launcher slurm"),
        ("search --grid e4m2,fp16", "takes one model"),
        ("explain --grid fp32", "nothing to explain"),
        ("accumulators --grid fp32", "no accumulator to size"),
        ("accumulators --grid int8,mxfp4", "mxfp4 has no accumulator to size: PyTorch adds"),
        ("accumulators --grid fp16/a100", "a matrix unit's widths"),
        ("accumulators --grid e4m3/exact", "an exact sum is as wide"),
        ("accumulators --grid posit8", "posit8 is a table of values"),
        ("accumulators --grid native-fp16", "native-fp16 has no spec"),
        ("accumulators --grid int8 --mode train", "use --mode eval"),
        ("run quik", "did you mean 'quick'"),
        ("report .", "not the output folder"),
        ("formats e4m2:rn", "there is no option"),
        ("models zzz", "no model matches"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, arguments, message):
    (line,) = cli(*arguments.split(), status=2).err.splitlines()
    assert re.search(f"^error: .*{message}", line), line
    assert not list(Path().iterdir())


def test_a_bad_pivot_gets_one_line_and_leaves_nothing(cli):
    (line,) = cli("report", RELEASED_RUN, "--pivot=top", "--out=report", status=2).err.splitlines()
    assert re.search("^error: .*did you mean 'top[15]'", line), line
    assert not list(Path().iterdir())


def test_help_formats_and_report_do_not_import_torch(tmp_path):
    run_with_findings = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    for arguments in (["--help"], ["run", "--help"], ["formats"], ["report", run_with_findings]):
        command = [sys.executable, "-X", "importtime", "-m", "mpbench", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert "torch" not in imported


def test_formats_spells_a_spec_out(cli):
    words = " ".join(cli("formats", "e4m3fn/fp16:sr:chunk8").out.split())
    assert all(part in words for part in ("exact", "stochastically", "runs of 8", "448", "2^-24"))
    for line in cli("formats").out.splitlines():
        assert len(line) <= 80
        assert "\\" not in line
    assert "reaches 200704: past e5m10" in cli("formats", "e4m3fn:scaled/fp16").out
    assert "reaches" not in cli("formats", "e4m3fn:scaled/e6m9,int8/int16").out


def test_models_lists_all_three_libraries(cli):
    assert {"lenet5", "timm:resnet18", "torchvision:resnet18"} <= set(cli("models").out.split())
    assert "timm:resnet18.a1_in1k" in cli("models", "resnet18.*").out.split()


def test_doctor_checks_a_case_and_says_how_to_mend_a_fault(cli, monkeypatch):
    assert "equal the exact reference" in cli("doctor").out
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "apt install g++" in " ".join(cli("doctor", status=1).out.split())


def test_bench_saves_its_figures_with_the_machine(cli, monkeypatch):
    monkeypatch.setattr(bench, "PRODUCT", (40, 24, 32))
    monkeypatch.setattr(bench, "_in_new_process", lambda spec: 1)
    monkeypatch.setattr(bench, "_ON_PYTORCH", ["int8"])
    monkeypatch.setattr(bench, "_RESNET_TARGETS", {"bench_codebook/fp32": (2, 1.3)})
    monkeypatch.setattr(bench, "_MOBILE_TARGETS", {"int8": (2, 1.3)})
    monkeypatch.setattr(bench, "MOBILENETS", ["test_efficientnet"])
    monkeypatch.setattr(bench, "_IMAGE_SIZE", (3, 64, 64))
    monkeypatch.setattr(bench, "RESNET", "test_resnet")
    monkeypatch.setattr(bench, "MOBILENET", "test_efficientnet")
    printed = cli("bench", "--rounds=1", "--no-pretrained", "--device=cpu")
    saved = json.loads(Path("mpbench-bench.json").read_text())
    assert saved["machine"]["device"] in printed.out
    assert len(saved["comparisons"]) > 20
    assert all(Comparison(**fields).ratio > 0 for fields in saved["comparisons"])


def test_folders_import_in_one_direction():
    package = Path(mpbench.__file__).parent
    order = ORDER.split()
    for path in package.glob("*/**/*.py"):
        if path.parent.name == "migrations":  # old files may hold objects of any folder
            continue
        nodes = ast.walk(ast.parse(path.read_text()))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        used = {name.split(".")[1] for name in modules if name.startswith("mpbench.")}
        assert used <= set(order[: order.index(path.relative_to(package).parts[0]) + 1]), path


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mpbench", "report", RELEASED_RUN]
    with open(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (1, b"")
