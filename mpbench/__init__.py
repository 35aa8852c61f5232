"""What happens to real CNNs if every multiply and add is done in this number format?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpbench.quant.convert import convert
    from mpbench.quant.functional import matmul, quantize

__version__ = "0.1.0"
__all__ = ["convert", "matmul", "quantize"]

# Loaded at first use, so that `mpbench --help` does not wait for torch.
_HOMES = {"convert": "quant.convert", "matmul": "quant.functional", "quantize": "quant.functional"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mpbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
