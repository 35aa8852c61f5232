"""Reads and checks the tables that users give: of a format's values, and of products."""

import os
import re
from collections.abc import Sized
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpbench.errors import InputError, first_line
from mpbench.formats.product_tables import CODE_BITS, RESULT_BITS, ListedCircuit, Reading

MAX_VALUES = 4096

TableInput = ArrayLike | str | os.PathLike[str]

_MAX_TEXT_BYTES = 2**20
_COMMENT = re.compile(r"#+(\s.*|$)")  # and not a spreadsheet's #N/A
_SIDES = [2**bits for bits in range(1, CODE_BITS + 1)]
_RAW_SHAPE = (_SIDES[-1], _SIDES[-1])
_RAW_BYTES = _SIDES[-1] ** 2 * RESULT_BITS // 8
_USELESS_ERROR = 0.95  # of the mean exact product
_LEAST_SIDE_TO_SUSPECT = 16  # a smaller table may fit another order by chance


def read_values(given: TableInput) -> tuple[float, ...]:
    """Returns a format's values as float32 has them, in the order that they were given.

    Raises:
        InputError: They cannot be read, or make no format. The message names the cause.
    """
    if isinstance(given, str | os.PathLike):
        path = _existing(given)
        given = _mapped(path) if path.suffix.lower() == ".npy" else _numbers_in_file(path)
    array = _as_array(given, most_rows=MAX_VALUES)
    if array.ndim == 0 or array.size not in (0, max(array.shape)):
        raise InputError(f"the values must be one list, and have the shape {array.shape}")
    if not 2 <= array.size <= MAX_VALUES:
        raise InputError(f"a format has 2 to {MAX_VALUES:,} values, not {array.size:,}")
    exact = array.ravel().astype(np.float64)
    _check_finite(exact)
    with np.errstate(over="ignore", under="ignore"):
        rounded = exact.astype(np.float32)
    out_of_range = np.isinf(rounded) | ((rounded == 0) & (exact != 0))
    if out_of_range.any():
        raise InputError(f"the value {exact[out_of_range][0]:g} is outside float32's range")
    values = tuple(value or 0.0 for value in rounded.tolist())  # a table has no -0
    _check_distinct(values, exact.tolist())
    return values


def read_products(given: TableInput) -> NDArray[np.uint16]:
    """Returns a multiplier's results as patterns of 16 bits, in an array of their own.

    Raises:
        InputError: They cannot be read, or make no multiplier. The message names the cause.
    """
    if isinstance(given, str | os.PathLike):
        path = _existing(given)
        given = _mapped(path) if path.suffix.lower() == ".npy" else _raw_products(path)
    array = _as_array(given, most_rows=_SIDES[-1] ** 2)
    if array.ndim != 2 or not set(array.shape) <= set(_SIDES):
        raise InputError(
            f"a table has the shape 2^n by 2^m, with sides from 2 to {_SIDES[-1]}, "
            f"not {array.shape}"
        )
    results = array.astype(np.float64)
    _check_finite(results)
    if (results % 1).any():
        raise InputError(f"its results are whole numbers, not {results[results % 1 != 0][0]:g}")
    low, high = results.min(), results.max()
    half = 2 ** (RESULT_BITS - 1)
    if low < -half or high >= (half if low < 0 else 2 * half):
        raise InputError(f"its results, from {low:.0f} to {high:.0f}, do not fit 16 bits")
    return np.array(results.astype(np.int64).astype(np.uint16), order="C")


def check_plausible(circuit: ListedCircuit) -> None:
    """Refuses a table that is not in the order of the codes, or that holds no products."""
    assert circuit.reading is not None
    if min(circuit.shape) < _LEAST_SIDE_TO_SUSPECT:
        return
    error = circuit.errors(circuit.reading).mean
    for signs in product((True, False), repeat=2):
        axes = tuple(axis for axis, is_signed in enumerate(signs) if is_signed)
        if not axes:
            continue
        shifts = [circuit.shape[axis] // 2 for axis in axes]
        reordered = np.roll(circuit.results, shifts, axes).view(np.int16)
        inputs, weights = Reading(*signs).factors(circuit.shape)
        if abs(reordered - inputs * weights).mean() < error / 2:
            raise InputError(
                "its signed factors seem to run from the lowest to the highest, and a table is "
                f"indexed by their bit patterns; numpy.fft.ifftshift(table, {axes}) reorders it"
            )
    inputs, weights = circuit.reading.factors(circuit.shape)
    if error > _USELESS_ERROR * abs(inputs * weights).mean():
        raise InputError(
            f"its mean error is {error:,.0f}, which is no better than always answering zero; a "
            "table holds the products themselves, and a raw file is little-endian"
        )


def _existing(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not os.path.isfile(path):
        raise InputError(f"there is no file {str(path)!r}")
    return path


def _mapped(path: Path) -> NDArray[Any]:
    """Opens a .npy file without reading it, so that a huge one is refused at once."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # damage shows as almost any type
        raise InputError(f"{path} is no .npy file of numbers ({first_line(error)})") from None


def _raw_products(path: Path) -> NDArray[np.uint16]:
    size = path.stat().st_size
    if size != _RAW_BYTES:
        raise InputError(
            f"a table's file is .npy, or 256 by 256 raw results of 16 bits in {_RAW_BYTES:,} "
            f"bytes; {path} has {size:,}"
        )
    return np.fromfile(path, "<u2").reshape(_RAW_SHAPE)


def _numbers_in_file(path: Path) -> list[float]:
    """Reads one row or one column. With several of each, a comma might be a decimal one."""
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is over 1 MiB, and a format has up to {MAX_VALUES:,} values")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither named .npy nor text in UTF-8") from None
    rows = {}
    for number, line in enumerate(lines, start=1):
        try:
            if row := numbers_in(_COMMENT.sub("", line)):
                rows[number] = row
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    for number, row in rows.items():
        if len(row) > 1 and len(rows) > 1:
            raise InputError(
                f"{path}, line {number} has {len(row)} numbers; write one on each line or all on "
                "one line, with a point for decimals"
            )
    return [value for row in rows.values() for value in row]


def numbers_in(line: str) -> list[float]:
    """Reads numbers that commas divide, or else semicolons or spaces.

    Raises:
        InputError: One is no number, or is missing between two others.
    """
    line = line.strip(",; \t")
    separator = next((mark for mark in ",;" if mark in line), None)
    return [number_from(word) for word in line.split(separator)]


def number_from(word: object) -> float:
    """Reads one number, which may be in a spreadsheet's quotes or have a typeset minus sign."""
    text = re.sub(r'^"(.*)"$', r"\1", str(word).strip())
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a number such as -0.25") from None


def _as_array(given: Any, most_rows: int) -> NDArray[Any]:
    is_array = hasattr(given, "shape")
    if not is_array and isinstance(given, Sized) and len(given) > most_rows:
        raise InputError(f"it has {len(given):,} items, and the limit is {most_rows:,}")
    if hasattr(given, "detach"):  # a tensor, whose type NumPy may lack
        given = given.detach().cpu()
        given = given.double() if given.is_floating_point() else given
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"it has no regular shape ({first_line(error)})") from None
    if array.dtype == bool or not np.can_cast(array.dtype, np.longdouble):
        type_name = array.dtype.name if array.ndim else type(given).__name__
        raise InputError(f"it takes a list, an array or a file of real numbers, not {type_name}")
    return array


def _check_finite(array: NDArray[np.float64]) -> None:
    for what, is_bad in (("NaN", np.isnan(array)), ("an infinity", np.isinf(array))):
        if is_bad.any():
            index = np.argwhere(is_bad)[0].tolist()
            raise InputError(f"it has {what} at index {index}, and takes only finite numbers")


def _check_distinct(values: tuple[float, ...], as_given: list[float]) -> None:
    seen: dict[float, float] = {}
    for value, given in zip(values, as_given, strict=True):
        if value in seen and repr(seen[value]) == repr(given):
            raise InputError(f"it has a duplicate: {given!r} is there twice")
        if value in seen:
            where = "in float32" if value else "in a table"
            raise InputError(f"it has a duplicate: {seen[value]!r} and {given!r} are equal {where}")
        seen[value] = given
