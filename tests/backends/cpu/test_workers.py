"""Compiling in other processes."""

import sys
from contextlib import closing

import pytest

from convswap.backends.cpu.codegen import compiler, workers
from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.target import host_target, named_target
from convswap.backends.cpu.codegen.workers import CompilerPool

pytestmark = pytest.mark.real_clock


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path))


def distinct_sources(count):
    for number in range(count):
        b = Builder(host_target(), ["ptr"])
        b.pointer_parameter(0, "i64")[0] = b.integer(987_000 + number)
        yield b.source()


@pytest.mark.parametrize("name", [None, "avx512-vnni"])
def test_a_worker_process_fills_the_cache(name):
    target = named_target(name) if name else host_target()
    sources = list(distinct_sources(6))
    with closing(CompilerPool(2)) as pool:
        for source in sources:
            pool.submit(source, target)
        ((process, feeder),) = pool._workers
        pool._waiting.put(None)
        feeder.join()  # which ends after the last job, or with a worker that has failed
    assert all(compiler.is_compiled(source, target) for source in sources)
    assert process.returncode is not None


@pytest.mark.parametrize("python", ["/missing/python", "/the/application", None])
def test_workers_that_cannot_work_cost_only_time(python, monkeypatch):
    if python:
        monkeypatch.setattr(sys, "executable", python)
    else:
        monkeypatch.setattr(workers, "__name__", "no_such_module")
    sources = list(distinct_sources(6))
    with closing(CompilerPool(2)) as pool:
        for source in sources:
            pool.submit(source, host_target())
        pool.finish()
    assert all(compiler.is_compiled(source, host_target()) for source in sources)
