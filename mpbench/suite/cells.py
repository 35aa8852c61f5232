"""Computes the cells of one model and seed, which share their weights and decoded images."""

import hashlib
import re
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from mpbench.deploy.calibration import calibrate, scaled_inputs
from mpbench.deploy.exports import weight_bytes
from mpbench.deploy.fold import fold_batch_norm
from mpbench.deploy.native import to_native
from mpbench.errors import DamagedFileError, InputError, first_line
from mpbench.formats import ARITHMETIC_VERSION
from mpbench.formats.settings import parse_optimizer_formats
from mpbench.optim import OptimMP
from mpbench.optim.scaling import INITIAL_SCALE
from mpbench.optim.wage import WageSGD, convert_to_wage, squared_error
from mpbench.quant.audit import audit
from mpbench.quant.convert import convert, copy_of, sparing_generators
from mpbench.quant.lookup import fallbacks
from mpbench.suite.entries import Entry
from mpbench.suite.images import Images
from mpbench.suite.machine import device_name
from mpbench.suite.records import Cell, Record, Store, key_of
from mpbench.suite.subjects import Subject
from mpbench.train.checkpoint import read_checkpoint
from mpbench.train.evaluate import evaluate
from mpbench.train.loop import Advance, logits_of
from mpbench.train.schedule import Schedule
from mpbench.train.utils import History, trainer
from mpbench.zoo.batches import Coding, InOrder, Shuffled
from mpbench.zoo.models import FactoryModel, source_digest
from mpbench.zoo.weights import Weights, read_weights, save_weights, weights_digest

_LEAST_TIMED_SECONDS = 0.2
_AUDITED_SAMPLES = 2
_FLOAT32 = Entry("float32")


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def working(self, what: str, samples: int) -> AbstractContextManager[Advance]: ...

    def cell_ended(self, cell: Cell, record: Record, reused: bool) -> None: ...


def simulated(subject: Subject, network: nn.Module, entry: Entry) -> nn.Module:
    """A copy of `network` in the entry's arithmetic."""
    if entry.is_baseline:
        return copy_of(network)
    if entry.wage:
        return convert_to_wage(network, entry.wage)
    if entry.fold_bn:
        network = fold_batch_norm(network, subject.example().to(next(network.parameters()).device))
    return (
        to_native(network, entry.native) if entry.native else convert(network, **entry.conversion())
    )


@dataclass
class CellGroup:
    subject: Subject
    seed: int
    images: Images
    device: torch.device
    store: Store
    display: Display

    @property
    def training(self) -> bool:
        return self.subject.config.mode == "train"

    @cached_property
    def schedule(self) -> Schedule:
        config = self.subject.config
        usual = 0.001 if config.opt.startswith("adam") else 0.05
        lr = config.lr or (usual if self.subject.weights in ("fresh", "untrained") else usual / 10)
        return replace(Schedule(*(getattr(config, f.name) for f in fields(Schedule))), lr=lr)

    def columns(self, entry: Entry) -> dict[str, Any]:
        config, data = self.subject.config, self.images.data
        place = {"model": self.subject.label, "mode": config.mode, "dataset": data.name}
        return {**place, "seed": self.seed, **entry.columns()}

    def identity(self, entry: Entry, weights: str | None) -> dict[str, Any]:
        """All that decides a cell's numbers. `weights` is a digest of those that it starts from."""
        training = self._training_identity() if self.training else None
        return {
            "arithmetic_version": ARITHMETIC_VERSION,
            **self._model_identity,
            "weights": weights,
            "data": self.images.evaluated.fingerprint,
            **self.images.identity(entry.calibrated_by not in (None, "dynamic")),
            "training": training,
            **({"wage_lr": self.subject.config.wage_lr} if entry.wage else {}),
            "seed": self.seed,
            **entry.identity(self.training),
            # These decide the bits of PyTorch's own operations, and the throughput.
            "batch_size": self.subject.config.batch_size,
            "device": device_name(self.device),
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
        }

    def network(self) -> tuple[nn.Module, str]:
        """The model as every cell starts from it, and the digest of its weights."""
        subject = self.subject
        network = subject.create(self.seed).to(self.device)
        if subject.needs_training and not self.training:
            key = key_of(
                self._model_identity
                | {"start": self._digest(network), "training": self._training_identity()}
            )
            try:
                network.load_state_dict(read_weights(self._weights_path(_FLOAT32, key)).state)
            except DamagedFileError:
                self._train_once(network, key)
        return network, self._digest(network)

    def attempt(self, network: nn.Module, entry: Entry, identity: dict[str, Any]) -> Record:
        try:
            return self._compute(network, entry, identity)
        except Exception as error:  # a cell that fails is a row, and the others still run
            return Record(identity, "failed", first_line(error))

    def _digest(self, network: nn.Module) -> str:
        """A user's model has no version, so its classes' sources and its answers stand for one."""
        if not isinstance(self.subject.model, FactoryModel):
            return weights_digest(network)
        with torch.no_grad(), sparing_generators(network):
            torch.manual_seed(0)
            answers = logits_of(network.eval(), self.subject.example(2).to(self.device))
        modules = {base.__module__ for m in network.modules() for base in type(m).__mro__}
        sources = sorted(map(source_digest, modules))
        return key_of({"own": [weights_digest(network), answers.tolist(), sources]})

    @cached_property
    def _model_identity(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "model": str(subject.model),
            "library": subject.model.library_version,
            "preprocessing": asdict(subject.preprocessing),
            "outputs": hashlib.sha256(repr(subject.outputs).encode()).hexdigest()[:32],
        }

    def _training_identity(self) -> dict[str, Any]:
        assert self.images.data.train is not None
        data = self.images.data.train.fingerprint
        return {"data": data, "seed": self.seed, **asdict(self.schedule)}

    def _name(self, entry: Entry, key: str) -> str:
        words = f"{self.subject.model.name}-{entry.label}-seed{self.seed}"
        return f"{re.sub(r'[^A-Za-z0-9.-]+', '_', words)[:120]}-{key[:12]}"

    def _weights_path(self, entry: Entry, key: str) -> Path:
        return self.store.folder / "weights" / f"{self._name(entry, key)}.safetensors"

    def checkpoint_path(self, key: str) -> Path:
        return self.store.folder / "checkpoints" / f"{key}.pt"

    def _coding(self, entry: Entry) -> Coding:
        own = self.subject.preprocessing
        halves = (0.5,) * own.input_size[0]  # WAGE's inputs lie between -1 and 1
        if entry is _FLOAT32:
            return Coding(own)
        return self.images.coding(replace(own, mean=halves, std=halves) if entry.wage else own)

    def _test_batches(self, entry: Entry) -> InOrder:
        return InOrder(self.images.test, self.schedule.batch_size, self._coding(entry))

    def _train_once(self, network: nn.Module, key: str) -> None:
        self.display.say(
            f"{self.subject.label} has no pretrained weights for {self.images.data.name}: "
            f"training it once in float32, to keep as {self._weights_path(_FLOAT32, key)}"
        )
        divergence = self._train(network, _FLOAT32, key).divergence
        self.checkpoint_path(key).unlink()
        if divergence:
            raise InputError(f"training in float32 diverged: {divergence}; lower --lr")

    def _train(self, model: nn.Module, entry: Entry, key: str) -> History:
        """Goes on from the checkpoint of a run that was stopped, and saves the weights."""
        config, schedule = self.subject.config, self.schedule
        coding = self._coding(entry)
        batches = Shuffled(self.images.train, config.batch_size, coding, self.seed, config.augment)
        optimizer = schedule.optimizer(model.parameters())
        if entry.wage:
            optimizer = WageSGD(model.parameters(), entry.wage, config.wage_lr)
        elif entry.opt_spec:
            formats = parse_optimizer_formats(entry.opt_spec)
            optimizer = OptimMP(optimizer, **{f"{name}_quant": f for name, f in formats.items()})
        scale: Any = {"dynamic": "auto", "off": None}.get(str(entry.loss_scale), entry.loss_scale)
        dynamic = scale == "auto"
        scale = INITIAL_SCALE if dynamic and entry.native == "native-fp16" else scale
        logs = self.store.folder / "tensorboard" / self._name(entry, key)
        done = resumable_epochs(self.checkpoint_path(key))
        what = f"{self.subject.label}: training in {entry.label}"
        if done:
            self.display.say(f"{what} goes on after epoch {done}")
        with self.display.working(what, (schedule.epochs - done) * batches.samples) as advance:
            history = trainer(
                model,
                batches,
                self._test_batches(entry) if self.training else None,
                schedule.epochs,
                optimizer=optimizer,
                device=self.device,
                init_scale=scale,
                dynamic_scale=dynamic,
                loss=squared_error if entry.wage else nn.functional.cross_entropy,
                lr_factor=schedule.factor,
                checkpoint=self.checkpoint_path(key),
                log_dir=logs if config.tensorboard else None,
                progress=advance,
            )
        if not history.divergence:
            weights = Weights(model.state_dict(), coding.preprocessing, self.class_names())
            save_weights(self._weights_path(entry, key), weights)
        return history

    def class_names(self) -> list[str]:
        """Of each of the model's outputs."""
        subject = self.subject
        known = subject.model.pretrained_classes if subject.weights == "pretrained" else []
        names = dict(
            [*enumerate(known), *zip(subject.outputs, self.images.data.classes, strict=True)]
        )
        return [names.get(i, f"unused {i}") for i in range(subject.classes)]

    def served(self, model: nn.Module, entry: Entry) -> nn.Module:
        """A trained model as it is evaluated."""
        if entry.eval_spec:
            model = convert(model, **entry.conversion(evaluating=True))
        if entry.calibration == "dynamic" or not scaled_inputs(model):
            return model
        batches = InOrder(self.images.spare, self.schedule.batch_size, self._coding(entry))
        return calibrate(model, batches, entry.calibration, entry.percentile)

    def _compute(self, network: nn.Module, entry: Entry, identity: dict[str, Any]) -> Record:
        config, key = self.subject.config, key_of(identity)
        torch.manual_seed(self.seed)
        model, test = simulated(self.subject, network, entry), self._test_batches(entry)
        coverage, example = 100.0, self.subject.example(_AUDITED_SAMPLES).to(self.device)
        if not (entry.is_baseline or entry.native):
            counted = audit(model.train(self.training), example, backward=self.training)
            coverage = counted.coverage
            if counted.escapes:
                cause = f"products escaped the simulation: {'; '.join(counted.escapes[:3])}"
                return Record(identity, "failed", cause, {"mac_coverage": coverage})
        history = self._train(model, entry, key) if self.training else History()
        model = self.served(model, entry)
        what = f"{self.subject.label}: {entry.label}"
        with self.display.working(what, len(test.inputs)) as advance:
            seconds = 0 if self.training else _LEAST_TIMED_SECONDS
            measured = asdict(evaluate(model, test, self.device, advance, seconds))
        labels, predictions = measured.pop("labels"), measured.pop("predictions")
        if self.training:
            measured |= {"samples_per_sec": history.samples_per_sec, "epochs": list(history)}
        batched = self.images.train if self.training else labels
        measured |= {
            "mac_coverage": coverage,
            "weight_bytes": self._weight_bytes(model, entry, example[:1]),
            "fallbacks": "; ".join(f"{name}={to}" for name, to in fallbacks(model).items()),
            "data_dtype": config.data_dtype,
            "samples": len(labels),
            "batch_size": min(config.batch_size, len(batched)),
            "device": str(self.device),
            "threads": torch.get_num_threads(),
        }
        if method := entry.calibrated_by:
            measured["calibration"] = (
                method if method == "dynamic" else f"{method} on {self.images.spare_source}"
            )
        if self.images.data.synthetic:
            measured |= dict.fromkeys(("top1", "top5", "top1_tied", "nonfinite"))
            labels = predictions = []
        error = history.divergence
        return Record(identity, "diverged" if error else "ok", error, measured, labels, predictions)

    def _weight_bytes(self, model: nn.Module, entry: Entry, example: torch.Tensor) -> int:
        if entry.wage:
            return sum(-(-w.numel() * entry.wage.weights // 8) for w in model.parameters())
        return weight_bytes(model, example)


def resumable_epochs(checkpoint: Path) -> int:
    """A damaged checkpoint is removed, so that its run starts again."""
    try:
        return len(read_checkpoint(checkpoint)["loop"]["history"][0])
    except DamagedFileError:
        checkpoint.unlink(missing_ok=True)
        return 0
