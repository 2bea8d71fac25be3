"""One image file as an 8-bit RGB picture."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from convswap.support.errors import InputError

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
