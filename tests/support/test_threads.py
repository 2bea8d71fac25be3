"""CPU quotas, read from imitations of the kernel's files."""

import pytest
import torch
from torch import nn

import convswap
from convswap.cli.workload import use_machine
from convswap.support import threads

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def imitate_container(process, membership, root, system, files):
    mount = f"30 20 0:25 {root} {process}/groups rw shared:4 - {system}"
    texts = {f"groups/{name}": text for name, text in files.items()}
    for name, text in {"cgroup": membership, "mountinfo": mount, **texts}.items():
        (process / name).parent.mkdir(parents=True, exist_ok=True)
        (process / name).write_text(text + "\n")


@pytest.fixture
def container(tmp_path, monkeypatch):
    def forget():
        threads.quota_threads.cache_clear()
        threads.warn_once.cache_clear()

    def enter(membership, root, system, files):
        imitate_container(tmp_path, membership, root, system, files)
        monkeypatch.setattr(threads, "_PROCESS", tmp_path)
        forget()

    yield enter
    forget()


def v1_quota(microseconds, group=""):
    return {f"{group}cpu.cfs_quota_us": str(microseconds), f"{group}cpu.cfs_period_us": "100000"}


QUOTAS = [
    ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 2),
    ("0::/", "/", V2, {"cpu.max": "max 100000"}, None),
    ("0::/pod/app", "/", V2, {"pod/cpu.max": "300 100", "pod/app/cpu.max": "800 100"}, 3),
    ("4:cpu,cpuacct:/docker/abc", "/docker/abc", V1, v1_quota(50000), 1),
    ("4:cpu,cpuacct:/", "/", V1, v1_quota(-1), None),
    ("0::/", "/", V2, {}, None),
    ("5:cpuset:/a\n4:cpuacct,cpu:/b\n0::/a", "/", V1, v1_quota(400000, "b/"), 4),
]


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
