"""The results table, rebuilt from a run's records."""

from statistics import fmean, stdev
from typing import Any

from mpbench.suite.records import Record, Store

Row = dict[str, Any]

COLUMNS = (
    *("model", "format", "mode", "dataset", "seed"),
    *("operands", "product", "sum", "backward", "rules", "ops"),
    *("status", "error"),
    *("top1", "top5", "top1_diff", "agreement", "nonfinite"),
    *("samples", "batch_size", "device", "threads", "samples_per_sec", "slowdown"),
    *("mac_coverage", "top1_tied", "fold_bn", "opt_spec", "eval_spec"),
    *("weight_bytes", "calibration", "fallbacks", "data_dtype"),
)
THROUGHPUT_NOTE = "Throughput is the simulation's, not that of hardware built for the format."

# The columns that people compare: heading, then format.
FIGURES = {
    "top1": ("top-1", ".2f"),
    "top1_sd": ("sd", ".2f"),
    "top1_tied": ("tied", ".2f"),
    "top1_diff": ("vs fp32", "+.2f"),
    "top5": ("top-5", ".1f"),
    "agreement": ("agree", ".1f"),
    "nonfinite": ("inf/NaN", ".1f"),
    "samples_per_sec": ("samples/s", ",.1f"),
    "slowdown": ("slowdown", ".1f"),
}


def read_rows(store: Store) -> list[Row]:
    """A row for each cell of the suite as it last ran, except those that it never reached."""
    cells = store.read_cells()
    records = {cell.key: store.read_record(cell.key) for cell in cells}
    rows = []
    for cell in cells:
        if record := records[cell.key]:
            found = (
                cell.columns | {"status": record.status, "error": record.error} | record.measured
            )
            found |= _comparison(record, records.get(cell.baseline_key))
            rows.append({column: found.get(column) for column in COLUMNS})
    return rows


def summarise(rows: list[Row]) -> list[Row]:
    """A row for each model and format: the mean over the seeds that ended, and top-1's spread."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["model"], row["format"]), []).append(row)
    summaries = []
    for group in groups.values():
        values = {n: [row[n] for row in group if row.get(n) is not None] for n in FIGURES}
        summary = group[0] | {name: fmean(own) if own else None for name, own in values.items()}
        summary["top1_sd"] = stdev(values["top1"]) if len(values["top1"]) > 1 else None
        if troubled := [row for row in group if row["status"] != "ok"]:
            share = f" in {len(troubled)} of {len(group)} seeds" * (len(group) > 1)
            summary |= {"status": troubled[0]["status"] + share, "error": troubled[0]["error"]}
        summaries.append(summary)
    return summaries


def telling_figures(summaries: list[Row]) -> list[str]:
    """The names of FIGURES, without those that would say nothing here."""
    optional = {
        "top1_sd": any(row["top1_sd"] is not None for row in summaries),
        "top1_tied": any(row["operands"].startswith("wage") for row in summaries),
    }
    return [name for name in FIGURES if optional.get(name, True)]


def figures(row: Row, names: list[str]) -> list[str]:
    return ["" if row[name] is None else format(row[name], FIGURES[name][1]) for name in names]


def setting(rows: list[Row]) -> str:
    """What a table of these rows measured."""
    row, seeds = max(rows, key=lambda row: row["samples"] or 0), {row["seed"] for row in rows}
    verb = "Trained in each format, then evaluated" if row["mode"] == "train" else "Evaluated"
    size = f"{row['samples']:,} samples of " if row["samples"] else ""
    means = f" Means of {len(seeds)} seeds; sd is top-1's sample standard deviation."
    return f"{verb} on {size}{row['dataset']}; accuracy in percent.{means * (len(seeds) > 1)}"


def _comparison(record: Record, baseline: Record | None) -> Row:
    if baseline is None or "failed" in (record.status, baseline.status):
        return {}
    speed, baseline_speed = (one.measured["samples_per_sec"] for one in (record, baseline))
    found = {"slowdown": baseline_speed / speed if speed and baseline_speed else None}
    if record.predictions:  # synthetic data has none
        agreeing = sum(
            a == b for a, b in zip(record.predictions, baseline.predictions, strict=True)
        )
        found["top1_diff"] = record.measured["top1"] - baseline.measured["top1"]
        found["agreement"] = 100 * agreeing / len(record.predictions)
    return found
