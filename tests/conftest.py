import os

# Workers share the cores, where one's spinning threads would hold up another's.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import math

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache folder."""
    os.environ["CONVSWAP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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
