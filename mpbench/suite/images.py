"""One model's view of the data under one seed: samples to train, evaluate and calibrate on."""

from functools import cached_property
from typing import Any

from torch import Tensor

from mpbench.suite.subjects import Subject
from mpbench.zoo.batches import Coding, mean_image
from mpbench.zoo.data import Data, Split
from mpbench.zoo.inputs import Inputs, Preprocessing


class Images:
    def __init__(
        self, data: Data, subject: Subject, seed: int, earlier: "Images | None" = None
    ) -> None:
        """What the `earlier` seed decoded is kept, where its samples are the same."""
        self.data, self._seed = data, seed
        self._subject: Subject = subject
        earlier = earlier if earlier and earlier._subject is subject else None
        self.evaluated = data.test.sample(subject.config.limit, seed)
        self.test: Inputs = (
            earlier.test
            if earlier and earlier.evaluated is self.evaluated
            else self.inputs(self.evaluated)
        )
        self._train: Any = earlier._train if earlier else data.train and self.inputs(data.train)

    @property
    def train(self) -> Inputs:
        return self._train

    @cached_property
    def spare(self) -> Inputs:
        """The samples that scales and the mean image come from."""
        return self.inputs(self._spare[0])

    @property
    def spare_source(self) -> str:
        return f"{len(self._spare[0])} {self._spare[1]} samples"

    def coding(self, preprocessing: Preprocessing) -> Coding:
        return Coding(preprocessing, self._subject.config.data_dtype, self._mean_image)

    def identity(self, calibrates: bool) -> dict[str, Any]:
        config = self._subject.config
        spare = {"spare": self._spare[0].fingerprint} if calibrates or config.mean_image else {}
        return {"data_dtype": config.data_dtype, "mean_image": config.mean_image, **spare}

    @cached_property
    def _spare(self) -> tuple[Split, str]:
        count, left = (
            self._subject.config.calibration_samples,
            self.data.test.without(self.evaluated),
        )
        sources = {"training": self.data.train, "held-out": left, "evaluated": self.evaluated}
        name, split = next((name, split) for name, split in sources.items() if split)
        return split.sample(count, self._seed), name

    @cached_property
    def _mean_image(self) -> Tensor | None:
        return mean_image(self.spare) if self._subject.config.mean_image else None

    def inputs(self, split: Split) -> Inputs:
        return Inputs(split, self._subject.preprocessing, self._subject.outputs)
