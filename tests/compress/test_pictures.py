"""Image files, and calibration data that shows nothing."""

import struct
import zlib

import numpy as np
import pytest
import skimage.io
import torch
from PIL import Image
from torchvision import tv_tensors

from convswap.compress.data.pictures import ImageFolder, read_picture
from convswap.support.errors import InputError
from tests.cases.pruning import Net, images, job_for, write_image

RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("mode", "value", "name", "expected"),
    [
        ("L", 90, "a.PNG", (90, 90, 90)),
        ("I;16", 90 * 256, "a.png", (90, 90, 90)),
        ("RGBA", (9, 9, 9, 0), "a.png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "a.JPEG", (255, 0, 0)),
    ],
)
def test_colour_modes(tmp_path, mode, value, name, expected):
    Image.new(mode, (8, 8), value).save(tmp_path / name)
    (path,) = ImageFolder(tmp_path, "calibration").paths
    assert read_picture(path).getpixel((0, 0)) == pytest.approx(expected, abs=2)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "a.jpg", exif=exif)
    assert read_picture(tmp_path / "a.jpg").size == (10, 20)


def write_deep_colour_png(path, values):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


def write_values(folder, name, values):
    if name == "colour.png":
        write_deep_colour_png(folder / name, values)
    elif name == "colour.tif":
        skimage.io.imsave(folder / name, np.dstack([values] * 3), check_contrast=False)
    else:
        Image.fromarray(values).save(folder / name)
    return folder / name


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.tif", (RAMP / 255).astype("f4")),
        ("a.tif", RAMP.astype("f4")),
        ("a.png", (RAMP * 257).astype("u2")),
        ("colour.png", RAMP * 257),
        ("colour.tif", (RAMP * 257).astype("u2")),
    ],
)
def test_deep_images_keep_their_brightness(tmp_path, name, values):
    picture = read_picture(write_values(tmp_path, name, values))
    assert np.array_equal(picture, np.dstack([RAMP] * 3))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("a.png", (RAMP * 16).astype("u2"), "only 12 of its 16 bits"),
        ("a.tif", (RAMP * 4).astype("u2"), "only 10 of its 16 bits"),
        ("colour.png", RAMP * 16, "only 12 of its 16 bits"),
        ("colour.tif", (RAMP * 16).astype("u2"), "only 12 of its 16 bits"),
        ("a.tif", (RAMP - 100).astype("i4"), "from -100 to 155"),
        ("a.tif", (RAMP * 16).astype("f4"), "floats run from 0 to 4080"),
        ("a.tif", (RAMP / 127.5 - 1).astype("f4"), "floats run from -1 to 1"),
        ("a.tif", (RAMP * np.nan).astype("f4"), "nan"),
        ("colour.tif", (RAMP / 255).astype("f4"), "float colour"),
    ],
)
def test_images_whose_white_is_unknown_are_refused(tmp_path, name, values, cause):
    write_values(tmp_path, name, values)
    with pytest.raises(InputError, match=cause):
        ImageFolder(tmp_path, "calibration")


def calibration_warnings(data, model=None):
    with job_for(model or Net(), calibration=data, example_inputs=images(1)) as job:
        return " ".join(job.data_warnings())


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.zeros(8, 3, 12, 12), "most are blank"),
        (lambda: images(40) / 100, "most are blank"),
        (lambda: images(8) / 50 - torch.tensor([2.1, 2.0, 1.8]).view(3, 1, 1), "most are blank"),
        (lambda: [images(1)] * 9, "all are alike"),
        (lambda: images(1), "is one input"),
        (lambda: [images(7), torch.zeros(1, 3, 12, 12)], ""),
    ],
)
def test_nearly_constant_tensors_are_called_out(make, expected):
    warnings = calibration_warnings(make())
    assert expected in warnings if expected else not warnings


def test_small_units_are_no_fault_where_the_preprocessing_is_unknown():
    assert not calibration_warnings(images(8) / 1000, Net().stem)
    assert "blank" in calibration_warnings(images(8) / 1000 + 1, Net().stem)


def test_a_nearly_black_folder_is_called_out(tmp_path):
    write_image(tmp_path / "good" / "a.png")
    assert "blank" not in calibration_warnings(tmp_path / "good")
    for name in ("a.png", "b.png"):
        write_values(tmp_path, name, (RAMP // 16).astype("u1"))
    assert "most are blank" in calibration_warnings(tmp_path)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [tv_tensors.Image, lambda x: x.as_subclass(Tagged)])
def test_tensor_subclasses_are_data_like_any_other(wrap):
    x = images(4)
    for data in (wrap(x), [(wrap(x), torch.zeros(4))]):
        with job_for(Net(), calibration=data, example_inputs=wrap(x[:1])) as job:
            image = job.calibration.batches[0]().image
        assert type(image) is torch.Tensor and image.equal(x)
