"""Pictures as 8-bit RGB: from folders as people have them, and the built-in photographs."""

import os
import random
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFile, ImageOps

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


_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_BITS_PER_SAMPLE = 258
_OVERSHOOT = 0.1  # what resampling and sharpening add to floats from 0 to 1
_REMEDY = "scale it to 8 bits as you did for training, or pass tensors"


def read_picture(path: Path) -> Image.Image:
    """The picture upright, with transparent parts on white. Its brightness is never guessed."""
    with _open(path) as stored:
        # Pillow keeps the upper 8 bits of 16-bit colour, and only its decoder's mode tells.
        narrowed = stored.mode.startswith(("RGB", "CMYK")) and any(
            re.search(r";16[BLN]", str(tile[3])) for tile in stored.tile
        )
        twelve_bits = getattr(stored, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE) == (12,)
        picture = ImageOps.exif_transpose(stored)
    if picture.mode == "F":
        picture = _from_floats(np.asarray(picture))
    elif picture.mode.startswith("I"):
        picture = _from_integers(np.asarray(picture), 12 if twelve_bits else 16)
    elif narrowed:
        _require_full_range(int(np.asarray(picture)[..., :3].max()) << 8)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _open(path: Path) -> ImageFile.ImageFile:
    Image.init()
    try:
        return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        with path.open("rb") as file:
            is_tiff = file.read(4) in _TIFF_STARTS
        raise InputError(
            f"a TIFF that Pillow cannot decode, such as float colour or 64-bit grey; {_REMEDY}"
            if is_tiff
            else "not a known image format"
        ) from None


def _from_floats(values: np.ndarray) -> Image.Image:
    low, high = values.min(), values.max()
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        values = values.clip(0, 1) * 255
    elif not (low >= 0 and 64 <= high <= 255):
        raise InputError(
            f"its floats run from {low:g} to {high:g}, not from 0 to 1 or to 255; {_REMEDY}"
        )
    return Image.fromarray(values.round().astype(np.uint8))


def _from_integers(values: np.ndarray, bits: int) -> Image.Image:
    low, high = int(values.min()), int(values.max())
    if low < 0 or high >> bits:
        raise InputError(f"its values run from {low} to {high}, outside {bits} bits; {_REMEDY}")
    if bits == 16:
        _require_full_range(high)
    return Image.fromarray((values >> (bits - 8)).astype(np.uint8))


def _require_full_range(brightest: int) -> None:
    """Sensors put 10, 12 or 14 bits into 16, and the file does not say which value is white."""
    if 0 < brightest < 1 << 14:
        raise InputError(
            f"it uses only {brightest.bit_length()} of its 16 bits, so it would be read as nearly "
            f"black; {_REMEDY}"
        )


# The built-in photographs are the few in the scikit-image wheel, and many collages of them.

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
