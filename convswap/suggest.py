"""Near misses for a name that the user got wrong."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence to append to an error message, or nothing if no name is close."""
    by_lowercase = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name.lower(), by_lowercase, count)
    return f" Did you mean {', '.join(repr(by_lowercase[n]) for n in near)}?" if near else ""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name outside a short list."""
    known = sorted(known)
    hint = did_you_mean(name, known) or f" Choose from: {', '.join(known)}."
    return f"unknown {kind} {name!r}.{hint}"
