"""Checks a call's suite, with its objects in the place of names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from mpbench.api.datasets import DataReader, GivenSplits, SpooledSplits, name_of
from mpbench.api.given_models import labelled_models
from mpbench.api.given_tasks import GivenTask, task_of_functions, try_functions, with_loss
from mpbench.api.request import Request
from mpbench.api.sources import spread_over
from mpbench.data.dataset import Data
from mpbench.data.given_targets import tensor_of
from mpbench.errors import InputError
from mpbench.models.contents import Contents
from mpbench.models.objects import GivenFactory, GivenModule
from mpbench.suite.group import Display
from mpbench.suite.identity import forget_last_group
from mpbench.suite.keys import Config
from mpbench.suite.plan import Labels, Run, for_study, label_models, with_implied_task
from mpbench.tasks.base import Task
from mpbench.tasks.registry import DEFAULT_TASK, find_task, standing_in

_TRIED_TARGETS = 16


@contextmanager
def checked_run(
    request: Request, display: Display, is_study: bool = False, tries_remedies: bool = False
) -> Iterator[Run]:
    """Plans and checks a suite. Its temporary files and any task of its own last for the block.

    Raises:
        InputError: Something would stop the suite later.
    """
    with ExitStack() as lasting:
        lasting.callback(forget_last_group)
        preparation = _Preparation(request, display, lasting)
        if is_study:
            preparation.config = for_study(preparation.config)
        else:
            request.check_stays_here()
        yield preparation.checked_run(tries_remedies)


class _Preparation:
    """Reads a call's objects in turn, and amends its `config` by what they show."""

    def __init__(self, request: Request, display: Display, lasting: ExitStack) -> None:
        self.config: Config = request.config
        self._request = request
        self._objects = request.objects
        self._display = display
        self._lasting = lasting

    def checked_run(self, tries_remedies: bool) -> Run:
        by_flag = self._request.replaces_models
        if not self._objects:
            return Run.check(self.config, by_flag, tries_remedies=tries_remedies)
        self._set(jobs=None)
        models = self._models()
        splits = self._splits()
        given_task = self._task_of_functions(models, splits)
        if given_task:
            self._stand_in(given_task)
        data = self._data(splits)
        # mpbench can have misread nothing here, so a model that only guesses is merely noted.
        # A detector may still number its labels or lay out its boxes otherwise than the targets do.
        is_detection = self._request.config.task == "detection"
        has_only_modules = all(isinstance(model, GivenModule) for model in models)
        is_stated = "allow_chance" in self.config.model_fields_set
        if splits and has_only_modules and not is_detection and not is_stated:
            self._set(allow_chance=True)
        run = Run.check(
            self.config,
            by_flag,
            data,
            tries_remedies,
            models if "models" in self._objects else None,
        )
        self._check_calibration_shape(run)
        if given_task:
            try_functions(run, given_task.task)
        return run

    def _set(self, **settings: object) -> None:
        self.config = self.config.model_copy(update=settings)

    def _models(self) -> Labels:
        """Finds the models, and any task that their names imply."""
        if "models" in self._objects:
            models = labelled_models(self._objects["models"])
            self._set(models=list(models.values()))
        else:
            models = label_models(self.config)
        for model, label in models.items():
            if isinstance(model, GivenModule | GivenFactory):
                self._note_if_unreadable(label, model.contents)
        self.config = with_implied_task(self.config, models)
        return models

    def _splits(self) -> SpooledSplits | None:
        if "data" not in self._objects:
            return None
        given = GivenSplits.of(self._objects["data"])
        self._set(data=name_of(given.test))
        batch_size = given.batch_size(self.config.mode)
        if batch_size and "batch_size" not in self.config.model_fields_set:
            self._set(batch_size=batch_size)
        return DataReader(self.config, self._display, self._lasting).splits(given)

    def _task_of_functions(self, models: Labels, splits: SpooledSplits | None) -> GivenTask | None:
        metric, loss = self._objects.get("metric"), self._objects.get("loss")
        if metric is None and loss is None:
            return None
        base: Task | None = find_task(self.config.task)
        targets = _first_targets(splits) if splits else torch.arange(_TRIED_TARGETS) % 2
        is_named = "task" in self.config.model_fields_set and self.config.task != DEFAULT_TASK
        if splits and not is_named and not _is_classification(models, splits, targets):
            base = None
        if base and metric is None:
            return with_loss(self.config.task, base, loss)
        return task_of_functions(metric, loss, self._request.higher_is_better, base, targets)

    def _stand_in(self, given: GivenTask) -> None:
        self._note_if_unreadable("the task", given.contents)
        self._lasting.enter_context(standing_in(given.name, given.task, given.contents.digest))
        self._set(task=given.name)

    def _data(self, splits: SpooledSplits | None) -> Data | None:
        """Gives the suite's data, or None if all of it is named."""
        if "calibration_data" not in self._objects:
            return splits.as_data(find_task(self.config.task)) if splits else None
        reader = DataReader(self.config, self._display, self._lasting)
        calibration = reader.calibration(self._objects["calibration_data"])
        self._set(calibration_data=calibration.name)
        task = find_task(self.config.task)
        if splits:
            data = splits.as_data(task)
        else:
            data = task.load_data(self.config.data, self.config.class_map)
        return replace(data, calibration=calibration)

    def _check_calibration_shape(self, run: Run) -> None:
        if "calibration_data" not in self._objects or run.data.calibration is None:
            return
        shape = tuple(run.data.calibration.split.images[0].load().shape)
        for model in (plan.model for plan in run.plans):
            expected = tuple(model.preprocessing.input_size)
            if shape != expected and not model.preprocessing.keeps_shapes:
                raise InputError(
                    f"calibration_data has inputs of shape {shape}, and {model.label} gets "
                    f"{expected}; give samples, or a DataLoader of their batches"
                )

    def _note_if_unreadable(self, what: str, contents: Contents) -> None:
        if contents.unreadable:
            self._display.say(
                f"No earlier result is reused for {what}, since it reaches {contents.unreadable}, "
                "whose contents cannot be read."
            )


def _first_targets(splits: SpooledSplits) -> Tensor:
    places = spread_over(len(splits.test), _TRIED_TARGETS)
    targets = [tensor_of(splits.test.target(place), "a target for metric=") for place in places]
    return torch.stack([target for target in targets if target.shape == targets[0].shape])


def _is_classification(models: Labels, splits: SpooledSplits, targets: Tensor) -> bool:
    """Tells whether the targets are class numbers, and each module has several logits."""
    if targets.ndim != 1 or targets.is_floating_point() or targets.dtype == torch.bool:
        return False
    input_size = splits.test.kept(0).shape
    modules = (model for model in models if isinstance(model, GivenModule))
    shapes = (module.output_shape(input_size) for module in modules)
    return all(len(shape) == 1 and shape[0] > 1 for shape in shapes)
