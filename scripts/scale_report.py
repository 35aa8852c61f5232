"""Measures resuming and reporting 10,000 cells, and peak memory over many cells and more data."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console

from mpbench.report.progress import ProgressDisplay
from mpbench.suite.config import load_config
from mpbench.suite.ledger import Ledger
from mpbench.suite.plan import Run
from mpbench.suite.starting_weights import StartingWeights

GRID = "e2-8m1-20/e5-8m10,e2-8m1-20/e5-7m11,e5m1-19"  # 999 specs, beside the baseline
MANY = {"models": "mlp", "grid": GRID, "seed": "0,1,2,3,4,5,6,7,8,9"}


@dataclass(frozen=True)
class Cost:
    """What one command took, from its start to its end."""

    cpu_seconds: float
    peak_mib: float


def measure(*arguments: object) -> Cost:
    """Runs `mpbench` with these arguments in a new process, and returns what that took."""
    command = [sys.executable, "-m", "mpbench", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def fill_records() -> None:
    """Gives each cell a copy of its baseline's real record, so that none has to be computed."""
    measure("run", "--models", MANY["models"], "--seed", MANY["seed"], "--grid=fp32", "--out=many")
    run = Run.check(load_config(None, MANY | {"out": "many"}))
    ledger = Ledger(run, ProgressDisplay(Console(quiet=True)))
    real = [run.store.read_record(cell.key) for cell in run.store.read_cells()]
    for number, (group, record) in enumerate(zip(run.groups(ledger.display), real, strict=True)):
        assert record is not None
        for task in ledger.enter(number, group, StartingWeights(group).digest()):
            run.store.write_record(replace(record, identity=task.identity))


def write_images(folder: Path, count: int) -> None:
    """Writes a data set of so many copies of one small image, all of one ImageNet class."""
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    (folder / "n01443537").mkdir(parents=True)
    for number in range(count):
        Image.fromarray(np.roll(pixels, number)).save(folder / "n01443537" / f"{number}.jpg")


def main() -> None:
    """Prints each measurement. The runs and the images go in the current folder."""
    fill_records()
    flags = [f"--{key}={value}" for key, value in MANY.items()]
    resuming = measure("run", *flags, "--out=many")
    print(f"Resuming 10,000 cells: {resuming.cpu_seconds:.0f} s of CPU time")
    reporting = measure("report", "many")
    print(f"Reporting them: {reporting.cpu_seconds:.0f} s of CPU time")
    measure("run", "--models=lenet5", "--grid=e5m10/fp32")  # so that no later run trains the model
    for grid, cells in (("e5m1-9/fp32", 10), ("e2-6m1-20/fp32", 100)):
        cost = measure("run", "--models=lenet5", "--grid", grid)
        print(f"{cells} cells: {cost.peak_mib:.0f} MiB")
    for count in (500, 5000):
        folder = Path(str(count))
        write_images(folder, count)
        cost = measure(
            "run",
            "--models=timm:mobilenetv3_small_100",
            "--grid=fp16",
            "--allow-chance",
            "--data",
            folder,
        )
        print(f"{count:,} images: {cost.peak_mib:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
