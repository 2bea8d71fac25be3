"""Damaged and crafted files: each is refused with a ConvswapError, or loads as the same model.

CONVSWAP_FUZZ_CASES sets the length of the fuzzing runs.
"""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import convswap
from convswap.formats.saving import allowed
from convswap.formats.saving.reading import read_report
from convswap.frontend.capture.inputs import Example
from tests.cases.saving import Keepsake, formula, rewritten

SOURCE = Path(__file__).parent / "data" / "version-1.safetensors"
CASES = int(os.environ.get("CONVSWAP_FUZZ_CASES", "150"))
X = formula((1, 3, 16, 16), 5) * 4

pytestmark = pytest.mark.filterwarnings("ignore")


def refused(path, complaint=None):
    with pytest.raises(convswap.ConvswapError, match=complaint):
        convswap.load(path)


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "file"
    refused(path, "does not exist")
    refused(tmp_path, "not a file")
    path.touch()
    refused(path, "empty")
    torch.save({"weight": X}, path)
    refused(path, "not a model saved by convswap")
    save_file({"weight": X}, path)
    refused(path, "plain checkpoint")
    path.write_bytes((2**60).to_bytes(8, "little") + b"{}")
    refused(path, "declares a header of")
    path.write_bytes((10**5 + 5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**5)
    refused(path, "header is damaged")
    path.write_bytes(SOURCE.read_bytes().replace(b'"version":"1"', b'"version":"9"'))
    refused(path, "format version 9.*upgrade")


def test_any_truncation_or_flipped_bit_is_refused(tmp_path):
    content, path, chance = SOURCE.read_bytes(), tmp_path / "file", random.Random(0)
    for length in [*range(1, 12), *chance.sample(range(1, len(content)), 40), len(content) - 1]:
        path.write_bytes(content[:length])
        refused(path, "truncated")
    path.write_bytes(content + b"\0")
    refused(path, "altered")
    for place in [*range(64), *chance.sample(range(len(content)), min(CASES, len(content)))]:
        flipped = bytearray(content)
        flipped[place] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        refused(path)
    with pytest.raises(convswap.ConvswapError):
        read_report(path)


def step(operation, *args, **kwargs):
    """Adds a last step, which can read the input as value 0."""
    added = {"operation": operation, "args": list(args), "kwargs": kwargs}
    return lambda manifest, tensors: manifest["graph"]["steps"].append(added)


def weight(name, **changes):
    def change(manifest, tensors):
        next(each for each in manifest["weights"] if each["names"] == [name]).update(changes)

    return change


def tensor(name, edit):
    return lambda manifest, tensors: tensors.update({name: edit(tensors[name])})


INPUT, KERNEL, HUGE = {"value": 0}, {"weight": "stem.0.weight"}, 10**6
CRAFTED = [
    (step("torch.load", "file"), "not among"),
    (step("torch.os.getpid"), "not among"),
    (step("torch.Tensor.__class__", INPUT), "not among"),
    (step("torch.Tensor.set_", INPUT), "not among"),
    (step("torch.relu", INPUT, **{"x=print(1),y": 1}), "keyword"),
    (step("torch.add", INPUT, 1, out=KERNEL), "keyword"),
    (step("convswap.view_attribute", INPUT, "__class__"), "not a view"),
    (step("torch.einsum", "');print('", INPUT), "not allowed"),
    (step("torch.relu", {"value": 999}), "cannot have"),
    (step("torch.relu", {"value": -1}), "cannot have"),
    (step("torch.relu", {"weight": "stem.__class__"}), "missing"),
    (step("torch.Tensor.mul_", KERNEL, 1), "changes its weights"),
    (step("operator.mul", [0], 10**12), "takes numbers"),
    (step("operator.pow", 9, 10**12), "exponent"),
    (step("torch.zeros", [HUGE, HUGE]), "absurd size"),
    (step("torch.Tensor.expand", INPUT, HUGE, -1, -1, -1), "absurd size"),
    (step("torch.Tensor.repeat", INPUT, 1, 1, HUGE, 1), "absurd size"),
    (step("torch.nn.functional.pad", INPUT, [1000] * 6), "absurd size"),
    (step("torch.nn.functional.pad", INPUT, [1000] * 8), "absurd size"),  # 64 TB, if it were made
    (step("torch.nn.functional.pad", INPUT, [0] * 4 + [1000] * 4), "absurd size"),
    (step("torch.nn.functional.conv2d", INPUT, KERNEL, None, 1, HUGE), "absurd size"),
    (step("torch.nn.functional.conv2d", INPUT, KERNEL, None, 2**31), "absurd size of window"),
    (step("torch.nn.functional.max_pool2d", INPUT, 2, stride=[HUGE] * 2), "absurd size of window"),
    (step("torch.nn.functional.interpolate", INPUT, scale_factor=1e4), "absurd size"),
    (step("torch.nn.functional.adaptive_avg_pool2d", INPUT, HUGE), "absurd size"),
    (weight("sparse.weight", shape=[HUGE] * 4), "no mask of that length"),
    (weight("head.weight", shape=[HUGE, HUGE]), "declares"),
    (weight("head.bias", names=["head.weight"]), "distinct"),
    (weight("head.bias", names=["head.bias", 'a");print("']), "cannot name"),
    (weight("head.bias", names=["head.bias", "forward"]), "cannot name"),
    (weight("head.bias", names=["head.bias", "head._modules.x"]), "cannot name"),
    (tensor("weights/sparse.weight.mask", lambda mask: mask | 1), "do not agree"),
    (tensor("weights/sparse.weight.values", lambda values: values[1:]), "do not agree"),
    (tensor("weights/sparse.weight.values", torch.neg), "stored probe"),
    (tensor("weights/head.bias", torch.Tensor.long), "cannot be trainable"),
    (tensor("probe/output/0", lambda output: output + 0.1), "stored probe"),
    (lambda m, t: m["probe"].update(tolerance=1e9), "tolerance"),
    (lambda m, t: m["plan"][0].update(input_shapes=[[2**40] * 4]), "absurd size"),
]


@pytest.mark.parametrize(("change", "complaint"), CRAFTED)
def test_a_crafted_file_is_refused(tmp_path, change, complaint):
    refused(rewritten(SOURCE, tmp_path / "file", change), complaint)


ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    7,
    300,
    1024,
    2**31,
    2**62,
    -(2**63),
    10**30,
    0.5,
    1e300,
    "",
    "x",
    "a.b",
]
ODD += ["\ud800", "\0", [], [[]], [0], [HUGE] * 4, {}, INPUT, KERNEL, {"value": 5}, {"tuple": []}]
ODD += [{"float": "nan"}, {"dtype": "int8"}, {"slice": [0, 0, 1]}, {"fields": [["keys", INPUT]]}]
DTYPES = [torch.int64, torch.bool, torch.float16, torch.uint8, torch.complex64, torch.float64]


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutate(chance, manifest, tensors):
    section = chance.choice([*manifest, "graph", "graph", "plan", "plan", "tensors", "operation"])
    if section == "tensors":
        name = chance.choice(sorted(tensors))
        old = tensors.pop(name)
        edits = [old.flatten()[1:], old.flatten()[:0], old[None], old.to(chance.choice(DTYPES))]
        tensors.update({name: chance.choice(edits)} if chance.random() < 0.9 else {})
    elif section == "operation":
        arguments = chance.choices([INPUT, KERNEL, 1, 2, *ODD], k=chance.randrange(4))
        step(chance.choice(sorted(allowed._BOUNDS)), INPUT, *arguments)(manifest, tensors)
    else:
        node, key = chance.choice([(manifest, section), *places(manifest[section])])
        if chance.random() < 0.2:
            del node[key]
        else:
            node[key] = json.loads(json.dumps(chance.choice(ODD)))


def test_fuzzed_manifests_are_refused_or_right(tmp_path):
    expected, outcomes = Keepsake()(X)["logits"], []
    for seed in range(CASES):
        chance = random.Random(seed)
        path = rewritten(SOURCE, tmp_path / "file", lambda m, t, c=chance: mutate(c, m, t))
        try:
            loaded = convswap.load(path)
            result = loaded(X.clone())  # an added step may write into it
            str(loaded.report)
        except convswap.ConvswapError:
            outcomes.append("refused")
            continue
        except Exception as error:
            pytest.fail(f"seed {seed}: {error!r}")
        outcomes.append("loaded")
        if isinstance(logits := result.get("logits"), torch.Tensor):
            torch.testing.assert_close(logits, expected, rtol=0.01, atol=0.01, msg=f"seed {seed}")
    assert set(outcomes) == {"refused", "loaded"}


@pytest.mark.parametrize("shapes", [[[1, 3, 26000, 26000]], [[1, 3, 2048, 2048]] * 6])
def test_retuning_refuses_large_inputs_before_it_makes_them(shapes, tmp_path, monkeypatch):
    def declare(manifest, tensors):
        manifest["report"]["input_shapes"] = shapes[:1]
        others = [{"input_shapes": [shape], "layers": []} for shape in shapes[1:]]
        manifest["report"]["other_sizes"] = others
        for region in manifest["plan"]:
            for shape in region["input_shapes"]:
                shape[2:] = shapes[0][2:]

    monkeypatch.setattr(Example, "resized", lambda *_: pytest.fail("an input was made"))
    path = rewritten(SOURCE, tmp_path / "file", declare)
    with pytest.raises(convswap.ConvswapError, match="at most 67,108,864 input elements"):
        convswap.load(path, retune=True)
    torch.testing.assert_close(convswap.load(path)(X), Keepsake()(X), atol=1e-4, rtol=1e-4)
