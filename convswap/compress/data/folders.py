"""Image folders as people have them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from convswap.compress.data.pictures import read_picture
from convswap.support.errors import InputError

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".jp2"}
# What archivers, file servers, galleries and Python leave among the images, in lower case.
_HOUSEKEEPING = {"__macosx", "__pycache__", "lost+found", "system volume information"}
_HOUSEKEEPING |= {"@eadir", "@__thumb", "_thumbs", "_thumbnails", "thumbnails"}
_HOUSEKEEPING |= {"#recycle", "@recycle", "$recycle.bin", "#snapshot", "@recently-snapshot"}


class ImageFolder:
    """The images anywhere below a folder, in sorted order. Unreadable ones are noted as found."""

    def __init__(self, root: str | os.PathLike[str], what: str) -> None:
        self.root, self._what = Path(root).expanduser(), what
        if not self.root.is_dir():
            problem = "is not a folder" if self.root.exists() else "does not exist"
            raise InputError(f"the {what} folder {self.root} {problem}")
        self.unreadable: dict[Path, str] = {}
        self.paths = sorted(self._walk())
        if not self.paths:
            raise InputError(f"the {what} folder {self.root} holds no images")
        if not any(self.read(path) for path in self.paths):
            first, reason = next(iter(self.unreadable.items()))
            raise InputError(
                f"no image in the {what} folder {self.root} can be read: {first.name}: {reason}"
            )

    def read(self, path: Path) -> Image.Image | None:
        if path not in self.unreadable:
            try:
                return read_picture(path)
            except Exception as error:  # decoders raise many kinds
                self.unreadable[path] = str(error)
        return None

    def warnings(self) -> list[str]:
        return [
            f"Skipped the unreadable {self._what} file {path}: {reason}"
            for path, reason in sorted(self.unreadable.items())
        ]

    def _walk(self) -> Iterator[Path]:
        def note(error: OSError) -> None:
            self.unreadable[Path(error.filename)] = str(error.strerror)

        for folder, subfolders, files in os.walk(self.root, onerror=note, followlinks=True):
            here = Path(folder)
            above = {path.resolve() for path in (here, *here.parents)}
            subfolders[:] = [
                name
                for name in subfolders
                if not is_hidden(name) and (here / name).resolve() not in above  # a looping link
            ]
            for name in files:
                if not is_hidden(name) and Path(name).suffix.lower() in _SUFFIXES:
                    yield here / name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _HOUSEKEEPING
