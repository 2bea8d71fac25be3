"""Stand-ins for a model's own output classes, which a file cannot name without running code."""

from __future__ import annotations

import copyreg
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar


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
