"""save and load, on models that users have."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn
from torch.nn.utils import prune
from typer.testing import CliRunner

import convswap
from convswap.backends.base import Backend
from convswap.cli.main import app
from convswap.formats.saving import hints, probe, weights
from convswap.formats.saving.container import LayerHint, RegionHint
from convswap.formats.saving.reading import read_report
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import implementations
from tests.cases.graphs import Net, assert_behaves
from tests.cases.saving import Branching, Keepsake, contents, formula, rewritten

VERSION_1 = Path(__file__).parent / "data" / "version-1.safetensors"
X = formula((2, 3, 16, 16), 5) * 4

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # a fallback to plain PyTorch


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def ran(model, *args, **kwargs):
    return [name for _, name in implementations(model, *args, **kwargs)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    fast = convswap.optimize(Keepsake(), X, force="ellr")
    convswap.save(fast, path)
    return fast, path


@pytest.fixture
def round_trip(tmp_path):
    def run(model, example, *given, **options):
        fast = convswap.optimize(model, example, **{"force": "shift", **options})
        convswap.save(fast, tmp_path / "model")
        return convswap.load(tmp_path / "model", *given)

    return run


def test_a_traced_model_loads_without_its_class(saved):
    fast, path = saved
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = convswap.load(str(path))
    assert type(loaded) is type(fast) and not loaded.training
    assert loaded.report.to_dict() == fast.report.to_dict() == read_report(path).to_dict()
    assert list(loaded.state_dict()) == list(fast.state_dict())
    torch.testing.assert_close(loaded.state_dict(), fast.state_dict(), rtol=0, atol=0)
    assert implementations(loaded, x=X, scale=2.0) == implementations(fast, X) != []
    for x in (X, torch.randn(3, 3, 21, 12)):
        close(loaded(x), Keepsake()(x))
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "1"


def test_the_version_1_file_loads_for_ever():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # it was tuned on another machine
        for loaded in (convswap.load(VERSION_1), convswap.load(VERSION_1, Keepsake())):
            close(loaded(X), Keepsake()(X))
            assert len(ran(loaded, X)) == 3
    assert [layer.name for layer in read_report(VERSION_1).layers] == ["stem.0", "sparse", "gate"]


def test_a_loaded_model_trains_copies_pickles_and_saves_again(saved, tmp_path):
    loaded, original = convswap.load(saved[1]), Keepsake()
    inputs = [X.clone().requires_grad_() for _ in range(2)]
    for model, x in zip((loaded, original), inputs, strict=True):
        model(x)["logits"].sum().backward()
    close(
        (inputs[0].grad, loaded.sparse.weight.grad), (inputs[1].grad, original.sparse.weight.grad)
    )
    with torch.no_grad():
        for model in (loaded, original):
            model.sparse.weight.neg_()
    with pytest.warns(UserWarning, match="weights have changed"):
        convswap.save(loaded, tmp_path / "again")
    again = convswap.load(tmp_path / "again")
    for model in (again, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        close(model(X), original(X))
        assert set(ran(model, X)) == {"ellr"}


def test_other_arguments_need_the_class(saved):
    loaded = convswap.load(saved[1])
    for arguments in ((X, 3.0), (X[0],), (X.double(),)):
        with pytest.raises(convswap.ConvswapError, match=r"load\(path, model\)"):
            loaded(*arguments)
    with pytest.warns(RuntimeWarning):
        close(convswap.load(saved[1], Keepsake())(X, scale=3.0), Keepsake()(X, scale=3.0))


def test_python_parts_need_the_model_and_say_so(round_trip, tmp_path):
    model, blank, call = Branching().eval(), Branching(), (X, X > 0)
    before = copy.deepcopy(blank.state_dict())
    with pytest.warns(UserWarning, match=r"load\(path, model\)"):
        loaded = round_trip(model, call, blank)
    close(loaded(*call), model(*call))
    assert ran(loaded, *call) == ["shift"]
    assert any("load(path, model)" in note for note in loaded.report.notes)
    close(blank.state_dict(), before)
    with pytest.raises(convswap.ConvswapError, match=r"stays Python.*load\(path, model\)"):
        convswap.load(tmp_path / "model")
    with pytest.raises(convswap.ConvswapError, match=r"only in the file: body\.0\.weight"):
        convswap.load(tmp_path / "model", Keepsake())
    blank.body[1] = nn.Tanh()
    with pytest.raises(convswap.ConvswapError, match="does not reproduce its stored probe"):
        convswap.load(tmp_path / "model", blank)


class Wrapped(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.conv, self.finish = nn.Conv2d(3, 4, 3), finish

    def forward(self, x):
        return self.finish(self.conv(x))


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: F.normalize(torch.split(y, 2, 1)[1]) + torch.norm(y),
        lambda y: torch.einsum("nchw,ndhw->ncd", y, y).softmax(-1) @ y.flatten(2),
        lambda y: F.local_response_norm(F.interpolate(F.pad(y, (1, 0)), scale_factor=2), 3),
        lambda y: 1 - y / torch.arange(1, y.size(3) + 1, device=y.device, dtype=y.dtype),
    ],
)
def test_common_operations_need_no_class(round_trip, finish):
    model, other = Wrapped(finish), torch.randn(3, 3, 9, 7)
    close(round_trip(model, X)(other), model(other))


def test_an_operation_off_the_list_needs_the_model(round_trip):
    model = Wrapped(torch.special.i0)
    with pytest.warns(UserWarning, match="i0"):
        close(round_trip(model, X, Wrapped(torch.special.i0))(X), model(X))


Pair = namedtuple("Pair", "logits extra")


@dataclass
class Record:
    logits: torch.Tensor
    extra: int


@pytest.mark.parametrize("kind", [Pair, Record])
def test_output_classes_keep_their_fields(round_trip, tmp_path, kind):
    model = Wrapped(lambda y: kind(y, 3))
    result = pickle.loads(pickle.dumps(round_trip(model, X)))(X)
    close((result.logits, result[0], result.extra), (model(X).logits, model(X).logits, 3))
    assert type(convswap.load(tmp_path / "model", model)(X)) is kind


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_tied_weights_and_masks(round_trip, dtype):
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 1))
    model[2].weight = model[0].weight
    prune.l1_unstructured(model.to(dtype)[3], "weight", 0.5)
    loaded, x = round_trip(model, X.to(dtype)), X.to(dtype)
    assert loaded.get_parameter("0.weight") is loaded.get_parameter("2.weight")
    torch.testing.assert_close(loaded(x), model(x), rtol=0.03, atol=0.03)


def test_lossy_options_survive_and_are_off_for_the_probe(tmp_path):
    model = Wrapped(torch.relu)
    fast = convswap.optimize(model, X, force="fft", compress_rate=60)
    convswap.save(fast, tmp_path / "model")
    loaded = convswap.load(tmp_path / "model")
    close(loaded(X), fast(X))
    assert (loaded(X) - model(X)).abs().max() > 0.01


@pytest.mark.filterwarnings("ignore:convswap runs PyTorch's convolution")
def test_another_machine_adapts_without_timing_and_says_so(saved, tmp_path, monkeypatch):
    def elsewhere(manifest, tensors):
        manifest["device"] = "cuda"
        manifest["report"]["environment"] |= {"hardware": "Other CPU", "threads": 64}
        first, second, _ = manifest["plan"][0]["layers"]
        first["implementation"] = "from_the_future"
        second["tiling"] = dict.fromkeys(second["tiling"], 10**9)

    path = rewritten(saved[1], tmp_path / "model", elsewhere)
    with monkeypatch.context() as patch:
        patch.setattr(Backend, "seconds", lambda *_: pytest.fail("load timed something"))
        with pytest.warns(UserWarning, match="Other CPU, 64 threads.*1 of its layers"):
            loaded = convswap.load(path)
        close(loaded(X), Keepsake()(X))
    assert "adapted" in loaded.report.notes[-1] and ran(loaded, X)[1:] == ["ellr", "ellr"]
    retuned = convswap.load(path, retune=True)
    assert retuned.report.environment == saved[0].report.environment
    assert retuned.report.input_shapes == (X.shape,)
    assert implementations(retuned, X) == implementations(saved[0], X)


def test_choices_hold_when_the_graph_is_divided_otherwise(saved, tmp_path):
    def divide(manifest, tensors):
        stretches = manifest["plan"]
        manifest["plan"] = [s | {"layers": [layer]} for s in stretches for layer in s["layers"]]

    loaded = convswap.load(rewritten(saved[1], tmp_path / "model", divide))
    assert implementations(loaded, X) == implementations(saved[0], X)


def test_a_fresh_process_needs_no_class_and_no_cache(saved, tmp_path):
    (tmp_path / "file").touch()
    script = (
        "import sys, torch, convswap; torch.set_num_threads(3)\n"
        "print(convswap.load(sys.argv[1])(torch.ones(1, 3, 16, 16))['logits'].sum().item())\n"
        "assert not {'torch._dynamo', 'timm', 'sympy'} & set(sys.modules)  # seconds to import"
    )
    environment = os.environ | {"CONVSWAP_CACHE_DIR": str(tmp_path / "file" / "unwritable")}
    command = [sys.executable, "-c", script, str(saved[1])]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = Keepsake()(torch.ones(1, 3, 16, 16))["logits"].sum().item()
    assert float(result.stdout) == pytest.approx(expected, rel=1e-4)


def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(convswap.ConvswapError, match="No space left"):
        convswap.save(saved[0], path)
    with pytest.raises(convswap.ConvswapError, match=r"what convswap\.optimize returns"):
        convswap.save(Keepsake(), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_outputs_that_rounding_can_flip_are_left_out_of_the_probe():
    class Ties(nn.Module):
        def forward(self, x):
            return x + 1, x.flatten().argsort()

    made, _ = probe.make(Ties(), example_for(Ties(), X), X.device, 1e-3)
    assert [output.index for output in made.outputs] == [0]


def test_the_example_is_not_in_the_file(saved):
    stored = contents(saved[1])[1]["probe/input/0"]
    assert stored.shape == (1, 3, 16, 16) and stored.dtype == torch.int8


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.sampled_from([0.0, 0.0, 0.0, -0.0, 1e-40, -3.5, torch.inf, torch.nan]), max_size=70
    ),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
)
def test_weights_are_kept_bit_for_bit(values, dtype):
    model = nn.Module()
    model.register_buffer("w", torch.tensor([values], dtype=dtype))
    ((_, restored),), _ = weights.unpack(*weights.pack(model, {}))
    assert (restored.shape, restored.dtype) == (model.w.shape, dtype)
    assert restored.view(torch.uint8).tolist() == model.w.view(torch.uint8).tolist()


@pytest.mark.parametrize(("zeros", "share"), [(0, 1.0), (0.5, 0.55), (0.9, 0.17)])
def test_zeros_take_almost_no_room(zeros, share):
    conv = nn.Conv2d(64, 64, 3)
    conv.weight.data *= torch.rand_like(conv.weight) >= zeros
    stored = weights.pack(conv, {})[1]
    assert sum(t.nbytes for k, t in stored.items() if "bias" not in k) <= share * conv.weight.nbytes


def test_the_commands_take_a_saved_file(saved):
    path = str(saved[1])
    assert "sparse" in CliRunner().invoke(app, ["inspect", path, "--layers"]).stdout
    arguments = ["bench", "models", path, "--batch-sizes", "1,3", "--budget", "5"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0 and "(batch 1, batch 3): ran 3 ellr" in result.stdout
    result = CliRunner().invoke(app, [*arguments, "--prune", "0.5"])
    assert result.exit_code == 1 and "keeps its weights and plan" in result.stdout


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_weights_and_inputs_keep_every_bit(dtype, tmp_path):
    class Filtered(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gain = nn.Conv2d(3, 4, 1), nn.Parameter(torch.randn((), dtype=dtype))
            self.register_buffer("response", torch.randn(4, 1, 1, dtype=dtype).conj())

        def forward(self, x, shift):
            return (self.conv(x) * self.response * self.gain + shift).abs()

    model, call = Filtered(), (X, torch.randn(1, dtype=dtype))
    convswap.save(convswap.optimize(model, call, force="torch"), tmp_path / "model")
    loaded = convswap.load(tmp_path / "model", Filtered())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(loaded(*call), model(*call), atol=1e-4, rtol=1e-4)


def test_a_dtype_that_no_file_holds_is_named(tmp_path):
    model = nn.Conv2d(3, 4, 1)
    model.register_buffer("table", torch.zeros(2, dtype=torch.uint16))
    with pytest.raises(convswap.ConvswapError, match=r"table is torch\.uint16"):
        convswap.save(convswap.optimize(model, X, force="torch"), tmp_path / "model")


def test_plans_for_regions_that_have_since_merged_hold_for_each_size():
    layers = nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 2), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(*layers).eval()
    (trace,) = capture(model, example_for(model, torch.randn(1, 8, 10, 10))).traces
    saved = [
        RegionHint("", ((1, 8, side - cut, side - cut),), (LayerHint(layer, name, "strips"),), {})
        for layer, cut in (("0", 0), ("3", 1))
        for side, name in ((10, "ellr"), (20, "picker"))
    ]
    (plans,) = hints.plans_for(trace, model, saved, {})
    assert [plan.input_shapes[0][2] for plan in plans] == [10, 20]
    chosen = [[plan.choices[v].implementation for v in sorted(plan.choices)] for plan in plans]
    assert chosen == [["ellr", "shift", "ellr"], ["picker", "shift", "picker"]]


def test_layers_that_an_older_plan_left_out_are_no_adaptation(tmp_path):
    def only_2d(manifest, tensors):
        del manifest["plan"][0]["layers"][1]

    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(2), nn.Conv1d(4, 4, 3)).eval()
    convswap.save(convswap.optimize(model, X, force="shift"), tmp_path / "new")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = convswap.load(rewritten(tmp_path / "new", tmp_path / "old", only_2d))
    assert ran(loaded, X) == ["shift", "shift"]
    close(loaded(X), model(X))


def test_an_integer_example_is_taken_again(tmp_path):
    model = Net(lambda m, x: m.body(x.float() / 255), body=nn.Conv2d(3, 8, 3)).eval()
    x = torch.randint(256, (1, 3, 9, 9), dtype=torch.uint8)
    convswap.save(convswap.optimize(model, x, force="shift"), tmp_path / "saved")
    assert_behaves(convswap.load(tmp_path / "saved"), model, x)


@pytest.mark.parametrize(
    ("pick", "holds"),
    [(lambda parts: parts[1], True), (lambda parts: parts[-1], False), (sum, False)],
)
def test_another_length_is_refused_only_if_python_counted_the_parts(tmp_path, pick, holds):
    model = Net(lambda m, x: pick(m.body(x).split(3, -1)), body=nn.Conv1d(4, 8, 1)).eval()
    convswap.save(convswap.optimize(model, torch.randn(1, 4, 6), force="shift"), tmp_path / "saved")
    loaded, longer = convswap.load(tmp_path / "saved"), torch.randn(1, 4, 12)
    if holds:
        assert_behaves(loaded, model, longer)
        assert_behaves(loaded, model, longer[..., :5])
    else:
        with pytest.raises(convswap.ConvswapError, match="without its class"):
            loaded(longer)
