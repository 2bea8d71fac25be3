"""An export runs on small stacks, other machines and forked processes."""

import sys

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.export.machine import checkable, requirements
from tests.cases.exporting import needs, on_linux, succeeded

pytestmark = [on_linux, needs("cc", "readelf")]

SMALL_STACK = """
#include <pthread.h>
#include "model.h"
static void *work(void *unused) {
    model *m;
    const char *message = model_create(&m, 0);
    model_destroy(m);
    return message ? (void *)message : unused;
}
int main(void) {
    pthread_attr_t attributes; pthread_t thread; void *result;
    pthread_attr_init(&attributes);
    pthread_attr_setguardsize(&attributes, 1 << 20);
    pthread_attr_setstacksize(&attributes, 32 << 10);
    return pthread_create(&thread, &attributes, work, 0) || pthread_join(thread, &result) || result;
}
"""
FORKING = """
import os, signal, threading, time, numpy, model
run, x = model.Model(threads=1), numpy.ones((2048, 8, 16, 16), "f")
threading.Thread(target=lambda: [run(x).size for _ in iter(int, 1)], daemon=True).start()
for _ in range(5):
    time.sleep(0.02)
    if not (child := os.fork()):
        signal.alarm(10), run(x[:1]), os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    convswap.export(
        convswap.optimize(nn.Conv2d(8, 8, 3), torch.rand(1, 8, 16, 16), force="shift"), folder
    )
    return folder


def test_a_handle_is_made_on_a_small_stack_through_the_shared_library(folder):
    (folder / "main.c").write_text(SMALL_STACK)
    succeeded(["cc", "main.c", "./libmodel.so", "-o", "main", "-lpthread", "-lm"], cwd=folder)
    succeeded([folder / "main"], env={"LD_LIBRARY_PATH": str(folder)})


def test_the_library_has_a_name_and_asks_for_no_version_of_glibc(folder):
    described = succeeded(["readelf", "--dynamic", "--dyn-syms", folder / "libmodel.so"]).decode()
    assert "[libmodel.so]" in described and "GLIBC" not in described


def test_a_child_forked_during_a_call_can_call(folder):
    succeeded([sys.executable, "-c", FORKING], cwd=folder)


def test_avx_vnni_is_asked_for_only_where_it_is_used():
    def asked(features):
        target = Target.of("x86_64-unknown-linux-gnu", "x86-64", f"+avx2,+avxvnni{features}")
        return requirements(checkable(target, {"int8"}))

    assert "AVX-VNNI" in asked("") and "AVX-VNNI" not in asked(",+avx512f,+avx512vnni")
