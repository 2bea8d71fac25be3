"""CPU quotas, read from imitations of the kernel's files."""

import pytest
import torch
from torch import nn

import convswap
from convswap.cli.workload import use_machine
from convswap.support import threads
from tests.cases.containers import QUOTAS, V2, imitate_container


@pytest.fixture
def container(tmp_path, monkeypatch):
    def forget():
        threads.quota_threads.cache_clear()
        threads.warn_once.cache_clear()

    def enter(membership, root, system, files):
        imitate_container(tmp_path, membership, root, system, files)
        monkeypatch.setattr(threads, "PROCESS", tmp_path)
        forget()

    yield enter
    forget()


@pytest.mark.parametrize(("membership", "root", "system", "files", "quota"), QUOTAS)
def test_the_tightest_quota_is_found(container, membership, root, system, files, quota):
    container(membership, root, system, files)
    assert threads.quota_threads() == quota


def test_too_many_threads_are_named_once_and_in_the_report(container, set_threads, tmp_path):
    container("0::/", "/", V2, {"cpu.max": "100000 100000"})
    set_threads(2)
    with pytest.warns(UserWarning, match="uses 2 threads, but the CPU quota") as caught:
        fast = convswap.optimize(nn.Conv2d(3, 4, 1), torch.ones(1, 3, 4, 4), force="torch")
        convswap.save(fast, tmp_path / "model")
        convswap.load(tmp_path / "model")
    assert len(caught) == 1 and "OMP_NUM_THREADS=1" in fast.report.warnings[0]
    threads.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="CPU quota"):
        convswap.load(tmp_path / "model")


def test_the_command_keeps_to_the_quota_unless_told_otherwise(container, set_threads):
    container("0::/", "/", V2, {"cpu.max": "100000 100000"})
    use_machine("cpu", 2)
    assert torch.get_num_threads() == 2
    use_machine("cpu", None)
    assert torch.get_num_threads() == 1 and not threads.quota_warning()
