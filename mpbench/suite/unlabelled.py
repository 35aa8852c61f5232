"""Stands calibration data in for a labelled data set, for an export that was given none.

An export scores nothing. It needs a data set only to name the classes, and trained weights can do
that too.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.class_maps import output_classes
from mpbench.data.dataset import Data, Split
from mpbench.errors import InputError
from mpbench.models.base import Model, synsets
from mpbench.models.recorded import read_recorded
from mpbench.models.registry import find_models
from mpbench.models.weights import read_weights
from mpbench.suite.keys import Config
from mpbench.tasks.registry import DEFAULT_TASK, task_fingerprint


def unlabelled_data(config: Config) -> Data | None:
    """Gives the suite's calibration data, with the classes of its first model's weights.

    The result is None if labels are needed after all, as they are by a model that has no weights.

    Raises:
        InputError: The images cannot be read, or nothing says how many classes there are.
    """
    if not config.calibration_data or task_fingerprint(config.task):  # a user's task
        return None
    architecture = find_models(config.models[0], config.task)[0]
    if not (config.checkpoint or config.pretrained or architecture.pretrained_classes):
        return None
    calibration = load_calibration_data(config.calibration_data)
    images = calibration.split.images
    test = Split(images, np.zeros(len(images), np.int64))
    data = Data(calibration.name, (), test, mapped=True, calibration=calibration, unlabelled=True)
    if config.task == DEFAULT_TASK and not architecture.task:
        return replace(data, classes=tuple(_classes(config, architecture)))
    # The other tasks find the weights' own classes as they fit the model.
    return replace(data, output_classes=output_classes(config.class_map))


def _classes(config: Config, architecture: Model) -> list[str]:
    """Names the model's outputs, by the class map, the checkpoint or the published weights."""
    if config.class_map:
        return list(output_classes(config.class_map))
    names = architecture.pretrained_classes
    if config.checkpoint:
        path = Path(config.checkpoint).expanduser()
        weights = read_weights(path, config.use_ema)
        names = weights.classes or read_recorded(path, weights, architecture).classes() or names
    elif not names:  # a factory that loads its own weights
        names = synsets("imagenet-1k")
    if config.num_classes not in (None, len(names)):
        return [str(output) for output in range(config.num_classes or 0)]
    if not names:
        raise InputError(
            "the checkpoint does not name its classes; give --num-classes, --class-map or --data"
        )
    return names
