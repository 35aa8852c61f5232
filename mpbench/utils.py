"""The home that MPTorch's scripts expect `trainer` to have."""

from mpbench.train.utils import History, trainer

__all__ = ["History", "trainer"]
