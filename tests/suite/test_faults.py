"""Whatever happens to a run, what it had finished is kept."""

import errno
import os
import random
import resource
import shutil
import signal
import struct
import time
import zlib
from pathlib import Path

import pytest
import torch
from helpers import (
    Residual,
    accuracy_figures,
    assert_same_weights,
    change_last_byte,
    start,
    wait_until,
)

import mpbench
from mpbench.conversion.convert import precisions_in
from mpbench.models.small import mlp
from mpbench.suite import identity, workers
from mpbench.suite.worker_process import Advanced


class Stuck(Residual):
    """Once it is converted, it stays in one kernel for minutes."""

    def forward(self, x):
        if precisions_in(self):
            a = torch.randn(4000, 4000)
            mpbench.matmul(a[:1, :1], a[:1, :1], "e4m2:kahan")
            Path("stuck").touch()
            mpbench.matmul(a, a.repeat(1, 4), "e4m2:kahan")
        return super().forward(x)


@pytest.fixture
def training(small_data):
    """The command of a small training in which much is random."""
    specs = ["--grid=e5m4:sr,e4m3fn/e6m5:sr", "--opt-spec=e8m7:sr"]
    flags = ["--augment=crop", "--mode=train", "--threads=1", "--device=cpu"]
    return ["run", "--models=mlp", "--data", small_data, *specs, *flags]


def group_is_gone(process):
    """Tells whether all of a process's group have ended, counting zombies as ended."""
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group_id = status.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(group_id) == process.pid and state != "Z":
            return False
    return True


@pytest.mark.parametrize(
    ("kills", "epochs"), [(3, 12), pytest.param(20, 150, marks=pytest.mark.slow)]
)
def test_a_run_that_is_killed_at_random_ends_as_a_whole_one(kills, epochs, cli, training, results):
    training = [*training, f"--epochs={epochs}"]
    draw = random.Random(0)
    finished = {}
    cli(*training, "--out=whole")
    for turn in range(kills):
        jobs = ["--jobs=1"] if turn % 3 == 1 else []
        worker_start_seconds = 4 if jobs else 0
        Path("killed/machine.json").unlink(missing_ok=True)
        # With a cache of its own, so that it is caught compiling too.
        run = start(*training, *jobs, "--out=killed", env={"MPBENCH_CACHE": "cache"})
        wait_until(Path("killed/machine.json").exists)
        time.sleep(draw.uniform(0, 2.5) + worker_start_seconds)
        run.kill()
        run.communicate()
        wait_until(lambda run=run: group_is_gone(run), seconds=20)
        records = {path: path.read_bytes() for path in Path("killed").glob("records/*.json")}
        assert finished.items() <= records.items()
        finished = records
    last_run = start(*training, "--out=killed", env={"MPBENCH_CACHE": "cache"})
    last_run.communicate()
    assert last_run.returncode == 0
    assert accuracy_figures(results("killed")) == accuracy_figures(results("whole"))
    assert_same_weights("whole", "killed")


def test_a_worker_that_loses_its_parent_fails_no_cell(cli, training, monkeypatch):
    def hang_up(worker, message):
        """Leaves the worker to find the pipe closed before it learns that its parent is dead."""
        if isinstance(message, Advanced):
            worker.connection.close()
            worker._process.join()
            raise KeyboardInterrupt

    monkeypatch.setattr(workers._Worker, "_handle", hang_up)
    printed = cli(*training, "--epochs=1000", "--jobs=1", status=130)
    assert not list(Path().glob("*/*/records/*"))
    assert "Traceback" not in printed.err


def test_a_closed_pipe_stops_a_run_and_fails_no_cell(small_data, tmp_path):
    run = start("run", "--models=mlp", "--data", small_data, "--device=cpu", cwd=tmp_path)
    run.stderr.close()  # before the run says that it trains the model
    assert run.wait() == 1
    assert list(tmp_path.glob("*/*/suites/*"))
    assert not list(tmp_path.glob("*/*/records/*"))


@pytest.mark.parametrize("jobs", [[], ["--jobs=1"]])
def test_ctrl_c_stops_a_long_kernel(jobs, cli, small_data):
    flags = ["--models=test_faults:Stuck", "--pretrained", "--data", small_data, "--grid=e4m2"]
    run = start("run", *flags, "--allow-chance", *jobs, "--device=cpu", "--threads=1")
    wait_until(Path("stuck").exists)
    time.sleep(1)
    os.killpg(run.pid, signal.SIGINT)
    said = run.communicate(timeout=20)[1]  # far less than the kernel takes
    assert run.returncode == 130
    assert "the same command goes on" in said
    assert "Traceback" not in said
    wait_until(lambda: group_is_gone(run), seconds=5)
    assert "1 more cell(s)" in cli("report", "mpbench-runs/default", "--write=none").out


def test_two_runs_at_once_share_one_folder(cli, training, results):
    runs = [start(*training, "--epochs=8") for _ in range(2)]
    for run in runs:
        run.communicate()
    assert [run.returncode for run in runs] == [0, 0]
    cli(*training, "--epochs=8", "--out=alone")
    assert accuracy_figures(results()) == accuracy_figures(results("alone"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("writes", [0, 3, 6, 9])
def test_a_disk_that_stops_taking_writes(code, writes, cli, training, results, monkeypatch):
    writes_left = writes
    real_fsync = os.fsync

    def fsync(file):
        nonlocal writes_left
        if writes_left == 0:
            raise OSError(code, os.strerror(code))
        writes_left -= 1
        real_fsync(file)

    cli(*training, "--epochs=2", "--out=whole")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        line = cli(*training, "--epochs=2", status=2).err.splitlines()[-1]
    assert os.strerror(code) in line
    assert "mpbench-runs/default" in line
    assert not list(Path().rglob("*.tmp"))
    cli(*training, "--epochs=2")
    assert accuracy_figures(results()) == accuracy_figures(results("whole"))


def test_a_truncated_checkpoint_is_trained_again(cli, training, results):
    cli(*training)
    before = accuracy_figures(results())
    record = next(Path().glob("*/*/records/*"))
    record.rename(record.parents[1] / "checkpoints" / f"{record.stem}.pt")
    assert "1 cells computed" in cli(*training).err
    assert accuracy_figures(results()) == before


def test_other_weights_data_or_arithmetic_are_other_records(cli, small_data, monkeypatch):
    shutil.copytree(small_data, "data")
    flags = ["run", "--models=mlp", "--data=data", "--grid=fp16", "--checkpoint=w.pt"]
    flags.append("--allow-chance")

    def other_data():
        change_last_byte("data/t10k-images-idx3-ubyte")

    def other_weights():
        torch.save(mlp((1, 28, 28), 10).state_dict(), "w.pt")

    def other_arithmetic():
        monkeypatch.setattr(identity, "ARITHMETIC_VERSION", 0)

    for change in (other_weights, other_weights, other_data, other_arithmetic):
        change()
        assert "2 cells computed" in cli(*flags).err
        assert "0 cells computed" in cli(*flags).err


def test_an_image_past_the_limit_is_refused_under_a_cap_on_memory(tmp_path):
    def chunk(kind, body):
        length = struct.pack(">I", len(body))
        checksum = struct.pack(">I", zlib.crc32(kind + body))
        return length + kind + body + checksum

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 9000, 9000, 16, 6, 0, 0, 0))
    (tmp_path / "n01443537").mkdir()
    (tmp_path / "n01443537" / "vast.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")
    )
    flags = ["--models=resnet18", "--data", tmp_path, "--device=cpu", "--threads=1"]
    run = start("run", *flags, cwd=tmp_path, preexec_fn=cap_memory)
    assert "vast.png (ValueError: it has over 80 million pixels)" in run.communicate(timeout=100)[1]
