"""Builds and runs the C programs that use an export."""

import math
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror"]


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="exports run on Linux")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
with_arm_emulator = needs("qemu-aarch64", "aarch64-linux-gnu-gcc")


def compiled(folder, source, *flags, compiler="cc"):
    program = folder / Path(source).stem
    objects = sorted(folder.glob("*.o"))
    command = [compiler, *STRICT, "-I", folder, HERE / source, *objects, "-o", program, *flags]
    succeeded([*command, "-lpthread", "-lm"])
    return program


def emulated(folder, cpu="neoverse-n1"):
    """The command that runs an aarch64 export."""
    program = compiled(folder, "run.c", "-static", compiler="aarch64-linux-gnu-gcc")
    return ["qemu-aarch64", "-cpu", cpu, program]


def succeeded(command, **options):
    done = subprocess.run(command, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, (done.returncode, done.stderr.decode())
    return done.stdout


def run_in_c(command, inputs, output_shapes, threads=2):
    """Float32 arrays through run.c. The shapes leave the batch out."""
    batch, sizes = len(inputs[0]), [math.prod(shape) for shape in output_shapes]
    arguments = [threads, batch, len(inputs), *(x[0].size for x in inputs), *sizes]
    data = b"".join(x.tobytes() for x in inputs)
    flat = np.frombuffer(succeeded([*command, *map(str, arguments)], input=data), np.float32)
    parts = np.split(flat.copy(), np.cumsum(sizes)[:-1] * batch)
    return [part.reshape(batch, *shape) for part, shape in zip(parts, output_shapes, strict=True)]


def binding(folder, name="model"):
    return runpy.run_path(folder / f"{name}.py")
