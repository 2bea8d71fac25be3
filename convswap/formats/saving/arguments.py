"""Arguments and results as JSON, with stand-ins for a model's own output classes."""

from __future__ import annotations

import copyreg
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch

from convswap.frontend.capture.structure import Structure, flatten
from convswap.support.errors import InputError


@dataclass(init=False, repr=False, eq=False)
class Fields(OrderedDict[str, Any]):
    """For dataclasses and Hugging Face's outputs: read by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class _NamedTupleClass(type):
    """Lets pickle rebuild these classes from their fields, since they have no importable name."""


class _NamedTuple(tuple[Any, ...]):
    """`collections.namedtuple` would compile the file's names into code."""

    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, *items: Any) -> _NamedTuple:
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


@lru_cache(maxsize=256)
def named_tuple(fields: tuple[str, ...]) -> Any:
    return _NamedTupleClass("Outputs", (_NamedTuple,), {"_fields": fields})


copyreg.pickle(_NamedTupleClass, lambda kind: (named_tuple, (kind._fields,)))  # type: ignore[attr-defined]


DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "complex64", "complex128"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
}
_MEMORY_FORMATS = ("contiguous_format", "channels_last", "preserve_format")
_DEEPEST = 32


@dataclass(frozen=True)
class Link:
    """Something that is known only when the graph runs."""

    kind: str  # "value", "weight", or "device" for that of the inputs
    key: int | str


# By tag and name.
_CONSTANTS: dict[str, dict[str, Any]] = {
    "dtype": DTYPES,
    "memory_format": {name: getattr(torch, name) for name in _MEMORY_FORMATS},
    "layout": {"strided": torch.strided},
    "device": {"cpu": torch.device("cpu"), "model": Link("device", "model")},
    "float": {"inf": math.inf, "-inf": -math.inf, "nan": math.nan},
    "ellipsis": {"...": ...},
}
_KEYED: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "fields": Fields,
    "named_tuple": lambda items: named_tuple(tuple(items))(*items.values()),
}


def encode_argument(argument: Any) -> Any:
    links, structure = flatten(argument, Link)
    return encode_structure(structure, iter(links))


def encode_structure(structure: Structure, leaves: Iterator[Any]) -> Any:
    """`structure` with `leaves` in its slots, without making any object of the model's classes."""
    if structure.form == "slot":
        leaf = next(leaves)
        return {leaf.kind: leaf.key} if isinstance(leaf, Link) else _encode_literal(leaf)
    if structure.form == "value":
        return _encode_literal(structure.value)
    kind, children = structure.kind, [encode_structure(c, leaves) for c in structure.children]
    if structure.form == "sequence":
        if not (keys := getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)):
            return children if kind is list else {"tuple": children}
        tag = "named_tuple"
    else:
        keys, tag = structure.keys, {dict: "dict", OrderedDict: "ordered_dict"}.get(kind, "fields")
    if not all(type(key) in (str, int) for key in keys):
        raise InputError("it uses dictionary keys other than strings and integers")
    return {tag: [list(pair) for pair in zip(keys, children, strict=True)]}


def _encode_literal(value: Any) -> Any:
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is slice:
        return {"slice": encode_argument([value.start, value.stop, value.step])}
    for tag, constants in _CONSTANTS.items():
        for name, constant in constants.items():
            if type(constant) is type(value) and constant == value:
                return {tag: name}
    raise InputError(f"it uses a {type(value).__name__}, which a file cannot hold")


def decode_argument(data: Any, depth: int = 0) -> Any:
    """Plain values and containers, with a `Link` for each tensor."""
    if depth > _DEEPEST or (type(data) is int and abs(data) > 2**63):
        raise InputError("an argument is too large or too deeply nested")
    if isinstance(data, list):
        return [decode_argument(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    tag, content = next(iter(data.items())) if len(data) == 1 else ("", None)
    if (tag, type(content)) in (("value", int), ("weight", str)):
        return Link(tag, content)  # type: ignore[arg-type]
    if isinstance(content, str) and content in _CONSTANTS.get(tag, ()):
        return _CONSTANTS[tag][content]
    if isinstance(content, list):
        items = decode_argument(content, depth)
        if tag == "tuple":
            return tuple(items)
        if tag == "slice" and len(items) == 3:
            return slice(*items)
        key_types = (str, int) if tag.endswith("dict") else (str,)
        if tag in _KEYED and all(
            type(pair) is list and len(pair) == 2 and type(pair[0]) in key_types for pair in items
        ):
            return _KEYED[tag](dict(items))
    raise InputError(f"an argument is malformed: {str(data)[:80]}")


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise InputError(f"unknown dtype {name[:80]!r}")
    return DTYPES[name]
