"""Reads the text files that users type, as their editors and shells save them."""

from __future__ import annotations

import io
from pathlib import Path

from bs4.dammit import UnicodeDammit

from convswap.support.errors import InputError


def read_typed_file(path: Path) -> str:
    """The text, with "\\n" for any line end. Errors leave it to the caller to name the file."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    # A byte order mark, then these in order. Statistical detectors misread short UTF-8 files.
    decoded = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (text and decoded.contains_replacement_characters):
        raise InputError("not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return io.StringIO(text, newline=None).read()
