"""Decides each module's arithmetic from the `layers` rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from mpbench.errors import InputError, nearest
from mpbench.quant.functional import Precision

ENDS = ("first", "last")


@dataclass(frozen=True)
class Rules:
    default: Precision
    patterns: Mapping[str, Precision]

    @classmethod
    def parse(cls, spec: str, backward: str | None, layers: Mapping[str, str] | None) -> "Rules":
        if not isinstance(layers or {}, Mapping):
            raise InputError("layers maps patterns to specs, as in {'fc': 'fp32'}")
        patterns = {}
        for pattern, text in (layers or {}).items():
            own = Precision.parse(text)
            # A rule for fp32 leaves the layer as it is, in both passes.
            patterns[str(pattern)] = own if own.is_baseline else Precision.parse(text, backward)
        return cls(Precision.parse(spec, backward), patterns)

    @property
    def uses_ends(self) -> bool:
        return any(end in self.patterns for end in ENDS)

    def assign(self, model: nn.Module, multiplying: list[str]) -> dict[nn.Module, Precision]:
        """`multiplying` names the layers that multiply, in the order that they run."""
        named = list(model.named_modules(remove_duplicate=False))
        ends = dict(zip(ENDS, multiplying[:1] + multiplying[-1:], strict=False))
        chosen: dict[nn.Module, Precision] = {}
        for pattern, precision in self.patterns.items():
            if pattern in ENDS:
                covered = [module for name, module in named if name == ends.get(pattern)]
            else:
                covered = [module for name, module in named if _covers(pattern, name)]
            if not covered:
                hint = (
                    ""
                    if pattern in ENDS
                    else nearest(pattern, [*(n for n, _ in named if n), *ENDS])
                )
                raise InputError(f"the rule {pattern!r} matches no layer{hint}")
            chosen = dict.fromkeys(covered, precision) | chosen
        return {module: chosen.get(module, self.default) for _, module in named}


def layers_with_weights(model: nn.Module) -> list[str]:
    """The layers that look as if they multiply, in the order that they were defined."""
    return [
        name
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm)
        and any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    ]


def _covers(pattern: str, name: str) -> bool:
    outward = accumulate(name.split("."), lambda parent, child: f"{parent}.{child}")
    return any(path == pattern or fnmatchcase(path, pattern) for path in outward)
