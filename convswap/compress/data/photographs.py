"""The few photographs inside the scikit-image wheel, and many different collages of them."""

import random
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageOps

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


_SIDE = 256


def collage(pick: Callable[[random.Random], Image.Image], rng: random.Random) -> Image.Image:
    """Recoloured cut-outs on a background, each from a picture that `pick` chooses."""
    canvas = _crop(pick(rng), rng, (_SIDE, _SIDE))
    for _ in range(rng.randint(0, 3)):
        width, height = (round(_SIDE * rng.uniform(0.25, 0.75)) for _ in range(2))
        outline = Image.new("L", (width, height))
        ImageDraw.Draw(outline).rounded_rectangle(
            (0, 0, width - 1, height - 1), rng.randint(0, min(width, height) // 2), fill=255
        )
        piece = _crop(pick(rng), rng, (width, height))
        piece.putalpha(outline)
        piece = piece.rotate(rng.gauss(0, 30), Image.Resampling.BICUBIC, expand=True)
        place = (
            rng.randint(0, _SIDE) - piece.width // 2,
            rng.randint(0, _SIDE) - piece.height // 2,
        )
        canvas.paste(piece, place, piece)
    return canvas


def _crop(picture: Image.Image, rng: random.Random, size: tuple[int, int]) -> Image.Image:
    zoom = min(picture.width / size[0], picture.height / size[1]) * rng.uniform(0.25, 0.999)
    width, height = size[0] * zoom, size[1] * zoom
    left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
    crop = picture.resize(size, box=(left, top, left + width, top + height))
    return _recolour(crop, rng)


def _recolour(picture: Image.Image, rng: random.Random) -> Image.Image:
    red, green, blue = picture.split()
    if red == green:
        tint = tuple(rng.randint(50, 190) for _ in range(3))
        picture = ImageOps.colorize(red, "black", "white", tint)
    elif rng.random() < 0.5:
        picture = Image.merge("RGB", rng.sample([red, green, blue], 3))
    for enhancer in (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness):
        picture = enhancer(picture).enhance(rng.uniform(0.7, 1.3))
    return picture
