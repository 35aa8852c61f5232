"""How far one layer's partial sums reach, and the widths that hold them. It imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class LayerSums:
    """The sums of one kind of product in one layer, as they would be if none overflowed.

    A width counts all the bits of an integer or fixed-point sum, and the exponent bits of a float.
    A value is the accumulator's own, before any scale: an intN sum counts products of codes.

    Attributes:
        name: The layer's name, which is empty for the model's own `forward`.
        kind: `conv`, `linear` or `matmul`.
        accumulator: The spec's sum, as text.
        width: The spec's width.
        terms: The products in the longest sum.
        sums: The number of sums. A block format has one for each block and tap.
        overflows: The sums that have a partial sum outside the spec's range.
        nonfinite: The sums with an infinite or NaN term, which no other figure counts.
        observed: The lowest and the highest partial sum, with zero.
        observed_width: The least width that holds those.
        worst: What no partial sum can be below or above, or None if no bound was found.
        safe_width: The least width that holds those, or None with no bound.
        from_weights: Whether the bound knows the weights, and not only their format.
    """

    name: str
    kind: str
    accumulator: str
    is_float: bool
    width: int
    terms: int
    sums: int
    overflows: int
    nonfinite: int
    observed: tuple[float, float]
    observed_width: int
    worst: tuple[float, float] | None
    safe_width: int | None
    from_weights: bool

    @property
    def key(self) -> tuple[str, str]:
        """The layer's name and the kind, which together have one arithmetic."""
        return self.name, self.kind

    def joined(self, other: "LayerSums") -> "LayerSums":
        """Returns the figures of these sums together with more of the same layer's."""
        worst = safe_width = None
        if self.worst and other.worst and self.safe_width and other.safe_width:
            worst = _spanning(self.worst, other.worst)
            safe_width = max(self.safe_width, other.safe_width)
        return replace(
            self,
            terms=max(self.terms, other.terms),
            sums=self.sums + other.sums,
            overflows=self.overflows + other.overflows,
            nonfinite=self.nonfinite + other.nonfinite,
            observed=_spanning(self.observed, other.observed),
            observed_width=max(self.observed_width, other.observed_width),
            worst=worst,
            safe_width=safe_width,
            from_weights=self.from_weights and other.from_weights,
        )


def joined_by_layer(parts: list[LayerSums]) -> list[LayerSums]:
    """Joins the parts that have one key, and keeps the order in which the keys first come."""
    layers: dict[tuple[str, str], LayerSums] = {}
    for part in parts:
        layers[part.key] = layers[part.key].joined(part) if part.key in layers else part
    return list(layers.values())


def _spanning(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return min(first[0], second[0]), max(first[1], second[1])
