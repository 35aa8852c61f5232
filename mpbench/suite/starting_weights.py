"""The float32 weights that all the cells of one model and seed start from.

If a suite evaluates a model that has no trained weights, it first trains the model once in float32.
That is called pretraining here.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from mpbench.conversion.copies import copy_of
from mpbench.data.batches import Coding, InOrder, Selection
from mpbench.errors import DamagedFileError, InputError
from mpbench.models.outputs import main_output
from mpbench.models.states import weights_digest
from mpbench.models.weights import Weights, read_weights
from mpbench.suite.baselines import evaluating_baseline
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.identity import pretraining_key
from mpbench.suite.training import train, weights_path
from mpbench.training.timing import Baseline

_PRETRAINING = Entry("float32")
_MOST_CHECKED_SAMPLES = 1000  # of the evaluated ones, and as many of those that --limit left out
_CHECK_BATCH_SIZE = 16


class StartingWeights:
    """Fetches or trains a group's weights when they are first needed, and keeps them."""

    def __init__(self, group: CellGroup) -> None:
        self.group = group

    def known_digest(self) -> str | None:
        """Returns the weights' digest, or None if it needs a download, training or a model."""
        if not self.group.model.has_cheap_digest:
            return None
        return self._stored_digest()

    def digest(self) -> str:
        """Returns the weights' digest, after any pretraining that no process has done yet."""
        if digest := self._stored_digest():
            return digest
        with self.group.store.locked(self._pretraining_key):
            if self._stored_digest() is None:
                self._pretrain()
        return self.group.model.digest + weights_digest(self._pretrained().state)

    @cached_property
    def network(self) -> nn.Module:
        """The model with these weights, on the group's device. Cells work on copies of it."""
        network = self.group.model.create(self.group.seed)
        if self.group.pretrains:
            self.digest()  # which pretrains, if that is still to be done
            network.load_state_dict(self._pretrained().state)
        return network.to(self.group.device)

    @cached_property
    def baseline(self) -> Baseline:
        """What this process times the group's evaluations against."""
        return evaluating_baseline(self.network)

    def check(self) -> None:
        """Raises InputError if the task finds the weights no good, unless the suite allows it."""
        if self._check_error:
            raise self._check_error

    @cached_property
    def _check_error(self) -> InputError | None:
        group = self.group
        data = group.images.data
        if group.training or data.synthetic or data.unlabelled or group.config.allow_chance:
            return None
        try:
            group.task.check_trained(group.model, data, self._shuffled_outputs())
        except InputError as error:
            return error
        return None

    def _shuffled_outputs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the float32 model's outputs and their targets, batch by batch.

        The evaluated samples come first, and then those that `--limit` left out. Both are shuffled,
        since data is often sorted by class.
        """
        group = self.group
        images = group.images
        network = copy_of(self.network).eval()  # so that the shared model is left as it is
        generator = torch.Generator().manual_seed(0)
        batch_size = min(_CHECK_BATCH_SIZE, group.config.batch_size)
        left_out = images.data.test.without(images.evaluated)
        parts = [images.test]
        if left_out:
            parts.append(images.inputs(left_out))
        for inputs in parts:
            indices = torch.randperm(len(inputs), generator=generator)[:_MOST_CHECKED_SAMPLES]
            coding = Coding(group.model.preprocessing)
            for codes, targets in InOrder(Selection(inputs, indices), batch_size, coding):
                with torch.no_grad():
                    outputs = main_output(network, codes.to(group.device))
                yield outputs.cpu(), targets

    @cached_property
    def _pretraining_key(self) -> str:
        return pretraining_key(self.group)

    def _stored_digest(self) -> str | None:
        """Gives the digest, or None if the weights are yet to be trained or their file is bad."""
        if not self.group.pretrains:
            return self.group.model.digest
        try:
            return self.group.model.digest + weights_digest(self._pretrained().state)
        except DamagedFileError:
            return None

    def _pretrained(self) -> Weights:
        path = weights_path(self.group, _PRETRAINING, self._pretraining_key)
        weights = read_weights(path)
        if weights.digest is None:  # we always save one, and `read_weights` refuses a wrong one
            raise DamagedFileError(f"{path} has been altered")
        return weights

    def _pretrain(self) -> None:
        group = self.group
        network = group.model.create(group.seed).to(group.device)
        path = weights_path(group, _PRETRAINING, self._pretraining_key)
        group.display.say(
            f"{group.model.label} has no pretrained weights for {group.images.data.name}: training "
            f"it once in float32, to keep as {path}"
        )
        history = train(
            group, network, _PRETRAINING, self._pretraining_key, Coding(group.model.preprocessing)
        )
        group.store.checkpoint_path(self._pretraining_key).unlink(missing_ok=True)
        if history.divergence:
            raise InputError(f"training in float32 diverged: {history.divergence}; lower --lr")
