"""`explain` and `search` with tables of values, table multipliers, exact sums and adder trees."""

import itertools
import shlex

import numpy as np
import planted_faults
import pytest
import torch
from planted_faults import Planted, filled
from studies import saved_finding, unwrapped
from table_oracle import around
from torch import nn

import mpbench
from mpbench.analysis.candidates import candidates_for
from mpbench.analysis.causes import Cause, Part
from mpbench.analysis.editing import conversion_of
from mpbench.analysis.findings import LayerStudy
from mpbench.analysis.layers import _loss_scales
from mpbench.analysis.more_range import with_unbounded_sum
from mpbench.analysis.probe import Widths
from mpbench.analysis.tracing import Tracer
from mpbench.formats import TableFormat, parse_spec
from mpbench.formats.names import FORMATS
from mpbench.formats.parts import MULTIPLIERS, table_reader
from mpbench.formats.product_tables import ListedCircuit
from mpbench.formats.table_format import ValueTable
from mpbench.kernels.value_tables import staircase_of
from mpbench.ops.operands import Rounded
from mpbench.ops.precision import Precision
from mpbench.suite.entries import entries_of
from mpbench.suite.keys import Config

TABLES = {
    table.name: TableFormat(table)
    for table in (
        ValueTable("lacks_zero", (-1.0, -0.25, 0.25, 1.0)),
        ValueTable("quarters", tuple(count / 4 for count in range(-32, 32))),
    )
}
CODES = np.arange(256).astype(np.int8).astype(int)
COARSE_CODES = (CODES + 4) // 8 * 8
CIRCUITS = [
    ListedCircuit("coarse_inputs", np.outer(COARSE_CODES, CODES).astype(np.uint16)),
    ListedCircuit("five_bits", np.outer(COARSE_CODES, COARSE_CODES).astype(np.uint16)),
]


@pytest.fixture(autouse=True)
def _own_tables(registry, monkeypatch):
    monkeypatch.setattr(MULTIPLIERS, "_entries", MULTIPLIERS.entries())
    for name, target in TABLES.items():
        FORMATS.add(name, target)
    for circuit in CIRCUITS:
        MULTIPLIERS.add(circuit.name, table_reader(circuit))


def traced(layer, x, spec):
    model = mpbench.convert(layer, spec)
    with Tracer({}) as tracer:
        model(x)
    return tracer.errors


def traced_sum(spec, terms, x, weight):
    return traced(filled(nn.Linear(terms, 1, bias=False), weight), torch.full((1, terms), x), spec)


def by_staircase(target, x):
    staircase = staircase_of(target)
    places = np.searchsorted(staircase.starts(np.float32), x.numpy(), side="right")
    return torch.tensor(staircase.outputs[places], dtype=torch.float32)


@pytest.mark.parametrize("name", ["posit8", "hif8", "super3m2b1", "binary8p4ue", *TABLES])
def test_more_range_changes_only_what_was_past_the_range(name):
    spec = parse_spec(name)
    wider = with_unbounded_sum(spec).sum
    x = around(wider.table.values[1:-1])
    actual, unbounded = (by_staircase(target, x) for target in (spec.sum, wider))
    past = Rounded.of(x, actual, spec.sum).overflowed
    is_tie = torch.isin(x.double(), torch.tensor(staircase_of(wider).thresholds))
    assert torch.equal((actual != unbounded)[~is_tie], past[~is_tie])
    assert wider.largest > 2**20 * spec.sum.largest


@pytest.mark.parametrize(
    ("spec", "x", "weight", "worst", "share"),
    [
        ("posit8/fp32", 1, 2**-30, "weights underflow", "weights rise to the least value"),
        ("posit8/fp32", 2**30, 1, "inputs saturation", "inputs overflow"),
        ("hif8/fp32", 50000, 1, "inputs overflow", "inputs overflow"),
        ("binary8p4ue:sat/fp32", 1, -1, "weights saturation", "weights overflow"),
        ("lacks_zero/fp32", 0, 1, "inputs underflow", "inputs rise to the least value"),
        ("quarters/fp32", 1, 0.1, "weights underflow", "weights vanish"),
        ("posit8/fp32", 1, 2**-21, "weights precision", None),
        ("hif8/fp32", 40000, 1, "inputs precision", None),
    ],
)
def test_what_a_table_does_to_its_operands_is_named(spec, x, weight, worst, share):
    errors = traced_sum(spec, 4, float(x), weight)
    assert " ".join(errors.worst()) == worst
    lost = {name: percent for name, percent in errors.shares.items() if percent}
    assert lost == ({share: 100} if share else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "terms", "x", "weight", "worst"),
    [
        ("posit8", 512, 1, 1, "sums swamping"),
        ("posit8/quarters", 16, 1, 1, "sums saturation"),
        ("posit8/quarters", 16, 0.25, 0.25, "sums underflow"),
        ("posit8/quarters/posit16", 4, 4, 4, "products saturation"),
        ("posit8/hif8", 16, 128, 128, "sums overflow"),
        ("posit8/binary8p4ue:sat", 16, 1, -1, "sums saturation"),
        ("posit8/quire", 8, 2**12, 2**12, "sums saturation"),
        ("posit8/quire", 4500, 1, 1, "sums precision"),
        ("posit8:tree16", 16384, 1, 1, "sums swamping"),
        ("int8/trunc1/int17", 64, 1, 1, "sums saturation"),
    ],
)
def test_what_goes_wrong_in_a_sum_is_named(spec, terms, x, weight, worst):
    errors = traced_sum(spec, terms, float(x), weight)
    assert " ".join(errors.worst()) == worst
    left_range = worst in ("sums saturation", "sums overflow")
    assert errors.shares["sums overflow"] == (100 if left_range else 0)
    if "quire" in spec:
        assert errors.shares["terms swallowed"] == 0


@pytest.mark.parametrize(
    "operands", ["int8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("w8a8", "bfp8"))]
)
def test_a_multipliers_noise_is_its_gap_from_exact_products(operands):
    layer = nn.Conv2d(4, 6, 3, padding=1, groups=2)
    x = torch.randn(2, 4, 5, 5) + 1
    spec = f"{operands}/mitchell/int32"
    with torch.no_grad():
        gap = mpbench.convert(layer, spec)(x) - mpbench.convert(layer, f"{operands}/fp32")(x)
        expected = float(gap.square().sum() / layer(x).square().sum())
    errors = traced(layer, x, spec)
    assert errors.worst() == ("products", "approximation")
    assert errors.noises[errors.worst()] == pytest.approx(expected, rel=1e-3)
    assert {fault.part for fault in errors.noises} == {"inputs", "weights", "products"}
    assert 30 < errors.shares["products are inexact"] < 100


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["mxfp8_e4m3/b200", "nvfp4/b200", "fp16/mi300"])
def test_a_unit_that_keeps_many_bits_is_not_blamed_for_its_operands(spec):
    errors = traced(nn.Conv2d(40, 3, 2), torch.randn(2, 40, 3, 3) * 2**10, spec)
    assert errors.worst().part in ("inputs", "weights")
    others = [noise for (part, _), noise in errors.noises.items() if part in ("sums", "operands")]
    assert sum(others) < 1e-11


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["mxfp8_e4m3/b200", "fp16/mi300"])
def test_a_modelled_unit_swallows_terms_after_a_large_one(spec):
    layer = filled(nn.Linear(1024, 1, bias=False), 1)
    x = torch.ones(1, 1024)
    layer.weight.data[0, :32] = x[0, :32] = 2**14
    errors = traced(layer, x, spec)
    assert errors.worst() == ("sums", "swamping")
    assert errors.shares["terms swallowed"] > 90


def proposed(spec, part, cause, training=False):
    """Gives each remedy's entry by its words, for two layers with this fault."""
    mode = "train" if training else "eval"
    _, entry = entries_of(Config(models=["mlp"], out="runs", grid=[spec], mode=mode))
    excess = {Part.SUMS: 3} if (part, cause) == (Part.SUMS, Cause.SATURATION) else {}
    layer = LayerStudy("fc", 1, 1.0, Part(part), Cause(cause), {}, excess, [], 0, 0)
    return {each.words: each.entry for each in candidates_for(entry, [layer], training)}


@pytest.mark.parametrize(
    ("spec", "fault", "expected"),
    [
        ("int8/mitchell/int32", "products precision", "int8/int32"),
        (
            "int8/coarse_inputs/int32",
            "products precision",
            "int8/int32 int8/coarse_inputs:swapped/int32",
        ),
        (
            "int8/drum4/int17",
            "sums saturation",
            "int8/drum4/int20 int8/drum4/int32 int8/drum4/e8m23",
        ),
        ("w4a8/drum4/int32", "inputs precision", "w12a12/int32 w16a16/int32 w4a16/int32"),
        ("posit8/quire", "weights precision", "posit10/quire"),
        ("posit8/quire", "sums saturation", "posit8/exact posit10/quire posit8es3/quire"),
        ("fixed8.4/exact", "weights precision", ""),
        ("posit6@fp32/fp32", "weights precision", "posit8@fp32/fp32"),
        ("quarters/fp32", "weights underflow", "quarters:scaled"),
        ("hif8/fp32", "weights precision", ""),
        ("nf4@fp32", "weights precision", "int8:block64@fp32"),
        ("bf16:tree16", "sums swamping", "bf16:tree256 bf16/bf16/exact bf16/fp32"),
        ("posit16", "sums swamping", "posit16/quire posit16:chunk64 posit16:tree256 posit16/fp32"),
    ],
)
def test_the_other_specs_that_are_tried_suit_the_fault(spec, fault, expected):
    entries = proposed(spec, *fault.split()).values()
    conversions = [conversion_of(entry) for entry in entries if not entry.post_training_steps]
    specs = [conversion.spec.value for conversion in conversions if not conversion.layer]
    assert list(map(str, specs)) == [str(parse_spec(text)) for text in expected.split()]


@pytest.mark.parametrize(
    "spec",
    [
        "posit8",
        "posit5es1:sr",
        "posit10es3/quire",
        "posit8:rz/quire",
        "posit8@posit6:kahan",
        "hif8:tree4",
        "nf4",
        "nf4/e5m2",
        "binary8p4ue",
        "lacks_zero",
        "quarters:scaled/exact",
        "e4m3/e4m3/exact:out-e4m3",
        "int8/exact:out-fp16:sat",
        "e4m3/posit8",
        "w8a8/mitchell/int20:tree8",
        "int4/trunc2/fixed16.2",
        "bfp8/drum4/exact",
        "int8/drum4/fp16",
        "mxfp4/b200",
        "mxfp8_e4m3/b200",
        "fp16/mi200",
    ],
)
def test_the_text_of_every_remedy_means_what_was_measured(spec):
    parts = "inputs", "weights", "products", "sums"
    causes = "saturation", "underflow", "swamping", "precision"
    for fault in itertools.product(parts, causes, (False, True)):
        for entry in proposed(spec, *fault).values():
            conversion = conversion_of(entry)
            for changed in filter(None, (conversion.spec, conversion.backward)):
                assert parse_spec(changed.text) == changed.value


def test_a_posits_loss_scales_keep_it_away_from_its_coarse_ends():
    """posit8 has two fraction bits from 2^-8 to 2^8, and values from 2^-24 to 2^24."""
    assert _loss_scales(Precision.parse("posit8"), torch.tensor([2.0**-10]), 0) == (2, 18)


def test_a_quire_costs_its_width_and_a_multiplier_saves_by_its_error():
    def cost(spec):
        return Widths.of_forward(Precision.parse(spec)).total

    assert (cost("posit8"), cost("posit8/quire"), cost("int8/int32")) == (16, 8 + 128, 40)
    assert cost("int8/trunc10/int32") < cost("int8/trunc6/int32") < cost("int8/trunc2/int32") < 40
    # It rounds both factors to multiples of 8, which takes 3 bits off.
    assert cost("int8/five_bits/int32") == pytest.approx(37, abs=0.1)


def assert_flags_repeat_each_score(study, model, results):
    for trial in saved_finding("explain").remedies:
        study("run", model, *shlex.split(trial.flags))
        assert float(results()[1]["top1"]) == round(trial.score, 4), trial.flags


@pytest.mark.slow
def test_explain_blames_an_approximate_multiplier_and_mends_it(study, results):
    printed = study("explain", "WorstForMitchell", "--grid=int8/mitchell/int32").out
    assert "`suspect` (Linear) does the most harm, and its products" in unwrapped(printed)
    finding = saved_finding("explain")
    trials = {trial.words: trial for trial in finding.remedies}
    for words in (
        "exact products",
        "the worst layer on exact products",
        "bias correction alone, +bias",
    ):
        assert finding.score + 10 < finding.goal - 5 < trials[words].score
    assert trials["as it is"].bits < trials["the worst layer on exact products"].bits < 40
    assert_flags_repeat_each_score(study, "WorstForMitchell", results)


@pytest.mark.slow
def test_explain_keeps_a_swamped_posits_terms(study, results, monkeypatch):
    monkeypatch.setattr(planted_faults, "long_sums", lambda: Planted(copies=256), raising=False)
    printed = study("explain", "long_sums", "--grid=posit8", "--layer=match=fp32").out
    assert "`suspect` (Linear) does the most harm, and its sums are swamped" in unwrapped(printed)
    finding = saved_finding("explain")
    trials = {trial.words: trial for trial in finding.remedies}
    quire, tree = trials["exact products and a quire"], trials["a sum in trees of 256"]
    assert finding.score + 10 < min(quire.score, tree.score)
    assert trials["as it is"].bits == tree.bits < quire.bits
    assert_flags_repeat_each_score(study, "long_sums", results)


@pytest.mark.slow
def test_search_gives_exact_products_only_to_the_layer_that_needs_them(study):
    study("search", "WorstForMitchell", "--grid=int8/mitchell/int32,int8/int32", "--max-drop=6")
    best = saved_finding("search").best
    assert best.layers == {"int8/mitchell/int32": 2, "int8/int32": 1}
    assert best.cost < 38
