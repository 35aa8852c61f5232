"""`explain` and `search` with post-training steps."""

import shlex
from pathlib import Path

import pytest
import torch
import yaml
from studies import saved_finding

from mpbench.analysis.causes import Part
from mpbench.analysis.probe import Probe
from mpbench.transforms.base import Fitting

FEW = ["--calibration-samples=32"]


@pytest.fixture
def fits(monkeypatch):
    """Lists the purpose and the scoring set of each fit that a study makes."""
    fits = []
    build_model = Probe.build_model

    def spy(probe, entry, scoring_set, fitting=Fitting.DEPLOYED):
        if entry.post_training_steps:
            fits.append((fitting, scoring_set))
        return build_model(probe, entry, scoring_set, fitting)

    monkeypatch.setattr(Probe, "build_model", spy)
    return fits


def test_steps_that_work_win_over_wider_integers(study, results, fits):
    study("explain", "uneven_channels", "--grid=int8", *FEW)
    finding = saved_finding("explain")
    assert finding.remedy.flags.startswith(("--grid int8+ptq", "--grid int8+equalize"))
    assert finding.remedy.bits == finding.remedies[0].bits
    assert any(trial.flags.startswith("--grid int16") for trial in finding.remedies)
    assert len(fits) == 2  # those that cost no bits, since one of them leaves no harm
    study("run", "uneven_channels", *shlex.split(finding.remedy.flags))
    assert float(results()[1]["top1"]) == round(finding.remedy.score, 4)


def test_the_flags_of_a_fitted_entrys_remedies_repeat_them(study, results, fits):
    study("explain", "planted", "--grid=w2a3+ptq", *FEW)
    trials = saved_finding("explain").remedies
    assert trials[0].flags.startswith("--grid w2a3+ptq")
    assert len(fits) <= 2 + 5
    for trial in trials:
        assert ("+ptq" in trial.flags) != trial.words.endswith("cast directly")
        study("run", "planted", *shlex.split(trial.flags))
        assert float(results()[1]["top1"]) == round(trial.score, 4), trial.flags


def test_rewritten_weights_are_measured_against_the_original_ones(study, no_remedies):
    rules = ["--layer=match=int3@fp32"]
    study("explain", "planted", "--grid=e8m23/fp32+gptq", *rules, *FEW)
    (layer,) = saved_finding("explain").layers
    assert layer.part is Part.WEIGHTS
    assert layer.harm > 0
    assert 5 < layer.snr_alone == pytest.approx(layer.snr_so_far)
    assert layer.snr_alone < 60
    assert layer.shares["weights vanish"] > 1


def test_a_layer_is_not_blamed_for_making_up_for_another(study, no_remedies):
    study("explain", "planted", "--grid=int16+ptq", "--layer=match=int2@fp32", *FEW)
    worst, *others = saved_finding("explain").layers
    assert worst.name == "match"
    assert all(layer.snr_alone > 60 > layer.snr_so_far for layer in others)


def test_a_gain_that_is_folded_into_a_layer_is_no_noise(study, no_remedies):
    study("explain", "uneven_channels", "--grid=int8+equalize", *FEW)
    assert all(layer.snr_so_far > 25 for layer in saved_finding("explain").layers)


@pytest.mark.parametrize("with_training_split", [True, False])
def test_search_fits_apart_from_what_it_scores_as_run_does(
    with_training_split, cli, small_data, validation_only, results, fits
):
    data = small_data if with_training_split else validation_only
    model = ["--models=planted_faults:planted", "--pretrained", "--in-chans=1", "--data", data]
    cli("search", *model, "--grid=w2a2+ptq,w8a8", "--max-drop=4", *FEW, "--out=found")
    for _, scoring_set in fits:
        calibration, scored = (
            samples.pixels(torch.arange(len(samples)))
            for samples in (scoring_set.calibration, scoring_set.scored)
        )
        assert not (calibration[:, None] == scored).flatten(2).all(2).any()
    halves = 1 if with_training_split else 2
    assert len(fits) <= 2 + halves * (1 + 4)

    finding = saved_finding("search")
    assert [[*point.layers] for point in finding.points if point.uniform] == [
        ["w2a2+ptq"],
        ["w8a8"],
    ]
    assert set(finding.best.layers) == {"w2a2+ptq", "w8a8+ptq"}
    assert yaml.safe_load(Path("found/best.yaml").read_text())["grid"][0].endswith("+ptq")
    cli("run", "found/best.yaml")
    drop = (finding.best.drop + finding.best.held_out_drop) / 2
    assert float(results("found")[1]["top1_diff"]) == pytest.approx(-drop)


def test_search_stops_when_the_cheapest_spec_fits(study, fits):
    study("search", "planted", "--grid=w4a8+bias,w8a8+bias", "--max-drop=50", "--cost=bytes", *FEW)
    assert len(fits) == 2
    cheapest, wider = saved_finding("search").points
    assert cheapest.layers == {"w4a8+bias": 4}
    assert wider.cost / 2 < cheapest.cost < wider.cost  # their scales are as wide


def test_a_training_step_is_not_studied_on_rewritten_weights(study):
    error = study("explain", "planted", "--grid=int8+ptq", "--mode=train", status=2).err
    assert "leave them out, or use --mode eval" in " ".join(error.split())
