"""Frozen dataclasses to JSON values and back, checked against their annotations."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any

from convswap.support.errors import InputError

_hints = cache(typing.get_type_hints)
_LARGEST_INTEGER = 2**63


def encode(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): encode(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [encode(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def decode(kind: Any, value: Any, where: str) -> Any:
    """Keys that `kind` lacks are ignored, so that a later release may add some."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(value) in arguments and not isinstance(value, int | float):
            return value
        return decode(type(value) if type(value) in arguments else arguments[0], value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    if origin is dict and isinstance(value, dict):
        return {key: decode(arguments[1], each, f"{where}.{key}") for key, each in value.items()}
    if origin is tuple and isinstance(value, list):
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(decode(k, v, where) for k, v in zip(kinds, value, strict=True))
    if type(value) is int and abs(value) > _LARGEST_INTEGER:
        raise InputError(f"{where} is out of range")
    if kind is float and (value is None or type(value) is int):
        return math.nan if value is None else float(value)
    if type(value) is kind:
        return value
    raise InputError(f"{where} has the wrong type")


def _decode_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    given = {}
    for field in dataclasses.fields(kind):
        if field.name in value:
            place = f"{where}.{field.name}"
            given[field.name] = decode(_hints(kind)[field.name], value[field.name], place)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{where} lacks {field.name!r}")
    return kind(**given)
