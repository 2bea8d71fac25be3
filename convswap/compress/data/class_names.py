"""The model's class names, from the files and collections in which people keep them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from convswap.support.errors import InputError
from convswap.support.typed_files import read_typed_file


def read_classes(classes: Any) -> list[str]:
    """Names in the order of the model's outputs, from a file, a sequence or a mapping."""
    if not isinstance(classes, str | os.PathLike):
        return _in_order(classes)
    path = Path(classes).expanduser()
    try:
        text = read_typed_file(path).strip()
        is_json = path.suffix.lower() == ".json" or text.startswith(("[", "{"))
        return _in_order(json.loads(text) if is_json else text.split("\n"))
    except json.JSONDecodeError as error:
        raise InputError(f"the classes file {classes} is not valid JSON: {error}") from None
    except InputError as error:
        raise InputError(f"cannot read the classes file {classes}: {error}") from None


def _in_order(classes: Any) -> list[str]:
    if isinstance(classes, Mapping):
        classes = _by_index(classes.get("id2label", classes))  # as in Hugging Face's config.json
    if not isinstance(classes, Iterable) or isinstance(classes, Set | str):
        kind = type(classes).__name__
        raise InputError(f"classes must be a file, or names in the model's order; got a {kind}")
    return [_name(entry) for entry in classes]


def _by_index(classes: Any) -> list[Any]:
    """From indices to names, or from names to indices as in torchvision's `class_to_idx`."""
    pairs = list(classes.items()) if isinstance(classes, Mapping) else []
    # Names may be digits too, so true numbers decide which side holds the indices.
    numbered_values = all(type(value) is int for _, value in pairs)
    if numbered_values or not all(str(key).isdecimal() for key, _ in pairs):
        pairs = [(index, name) for name, index in pairs]
    if not pairs or not all(str(index).isdecimal() for index, _ in pairs):
        raise InputError("a mapping of classes must pair each name with its index")
    names = {int(index): name for index, name in pairs}
    for index in range(len(pairs)):
        if index not in names:
            raise InputError(
                f"the {len(pairs)} classes must be numbered from 0, but none has the index {index}"
            )
    return [names[index] for index in range(len(pairs))]


def _name(entry: Any) -> str:
    if isinstance(entry, list | tuple):  # ["n01440764", "tench"], in imagenet_class_index.json
        return " ".join(map(str, entry))
    return str(entry).strip()
