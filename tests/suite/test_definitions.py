"""A suite's own formats and multipliers, in each command."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import accuracy_figures
from own_arithmetic import COARSE, FIVE, SIGNED, new_name
from rich.console import Console
from studies import saved_finding

import mpbench
from mpbench.errors import InputError
from mpbench.formats import parse_format
from mpbench.formats.names import FORMATS
from mpbench.formats.parts import MULTIPLIERS
from mpbench.report.progress import ProgressDisplay
from mpbench.suite.config import load_config
from mpbench.suite.identity import identity_of
from mpbench.suite.plan import Run

MANUAL = Path(__file__).parents[2] / "docs" / "own-arithmetic.md"


@pytest.fixture
def own(cli, small_data):
    """Writes parts/own.yaml and its tables, and gives the names of a format and a multiplier."""
    values, products = new_name(), new_name()
    Path("parts").mkdir()
    np.savetxt("parts/values.txt", FIVE)
    np.save("parts/coarse.npy", COARSE)
    Path("parts/own.yaml").write_text(
        f"formats:\n  {values}: {{values: values.txt}}\n"
        f"multipliers:\n  {products}: {{table: coarse.npy, power: 0.25}}\n"
        f"grid: [{values}:scaled, int8/{products}/int32]\n"
        f"models: mlp\ndata: {small_data}\ndevice: cpu\nthreads: 1\nbatch_size: 16\nout: out\n"
    )
    return values, products


def load(text, **flags):
    Path("suite.yaml").write_text(f"include: quick\n{text}")
    return load_config("suite.yaml", flags)


def test_the_manuals_first_example(cli, small_data, results):
    example = MANUAL.read_text(encoding="utf-8").split("```yaml\n")[1]
    suite, _, rest = example.partition("```")
    command = re.search(r"mpbench (run (\S+))", rest)
    assert len(suite.splitlines()) + 1 < 15
    Path(command[2]).write_text(suite)
    printed = cli(*command[1].split(), "--data", small_data, "--device=cpu").out
    rows = results(f"mpbench-runs/{Path(command[2]).stem}")
    assert len(rows) > 2
    for row in rows:
        assert float(row["top1"]) > 25
        assert f"\n{row['format']} " in printed
        assert f"\n    {row['format']} " in rest


def test_includes_and_flags_add_names_and_paths_are_from_their_file(own):
    values, products = own
    inline, flagged, function = new_name(), new_name(), new_name()
    Path("suite.yaml").write_text(f"include: parts/own.yaml\nformats: {{{inline}: [-1, .5, 1e-5]}}")
    flags = {
        "formats": [f"{flagged}=parts/values.txt", f"{function}=torch:round,bits=5"],
        "multipliers": ["trunc4=power=2"],
    }
    config = load_config("suite.yaml", flags)
    assert list(config.formats) == [values, inline, flagged, function]
    assert list(config.multipliers) == [products, "trunc4"]
    assert parse_format(values).table.by_code == parse_format(flagged).table.by_code == tuple(FIVE)
    assert parse_format(function).bits == 5
    Path("elsewhere").mkdir()
    Path("elsewhere/again.yaml").write_text(config.as_yaml(out=config.out))
    assert load_config("elsewhere/again.yaml", {}) == config
    as_flags = {
        key: [f"{name}={definition}" for name, definition in getattr(config, key).items()]
        for key in flags
    }
    again = load_config(None, as_flags)
    assert (again.formats, again.multipliers) == (config.formats, config.multipliers)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("formats:\n  bad: [1, 1]", "line 3: the format 'bad': it has a duplicate"),
        ("formats:\n  bad: [1, nan]", "line 3: the format 'bad': it has NaN"),
        ("formats:\n  bad: [1, one]", "line 3: values: 'one' is not a number"),
        ("formats:\n  bad: {value: [1, 2]}", "line 3: there is no key 'value'.*'values'"),
        ("formats:\n  bad: {values: gone.npy}", "line 3: .*there is no file"),
        ("formats:\n  bad:", "line 3: bad: it should hold keys and values"),
        ("formats: [e4m3]", "line 2: formats: it should hold keys and values"),
        ("formats:\n  fp16: [1, 2]", "line 3: the name 'fp16' is taken"),
        ("formats:\n  bad: {function: 'torch:round'}", "line 3: .*needs `bits`"),
        ("formats:\n  bad: {function: round, bits: 4}", "as in 'package.module:f'"),
        ("formats:\n  bad: {function: 'torch:rond', bits: 4}", "did you mean 'round'"),
        ("formats:\n  bad: {function: 'gone:f', bits: 4}", "cannot import .*'gone'"),
        ("multipliers:\n  bad: {power: 1}", "line 3: the multiplier 'bad' needs a table"),
        ("multipliers:\n  trunc4: {power: -1}", "line 3: power: it should be greater"),
        ("multipliers:\n  bad: suite.yaml", "line 3: the multiplier 'bad': a table's file is"),
        ("overrides: {mlp: {formats: {}}}", "it is one for the whole suite"),
        ("formats: {both: [0, 1]}\nrecipes: {both: {spec: fp16}}", "cannot have the name of a"),
    ],
)
def test_a_bad_definition_is_refused_with_its_line(text, message, cli):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_second_suite_may_repeat_a_definition_but_not_change_it(cli):
    name = new_name()
    assert load(f"formats: {{{name}: [0, 1]}}") == load("", formats=[f"{name}=0,1"])
    with pytest.raises(InputError, match=r"--formats: the name .* taken by another definition"):
        load("", formats=[f"{name}=0,2"])


def test_a_faulty_function_stops_the_run_at_once(run):
    name = new_name()
    flags = [f"--formats={name}=torch:sum,bits=4", f"--grid={name}"]
    assert "torch:sum failed" in run(*flags, status=2).err
    assert not Path("mpbench-runs").exists()


def test_keys_follow_contents_and_not_paths_or_power(own, monkeypatch):
    values, products = own

    def keys(suite="parts/own.yaml", **flags):
        with monkeypatch.context() as patch:  # as if in a new process
            for registry in (FORMATS, MULTIPLIERS):
                patch.setattr(registry, "_entries", registry.entries())
                patch.setattr(registry, "_descriptions", registry.added_from_outside())
            run = Run.check(load_config(suite, flags | {"threads": torch.get_num_threads()}))
            group = run.group(0, ProgressDisplay(Console(quiet=True)))
            cells = [identity_of(group, entry, "").key for entry in group.plan.entries]
            return np.array([run.suite_id, *cells])

    def changed(**settings):
        return (keys(**settings) != first).tolist()

    first = keys()  # of the suite, and of the cells in fp32, the format and the multiplier
    shutil.copytree("parts", "moved")
    assert changed(suite="moved/own.yaml") == [False, False, False, False]
    assert changed(multipliers=[f"{products}=parts/coarse.npy"]) == [True, False, False, False]
    assert changed(formats=[f"{values}=-1,0,1"]) == [True, False, True, False]
    np.save("parts/coarse.npy", COARSE + 1)
    assert changed() == [True, False, False, True]


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_its_shards_and_the_saved_suite_agree(jobs, own, cli, results):
    values, products = own
    function = new_name()
    flags = [f"--formats={function}=torch:sign,bits=2", f"--layer=last={function}"]
    printed = cli("run", "parts/own.yaml", *flags, f"--jobs={jobs}").out
    rows = results("out")
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert (rows[1]["operands"], rows[2]["product"]) == (f"{values}:scaled", products)
    assert [row["multiplier_power"] for row in rows] == ["", "", "0.25"]
    assert float(rows[2]["multiplier_error"]) == abs(COARSE - np.outer(SIGNED, SIGNED)).mean()
    assert "mean error  power" in printed
    for shard in ("0/2", "1/2"):
        cli("run", "out/last-run.yaml", "--jobs=1", f"--shard={shard}", "--out=again")
    assert accuracy_figures(results("again")) == accuracy_figures(rows)
    shutil.rmtree("parts")
    cli("report", "out", "--out=report", "--write=html")
    assert "against the multiplier&#x27;s power" in Path("report/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_explains_flags_need_no_suite(number, own, cli, run, results):
    np.save("parts/coarse.npy", np.outer(SIGNED, SIGNED & ~31))  # coarse enough to need a remedy
    spec = [f"{own[0]}:scaled", f"int8/{own[1]}/int32"][number]
    cli("explain", "parts/own.yaml", f"--grid={spec}", "--out=mpbench-runs/default")
    finding = saved_finding("explain")
    flags = shlex.split(finding.origin.flags)
    assert flags.count("--formats") + flags.count("--multipliers") == 1
    assert any(word.startswith(f"{own[number]}=") for word in flags)
    trial = finding.remedies[0]
    run(*shlex.split(trial.flags), "--threads=1")
    assert float(results()[1]["top1"]) == round(trial.score, 4)


@pytest.mark.slow
def test_search_steps_and_export_take_them(own, cli, results):
    values, products = own
    cli("search", "parts/own.yaml", "--max-drop=100")
    assert "coarse.npy" in Path("out/best.yaml").read_text()
    cli("run", "out/best.yaml", "--threads=1")
    assert results("out")[1]["operands"] == f"{values}:scaled"
    cli("run", "parts/own.yaml", f"--grid={values}:scaled+ptq,int8/{products}/int32+ptq")
    assert [row["method"] for row in results("out")[1:]] == ["ptq", "ptq"]
    weights = next(Path("out/weights").glob("*.safetensors"))
    spec = f"int8/{products}/int32"
    cli("export", "parts/own.yaml", f"--grid={spec}", "--checkpoint", weights)
    assert mpbench.load("model.safetensors")(torch.randn(2, 1, 28, 28)).isfinite().all()


def test_fine_tuning_makes_up_for_a_multipliers_error():
    name = new_name()
    mpbench.register_multiplier(name, np.outer(SIGNED, SIGNED) // 2)
    layer, x = torch.nn.Linear(16, 4, bias=False), torch.randn(64, 16)
    target = layer(x).detach()
    narrow = mpbench.convert(layer, f"int8/{name}/int32")
    optimizer = torch.optim.SGD(narrow.parameters(), lr=2)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(narrow(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100
    torch.testing.assert_close(narrow.weight, 2 * layer.weight, rtol=0, atol=0.03)
