"""The results table, rebuilt from a run's records."""

from typing import Any

from mpbench.suite.records import Record, Store

Row = dict[str, Any]

COLUMNS = (
    *("model", "format", "mode", "dataset", "seed"),
    *("operands", "product", "sum", "backward", "rules", "ops"),
    *("status", "error"),
    *("top1", "top5", "top1_diff", "agreement", "nonfinite"),
    *("samples", "batch_size", "device", "threads", "samples_per_sec", "slowdown"),
)
THROUGHPUT_NOTE = "Throughput is the simulation's, not that of hardware built for the format."

# The columns that people compare: heading, then format.
FIGURES = {
    "top1": ("top-1", ".2f"),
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


def figures(row: Row) -> list[str]:
    return [
        "" if row[name] is None else format(row[name], form) for name, (_, form) in FIGURES.items()
    ]


def setting(row: Row) -> str:
    """What a table of rows like this one measured."""
    verb = "Trained and evaluated" if row["mode"] == "train" else "Evaluated"
    size = f"{row['samples']:,} samples of " if row["samples"] else ""
    return f"{verb} on {size}{row['dataset']}; accuracy in percent."


def _comparison(record: Record, baseline: Record | None) -> Row:
    if baseline is None or "failed" in (record.status, baseline.status):
        return {}
    agreeing = sum(a == b for a, b in zip(record.predictions, baseline.predictions, strict=True))
    speed, baseline_speed = (one.measured["samples_per_sec"] for one in (record, baseline))
    return {
        "top1_diff": record.measured["top1"] - baseline.measured["top1"],
        "agreement": 100 * agreeing / len(record.predictions),
        "slowdown": baseline_speed / speed if speed and baseline_speed else None,
    }
