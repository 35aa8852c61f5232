"""Optimisation in low precision."""

from mpbench.optim.mixed import OptimMP
from mpbench.optim.scaling import LossScaler

__all__ = ["LossScaler", "OptimMP"]
