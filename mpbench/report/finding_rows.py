"""A finding's figures as rows, for pandas."""

from dataclasses import asdict

from mpbench.analysis.findings import AccumulatorFinding, Finding, LayerStudy, SearchFinding
from mpbench.report.findings import layer_name, point_name, point_verdict

Row = dict[str, object]


def rows_of(finding: Finding) -> list[Row]:
    """Gives a row for each layer, or for each choice that a search ran."""
    if isinstance(finding, SearchFinding):
        return _choices(finding)
    if isinstance(finding, AccumulatorFinding):
        return [_named_first(layer.name or "(model)", asdict(layer)) for layer in finding.layers]
    return [_layer(layer, finding.training) for layer in finding.layers]


def _named_first(name: str, fields: Row) -> Row:
    return {"layer": name} | {key: value for key, value in fields.items() if key != "name"}


def _layer(layer: LayerStudy, training: bool) -> Row:
    row: Row = {
        "layer": layer_name(layer),
        "harm": layer.harm,
        "part": str(layer.part),
        "cause": str(layer.cause),
        "snr_alone": layer.snr_alone,
        "snr_so_far": layer.snr_so_far,
        "macs": layer.macs,
    }
    if training:
        row["gradient_snr_alone"] = layer.gradient_snr_alone
        row["gradient_snr_so_far"] = layer.gradient_snr_so_far
        row["loss_scales"] = layer.loss_scales
    return row | {name.replace(" ", "_"): share for name, share in layer.shares.items()}


def _choices(finding: SearchFinding) -> list[Row]:
    return [
        {
            "choice": point_name(point),
            "verdict": point_verdict(point, finding.max_drop),
            **{key: value for key, value in asdict(point).items() if key != "layers"},
            "on_front": finding.is_on_front(point),
        }
        for point in finding.points
    ]
