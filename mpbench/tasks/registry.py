"""The names that `--task` takes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mpbench.errors import InputError, nearest
from mpbench.fingerprints import fingerprint_of
from mpbench.tasks.base import Metric, Task
from mpbench.tasks.classification.task import Classification
from mpbench.tasks.detection.task import Detection
from mpbench.tasks.segmentation.task import Segmentation

DEFAULT_TASK = "classification"

_TASKS: dict[str, Task] = {
    DEFAULT_TASK: Classification(),
    "segmentation": Segmentation(),
    "detection": Detection(),
}
_FINGERPRINTS: dict[str, str] = {}  # of users' tasks, as they were when they were registered


def register_task(name: str, task: Task) -> None:
    """Makes a task available to suites, as `--task name`.

    Args:
        name: Lower-case letters, digits, dashes and underscores, starting with a letter.
        task: An instance of a subclass of `Task`.

    Raises:
        InputError: The name is malformed or taken, the task has no metric, or its attributes
            cannot be hashed for a record's key.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f"a task's name is a letter and then a-z, 0-9, - or _, unlike {name!r}")
    if not isinstance(task, Task):
        raise InputError(f"register_task takes an instance of a Task, not {task!r}")
    metrics = getattr(task, "metrics", None)
    if not isinstance(metrics, tuple | list) or {type(metric) for metric in metrics} != {Metric}:
        raise InputError(f"the task {name!r} needs a tuple of Metric, as `metrics = (metric,)`")
    fingerprint = fingerprint_of(task, Task, f"the task {name!r}")
    if _TASKS.setdefault(name, task) is not task:
        raise InputError(f"there is already a task {name!r}")
    _FINGERPRINTS[name] = fingerprint


@contextmanager
def standing_in(name: str, task: Task, fingerprint: str) -> Iterator[None]:
    """Gives a name to a task for one block, and then gives it back to any task that had it."""
    tasks, fingerprints = dict(_TASKS), dict(_FINGERPRINTS)
    _TASKS[name], _FINGERPRINTS[name] = task, fingerprint
    try:
        yield
    finally:
        if name in tasks:
            _TASKS[name] = tasks[name]
        else:
            del _TASKS[name]
        if name in fingerprints:
            _FINGERPRINTS[name] = fingerprints[name]
        else:
            del _FINGERPRINTS[name]


def task_fingerprint(name: str) -> str | None:
    """Returns a hash of a user's task, with its attributes, or None for a built-in task."""
    return _FINGERPRINTS.get(name)


def find_task(name: str) -> Task:
    """Returns the task of this name, or raises InputError."""
    if name not in _TASKS:
        raise InputError(f"there is no task {name!r}{nearest(name, _TASKS)}")
    return _TASKS[name]


def registered_task(name: str) -> Task | None:
    """Returns the task of this name, or None if no module has registered it in this process."""
    return _TASKS.get(name)
