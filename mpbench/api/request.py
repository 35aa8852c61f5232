"""Sorts a call's keywords into a suite's settings and the objects that no setting can hold."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from mpbench.api.keywords import plain_setting
from mpbench.errors import InputError
from mpbench.suite.config import load_config
from mpbench.suite.keys import Config

Suite = str | os.PathLike[str] | None

_FUNCTION_KEYWORDS = ("metric", "loss")
# A `Dataset`'s items are what the model takes, so these would do nothing.
_PREPROCESSING_KEYS = (
    *("in_chans", "img_size", "input_size", "mean", "std", "crop_pct"),
    *("data_dtype", "mean_image", "augment", "class_map"),
)


@dataclass(frozen=True)
class Request:
    """One call: its suite, and its objects by their keywords."""

    config: Config
    objects: Mapping[str, object]
    higher_is_better: bool | None
    replaces_models: bool  # so an override of the suite's file may match none

    @classmethod
    def of(cls, suite: Suite, keywords: Mapping[str, object]) -> "Request":
        """Reads the suite, and applies the keywords that are not None.

        Raises:
            InputError: A setting is bad, or cannot go with the objects.
        """
        if not isinstance(suite, str | os.PathLike | None):
            raise InputError(
                f"the first argument is a suite's file, and not a {type(suite).__name__}; give "
                "keywords, as in models=model, data=dataset"
            )
        given = {key: value for key, value in keywords.items() if value is not None}
        higher_is_better = given.pop("higher_is_better", None)
        if higher_is_better is not None and not (
            isinstance(higher_is_better, bool) and "metric" in given
        ):
            raise InputError("higher_is_better is True or False, and goes with metric=")
        objects = {key: value for key, value in given.items() if _is_object(key, value)}
        flags = {key: plain_setting(value) for key, value in given.items() if key not in objects}
        needed_again = list(objects)
        if "metric" in objects and "task" in flags:  # the suite's file gets no name for the two
            needed_again.append("task")
        flags |= {key: "(object)" for key in ("models", "calibration_data") if key in objects}
        flags["given_in_python"] = needed_again
        config = load_config(None if suite is None else os.fspath(suite), flags)
        request = cls(config, objects, higher_is_better, replaces_models="models" in given)
        request._check_preprocessing()
        return request

    def check_stays_here(self) -> None:
        """Refuses to send objects to other processes."""
        config = self.config
        spreading = {
            "launcher='slurm'": config.launcher == "slurm",
            "jobs=": (config.jobs or 1) > 1,
            "timeout=": config.timeout,
            "more than one device": len(config.device) > 1 or config.device[0].lower() == "all",
        }
        for setting, is_set in spreading.items():
            if self.objects and is_set:
                raise InputError(
                    f"{setting} needs other processes, which cannot have the objects of "
                    f"{', '.join(self.objects)}; leave it out, or name a factory, files and plugins"
                )

    def _check_preprocessing(self) -> None:
        config = self.config
        if "data" in self.objects:
            keys: tuple[str, ...] = _PREPROCESSING_KEYS
            if config.calibration_data and "calibration_data" not in self.objects:
                raise InputError(
                    "data is preprocessed already, and calibration_data's files could not be "
                    "preprocessed alike; give those as a Dataset too"
                )
        elif "calibration_data" in self.objects:
            keys = ("data_dtype", "mean_image")
        else:
            return
        for key in keys:
            is_overridden = any(key in override for override in config.overrides.values())
            if is_overridden or getattr(config, key) != Config.model_fields[key].default:
                raise InputError(
                    f"{key}= is for data that mpbench reads, and a Dataset's items go to the model "
                    "as they are; leave it out, and do that in the Dataset's own transforms"
                )


def _is_object(key: str, value: object) -> bool:
    if key == "models":
        names = value if isinstance(value, list | tuple) else [value]
        return not all(isinstance(name, str) for name in names)
    if key in ("data", "calibration_data"):
        return not isinstance(value, str | os.PathLike)
    return key in _FUNCTION_KEYWORDS
