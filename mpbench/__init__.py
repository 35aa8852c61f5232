"""What happens to real CNNs if every multiply and add is done in this number format?"""

import importlib
from typing import TYPE_CHECKING, Any

from mpbench.migrations.pickles import let_old_pickles_open

if TYPE_CHECKING:
    from mpbench.api.functions import accumulators, explain, run, search
    from mpbench.conversion.audit import audit
    from mpbench.conversion.convert import convert
    from mpbench.exporting.loading import load
    from mpbench.exporting.vectors.writing import write_vectors
    from mpbench.exporting.writing import export
    from mpbench.formats.numbers import Binary8, FixedPoint, FloatingPoint, SuperNormalFloat
    from mpbench.formats.registration import register_format, register_multiplier
    from mpbench.ops.functional import matmul, quantize
    from mpbench.report.selection import load_results
    from mpbench.tasks.base import Metric, Task
    from mpbench.tasks.registry import register_task
    from mpbench.transforms.base import Transform, register_transform
    from mpbench.transforms.calibration import calibrate
    from mpbench.transforms.fold import fold_batch_norm

__version__ = "0.2.0"
__all__ = [
    "Binary8",
    "FixedPoint",
    "FloatingPoint",
    "Metric",
    "SuperNormalFloat",
    "Task",
    "Transform",
    "accumulators",
    "audit",
    "calibrate",
    "convert",
    "explain",
    "export",
    "fold_batch_norm",
    "load",
    "load_results",
    "matmul",
    "quantize",
    "register_format",
    "register_multiplier",
    "register_task",
    "register_transform",
    "run",
    "search",
    "write_vectors",
]

# Each name's module is imported at its first use, so that `mpbench --help` does not wait for torch.
_MODULE_OF = {
    "run": "api.functions",
    "explain": "api.functions",
    "search": "api.functions",
    "accumulators": "api.functions",
    "Metric": "tasks.base",
    "Task": "tasks.base",
    "register_task": "tasks.registry",
    "Transform": "transforms.base",
    "register_transform": "transforms.base",
    "load_results": "report.selection",
    "Binary8": "formats.numbers",
    "SuperNormalFloat": "formats.numbers",
    "FixedPoint": "formats.numbers",
    "calibrate": "transforms.calibration",
    "export": "exporting.writing",
    "write_vectors": "exporting.vectors.writing",
    "load": "exporting.loading",
    "FloatingPoint": "formats.numbers",
    "audit": "conversion.audit",
    "convert": "conversion.convert",
    "fold_batch_norm": "transforms.fold",
    "matmul": "ops.functional",
    "quantize": "ops.functional",
    "register_format": "formats.registration",
    "register_multiplier": "formats.registration",
}

let_old_pickles_open()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mpbench' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"mpbench.{_MODULE_OF[name]}"), name)
    globals()[name] = value  # so that later uses do not come here
    return value


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULE_OF])
