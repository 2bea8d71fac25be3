import os

# Workers share the cores, where one's spinning threads would hold up another's.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import gc
import math

import pytest
import torch

from convswap.backends.cpu.codegen.target import host_target
from convswap.compress.data import calibration
from convswap.compress.data.pictures import Photographs
from tests.cases.clock import simulate_clock
from tests.cases.compiling import optimise_only, try_best_guesses_only


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache folder. Workers share theirs, to compile once."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder
    os.environ["CONVSWAP_CACHE_DIR"] = str(shared / "cache")


def pytest_collection_finish():
    """What importing the libraries has made is never garbage, and takes long to look through."""
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_machine(request, monkeypatch):
    """Most tests need neither true timings nor fast code. Those that do are marked."""
    if request.node.get_closest_marker("real_clock"):
        return
    simulate_clock(monkeypatch)
    if request.path.parent.name != "tuning":
        try_best_guesses_only(monkeypatch)
    host, marked = host_target(), bool(request.node.get_closest_marker("optimised"))
    optimise_only(monkeypatch, lambda t: marked and (t.lanes, t.dot) == (host.lanes, host.dot))


@pytest.fixture(autouse=True)
def one_thread_for_torch(request, set_threads):
    """These tests spend their time in torch, whose threads would wait for other workers' cores."""
    if request.path.parent.name in ("compress", "search", "torch"):
        set_threads(1)


@pytest.fixture(scope="session", autouse=True)
def builtin_collages_are_drawn_once():
    """They follow from the seed alone, and take longer than pruning a small model."""
    drawn, draw = {}, calibration.collage

    def collage(pick, rng):
        if not isinstance(getattr(pick, "__self__", None), Photographs):
            return draw(pick, rng)
        if (before := rng.getstate()) not in drawn:
            drawn[before] = draw(pick, rng), rng.getstate()
        picture, after = drawn[before]
        rng.setstate(after)
        return picture.copy()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(calibration, "collage", collage)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def new_sizes_are_built_at_once():
    """Or a test at an unplanned size would check torch, and not the kernels."""
    from convswap.runtime.runner import building_at_once

    with building_at_once():
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def launches(monkeypatch):
    """One entry for each native call, which is the proof that generated code ran."""
    from convswap.backends.cpu import launch, loading
    from convswap.backends.cpu.backend import CpuBackend
    from convswap.runtime import building

    # On a busy machine an operation's kernel can lose to torch, and break its stretch in two.
    monkeypatch.setattr(CpuBackend, "torch_in_place", lambda *_: math.inf)
    calls = []
    monkeypatch.setattr(loading, "launch", lambda *call: (calls.append(call), launch.launch(*call)))

    def uncounted(check):
        def checked(*arguments):
            before, right = len(calls), check(*arguments)
            del calls[before:]
            return right

        return checked

    for name in ("layer_is_right", "operation_is_right"):
        monkeypatch.setattr(building, name, uncounted(getattr(building, name)))
    return calls
