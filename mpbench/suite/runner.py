"""Runs a suite: models by grid, one record a cell, computing only what is missing."""

import copy
import json
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from mpbench.errors import InputError, first_line
from mpbench.files import write_text
from mpbench.formats import ARITHMETIC_VERSION, parse_spec
from mpbench.kernels.layer import strict_float32
from mpbench.optim.scaling import LossScaler
from mpbench.quant.convert import convert
from mpbench.quant.rules import Rules
from mpbench.suite.config import Config
from mpbench.suite.machine import choose_device, describe_machine, device_name
from mpbench.suite.records import Cell, Record, Store, key_of
from mpbench.suite.subjects import Subject, name_models, plan_subjects
from mpbench.train.evaluate import evaluate
from mpbench.train.fit import Schedule, Training, fit
from mpbench.train.loop import Advance
from mpbench.zoo.data import Data, Split
from mpbench.zoo.folders import open_image
from mpbench.zoo.inputs import Inputs
from mpbench.zoo.sources import load_data
from mpbench.zoo.weights import read_weights, save_weights, weights_digest

BASELINE = "fp32"


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def working(self, what: str, samples: int) -> AbstractContextManager[Advance]: ...

    def cell_ended(self, cell: Cell, record: Record, reused: bool) -> None: ...


@dataclass(frozen=True)
class Run:
    """A suite that has passed every check that needs no long work."""

    config: Config
    device: torch.device
    data: Data
    subjects: list[Subject]

    @classmethod
    def check(cls, config: Config) -> "Run":
        device, named = choose_device(config.device), name_models(config)
        data = load_data(config.data)
        data = replace(data, test=data.test.sample(config.limit, config.seed))
        for path in data.test.images if data.test.in_files else ():
            open_image(path, decode=False)
        return cls(config, device, data, plan_subjects(config, named, data))

    @property
    def store(self) -> Store:
        return Store(Path(self.config.out).expanduser())

    @property
    def specs(self) -> list[str]:
        return list(dict.fromkeys([BASELINE, *self.config.grid]))

    @property
    def schedule(self) -> Schedule:
        config = self.config
        return Schedule(config.epochs, config.batch_size, config.lr, config.seed)

    def execute(self, display: Display) -> None:
        folder = self.store.folder
        write_text(folder / "last-run.yaml", self.config.as_yaml())
        write_text(
            folder / "machine.json", json.dumps(describe_machine(self.device), indent=2) + "\n"
        )
        cells: list[Cell] = []
        for subject in self.subjects:
            with strict_float32(self.device):
                _ModelRun(self, subject, display).execute(cells)


@dataclass
class _ModelRun:
    """One model's row of cells, which share its weights and its decoded images."""

    run: Run
    subject: Subject
    display: Display

    def execute(self, cells: list[Cell]) -> None:
        store, network, failure = self.run.store, None, ""
        try:
            network = self._network()
        except Exception as error:  # whatever a model does wrong fails its own cells only
            failure = first_line(error)
        shared = self._shared_identity(network)
        identities = {spec: shared | self._arithmetic(spec) for spec in self.run.specs}
        baseline_key = key_of(identities[BASELINE])
        own = [Cell(self._columns(spec), key_of(i), baseline_key) for spec, i in identities.items()]
        cells += own
        store.write_cells(cells)
        for cell, (spec, identity) in zip(own, identities.items(), strict=True):
            record = store.read_record(cell.key)
            reused = record is not None and record.status != "failed"
            if record is None or not reused:
                record = Record(identity, "failed", failure)
                if network is not None:
                    record = self._attempt(network, spec, identity)
                store.write_record(record)
            self.display.cell_ended(cell, record, reused)

    def _rules(self, spec: str) -> tuple[str | None, dict[str, str]]:
        """The backward spec and the layer rules, neither of which touches the baseline."""
        config = self.run.config
        return (None, {}) if spec == BASELINE else (config.backward, config.layer)

    def _arithmetic(self, spec: str) -> dict[str, Any]:
        backward, layers = self._rules(spec)
        training = self.run.config.mode == "train"
        return {
            "spec": str(parse_spec(spec)),
            "backward": str(parse_spec(backward)) if backward and training else None,
            "rules": [[pattern, str(parse_spec(text))] for pattern, text in layers.items()],
        }

    def _columns(self, spec: str) -> dict[str, Any]:
        config, (backward, layers) = self.run.config, self._rules(spec)
        return {
            "model": self.subject.label,
            "format": spec,
            "mode": config.mode,
            "dataset": self.run.data.name,
            "seed": config.seed,
            **parse_spec(spec).spelled_out(),
            "backward": str(parse_spec(backward or spec)),
            "rules": "; ".join(f"{pattern}={text}" for pattern, text in layers.items()),
            "ops": "" if spec == BASELINE else "products",
        }

    def _model_identity(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "model": str(subject.model),
            "library": subject.model.library_version,
            "preprocessing": asdict(subject.preprocessing),
            "outputs": key_of({"outputs": subject.outputs}),
        }

    def _training_identity(self) -> dict[str, Any]:
        assert self.run.data.train is not None
        return {"data": self.run.data.train.fingerprint, **asdict(self.run.schedule)}

    def _shared_identity(self, network: nn.Module | None) -> dict[str, Any]:
        run = self.run
        return {
            "arithmetic_version": ARITHMETIC_VERSION,
            **self._model_identity(),
            "weights": None if network is None else weights_digest(network),
            "data": run.data.test.fingerprint,
            "training": self._training_identity() if run.config.mode == "train" else None,
            "seed": run.config.seed,
            # These decide the bits of PyTorch's own operations, and the throughput.
            "batch_size": run.config.batch_size,
            "device": device_name(run.device),
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
        }

    def _inputs(self, split: Split | None) -> Inputs:
        assert split is not None
        return Inputs(split, self.subject.preprocessing, self.subject.outputs)

    @cached_property
    def _test(self) -> Inputs:
        return self._inputs(self.run.data.test)

    @cached_property
    def _train(self) -> Inputs:
        return self._inputs(self.run.data.train)

    def _network(self) -> nn.Module:
        """The model as every cell starts from it."""
        run, subject = self.run, self.subject
        network = subject.create(run.config.seed).to(run.device)
        if subject.weights != "fresh" or run.config.mode == "train":
            return network
        key = key_of(self._model_identity() | self._training_identity())
        path = run.store.folder / "weights" / f"{subject.model.name}-{key[:12]}.safetensors"
        try:
            network.load_state_dict(read_weights(path)[0])
        except InputError:  # missing or damaged
            self.display.say(
                f"{subject.label} has no pretrained weights for {run.data.name}: "
                f"training it once in float32, to keep as {path}"
            )
            training = self._fit(network, "float32", LossScaler(1, dynamic=False))
            if training.divergence:
                raise InputError(
                    f"training in float32 diverged: {training.divergence}; lower --lr"
                ) from None
            save_weights(network, subject.preprocessing, path)
        return network

    def _fit(self, network: nn.Module, spec: str, scaler: LossScaler) -> Training:
        schedule, what = self.run.schedule, f"{self.subject.label}: training in {spec}"
        with self.display.working(what, schedule.epochs * len(self._train)) as advance:
            return fit(network, self._train, schedule, scaler, self.run.device, advance)

    def _scaler(self, spec: str) -> LossScaler:
        """Off for the baseline, and where an overflow in the backward pass would go unnoticed."""
        rules = Rules.parse(spec, *self._rules(spec))
        blind = any(one.backward.saturates for one in (rules.default, *rules.patterns.values()))
        return LossScaler(1, dynamic=False) if blind or spec == BASELINE else LossScaler()

    def _attempt(self, network: nn.Module, spec: str, identity: dict[str, Any]) -> Record:
        try:
            return self._compute(network, spec, identity)
        except Exception as error:  # a cell that fails is a row, and the others still run
            return Record(identity, "failed", first_line(error))

    def _compute(self, network: nn.Module, spec: str, identity: dict[str, Any]) -> Record:
        config, device = self.run.config, self.run.device
        model = (
            copy.deepcopy(network)
            if spec == BASELINE
            else convert(network, spec, *self._rules(spec))
        )
        torch.manual_seed(config.seed)
        training = self._fit(model, spec, self._scaler(spec)) if config.mode == "train" else None
        with self.display.working(f"{self.subject.label}: {spec}", len(self._test)) as advance:
            measured = asdict(evaluate(model, self._test, config.batch_size, device, advance))
        labels, predictions = measured.pop("labels"), measured.pop("predictions")
        measured |= asdict(training) if training else {}
        measured |= {
            "samples": len(labels),
            "batch_size": min(config.batch_size, len(self._train if training else self._test)),
            "device": str(device),
            "threads": torch.get_num_threads(),
        }
        error = measured.pop("divergence", "")
        return Record(identity, "diverged" if error else "ok", error, measured, labels, predictions)
