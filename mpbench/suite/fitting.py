"""Has a task fit a model to the data, where either may be an object from Python."""

from dataclasses import replace

from mpbench.data.dataset import Data
from mpbench.data.inputs import profile_of
from mpbench.data.masks import Mask
from mpbench.errors import InputError
from mpbench.models.objects import GivenModule
from mpbench.models.settings import ModelRequest
from mpbench.models.under_test import ModelUnderTest
from mpbench.tasks.base import Task


def fit_model(task: Task, request: ModelRequest, data: Data) -> ModelUnderTest:
    """Fits a model. A module's weights count as trained, and ready inputs get no preprocessing."""
    architecture, settings = request.architecture, request.settings
    if isinstance(architecture, GivenModule):
        settings = replace(settings, pretrained=not settings.checkpoint)
    if not data.test.is_ready:
        return task.fit(replace(request, settings=settings), data)
    as_given = profile_of(replace(data, train=None)).preprocessing
    assert as_given is not None
    if settings.checkpoint and len(as_given.input_size) == 3:  # so that no size need be guessed
        channels, height, width = as_given.input_size
        settings = replace(settings, input_size=(channels, height, width))
    if isinstance(architecture, GivenModule) and data.numbered and not settings.num_classes:
        count = _class_count(architecture, data, as_given.input_size)
        settings = replace(settings, num_classes=count)
    model = task.fit(replace(request, settings=settings), data)
    if model.preprocessing.keeps_shapes:  # the task lets the inputs differ in size
        as_given = replace(as_given, crop_mode=model.preprocessing.crop_mode)
    return replace(model, preprocessing=as_given)


def _class_count(module: GivenModule, data: Data, input_size: tuple[int, ...]) -> int | None:
    """Counts the classes of a module's logits, since the targets need not reach its last."""
    annotations = data.test.annotations
    has_masks = annotations is not None and isinstance(annotations[0], Mask)
    if annotations is not None and not has_masks:
        return None
    shape = module.output_shape(input_size)
    if len(shape) != (3 if has_masks else 1) or shape[0] < len(data.classes):
        raise InputError(
            f"{module} gives outputs of shape {shape}, and not a logit for each of the labels 0 to "
            f"{len(data.classes) - 1}; for another kind of model, give task= or metric="
        )
    return shape[0]
