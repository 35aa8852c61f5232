"""A run computes again whatever was changed or damaged since its record was written."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import change_last_byte

import mpbench
from mpbench.models.small import mlp
from mpbench.suite import workers


def save_weights(seed):
    torch.manual_seed(seed)
    torch.save(mlp((1, 28, 28), 10).state_dict(), "w.pt")


def test_more_classes_are_trained_and_scored_afresh(run):
    run("--grid=fp16")
    again = run("--grid=fp16", "--num-classes=1000").err
    assert "training it once" in again
    assert "2 cells computed" in again


def test_close_percentiles_are_two_records(run, results):
    flags = ["--grid=int8", "--calibration=percentile"]
    run(*flags, "--percentile=100")
    assert "1 cells computed" in run(*flags, "--percentile=99.99999").err
    assert results()[1]["calibration"].startswith("percentile 99.99999 on")


@pytest.mark.parametrize("damage", ["truncate", "delete", "flip"])
def test_trained_weights_are_checked_before_their_record_is_reused(damage, run):
    flags = ["--mode=train", "--epochs=1", "--grid=fp16"]
    run(*flags)
    path = next(Path().glob("mpbench-runs/default/weights/*fp16*"))
    whole = path.read_bytes()
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(whole[:200] if damage == "truncate" else whole[:-1] + b"\x7f")
    assert "1 cells computed" in run(*flags).err
    assert path.read_bytes() == whole


def test_weights_that_were_trained_once_are_checked_too(run):
    run("--grid=fp16")
    (path,) = Path().glob("mpbench-runs/default/weights/*")
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + b"\x7f")
    assert "0 cells computed" in run("--grid=fp16").err
    assert path.read_bytes() == whole


def test_a_record_that_was_altered_is_made_again(run, results):
    run("--grid=fp16")
    before = [row["top1"] for row in results()]
    first, second = Path().glob("mpbench-runs/default/records/*")
    record = json.loads(first.read_text())
    second.write_text(json.dumps(record))
    record["metrics"][0][1] += 1  # the value of the first metric
    first.write_text(json.dumps(record))
    assert "2 cells computed" in run("--grid=fp16").err
    assert [row["top1"] for row in results()] == before


@pytest.mark.parametrize("change", ["weights", "data"])
@pytest.mark.parametrize("folders", [("out", "out"), ("a", "b")])
def test_rows_that_a_later_shard_outdates_are_left_out(change, folders, run, cli, small_data):
    shutil.copytree(small_data, "data")
    save_weights(seed=1)

    def run_shard(index):
        flags = ["--grid=fp16,bf16", "--checkpoint=w.pt", "--allow-chance", f"--shard={index}/2"]
        run(*flags, "--out", folders[index], data="data")
        existing = [folder for folder in folders if Path(folder).exists()]
        return " ".join(cli("report", *existing, "--write=csv").out.split())

    run_shard(0)
    assert "outdated" not in run_shard(1)
    if change == "weights":
        save_weights(seed=2)
    else:
        change_last_byte("data/t10k-images-idx3-ubyte")
    assert f"mlp in fp16, seed 0 (other {change})" in run_shard(0)
    assert mpbench.load_results(*set(folders)).format.tolist() == ["fp32", "bf16"]
    assert "outdated" not in run_shard(1)
    assert len(mpbench.load_results(*set(folders))) == 3


def test_a_worker_refuses_weights_that_changed_after_the_key_was_made(run, results, monkeypatch):
    save_weights(seed=1)
    begin = workers._Worker.begin

    def replace_the_checkpoint(worker, job):
        if not Path("replaced").exists():
            Path("replaced").touch()
            save_weights(seed=2)
        begin(worker, job)

    monkeypatch.setattr(workers._Worker, "begin", replace_the_checkpoint)
    run("--grid=fp32", "--checkpoint=w.pt", "--allow-chance", "--jobs=1", status=1)
    assert "changed while the suite was running" in results()[0]["error"]


def test_a_dry_run_sees_that_the_checkpoint_changed(run):
    flags = ["--grid=fp32", "--checkpoint=w.pt", "--allow-chance"]
    save_weights(seed=1)
    run(*flags)
    assert "0 of 1 cells to compute" in run(*flags, "--dry-run").out
    save_weights(seed=2)
    assert "1 of 1 cells to compute" in run(*flags, "--dry-run").out
