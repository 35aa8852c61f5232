"""What `explain` and `search` leave in an output folder, for reports to show."""

from pathlib import Path
from typing import Any

from mpbench.errors import InputError
from mpbench.suite.records import key_of, read_json, write_json

Finding = dict[str, Any]  # with a "kind" and a "title"


def save_finding(folder: Path, finding: Finding) -> Path:
    """It replaces an earlier one with the same title."""
    path = folder / "findings" / f"{finding['kind']}-{key_of({'': finding['title']})[:12]}.json"
    write_json(path, finding)
    return path


def read_findings(folder: Path) -> list[Finding]:
    found = []
    for path in (folder / "findings").glob("*.json"):
        if not (finding := read_json(path)):
            raise InputError(f"{path} is damaged; delete it, or run explain or search again")
        found.append(finding)
    return sorted(found, key=lambda finding: (finding["kind"], finding["title"]))
