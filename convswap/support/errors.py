"""Errors raised on purpose, and pieces of their messages."""

import difflib
import textwrap
from collections.abc import Iterable, Sequence


class ConvswapError(Exception):
    """Base of every error that convswap raises on purpose."""


class InputError(ConvswapError, ValueError):
    """An argument, file or tensor that convswap cannot use."""


class ParityError(ConvswapError):
    """A rewritten layer or model does not compute what the original does."""


def did_you_mean(name: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence to append to an error message, or nothing if no name is close."""
    by_lowercase = {each.lower(): each for each in known}
    completions = [each for each in by_lowercase if len(name) > 2 and each.startswith(name.lower())]
    similar = difflib.get_close_matches(name.lower(), by_lowercase, count)
    near = list(dict.fromkeys(sorted(completions, key=len) + similar))[:count]
    return f" Did you mean {', '.join(repr(by_lowercase[n]) for n in near)}?" if near else ""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name outside a short list."""
    known = sorted(known)
    hint = did_you_mean(name, known) or f" Choose from: {', '.join(known)}."
    return f"unknown {kind} {name!r}.{hint}"


def some_of(names: Sequence[str], most: int = 8) -> str:
    """A list for a message, cut short with a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    line = next(iter(str(error).strip().splitlines()), "").rstrip(". ")
    return f"{type(error).__name__}: {textwrap.shorten(line, 200, placeholder=' ...')}".rstrip(": ")
