"""Class folders and class files."""

import json
import unicodedata

import pytest

from convswap.compress.data.classes import label_images, read_classes
from convswap.compress.data.pictures import ImageFolder
from convswap.support.errors import InputError
from tests.cases.pruning import write_image

NAMES = ["sea lion", "café", "10°"]


def labels_of(root, names, outputs, classes=None):
    paths = [write_image(root / name / "a.png") for name in names]
    labels, _ = label_images(ImageFolder(root, "evaluation"), outputs, classes)
    return [labels[path] for path in paths]


@pytest.mark.parametrize(
    ("names", "outputs", "classes", "expected"),
    [
        (["n01443537", "n15075141"], 1000, None, [1, 999]),
        (["n15075141", "n01443537"], 2, None, [1, 0]),
        (["7", "010", "2"], 20, None, [7, 10, 2]),
        (["1", "2", "3"], 3, None, [0, 1, 2]),
        (["dog", "Cat", "bird"], 3, None, [2, 0, 1]),
        (["cat", "owl"], 3, ["owl", "dog", "cat"], [2, 0]),
        (["n01443537"], 2, ["n01440764 tench", "n01443537 goldfish"], [1]),
        (["bullet train", "test tube", "train"], 3, None, [0, 1, 2]),
        (["train", "test"], 2, ["train", "test"], [0, 1]),
        (["cafe\u0301", "\u00fcber"], 2, ["u\u0308ber", "caf\u00e9"], [1, 0]),
        (["sea lion"], 2, ["cat", "sea\xa0lion"], [1]),
        (["owl"], 2, ["cat", "", "owl"], [1]),
        (["owl"], 3, ["cat", "", "owl"], [2]),
    ],
)
def test_class_folders(tmp_path, names, outputs, classes, expected):
    assert labels_of(tmp_path, names, outputs, classes) == expected


@pytest.mark.parametrize(
    ("names", "outputs", "classes", "cause"),
    [
        (["cat", "dog"], 5, None, "ambiguous.*2 class folders"),
        (["n01443537", "3"], 1000, None, "ambiguous"),
        (["n01443537"], 7, None, "ambiguous.*WordNet"),
        (["n00000001"], 1000, None, "n00000001"),
        (["3", "9"], 5, None, "'9' is not an index"),
        ([str(n) for n in range(1, 12)], 11, None, "ambiguous"),
        (["cat"], 2, ["cat", "cat"], "more than once"),
        (["cat"], 2, ["dog", "owl"], "'cat' is not among"),
        (["cat"], 3, ["cat"], "3 outputs"),
        (["train/cat", "val/cat", "test/cat"], 3, None, "dataset's root: test, train, val"),
        (["Training", "Validation"], 2, ["cat", "dog"], "dataset's root"),
        (["seg_train", "seg_test", "seg_pred"], 3, None, "dataset's root"),
        (["train2017", "val2014"], 1000, None, "dataset's root"),
        (["images", "masks"], 2, None, "dataset's root"),
    ],
)
def test_unclear_class_folders_are_refused(tmp_path, names, outputs, classes, cause):
    with pytest.raises(InputError, match=cause):
        labels_of(tmp_path, names, outputs, classes)


def test_housekeeping_folders_hold_neither_classes_nor_images(tmp_path):
    for name in ("@eaDir", "cat/@eaDir/a.png", "#recycle", "dog/Thumbnails"):
        write_image(tmp_path / name / "SYNOPHOTO_THUMB_M.jpg")
    assert labels_of(tmp_path, ["cat", "dog"], 2) == [0, 1]
    assert len(ImageFolder(tmp_path, "calibration").paths) == 2


@pytest.mark.parametrize(("form", "warns"), [("NFC", False), ("NFD", True)])
def test_an_order_that_depends_on_the_system_is_called_out(tmp_path, form, warns):
    for name in ("éclair", "tart"):
        write_image(tmp_path / unicodedata.normalize(form, name) / "a.png")
    _, warnings = label_images(ImageFolder(tmp_path, "evaluation"), 2, None)
    assert any("macOS" in warning for warning in warnings) == warns


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", " \r\n", "\r"])
def test_class_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "classes").write_bytes(newline.join([*NAMES, "", ""]).encode(encoding))
    assert read_classes(tmp_path / "classes") == NAMES


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (NAMES, NAMES),
        ({2: "10°", 0: "sea lion", 1: "café"}, NAMES),
        ({"café": 1, "10°": 2, "sea lion": 0}, NAMES),
        ({"model_type": "resnet", "id2label": dict(enumerate(NAMES))}, NAMES),
        ({"10": 1, "9": 0}, ["9", "10"]),
        ({"1": "0", "2": "1", "0": "2"}, ["2", "0", "1"]),
        ({"0": ["n01440764", "tench"]}, ["n01440764 tench"]),
    ],
)
def test_classes_as_json_and_as_python_values(tmp_path, classes, expected):
    (tmp_path / "classes").write_text(json.dumps(classes))
    assert read_classes(tmp_path / "classes") == read_classes(classes) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read.*No such file"),
        (b'{"1": "cat", "2": "dog"}', "none has the index 0"),
        (b'{"cat": 0, "dog": 0}', "none has the index 1"),
        (b'{"cat": "Katze"}', "each name with its index"),
        (b'["cat",', "not valid JSON"),
        ("cat".encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_unclear_class_files_are_refused(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "classes").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_classes(tmp_path / "classes")
