"""Runs a model on many batches in step, so that all of them can stop at the same layer.

A call of a model cannot be suspended, so each batch has a thread. Only one thread runs at a time,
which makes the results repeat. A stopped run holds only the activations that it still needs.
"""

import copy
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain

import torch
from torch import nn

from mpbench.conversion.routing import THREAD, Call
from mpbench.transforms.model_inputs import ModelInputs


class _Abandoned(BaseException):
    """Ends a run that is no longer wanted. It is no Exception, which a model might catch."""


class PausingRun:
    """One call of a converted model, which stops before each layer that is yet to be fitted.

    Args:
        model: The model, which no other run is using.
        inputs: Its arguments.
        waiting: The names of the layers to stop at. Whoever fits a layer takes its name out.
    """

    def __init__(self, model: nn.Module, inputs: ModelInputs, waiting: Collection[str]) -> None:
        self._waiting = waiting
        self._call: Call | None = None
        self._error: BaseException | None = None
        self._has_ended = False
        self._is_abandoned = False
        self._may_go = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=(model, inputs), daemon=True)
        self._thread.start()

    def call_of(self, name: str) -> Call | None:
        """Runs on to the next waiting layer, and returns its call if it is the named one."""
        is_held = self._call is not None and self._call.name in self._waiting
        if not (is_held or self._has_ended):
            self._call = None
            self._may_go.release()
            self._has_stopped.acquire()
        if self._error is not None:
            raise self._error
        return self._call if self._call is not None and self._call.name == name else None

    def close(self) -> None:
        """Ends the run where it is, and frees its activations."""
        self._is_abandoned = True
        self._may_go.release()
        self._thread.join()
        self._call = None
        self._error = None  # whose traceback holds the activations, in a cycle

    def _run(self, model: nn.Module, inputs: ModelInputs) -> None:
        try:
            self._wait_for_turn()
            with torch.no_grad(), THREAD.setting("pause", self._pause):
                inputs.run(model)
        except BaseException as error:  # which `call_of` raises in the caller's thread
            self._error = error
        finally:
            self._has_ended = True
            self._has_stopped.release()

    def _pause(self, call: Call) -> None:
        if call.name in self._waiting:
            self._call = call
            self._has_stopped.release()
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._may_go.acquire()
        if self._is_abandoned:
            raise _Abandoned


@contextmanager
def pausing_runs(
    model: nn.Module, batches: Sequence[ModelInputs], waiting: Collection[str]
) -> Iterator[list[PausingRun]]:
    """Yields a run of the model for each batch. A change to a waiting layer reaches them all."""
    with ExitStack() as runs:
        yield [
            runs.enter_context(closing(PausingRun(_twin(model, waiting), inputs, waiting)))
            for inputs in batches
        ]


def _twin(model: nn.Module, shared_layers: Collection[str]) -> nn.Module:
    """Returns a copy with the same tensors and layers, for a model that keeps state as it runs."""
    layers = map(model.get_submodule, shared_layers)
    shared = {id(part): part for part in chain(model.parameters(), model.buffers(), layers)}
    return copy.deepcopy(model, shared)
