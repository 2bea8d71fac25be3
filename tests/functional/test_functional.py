import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from convswap.backends.base import Backend
from convswap.backends.cpu.kernels.generated import Generated
from convswap.backends.torch.fft import pipeline
from convswap.functional import _steps, fft_conv2d, shift_conv2d, sp_conv2d
from convswap.ir.ellr import ELLR
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from tests.cases.convs import TOLERANCES

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

GEOMETRIES = [
    {},
    {"stride": (2, 1), "padding": [1, 2], "dilation": (1, 2), "groups": 2},
    {"padding": "same", "dilation": (1,)},
    {"padding": "valid", "stride": 3, "groups": 4},
]
LOSSY = [{"compress_rate": 40}, {"preserve_energy": 70, "next_power2": True}]


@dataclasses.dataclass
class Layer:
    """A function with its arguments. `stored` is the tensor that holds the weight's numbers."""

    function: object
    groups: int = 1
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        shape = (4, 4 // self.groups, 3, 2)
        self.weight = self.stored = (torch.randn(shape) * (torch.rand(shape) < 0.6)).to(self.dtype)
        if self.function is sp_conv2d:
            self.weight = ELLR.from_dense(self.weight)
            self.stored = self.weight.values
        self.x = torch.randn(2, 4, 5, 6).to(self.dtype)
        self.bias = torch.randn(4).to(self.dtype)

    def dense(self):
        return self.weight.to_dense() if self.function is sp_conv2d else self.weight

    def __call__(self, x=None, **arguments):
        return self.function(self.x if x is None else x, self.weight, self.bias, **arguments)

    def check(self, x=None, **geometry):
        x = self.x if x is None else x
        expected = F.conv2d(x.double(), self.dense().double(), self.bias.double(), **geometry)
        actual = self(x, **geometry)
        assert actual.dtype == self.dtype and actual.is_contiguous()
        assert scaled_error(actual, expected) <= TOLERANCES[self.dtype]

    def leaves(self):
        return tuple(each.requires_grad_() for each in (self.x, self.stored, self.bias))


@pytest.fixture(params=[sp_conv2d, shift_conv2d, fft_conv2d], ids=lambda each: each.__name__)
def function(request):
    _steps.CACHE.clear()
    return request.param


@pytest.fixture
def builds(monkeypatch):
    """The implementations that have been built, in order."""
    built, build_step = [], Backend.build
    monkeypatch.setattr(
        Backend, "build", lambda *a: built.append(a[0].find(a[1])) or build_step(*a)
    )
    return built


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_matches_conv2d(function, geometry, dtype):
    layer = Layer(function, geometry.get("groups", 1), dtype)
    layer.check(**geometry)
    layer.check(layer.x.contiguous(memory_format=torch.channels_last), **geometry)


def test_float32_on_the_cpu_runs_a_generated_kernel(function, builds):
    Layer(function).check()
    assert [isinstance(each, Generated) for each in builds] == [True]


def test_unbatched_empty_and_meta_inputs(function):
    layer = Layer(function)
    layer.check(layer.x[0])
    layer.check(layer.x[:0])
    assert function(layer.x.to("meta"), layer.weight.to("meta")).shape == (2, 4, 3, 5)


def test_a_weight_with_no_nonzeros():
    x, bias = torch.randn(1, 2, 4, 4, requires_grad=True), torch.randn(3)
    y = sp_conv2d(x, ELLR.from_dense(torch.zeros(3, 2, 3, 3)), bias)
    assert torch.equal(y, bias[None, :, None, None].expand(1, 3, 2, 2))
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_gradcheck(function, geometry):
    layer = Layer(function, geometry.get("groups", 1), torch.float64)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *_: layer(**geometry), layer.leaves(), fast_mode=True)


@pytest.mark.parametrize("options", LOSSY, ids=str)
def test_lossy_fft_has_its_own_gradient(options):
    layer = Layer(fft_conv2d, dtype=torch.float64)
    assert 0.01 < scaled_error(layer(**options), layer()) < 1
    assert torch.autograd.gradcheck(lambda *_: layer(**options), layer.leaves(), fast_mode=True)
    with pytest.raises(InputError, match="second derivative"):
        torch.autograd.grad(layer(**options).sum(), layer.x, create_graph=True)


@pytest.mark.parametrize("options", LOSSY, ids=str)
def test_lossy_fft_does_not_depend_on_the_batch(options):
    x, weight = torch.randn(9, 8, 40, 40), torch.randn(8, 8, 3, 3)
    alone = fft_conv2d(x[0], weight, **options)
    assert scaled_error(fft_conv2d(x, weight, **options)[0], alone) < 1e-5


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("channels", [2, 12])
def test_fft_gradients_over_many_pieces(monkeypatch, channels, dtype):
    monkeypatch.setattr(pipeline, "CACHED_BYTES", 0)
    monkeypatch.setattr(_steps, "fitting_tiles", lambda *_: [8])
    leaves = [torch.randn(3, channels, 20, 17).to(dtype), torch.randn(3, channels, 3, 4).to(dtype)]
    exact = [each.double().requires_grad_() for each in leaves]
    y = fft_conv2d(*(each.requires_grad_() for each in leaves), None, 2, 1)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(F.conv2d(*exact, None, 2, 1), exact, grad.double())
    for actual, reference in zip(torch.autograd.grad(y, leaves, grad), expected, strict=True):
        assert scaled_error(actual, reference) <= TOLERANCES[dtype]


def test_opcheck(function):
    layer = Layer(function, groups=2)
    own = {shift_conv2d: (), fft_conv2d: (25.0, 100.0, False)}.get(function)
    if own is None:
        own = (layer.weight.col_idx, layer.weight.row_nnz, list(layer.weight.orig_size))
    operator = getattr(torch.ops.convswap, function.__name__).default
    results = torch.library.opcheck(
        operator, (*layer.leaves(), [2, 1], [0, 1, 2, 1], [1, 2], 2, *own)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_as_one_graph(function):
    layer = Layer(function)
    leaves = layer.leaves()
    compiled = torch.compile(
        lambda x: function(x, layer.weight, layer.bias, padding="same"),
        backend="aot_eager",
        fullgraph=True,
    )
    results = [compiled(layer.x), F.conv2d(layer.x, layer.dense(), layer.bias, padding="same")]
    actual, expected = ((y, *torch.autograd.grad(y.square().mean(), leaves)) for y in results)
    torch.testing.assert_close(actual, expected)


def test_training_keeps_the_mask():
    layer = Layer(sp_conv2d)
    zeros = layer.dense() == 0
    optimiser = torch.optim.SGD([layer.stored.requires_grad_()], lr=0.1)
    losses = []
    for _ in range(3):
        optimiser.zero_grad()
        losses.append(layer().square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[2] < losses[1] < losses[0]
    assert torch.equal(layer.dense() == 0, zeros)
    assert layer.stored.count_nonzero() == layer.weight.row_nnz.sum()


def test_autocast_gives_conv2ds_dtype(function, builds):
    layer = Layer(function)
    leaves = layer.leaves()
    with torch.autocast("cpu", torch.bfloat16):
        results = [layer(), layer(), F.conv2d(layer.x, layer.dense(), layer.bias)]
    assert len(builds) == 1
    assert results[0].dtype == results[2].dtype
    assert scaled_error(results[0], results[2]) < 1e-2
    assert all(
        each.dtype == torch.float32 for each in torch.autograd.grad(results[0].sum(), leaves)
    )


def test_unchanged_weights_are_packed_once(function, builds):
    layers = [Layer(function), Layer(function)]
    layers[1].stored[0, 0] = math.nan
    with torch.inference_mode():
        layers[0].check()
    for layer in layers * 2:
        layer()
    assert len(builds) == 2


def test_weights_computed_for_each_call_are_packed_once(builds):
    x, weights = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 3, 3)
    for weight in list(weights) * 3:
        torch.testing.assert_close(shift_conv2d(x, 2 * weight), F.conv2d(x, 2 * weight))
    assert len(builds) == 3


def test_no_write_to_the_weights_goes_unnoticed(function):
    layer = Layer(function)
    layer.check()
    layer.stored.data.mul_(-2)
    layer.check()
    layer.stored.numpy()[3, 0] = 7
    layer.check()
    layer.bias.data[1] = 5
    layer.check()
    assert len(_steps.CACHE.entries) == 1
    torch.testing.assert_close(function(layer.x, layer.weight), F.conv2d(layer.x, layer.dense()))


def test_changed_indices_are_noticed_and_checked():
    weight = ELLR.from_dense(torch.tensor([3.0, 0]).view(1, 2, 1, 1))
    x = torch.tensor([1.0, 2]).view(2, 1, 1)
    assert sp_conv2d(x, weight).item() == 3
    weight.col_idx.data.fill_(1)
    assert sp_conv2d(x, weight).item() == 6
    weight.col_idx.data.fill_(2)
    with pytest.raises(InputError, match="col_idx"):
        sp_conv2d(x, weight)


@pytest.mark.parametrize(
    ("bound", "kept"), [("MOST_ENTRIES", 2), ("MOST_ENTRIES_ALIKE", 2), ("MOST_BYTES", 1)]
)
def test_the_cache_is_bounded(function, monkeypatch, bound, kept):
    monkeypatch.setattr(_steps, bound, 2)
    for layer in [Layer(function, dtype=torch.float64) for _ in range(4)]:
        layer.check()
    assert len(_steps.CACHE.entries) == kept


def test_concurrent_calls(function):
    layers = [Layer(function) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Layer.check, layers * 8))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input": torch.ones(5, 6)}, "3-D or 4-D"),
        ({"input": [[1.0]]}, "must be a tensor"),
        ({"input": torch.ones(1, 3, 5, 6)}, "takes 4 input channels, got 3"),
        ({"input": torch.ones(1, 4, 2, 6)}, "kernel spans"),
        ({"input": torch.ones(1, 4, 5, 6).double()}, "weight is torch.float32"),
        ({"input": torch.ones(1, 4, 5, 6).long()}, "must be float16"),
        ({"input": torch.ones(1, 4, 5, 6).to_sparse()}, "dense"),
        ({"input": torch.ones(1, 4, 5, 6, device="meta")}, "on meta"),
        ({"weight": None}, "NoneType"),
        ({"bias": torch.ones(3)}, r"shape \(4,\)"),
        ({"bias": torch.ones(4).half()}, "bias is torch.float16"),
        ({"stride": 0}, "stride must be positive"),
        ({"stride": 1.5}, "integers"),
        ({"dilation": (1, 1, 1)}, "one integer or two"),
        ({"padding": -1}, "negative"),
        ({"padding": "full"}, "'valid', 'same'"),
        ({"padding": "same", "stride": 2}, "needs stride 1"),
        ({"groups": 0}, "groups=0"),
    ],
)
def test_bad_arguments_name_the_cause(function, change, cause):
    layer = Layer(function)
    with pytest.raises(InputError, match=cause):
        function(**({"input": layer.x, "weight": layer.weight} | change))


def test_sp_conv2d_says_how_to_convert_a_dense_weight():
    with pytest.raises(InputError, match="from_dense"):
        sp_conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1))


@pytest.mark.parametrize("option", ["compress_rate", "preserve_energy", "next_power2"])
def test_bad_fft_options(option):
    with pytest.raises(InputError, match=option):
        Layer(fft_conv2d)(**{option: 150})
