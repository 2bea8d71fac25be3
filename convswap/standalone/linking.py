"""Makes the shared library with whichever linker is installed."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from convswap.codegen.target import Target, host_target


def is_native(target: Target) -> bool:
    """Whether this machine is of the target's family, though it may lack some instructions."""
    return sys.platform == "linux" and _family(target) == _family(host_target())


def link(object_file: Path, library: Path, target: Target) -> str:
    """Why there is no library, or nothing if there is one. Both files are in one folder."""
    cross = [f"{_family(target)}-linux-gnu-{tool}" for tool in ("gcc", "ld")]
    names = ["cc", "gcc", "clang", "ld"] if is_native(target) else cross
    failures = []
    for name in filter(shutil.which, names):
        # Linking against this machine's C library would demand its version wherever this runs.
        soname = ["-soname", library.name]
        options = soname if name.endswith("ld") else ["-nostdlib", ",".join(["-Wl", *soname])]
        command = [name, "-shared", object_file.name, "-o", library.name, *options]
        done = subprocess.run(
            command, cwd=library.parent, capture_output=True, text=True, errors="replace"
        )
        if done.returncode == 0:
            return ""
        failures.append(f"{name} failed: {' '.join(done.stderr.split())[:300]}")
    return failures[0] if failures else f"no linker was found ({', '.join(names)})"


def _family(target: Target) -> str:
    return target.triple.partition("-")[0]
