"""What `explain`, `search` and `accumulators` find, and its files in an output folder.

Reports read these, so nothing here imports torch.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from mpbench.analysis.causes import Cause, Part
from mpbench.analysis.layer_sums import LayerSums
from mpbench.errors import InputError
from mpbench.migrations.findings import finding_from_version_1
from mpbench.suite.store import read_json, write_json
from mpbench.tasks.base import StudyTerms

FINDING_VERSION = 2
MOST_DECIBELS = 200  # the SNR of an exact result; its negative is that of one that is not finite

LossScales = tuple[int, int]  # log2 of the least and of the greatest loss scale that is safe


@dataclass(frozen=True)
class Origin:
    """What a finding was made on, named as the results name it.

    Attributes:
        flags: The settings as a user would type them, with the command's own options.
        key: A hash of all that decides the finding, which names its file.
        in_keywords: Whether these flags and each remedy's are written as Python's keywords.
    """

    model: str
    dataset: str
    sample_id: str
    weights_id: str
    flags: str
    key: str
    in_keywords: bool = False


@dataclass(frozen=True)
class LayerStudy:
    """What a spec does to one layer. Each SNR is in decibels, or None if there is no such tensor.

    Attributes:
        name: The layer's name, which is empty for the model's own `forward`.
        harm: How far the model is from float32 with this layer alone simulated: the task's
            divergence of the outputs, or in training the gradient's relative squared error.
        part: Where the most noise comes from.
        shares: Percentages of values, by printed names such as "weights vanish".
        excess: For sums that left their range, the largest sum divided by the format's largest.
        untraced: What could not be traced, in words.
        snr_alone: Of the layer's output, with exact inputs.
        snr_so_far: Of the layer's output, in the whole simulated model.
    """

    name: str
    macs: int
    harm: float
    part: Part
    cause: Cause
    shares: dict[str, float]
    excess: dict[Part, float]
    untraced: list[str]
    snr_alone: float | None
    snr_so_far: float | None
    # In training only. The SNRs are those of the weights' gradient.
    gradient_snr_alone: float | None = None
    gradient_snr_so_far: float | None = None
    loss_scales: LossScales | None = None
    type: str = ""  # the layer's class, such as Conv2d, which a finding of version 1 lacks


@dataclass(frozen=True)
class Trial:
    """A remedy, as it was measured.

    Attributes:
        words: What it changes.
        score: The task's main metric, such as top-1, or in training the gradient's SNR in decibels.
        flags: The flags with which `mpbench run` repeats it.
        bits: An operand's bits plus the running sum's, averaged over the MACs.
        narrow_macs: The percentage of MACs whose operands are no wider than before.
        meets_cause: Whether it gives room to sums that left their range in the worst layer.
    """

    words: str
    score: float
    flags: str
    bits: float
    narrow_macs: float
    meets_cause: bool = False


@dataclass(frozen=True, kw_only=True)
class ExplainFinding:
    """The harm that one spec does to a model, its cause, and the remedies that were measured.

    Attributes:
        origin: None for a finding of version 1, which did not record it.
        terms: The task's words for its figures.
        samples: The number of samples that each layer was studied on.
        loss_scale: None unless training was studied.
        layers: Every simulated layer, from the worst.
        first_nonfinite: Where the first value that is not finite appears, in words.
        score: The score of the unchanged spec, measured as a `Trial`'s is.
        goal: The score of float32, or in training the SNR that counts as harmless.
        remedies: The spec as it is, and then each remedy. A harmless spec has none.
        remedy: The one that is offered, if any helped.
    """

    kind: Literal["explain"] = "explain"
    title: str
    origin: Origin | None
    terms: StudyTerms
    samples: int
    loss_scale: float | None
    layers: list[LayerStudy]
    first_nonfinite: str | None
    score: float
    goal: float
    scored_samples: int
    harmless: bool
    remedies: list[Trial]
    remedy: Trial | None

    @property
    def training(self) -> bool:
        """Whether a training step was studied, and not evaluation."""
        return bool(self.loss_scale)


@dataclass(frozen=True)
class Point:
    """One assignment of specs to layers that a search ran.

    Attributes:
        layers: The number of layers in each spec.
        drop: How far the task's main metric is below float32's, on the searched half of the data.
        held_out_drop: The same, on the other half.
        p_value: The p-value of the held-out drop, by the task's paired test.
        uniform: Whether all the layers have one spec.
        fits: Whether it loses no more accuracy than the search allows.
        best: Whether it is the cheapest point that fits.
    """

    layers: Annotated[dict[str, int], Field(min_length=1)]
    cost: float
    drop: float
    held_out_drop: float
    p_value: float
    uniform: bool
    fits: bool
    best: bool

    def beats(self, other: "Point") -> bool:
        """Tells whether it is better in cost or in drop, and worse in neither."""
        is_no_worse = self.cost <= other.cost and self.drop <= other.drop
        return is_no_worse and (self.cost < other.cost or self.drop < other.drop)


@dataclass(frozen=True, kw_only=True)
class SearchFinding:
    """The assignments of specs to layers that a search ran.

    Attributes:
        origin: None for a finding of version 1, which did not record it.
        cost: What the points' costs count, in words.
        samples: The sizes of the searched half and of the held-out one.
        baseline: The task's main metric in float32, on each half.
        points: From the cheapest.
    """

    kind: Literal["search"] = "search"
    title: str
    origin: Origin | None
    terms: StudyTerms
    max_drop: float
    cost: str
    samples: tuple[int, int]
    baseline: tuple[float, float]
    points: Annotated[list[Point], Field(min_length=1)]

    @property
    def best(self) -> Point | None:
        """The cheapest point that fits, if any does."""
        return next((point for point in self.points if point.best), None)

    def is_on_front(self, point: Point) -> bool:
        """Tells whether a point is on the Pareto front: no other point beats it."""
        return not any(other.beats(point) for other in self.points)


@dataclass(frozen=True, kw_only=True)
class AccumulatorFinding:
    """The widths that the sums of a model's layers need.

    Attributes:
        assumes_int32: Whether a spec with no sum was given int32.
        layers: In the order that they ran.
        left_out: Why each other simulated layer was not sized, by its name.
        unsafe: The layers that no sum which a spec can name is known to be safe in.
        widened: Those that needed more once the model was built with the new widths.
    """

    kind: Literal["accumulators"] = "accumulators"
    title: str
    origin: Origin
    samples: int
    assumes_int32: bool
    layers: Annotated[list[LayerSums], Field(min_length=1)]
    left_out: dict[str, str]
    unsafe: list[str]
    widened: list[str]


Finding = ExplainFinding | SearchFinding | AccumulatorFinding

_READER: TypeAdapter[Finding] = TypeAdapter(Annotated[Finding, Field(discriminator="kind")])


def common_loss_scales(layers: list[LayerStudy]) -> LossScales | None:
    """Intersects the layers' ranges of safe loss scales, or returns None if no layer has one.

    If the ranges do not overlap, the least is past the greatest.
    """
    ranges = [layer.loss_scales for layer in layers if layer.loss_scales]
    if not ranges:
        return None
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def save_finding(folder: Path, finding: Finding) -> Path:
    """Writes a finding, which replaces only one with the same data, weights and settings."""
    assert finding.origin is not None
    path = folder / "findings" / f"{finding.kind}-{finding.origin.key[:12]}.json"
    write_json(path, asdict(finding), FINDING_VERSION)
    return path


def read_findings(folder: Path) -> list[Finding]:
    """Reads all of a folder's findings, in the order of their kinds and titles.

    Raises:
        InputError: One is damaged, or from a newer mpbench.
    """
    findings = []
    for path in sorted((folder / "findings").glob("*.json")):
        finding = _read_finding(path)
        if finding is None:
            raise InputError(f"{path} is damaged; delete it, or run its command again")
        findings.append(finding)
    return sorted(findings, key=lambda finding: (finding.kind, finding.title))


def _read_finding(path: Path) -> Finding | None:
    """Reads one finding, or returns None if its file is damaged."""
    document = read_json(path, FINDING_VERSION)
    if document is None:
        return None
    try:
        if document.pop("version") == 1:
            document = finding_from_version_1(document)
        return _READER.validate_python(document)
    except (AttributeError, KeyError, TypeError, ValueError):  # pydantic's error is a ValueError
        return None
