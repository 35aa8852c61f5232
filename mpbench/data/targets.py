"""Targets that are too large, or too uneven, to hold in one tensor."""

from abc import ABC, abstractmethod

from torch import Tensor


class LazyTargets(ABC):
    """A split's targets, which are read batch by batch so that memory stays flat."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, indices: Tensor) -> Tensor:
        """Gives the targets of some samples of one stored size, along the first axis."""

    @abstractmethod
    def stored_size(self, index: int) -> tuple[int, int]:
        """Gives the height and width of the image that a sample's target describes."""


Targets = Tensor | LazyTargets
