"""The remedies of `explain` suit the cause, and their flags repeat their figures."""

import shlex
from pathlib import Path

import pytest
from studies import saved_finding, unwrapped

from mpbench.analysis import explain
from mpbench.analysis.candidates import candidates_for
from mpbench.analysis.causes import Cause, Part
from mpbench.analysis.editing import conversion_of
from mpbench.analysis.findings import LayerStudy
from mpbench.formats import parse_spec
from mpbench.formats.settings import LayerSettings
from mpbench.suite.entries import entries_of
from mpbench.suite.keys import Config


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--grid=e4m3fn:scaled/fp16", "its sums overflow", "e4m3fn:scaled/e6m9"),
        ("--grid=fp8-hybrid/fp16 --mode=train", "sums overflow", "fp8-hybrid/e6m9"),
        ("--grid=int8/int17", "its sums saturate", "int8/int2"),
    ],
)
def test_sums_that_leave_their_range_get_a_wider_one(flags, cause, remedy, study):
    printed = study("explain", "mlp", "--batch-size=16", *flags.split()).out
    assert cause in unwrapped(printed)
    assert printed.splitlines()[-1].split()[1].startswith(remedy)


def assert_flags_repeat_each_score(run, results):
    for trial in saved_finding("explain").remedies:
        run(*shlex.split(trial.flags))
        assert float(results()[1]["top1"]) == round(trial.score, 4), trial.flags


@pytest.mark.parametrize("with_training_split", [True, False])
def test_printed_flags_repeat_their_figures(
    with_training_split, cli, small_data, validation_only, results, monkeypatch
):
    monkeypatch.setattr(explain, "MOST_SAMPLES", 90)
    data = small_data if with_training_split else validation_only
    model = ["--models=planted_faults:planted", "--pretrained", "--in-chans=1", "--data", data]
    settings = "--calibration=percentile --percentile=70.1234567 --calibration-samples=24 --seed=3"
    cli("explain", *model, "--grid=int4", *settings.split())
    assert "--percentile 70.1234567" in saved_finding("explain").remedies[0].flags
    assert_flags_repeat_each_score(lambda *flags: cli("run", *model, *flags), results)


def test_flags_carry_a_recipes_formats_and_drop_hidden_rules(study, results):
    Path("suite.yaml").write_text(
        "models: [mlp]\ngrid: [mine]\nout: mpbench-runs/default\n"
        "recipes: {mine: {spec: fp16/fp32, weight: e2m1, layer: {'mat*': input=e5m2}}}\n"
    )
    study("explain", "planted", "suite.yaml")
    trials = {trial.words: trial.flags for trial in saved_finding("explain").remedies}
    assert "mat*=weight=e2m1,input=e5m2" in trials["as it is"]
    assert "mat*" not in trials["the worst layer kept in fp32"]
    assert_flags_repeat_each_score(lambda *flags: study("run", "planted", *flags), results)


def test_advice_for_training_can_be_followed(study, no_remedies):
    printed = study("explain", "planted", "--mode=train", "--grid=e2m1/fp32").out
    assert "none of those tried helped" in printed
    assert "mpbench search" not in printed
    advised = study("explain", "planted", *shlex.split(printed.splitlines()[-1])).out
    assert "needs no remedy" in unwrapped(advised)


def conversions_proposed(parts, cause, training=False, **settings):
    """Gives each direct cast's conversion by its words, for a layer at fault in each part."""
    _, entry = entries_of(Config(models=["mlp"], out="runs", **settings))
    layers = [
        LayerStudy(f"fc{number}", 1, 1.0, part, cause, {}, {}, [], snr_alone=0, snr_so_far=0)
        for number, part in enumerate(parts)
    ]
    candidates = candidates_for(entry, layers, training)
    direct = [candidate for candidate in candidates if not candidate.needs_fit]
    return {candidate.words: conversion_of(candidate.entry) for candidate in direct}


@pytest.mark.parametrize(
    ("spec", "parts", "expected"),
    [
        ("w4a4", [Part.WEIGHTS, Part.INPUTS], ["w6a6", "w8a8", "w8a4", "w4a8"]),
        ("w4a8", [Part.WEIGHTS], ["w6a8", "w8a8"]),
        ("int4:sr", [Part.INPUTS], ["int6:sr", "int8:sr", "int4:sr@int8:sr"]),
        ("w4a8/int20:wrap", [Part.WEIGHTS], ["w6a8/int22:wrap", "w8a8/int24:wrap"]),
        ("int4:block32@fp32", [Part.WEIGHTS], ["int6:block32@fp32", "int8:block32@fp32"]),
        ("int4@fp32", [Part.INPUTS], []),
        ("int8/int20", [Part.SUMS], []),
    ],
)
def test_wider_integers_follow_the_faults(spec, parts, expected):
    proposed = conversions_proposed(parts, Cause.PRECISION, grid=[spec])
    wider = [conversion.spec for words, conversion in proposed.items() if "-bit" in words]
    assert [spec.value for spec in wider] == [parse_spec(text) for text in expected]
    assert all(parse_spec(spec.text) == spec.value for spec in wider)


@pytest.mark.parametrize(
    ("part", "words", "expected"),
    [
        (Part.WEIGHTS, "one more exponent bit for the weights", "e4m2@e4m3"),
        (Part.INPUTS, "one more exponent bit for the inputs", "e3m2@e5m3"),
        (Part.WEIGHTS, "a scale for the weights and a float32 sum", "e3m2:scaled@e4m3"),
        (Part.SUMS, "a float32 sum", "e3m2@e4m3/fp32"),
    ],
)
def test_mixed_floats_change_on_the_side_at_fault(part, words, expected):
    proposed = conversions_proposed([part], Cause.UNDERFLOW, grid=["e3m2@e4m3"])
    assert proposed[words].spec.text == expected


def test_a_remedy_for_the_backward_pass_names_no_weights():
    settings = {"grid": ["e3m2@e4m3/fp32"], "mode": "train"}
    proposed = conversions_proposed([Part.GRADIENTS], Cause.UNDERFLOW, training=True, **settings)
    assert proposed["in the backward pass, one more exponent bit"].backward.text == "e5m3/fp32"


@pytest.mark.parametrize(
    ("spec", "words", "text"),
    [
        ("e4m3fn/h100:out-fp16", "float32 results from the matrix unit", "e4m3fn/h100"),
        ("e4m3fn/h100", "promotion to float32 every 128 terms", "e4m3fn/h100:promote128"),
    ],
)
def test_a_changed_matrix_unit_keeps_its_gpus_name(spec, words, text):
    changed = conversions_proposed([Part.SUMS], Cause.SWAMPING, grid=[spec])[words].spec
    assert changed.text == text
    assert changed.value == parse_spec(text)


def test_float32_biases_reach_every_rule_and_keep_its_spelling():
    rules = {"a": "fp32", "b": "fp16", "c": "bias=e2m1,output=bf16"}
    conversions = conversions_proposed([Part.BIASES], Cause.PRECISION, grid=["e4m2"], layer=rules)
    changed = conversions["biases in float32"].layer
    assert {pattern: rule.text for pattern, rule in changed.items()} == {
        "a": "fp32",
        "b": "fp16,bias=fp32",
        "c": "bias=fp32,output=bf16",
        "*": "bias=fp32",
    }
    assert all(rule.value == LayerSettings.parse(rule.text) for rule in changed.values())
