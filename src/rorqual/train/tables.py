"""Reads a table of a recipe into a dataclass. Every refusal names its key, and an unknown key the nearest known one."""

import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

from rorqual.config.rules import show
from rorqual.errors import TrainingError

Settings = TypeVar("Settings")
Limits = Mapping[str, tuple[float, float]]
"""Inclusive, by key. A number that has none may be anything from 0 up."""

LARGEST = 2**53


def read_table(kind: type[Settings], table: object, where: str, limits: Limits) -> Settings:
    """`where` is the table's place in the file, ready for a key to follow."""
    values, hints = as_table(table, where.rstrip(".: ")), typing.get_type_hints(kind)
    for key in values:
        require_known(key, hints, f"{where}{key[:100]} is not a setting.")
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise TrainingError(f"{where}{field.name} is missing.")
    return kind(**{key: _read(hints[key], value, where + key, limits) for key, value in values.items()})


def as_table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TrainingError(f"{key} must be a table, not {show(value)}.")
    return dict(value)


def require_known(name: object, known: Collection[str], complaint: str) -> None:
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name).lower()[:100], known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The choices are {', '.join(known) or 'none'}."
        raise TrainingError(f"{complaint} {remedy}")


def _read(kind: Any, value: object, key: str, limits: Limits) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _read(arguments[0], value, key, limits)
    if origin is Literal:
        require_known(value, arguments, f"{key} can't be {show(value)}.")
        return value
    if origin is tuple:
        length = None if arguments[-1] is ... else len(arguments)
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            raise TrainingError(f"{key} must be a list{f' of {length} values' if length else ''}, not {show(value)}.")
        return tuple(_read(arguments[0], item, key, limits) for item in value)
    if origin in (dict, Mapping):
        items = as_table(value, key).items()
        return {name: _read(arguments[1], item, f"{key}.{name}", limits) for name, item in items}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return read_table(kind, value, key + ".", limits)
    if kind in (bool, str):
        if not isinstance(value, kind):
            raise TrainingError(f"{key} must be {'true or false' if kind is bool else 'a string'}, not {show(value)}.")
        return value
    return _number(kind, value, key, limits)


def _number(kind: type, value: object, key: str, limits: Limits) -> float:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not whole and not (isinstance(value, float) and math.isfinite(value) and (kind is float or value.is_integer())):
        raise TrainingError(f"{key} must be a {'whole' if kind is int else 'finite'} number, not {show(value)}.")
    assert isinstance(value, int | float)
    low, high = limits.get(key.replace(" ", ".").rpartition(".")[2], (0, LARGEST))
    if not low <= value <= high:
        bounds = f"at least {low:,}" if value < low and high == LARGEST else f"from {low:,} to {high:,}"
        raise TrainingError(f"{key} is {show(value)}, but it must be {bounds}.")
    return kind(value)
