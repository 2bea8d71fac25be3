"""Choosing one option for each layer, for the least time within an error.

A setting may be anything that a lossy step can build: a number of zeros, a precision, or both.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Option(Generic[Setting]):
    """Errors are squared, over the outputs' variance, and add up. An untimed layer takes 0 s."""

    setting: Setting
    error: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class Selection(Generic[Setting]):
    settings: dict[str, Setting]
    error: float
    seconds: float
    seconds_saved: float


Menus = Mapping[str, Sequence[Option[Setting]]]  # each begins with the layer as it is


def fastest_within(menus: Menus[Setting], error: float) -> Selection[Setting]:
    """Greedily, by the change that adds the least error for each second that it saves."""
    chosen = {name: menu[0] for name, menu in menus.items()}
    while True:
        room = error - sum(option.error for option in chosen.values())
        changes = [
            (added / saved, name, option)
            for name, menu in menus.items()
            for option in menu
            if (saved := chosen[name].seconds - option.seconds) > 0
            and (added := option.error - chosen[name].error) <= room
        ]
        if not changes:
            return Selection(
                {name: option.setting for name, option in chosen.items()},
                sum(option.error for option in chosen.values()),
                sum(option.seconds for option in chosen.values()),
                sum(menus[name][0].seconds - option.seconds for name, option in chosen.items()),
            )
        _, name, option = min(changes, key=lambda change: change[0])
        chosen[name] = option
