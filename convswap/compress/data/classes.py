"""The model's class names, and which of its outputs each class folder stands for."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from convswap.compress.data.pictures import ImageFolder, is_hidden
from convswap.support.errors import InputError, did_you_mean, some_of
from convswap.support.files import read_typed_file
from convswap.support.text import option

_WORDNET_ID = re.compile(r"n[0-9]{8}")
_DATASET_PART = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|images|labels|annotations|masks)"
    r"(?![a-z])"
)


def _advice() -> str:
    return f"list the model's classes in order, one a line, in a file for {option('classes')}"


def label_images(
    folder: ImageFolder, outputs: int, classes: Sequence[str] | None
) -> tuple[dict[Path, int], list[str]]:
    """Each image's class, and any warnings. A flat folder has no labels."""
    places = {path: path.relative_to(folder.root).parts for path in folder.paths}
    names = sorted({parts[0] for parts in places.values() if len(parts) > 1})
    if not names:
        if classes is not None:
            raise InputError(f"classes are given, but {folder.root} has no class folders")
        return {}, []
    warnings = [
        f"{path} is in no class folder, so it does not count towards top-1 and top-5."
        for path, parts in places.items()
        if len(parts) == 1
    ]
    every = sorted(p.name for p in folder.root.iterdir() if p.is_dir() and not is_hidden(p.name))
    if not set(names) <= set(classes or ()):
        _refuse_dataset_root(folder.root, every)
    in_order = next((listed for listed in (every, names) if len(listed) == outputs), None)
    if classes is not None:
        index = _by_name(names, classes, outputs)
    elif all(_WORDNET_ID.fullmatch(name) for name in names) and not in_order:
        index = _by_wordnet_id(names, outputs)
    elif all(name.isascii() and name.isdigit() for name in names):
        index = _by_number(names, outputs, in_order, warnings)
    elif in_order:
        index = {name: in_order.index(name) for name in names}
        if in_order != sorted(in_order, key=_composed):
            warnings.append(
                "The class folders' accents are stored as macOS stores them, which sorts them "
                f"differently. If the model was trained on another system, {_advice()}."
            )
    else:
        raise InputError(
            f"the class mapping is ambiguous: {folder.root} has {len(names)} class folders "
            f"({', '.join(names[:3])}{', ...' * (len(names) > 3)}) for {outputs} outputs, and "
            f"they are neither all WordNet ids nor all indices; {_advice()}"
        )
    return {path: index[parts[0]] for path, parts in places.items() if len(parts) > 1}, warnings


def _refuse_dataset_root(root: Path, folders: Sequence[str]) -> None:
    """Parts differ only in a word like "train". "bullet train" and "test tube" are classes."""
    alike = defaultdict(list)
    for name in folders:
        pattern, found = _DATASET_PART.subn("*", name.lower())
        if found:
            alike[re.sub(r"[0-9]+", "", pattern)].append(name)
    parts = max(alike.values(), key=len, default=[])
    if len(parts) > 1:
        raise InputError(
            f"{root} looks like a dataset's root: {some_of(parts)} are its parts, not classes. "
            "Give the folder that holds one subfolder for each class, or if these are classes, "
            + _advice()
        )


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and pasted text has no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def _by_name(names: Sequence[str], classes: Sequence[str], outputs: int) -> dict[str, int]:
    if len(classes) != outputs:  # else a blank line holds the place of an unused output
        classes = [line for line in classes if line]
    if len(classes) != outputs:
        raise InputError(f"{len(classes)} classes are listed, but the model has {outputs} outputs")
    folders = {_composed(name) for name in names}
    known = defaultdict(list)
    for index, line in enumerate(map(_composed, classes)):
        # Lists of ImageNet's classes have lines like "n01440764 tench".
        known[line[:9] if _WORDNET_ID.match(line) and line not in folders else line].append(index)
    for name in sorted(folders):
        if name not in known:
            hint = did_you_mean(name, known) or f" The first is {classes[0]!r}."
            raise InputError(f"the class folder {name!r} is not among the listed classes.{hint}")
        if len(known[name]) > 1:
            raise InputError(f"the class mapping is ambiguous: {name!r} is listed more than once")
    return {name: known[_composed(name)][0] for name in names}


def _by_wordnet_id(names: Sequence[str], outputs: int) -> dict[str, int]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": outputs})
    if subset is None:
        raise InputError(
            f"the class mapping is ambiguous: the folders are WordNet ids, but the model's "
            f"{outputs} outputs are not a known set of ImageNet classes; {_advice()}"
        )
    index = {name: position for position, name in enumerate(ImageNetInfo(subset).label_names())}
    for name in names:
        if name not in index:
            raise InputError(f"the class folder {name!r} is not a class of {subset}; {_advice()}")
    return index


def _by_number(
    names: Sequence[str], outputs: int, in_order: list[str] | None, warnings: list[str]
) -> dict[str, int]:
    index = {name: int(name) for name in names}
    listed = {name: in_order.index(name) for name in names} if in_order else None
    if max(index.values()) < outputs:
        if listed and listed != index:
            warnings.append(
                "Class folders were read as indices. ImageFolder sorts them as text (0, 1, 10, "
                f"...); if the model was trained that way, {_advice()}."
            )
        return index
    if listed and list(names) == sorted(names, key=int):
        return listed
    raise InputError(
        f"the class mapping is ambiguous: folder {max(names, key=int)!r} is not an index into "
        f"the model's {outputs} outputs; {_advice()}"
    )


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
