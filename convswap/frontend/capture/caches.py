"""Attributes in which a model keeps what it computed from its input's sizes, as YOLO's heads do.

Such a model is traced as it fills them, so the graph computes them itself and holds for any size.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from convswap.frontend.capture.state import BOOKKEEPING, derived_weights, place_of, same_value
from convswap.frontend.capture.structure import flatten, map_tensors
from convswap.support.torch_internals import MODULE_TABLES


class _Stale:
    """Stands for part of a cache's key. It equals nothing, and any other use of it raises."""

    def __eq__(self, other: object) -> bool:
        return False

    def __bool__(self) -> NoReturn:
        raise TypeError("a cached value has no truth while tracing")


STALE = _Stale()


def find_caches(
    model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[str, ...]:
    """The attributes that change with the input's size. They are left filled for this call.

    Tracing must still show that they are caches.
    """

    def changed_by(*changes: Callable[[Tensor], Tensor]) -> dict[str, list[Any]]:
        changed = {}
        for change in changes:
            before = _contents(model)
            changed_args, changed_kwargs = map_tensors(change, (args, kwargs))
            forward(*changed_args, **changed_kwargs)
            for name, items in _contents(model).items():
                old = before.get(name, ())
                if len(old) != len(items) or not all(map(same_value, old, items)):
                    changed[name] = items
        return changed

    with contextlib.suppress(Exception):  # the model may refuse the other size
        changed = changed_by(Tensor.clone) or _refilled(model, lambda: changed_by(Tensor.clone))
        if not changed and _hold_tensors(_contents(model)):  # they may be filled already
            changed = changed_by(_enlarged, Tensor.clone)
        return tuple(changed) if _hold_tensors(changed) else ()
    return ()


def _contents(model: nn.Module) -> dict[str, list[Any]]:
    """What each plain attribute holds, inside its containers."""
    found = {}
    for path, module in model.named_modules():
        for name in sorted(
            vars(module).keys() - {*BOOKKEEPING, *MODULE_TABLES, *derived_weights(module)}
        ):
            tensors, structure = flatten(vars(module)[name])
            found[f"{path}.{name}" if path else name] = [*tensors, *structure.values()]
    return found


def _hold_tensors(contents: dict[str, list[Any]]) -> bool:
    return any(isinstance(item, Tensor) for items in contents.values() for item in items)


def _enlarged(tensor: Tensor) -> Tensor:
    return (
        tensor[:1].repeat(1, 1, *[2] * (tensor.dim() - 2)) if tensor.dim() > 2 else tensor.clone()
    )


def _refilled(model: nn.Module, call: Callable[[], Any]) -> dict[str, list[Any]]:
    """The dictionaries of tensors that a call fills again as they were, if they are emptied."""
    places = {name: place_of(model, name) for name in _contents(model)}
    before = {name: table[key] for name, (table, key) in places.items() if _is_table(table[key])}
    with contextlib.suppress(Exception), missing(model, list(before)):
        if before:
            call()
        now = {name: places[name][0][places[name][1]] for name in before}
        return {
            name: [*own.values()]
            for name, own in now.items()
            if own and all(torch.equal(value, before[name][key]) for key, value in own.items())
        }
    return {}


def _is_table(value: Any) -> bool:
    return type(value) is dict and {*map(type, value.values())} == {Tensor}


def cached_tensors(model: nn.Module, caches: Sequence[str]) -> list[Tensor]:
    places = (place_of(model, name) for name in caches)
    return flatten([table.get(key) for table, key in places])[0]


@contextlib.contextmanager
def missing(model: nn.Module, caches: Sequence[str]) -> Iterator[None]:
    """Inside, no size matches the caches' keys. Afterwards they are as they were."""
    places = [place_of(model, name) for name in caches]
    saved = [table.get(key) for table, key in places]
    try:
        for table, key in places:
            table[key] = _stale(table.get(key))
        yield
    finally:
        for (table, key), value in zip(places, saved, strict=True):
            table[key] = value


def _stale(value: Any) -> Any:
    if _is_table(value):
        return {}
    if isinstance(value, dict):
        return {key: _stale(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_stale, value))
    return value if isinstance(value, Tensor) else STALE  # the recorder hides a tensor's sizes
