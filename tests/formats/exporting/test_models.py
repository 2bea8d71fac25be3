"""Which models export, what their files compute, and how the rest are refused."""

import os
import runpy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import convswap
from convswap.backends.cpu.codegen.target import TARGET_NAMES, host_target
from convswap.backends.cpu.export import object_file as tables
from convswap.cli.main import app
from convswap.formats.exporting import writing
from convswap.frontend.capture.structure import flatten
from convswap.frontend.module.wrapper import graphs_of
from convswap.ir.plan import Schedule
from convswap.support.errors import InputError, ParityError
from tests.cases.exporting import binding, compiled, needs, on_linux, on_x86, succeeded
from tests.cases.graphs import Net, assert_same, block, conv, forced, image, no_warnings, randomised
from tests.cases.int8_models import in_int8, int8_names
from tests.cases.pruning import images
from tests.cases.repository import NETWORKS, ROOT, blocks

pytestmark = [on_linux, needs("cc")]
FILES = ["model.h", "model.o", "model.py", "libmodel.so"]


def net(function, **parts):
    return randomised(Net(function, a=conv(), b=conv(), **parts))


@pytest.fixture(scope="module")
def fast():
    return forced(net(lambda self, x: self.b(self.a(x).relu())))


@pytest.fixture
def bundles(monkeypatch):
    seen, real = [], writing.object_file
    monkeypatch.setattr(
        writing, "object_file", lambda bundle: (seen.append(bundle), real(bundle))[1]
    )
    return seen


@torch.no_grad()
def assert_exports(fast, model, folder, *inputs, threads=2, **options):
    convswap.export(fast, folder, **options)
    with binding(folder)["Model"](threads) as run:
        outputs = run(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    assert_same([*map(torch.from_numpy, outputs)], flatten(model(*inputs))[0])


AROUND_REGIONS = {
    "view": (1, lambda s, x: (y := s.a(x)).view(y.size(0), -1)),
    "squeeze": (1, lambda s, x: F.adaptive_avg_pool2d(s.a(x), 1).squeeze()),
    "dropout": (1, lambda s, x: F.dropout(s.a(x).flatten(1), 0.5, False).float()),
    "between": (1, lambda s, x: s.b(s.a(x).flatten(2).unflatten(2, (5, 20)))),
    "permuted": (None, lambda s, x: s.a(x.transpose(2, 3)).permute(0, 2, 3, 1).contiguous()),
    "shuffled": (None, lambda s, x: s.b(s.a(x[:, [7, 6, 5, 4, 3, 2, 1, 0]]).flip(3)[..., 1::2])),
    "detector": (None, lambda s, x: torch.cat([f(x).flatten(2).mT for f in (s.a, s.b)], 1)),
    "repeated": (None, lambda s, x: [y := s.a(x), y, x, *y.chunk(2, 1), y[:, 3, 4, 5]]),
}


@pytest.mark.parametrize("case", AROUND_REGIONS)
def test_views_and_copies_around_regions(case, tmp_path, bundles):
    launches, function = AROUND_REGIONS[case]
    model = net(function)
    assert_exports(forced(model, image(1)), model, tmp_path, image(19))
    assert launches in (None, len(bundles[0].launches)), "a view was copied"


@torch.no_grad()
def test_a_model_that_insists_on_one_image_gets_each_by_itself(tmp_path):
    model, x = net(lambda self, x: self.a(x).reshape(1, 800)), image(3)
    each = lambda x: torch.cat([*map(model, x.split(1))])  # noqa: E731
    assert_exports(forced(model, image(1)), each, tmp_path, x)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = conv(), conv(stride=2)

    def forward(self, right, left):
        return {'*/ "\n#error ??/\N{SNOWMAN}\\': self.a(right), "small": (self.b(left), None)}


def test_several_inputs_and_outputs_keep_their_order_and_names(tmp_path):
    model = TwoWays().eval()
    convswap.save(forced(model, (image(), image(2, 6, 6))), tmp_path / "saved")
    assert_exports(convswap.load(tmp_path / "saved"), model, tmp_path, image(3), image(3, 6, 6))
    names = binding(tmp_path)
    assert names["INPUTS"] == (("right", (8, 10, 10)), ("left", (8, 6, 6)))
    odd = next(iter(model(image(), image())))
    assert names["OUTPUTS"] == (
        (f"output[{odd!r}]", (8, 10, 10)),
        ("output['small'][0]", (8, 3, 3)),
    )
    assert compiled(tmp_path, "run.c", "-trigraphs").exists()


@pytest.mark.parametrize("force", ["ellr", "winograd", "fft", "picker", "torch"])
def test_every_plan_becomes_generated_code(force, tmp_path):
    model = net(lambda self, x: self.b(self.a(x).relu()) + x)
    model.a.weight.data *= torch.rand_like(model.a.weight) > 0.6
    written = writing.write(fast := forced(model, force=force), tmp_path / "first", "model", None)
    assert written.replaced == (["a", "b"] if force in ("picker", "torch") else [])
    assert_exports(fast, model, tmp_path, image(3))


@pytest.mark.parametrize("per_thread", [False, True])
def test_passes_and_a_head_that_takes_the_whole_batch(per_thread, tmp_path, bundles, monkeypatch):
    model = randomised(nn.Sequential(block(), nn.Flatten(), nn.Linear(800, 7), nn.ReLU()))
    fast = forced(model)
    (plans,) = graphs_of(fast)[0].plans
    plans[0] = replace(plans[0], schedule=Schedule(2, per_thread))
    monkeypatch.setattr(writing, "chosen_target", lambda _: replace(host_target(), l3_bytes=2**15))
    assert_exports(fast, model, tmp_path, image(41), threads=3)
    assert [launch.micro_batch for launch in bundles[0].launches] == [2, 0]


def test_an_opening_that_goes_image_by_image(tmp_path, bundles, monkeypatch):
    model = randomised(nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), conv()))
    fast = forced(model, image(4))
    (plans,) = graphs_of(fast)[0].plans
    plans[0] = replace(plans[0], schedule=Schedule(3, True))
    small_cache = replace(host_target(), l2_bytes=3000, threads=2)
    monkeypatch.setattr(writing, "chosen_target", lambda _: small_cache)
    assert_exports(fast, model, tmp_path, image(11))
    assert bundles[0].launches[0].program.arena.opening_calls == 2


@pytest.mark.parametrize("prune", [None, 0.5])
def test_int8(prune, tmp_path, bundles):
    layers = (nn.Conv2d(3, 8, 3), nn.ReLU(), block(), nn.MaxPool2d(2), conv(groups=8))
    fast = in_int8(randomised(nn.Sequential(*layers)), prune=prune)
    assert int8_names(fast)
    for target in (None, "avx2")[: 1 + host_target().has("avx2")]:
        assert_exports(fast, fast, tmp_path / str(target), images(5), target=target)
    kernels = bundles[0].launches[0].program.kernels.values()
    assert any(kernel.output.element == torch.uint8 for kernel in kernels)
    fast.load_state_dict(nn.Sequential(*layers).state_dict())
    with pytest.raises(InputError, match="have changed since it was quantised"):
        convswap.export(fast, tmp_path)


def test_int8_on_volumes(tmp_path):
    model, data = nn.Sequential(nn.Conv3d(4, 8, 3, padding=1)).eval(), torch.randn(16, 4, 3, 4, 5)
    fast = forced(model, data[:1], precision="int8", calibration=data)
    assert int8_names(fast) == {"0"}
    assert_exports(fast, fast, tmp_path, data[:3])


@torch.no_grad()
def test_a_named_output_may_have_another_place_at_each_size(tmp_path):
    def forward(self, x):
        y = self.a(x)
        return {"main": y} if x.shape[2] == 8 else {"extra": self.b(y), "main": y}

    model, small, large = net(forward), torch.randn(1, 8, 8, 8), torch.randn(1, 8, 12, 12)
    convswap.export(forced(model, small, shapes=[large.shape]), tmp_path, outputs=["main"])
    with binding(tmp_path)["Model"]() as run:
        for x in (small, large):
            assert_same(torch.from_numpy(run(x)), model(x)["main"])


def test_the_wider_limit_of_int8_still_catches_a_wrong_export(tmp_path, monkeypatch):
    fast = in_int8(randomised(nn.Sequential(nn.Conv2d(3, 8, 3), block())))
    monkeypatch.setattr(tables.Tables, "fill", lambda *_: None)
    with pytest.raises(ParityError, match="is off by"):
        convswap.export(fast, tmp_path)


@pytest.mark.parametrize(
    ("name", "width", "shape", "precision"),
    [
        ("detector", 4, (3, 32, 64), None),
        ("audio", 8, (1, 2000), None),
        ("audio", 8, (1, 2000), "int8"),
        ("unet", 8, (3, 16, 16), "int8"),
    ],
)
def test_other_kinds_of_network(name, width, shape, precision, tmp_path):
    model = runpy.run_path(NETWORKS)[name](width).eval()
    lossy = precision and {"precision": precision, "calibration": torch.randn(16, *shape)}
    fast = forced(model, torch.randn(1, *shape), **lossy or {})
    assert_exports(fast, fast if lossy else model, tmp_path, torch.randn(3, *shape))


def test_a_model_that_was_no_faster_exports_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("convswap.compiler.acceptance.measurably_faster", lambda _: False)
    fast = convswap.optimize(model := randomised(block()), image())
    assert fast.report.kept_original
    assert_exports(fast, model, tmp_path, image(3))


@on_x86
@pytest.mark.parametrize("target", TARGET_NAMES)
def test_targets(fast, target, tmp_path):
    needed = {"avx2": "avx2", "aarch64": "neon"}.get(target, "avx512bw")
    if host_target().has(needed):
        with no_warnings():
            assert_exports(fast, fast, tmp_path, image(3), target=target)
    else:
        with pytest.warns(UserWarning, match="not been checked against the model"):
            convswap.export(fast, tmp_path, target=target)
    machine = int.from_bytes((tmp_path / "model.o").read_bytes()[18:20], "little")
    assert machine == (183 if target == "aarch64" else 62)


NOT_NATIVE = {
    "its cumsum after a has no kernel": lambda s, x: s.b(s.a(x).cumsum(2)),
    "its sin before the first convolution": lambda s, x: s.a(x.sin()),
    "its sin after a": lambda s, x: s.a(x).flatten(1).sin_(),
    "its to after a": lambda s, x: s.a(x).to(torch.float16),
    "its getitem after a depends on the size of the batch": lambda s, x: F.conv2d(
        s.a(x), x[:1, :, :3, :3]
    ),
    "no generated kernel can run a convolution: the stride": lambda s, x: F.conv2d(
        x, s.a.weight, stride=2000
    ),
    "its flip after a mixes the images of a batch": lambda s, x: s.a(x).flip(0),
    "is not a tensor that starts with the batch": lambda s, x: s.a(x).transpose(0, 1),
    "not all that it returns is computed from its input": lambda s, x: (s.a(x), s.b.weight),
    "its forward stays Python, since": lambda s, x: s.a(x) if x.sum() > 0 else s.b(x),
}


@pytest.mark.parametrize("message", NOT_NATIVE)
def test_a_part_that_is_not_native_is_named(message, tmp_path):
    fast = forced(net(NOT_NATIVE[message]), image(1))
    with pytest.raises(
        InputError, match=f"cannot export the model: .*{message}.*leaves this part out"
    ):
        convswap.export(fast, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_models_in_another_state_are_refused(tmp_path, monkeypatch):
    def refused(message, given):
        with pytest.raises(InputError, match=message):
            convswap.export(given, tmp_path)

    fast = forced(model := net(lambda self, x: self.a(x)))
    refused("takes what convswap.optimize returns, got a Net", model)
    refused("training mode", fast.train())
    for module in (fast.eval(), fast.a):
        with module.register_forward_hook(lambda *_: None):
            refused("has hooks", fast)
    refused("a.weight is torch.float64", fast.double())
    with monkeypatch.context() as patch:
        patch.setattr(tables, "MOST_WEIGHT_BYTES", 1000)
        refused("holds at most 1,000", fast.float())
    fast.a = nn.Identity().eval()
    refused("modules have changed", fast)
    refused("a runs in PyTorch.*compress_rate", forced(model, force="fft", compress_rate=10))
    refused("input.* is torch.float64", forced(net(lambda s, x: s.a(x.float())), image().double()))
    assert not list(tmp_path.iterdir())


def test_new_weights_are_exported_and_an_old_library_is_noticed(tmp_path):
    fast = forced(model := net(lambda self, x: self.a(x)))
    assert_exports(fast, model, tmp_path / "first", image())
    fast.load_state_dict((model := net(model.function)).state_dict())
    assert_exports(fast, model, tmp_path / "second", image())
    convswap.export(fast, tmp_path / "first")
    with pytest.raises(RuntimeError, match="this process has loaded an earlier one"):
        binding(tmp_path / "first")["Model"]()


@pytest.mark.parametrize(
    "name",
    ["", "my-net", "1st", "a b", "../up", "net\n", "n\N{LATIN SMALL LETTER E WITH ACUTE}t", "_net",
     "x" * 65, None, "int", "class", "lambda", "numpy", "random", "pthread", "timer", "size_t"],
)  # fmt: skip
def test_names_that_code_could_not_use_are_refused(fast, name, tmp_path):
    with pytest.raises(InputError, match="name"):
        convswap.export(fast, tmp_path, name)


def test_only_an_export_is_replaced(fast, tmp_path):
    (tmp_path / "model.py").write_text("class Net: ...")
    with pytest.raises(InputError, match=r"model\.py is not from an export"):
        convswap.export(fast, tmp_path)
    with pytest.raises(InputError, match=r"model\.py is not a folder"):
        convswap.export(fast, tmp_path / "model.py" / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["class Net: ..."]


def test_a_wrong_or_unfinished_export_leaves_the_earlier_files(fast, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in convswap.export(fast, tmp_path)}
    assert [path.name for path in before] == FILES
    other, copy = forced(net(lambda self, x: self.a(x))), shutil.copy

    def fill_the_disk(source, destination):
        if source.suffix == ".so":
            raise OSError(28, "No space left on device")
        copy(source, destination)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(shutil, "copy", fill_the_disk)
        convswap.export(other, tmp_path)
    monkeypatch.setattr(tables.Tables, "fill", lambda *_: None)
    with pytest.raises(ParityError, match="its export is off by"):
        convswap.export(other, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@needs("ld")
def test_with_a_bare_linker_and_with_none(fast, tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    (tools / "ld").symlink_to(shutil.which("ld"))
    monkeypatch.setenv("PATH", str(tools))
    assert writing.write(fast, tmp_path / "out", "model", None).error < 1e-5
    (tools / "ld").unlink()
    with pytest.warns(UserWarning, match="has no libmodel.so: no linker was found"):
        files = convswap.export(fast, tmp_path / "out")
    assert sorted(files) == sorted((tmp_path / "out").iterdir()) and len(files) == 3
    with pytest.raises(FileNotFoundError, match="To make it: cc -shared"):
        binding(tmp_path / "out")["Model"]()


def test_the_command(fast, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convswap.save(fast, "saved")
    done = CliRunner().invoke(app, ["export", "saved", "-o", "a b/-c", "--name", "Net2"])
    assert done.exit_code == 0 and "passed" in done.stdout, done.output
    assert binding(tmp_path / "a b/-c", "Net2")["Model"]()(image()).shape == (2, 8, 10, 10)
    for flags, message in ((["--target", "avx"], "avx2"), (["--name", "a-b"], "ASCII letter")):
        done = CliRunner().invoke(app, ["export", "missing", "-o", "out", *flags])
        assert done.exit_code == 1 and message in done.output


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = ROOT / "docs" / "serving.md", {}
    exec(blocks(page, "python")[0], names)
    (tmp_path / "main.c").write_text(blocks(page, "c")[0])
    printed = succeeded(blocks(page, "sh")[0], shell=True).decode()
    assert printed == f"class {names['camera'](names['frame']).item()}\n"


def test_a_temporary_folder_that_runs_no_code_is_named(fast, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.warns(UserWarning, match="not been checked.*Set TMPDIR"):
        assert len(convswap.export(fast, tmp_path)) == len(FILES)
