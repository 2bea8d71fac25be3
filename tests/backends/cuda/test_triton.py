"""The Triton kernels without a GPU. A process can interpret or compile, but not both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton
TESTS = Path(__file__).parent
# What a block may use on the smallest GPUs of these generations.
SHARED_MEMORY = 99 * 1024


def run_python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=TESTS.parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def test_listing_the_implementations_does_not_import_triton():
    run_python(
        "-c",
        "import sys, convswap.functional; from tests.cases.implementations import find;"
        "assert find('shift', 'triton') and 'triton' not in sys.modules",
    )


def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    arguments = (
        "-m",
        "pytest",
        "-q",
        "-n0",
        "-p",
        "no:cacheprovider",
        TESTS / "test_triton_kernels.py",
    )
    summary = run_python(*arguments, TRITON_INTERPRET="1", PYTEST_ADDOPTS="").splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    pytest.importorskip("triton")
    script = "tests.cases.triton_compile"
    printed = run_python(
        "-m", script, capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
    )
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {each["kernel"] for each in kernels} == {
        "shift_conv",
        "ellr_conv",
        "epilogue",
        "pool",
        "normalise",
    }
    for each in kernels:
        assert each["target"] == f"sm_{capability}" and each["cubin_bytes"] > 0
        assert each["shared_bytes"] <= SHARED_MEMORY
        reduced_precision = each["tf32"] or each["dtype"] != "torch.float32"
        assert each["tensor_cores"] == (each["kernel"] == "shift_conv" and reduced_precision)
        assert each["wide_loads"] or not each["aligned"], each
