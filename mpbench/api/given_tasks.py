"""Makes a task of `metric=` and `loss=`."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpbench.api.sources import spread_over
from mpbench.data.batches import Coding, InOrder, Selection
from mpbench.errors import InputError, first_line
from mpbench.models.contents import Contents, contents_of
from mpbench.models.outputs import main_output
from mpbench.suite.columns import CLOSING_COLUMNS, OPENING_COLUMNS, THROUGHPUT_COLUMNS
from mpbench.suite.images import Images
from mpbench.suite.keys import OWN_METRICS_PREFIX
from mpbench.suite.plan import Run
from mpbench.suite.records import key_of
from mpbench.tasks.base import Metric, Task
from mpbench.tasks.own_metrics import NONFINITE, OwnMetrics
from mpbench.tasks.pairing import (
    Function,
    Paired,
    differ_by_unit_axes,
    notices_order,
    refusing_broadcasts,
)

_TAKEN_NAMES = frozenset(
    {
        *(*OPENING_COLUMNS, *THROUGHPUT_COLUMNS, *CLOSING_COLUMNS, NONFINITE.name),
        *("seeds", "p_value", "epochs", "weights_file", "own_backward"),
    }
)
_TRIED_SAMPLES = 7
_MOST_LOGITS = 10**8


@dataclass(frozen=True)
class GivenTask:
    """A task that has its name for one call, and the contents that key its records."""

    name: str
    task: Task
    contents: Contents


def with_loss(name: str, task: Task, loss: object) -> GivenTask:
    """Gives a task another loss, and leaves it its name and its metrics."""
    function = _usable("loss", loss)

    def changed(original: Task) -> Task:
        twin = copy.copy(original)
        vars(twin).update(loss=function, for_model=lambda model: changed(task.for_model(model)))
        return twin

    return GivenTask(name, changed(task), contents_of((task, function)))


def task_of_functions(
    metric: object, loss: object, higher_is_better: bool | None, base: Task | None, targets: Tensor
) -> GivenTask:
    """Makes a task of functions. With no `metric`, the loss is the metric too.

    Args:
        metric: A function, a list of them, or a mapping of them by name.
        loss: A function, or None.
        higher_is_better: Of the first metric, which is otherwise tried on `targets`.
        base: The task that reads the data and fits the models, if any does.
        targets: A few of the data's targets.
    """
    if metric is None:
        metric, higher_is_better = {"loss": loss}, False
    functions: dict[Metric, Function] = {}
    for name, given in _by_name(metric).items():
        if not name.strip() or name in _TAKEN_NAMES:
            raise InputError(f"the metric {name!r} has the name of another column; rename it")
        function = _usable(f"the metric {name}", given)
        if higher_is_better is None:
            higher_is_better = _is_higher_better(name, given, targets)
        # Only the first metric's direction is ever read.
        functions[Metric(name, name, higher_is_better=higher_is_better)] = Paired(function)
    if not functions:
        raise InputError("metric is empty")
    task = OwnMetrics(functions, None if loss is None else Paired(_usable("loss", loss)), base)
    name = OWN_METRICS_PREFIX + key_of({"metrics": task.describe()})[:8]
    return GivenTask(name, task, contents_of(task))


def try_functions(run: Run, task: Task) -> None:
    """Scores a few samples with each model, so that a faulty function stops the suite at once."""
    for plan in run.plans:
        model = plan.model
        trains = plan.config.mode == "train" or model.needs_training
        if trains and isinstance(task, OwnMetrics) and not task.has_loss:
            raise InputError(f"{model.label} is to be trained, so give loss= beside metric=")
        images = Images(run.data, model, plan.config, run.config.seed[0])
        tried = Selection(images.test, torch.tensor(spread_over(len(images.test), _TRIED_SAMPLES)))
        batches = InOrder(tried, _TRIED_SAMPLES, Coding(model.preprocessing))
        inputs, targets = next(iter(batches))
        network = model.skeleton().eval()
        model.run_example_on_cpu(network)
        with torch.no_grad():
            outputs = main_output(network, inputs.to(torch.device("cpu")))
        task.summarise(task.score(outputs, targets))
        if trains:
            _try_loss(task, outputs, targets)


def _try_loss(task: Task, outputs: Tensor, targets: Tensor) -> None:
    try:
        with refusing_broadcasts(len(outputs)):
            task.loss(outputs.clone().requires_grad_().clone(), targets).mean().backward()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"the loss failed on outputs of {tuple(outputs.shape)} and targets of "
            f"{tuple(targets.shape)} ({first_line(error)})"
        ) from error


@dataclass(frozen=True)
class _ModuleFunction:
    """Calls a copy of a module, such as a loss with weights, on the device of the outputs."""

    module: nn.Module

    def __call__(self, outputs: Tensor, targets: Tensor) -> object:
        if reset := getattr(self.module, "reset", None):  # or torchmetrics would keep every batch
            reset()
        return self.module.to(outputs.device)(outputs, targets)


def _usable(what: str, function: object) -> Function:
    if isinstance(function, type):
        raise InputError(f"{what} is the class {function.__name__}; give an instance of it")
    if not callable(function):
        raise InputError(f"{what} must be a function of outputs and targets, not {function!r}")
    if isinstance(function, nn.Module):
        return _ModuleFunction(copy.deepcopy(function).cpu())
    return function


def _by_name(metric: object) -> dict[str, object]:
    if isinstance(metric, Mapping):
        return {str(name): function for name, function in metric.items()}
    functions = metric if isinstance(metric, list | tuple) else [metric]
    named = {_name_of(function): function for function in functions}
    if len(named) < len(functions):
        raise InputError('several metrics have one name; name them, as in metric={"mae": ...}')
    return named


def _name_of(function: object) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name if name.isidentifier() and name not in _TAKEN_NAMES else "metric"


def _is_higher_better(name: str, function: object, targets: Tensor) -> bool:
    """Asks a metric, as torchmetrics' can be asked, or tries it on right and wrong outputs."""
    stated = getattr(function, "higher_is_better", None)
    if isinstance(stated, bool):
        return stated
    call = _usable(name, function)
    for right, wrong in _right_and_wrong(targets):
        if differ_by_unit_axes(right, targets) and not notices_order(call, right, targets):
            continue  # it broadcasts outputs of this shape
        try:
            with torch.no_grad(), refusing_broadcasts(len(targets)):
                for_right, for_wrong = (
                    float(torch.as_tensor(call(outputs.clone(), targets.clone())).double().mean())
                    for outputs in (right, wrong)
                )
        except Exception:  # it takes outputs of another shape
            continue
        if for_right > for_wrong or for_right < for_wrong:  # neither, for a NaN
            return for_right > for_wrong
    raise InputError(f"give higher_is_better=True or False, to say which way {name} points")


def _right_and_wrong(targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Makes up pairs of good and bad outputs: logits of class numbers, and the values as such."""
    is_whole = not targets.is_floating_point() and targets.dtype != torch.bool
    if is_whole and targets.min() >= 0 and targets.numel() * int(targets.max()) < _MOST_LOGITS:
        logits = 10 * nn.functional.one_hot(targets.long(), int(targets.max()) + 10).float() - 5
        yield logits.movedim(-1, 1), -logits.movedim(-1, 1)
    values = targets.float()
    mirrored = values.max() + values.min() - values if values.max() > values.min() else values + 1
    yield values, mirrored
    yield values[:, None], mirrored[:, None]
    yield values.squeeze(), mirrored.squeeze()
