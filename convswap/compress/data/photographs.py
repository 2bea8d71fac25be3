"""The few photographs inside the scikit-image wheel."""

from __future__ import annotations

import random
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from convswap.compress.data.pictures import read_picture
from convswap.support.errors import InputError

# Read as files, since the functions in skimage.data might download.
_SCENES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "camera.png",
)
_TEXTURES = ("grass.png", "ihc.png", "coins.png", "gravel.png", "brick.png")


class Photographs:
    def __init__(self) -> None:
        package = find_spec("skimage")
        folder = Path(package.origin).parent / "data" if package and package.origin else None
        found = {
            name: read_picture(folder / name)
            for name in _SCENES + _TEXTURES
            if folder and (folder / name).is_file()
        }
        if not found:
            raise InputError("the built-in photographs are missing; install scikit-image")
        self._pictures = list(found.values())
        self._odds = [3 if name in _SCENES else 1 for name in found]

    def __len__(self) -> int:
        return len(self._pictures)

    def pick(self, rng: random.Random) -> Image.Image:
        return rng.choices(self._pictures, self._odds)[0]
