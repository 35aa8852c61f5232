"""Runs a suite several times, and checks that its slowdowns repeat or are marked as noisy.

    python scripts/check_throughput.py --runs 5 imagenet-cnns --data ~/imagenet/val --limit 250

All other arguments go to `mpbench run`. Use an idle machine. The status is 1 if a check fails.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

LARGEST_DEVIATION = 0.15  # from a cell's median, unless the figure is marked
LARGEST_SHARE_MARKED = 0.1
LARGEST_TIME_ADDED = 0.1


@dataclass(frozen=True)
class Figure:
    """One cell's slowdown in one run."""

    slowdown: float
    noisy: bool


def run_suite(arguments: list[str], folder: Path) -> float:
    """Runs the suite into a folder, and returns the seconds that it took."""
    command = [sys.executable, "-m", "mpbench", "run", *arguments, "--out", str(folder)]
    start = time.perf_counter()
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.stdout + finished.stderr)
    return time.perf_counter() - start


def timing_seconds(folder: Path) -> float:
    """Adds up the work that a run did only to time it."""
    records = [json.loads(path.read_text()) for path in folder.glob("records/*.json")]
    return sum(record["measurements"]["timing_seconds"] for record in records)


def figures_of(folder: Path) -> dict[str, Figure]:
    """Reads each cell's slowdown. The baselines are left out, since theirs is always 1."""
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["format"] != "fp32"]
    return {
        f"{row['model']} {row['format']} seed {row['seed']}": Figure(
            float(row["slowdown"]), row["noisy"] == "True"
        )
        for row in rows
    }


def print_cells(cells: dict[str, list[Figure]]) -> int:
    """Prints a line for each cell, and counts the figures that stray without a mark."""
    width = max(map(len, cells))
    print(f"\n{'cell':{width}}  median  worst  unmarked  runs (? is marked)")
    strays = 0
    for name, figures in cells.items():
        middle = median(figure.slowdown for figure in figures)
        worst = max(abs(figure.slowdown / middle - 1) for figure in figures)
        unmarked = [abs(figure.slowdown / middle - 1) for figure in figures if not figure.noisy]
        strays += sum(deviation > LARGEST_DEVIATION for deviation in unmarked)
        runs = " ".join(f"{'?' if each.noisy else ' '}{each.slowdown:.2f}" for each in figures)
        print(
            f"{name:{width}}  {middle:6.2f}  {worst:5.0%}  {max(unmarked, default=0):8.0%} {runs}"
        )
    return strays


def main() -> None:
    """Runs the suite, prints the figures and exits with the verdict."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    options, arguments = parser.parse_known_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and its records would be reused")

    cells: dict[str, list[Figure]] = defaultdict(list)
    all_seconds = all_timing = 0.0
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(1, options.runs + 1):
            folder = Path(options.keep or temporary, f"run-{number}")
            seconds = run_suite(arguments, folder)
            timing = timing_seconds(folder)
            print(f"run {number}: {seconds:.1f} s, of which timing took {timing:.1f} s", flush=True)
            all_seconds += seconds
            all_timing += timing
            for name, figure in figures_of(folder).items():
                cells[name].append(figure)

    strays = print_cells(cells)
    marks = [figure.noisy for figures in cells.values() for figure in figures]
    marked = sum(marks) / len(marks)
    added = all_timing / (all_seconds - all_timing)
    print(f"\nUnmarked, and over {LARGEST_DEVIATION:.0%} from their median: {strays}")
    print(f"Marked: {marked:.1%} of {len(marks)} (at most {LARGEST_SHARE_MARKED:.0%})")
    print(f"Timing added {added:.1%} to the time (at most {LARGEST_TIME_ADDED:.0%})")
    sys.exit(int(strays > 0 or marked > LARGEST_SHARE_MARKED or added > LARGEST_TIME_ADDED))


if __name__ == "__main__":
    main()
