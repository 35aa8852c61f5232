"""What the suites that commands write have in common."""

import os

from mpbench.suite.keys import Config

_PATH_KEYS = ("data", "calibration_data", "checkpoint", "class_map", "out")


def absolute_paths(config: Config) -> dict[str, object]:
    """Gives the keys that name a file or a folder, such that a suite runs from any folder."""
    paths: dict[str, object] = {}
    for key in _PATH_KEYS:
        value = getattr(config, key)
        if value and os.path.exists(os.path.expanduser(value)):  # and not a data set's name
            paths[key] = os.path.abspath(os.path.expanduser(value))
    return paths
