"""An export's data: its weights end to end, and the sequencer's tables, which the linker fills."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from convswap.codegen.memory import CACHE_LINE, round_up
from convswap.standalone.bundle import Bundle, fingerprint_symbol
from convswap.support.errors import InputError

# Code reaches its data through signed 32-bit distances.
MOST_WEIGHT_BYTES = 2_000_000_000
_WEIGHTS = "convswap.weights"
# The weights are compiled as this mark and zeros, since LLVM is slow to read them as text.
_MARK = hashlib.sha512(_WEIGHTS.encode()).digest()


def calls_symbol(launch: int) -> str:
    return f"convswap.calls.{launch}"


class Tables:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._size = bundle, len(_MARK)
        self._starts: list[list[int]] = []
        for launch in bundle.launches:
            self._starts.append([])
            for constant in launch.program.constants:
                self._starts[-1].append(self._size)
                self._size += round_up(constant.nbytes, CACHE_LINE)
        if self._size > MOST_WEIGHT_BYTES:
            raise InputError(
                f"its packed weights take {self._size:,} bytes, and an export holds at most "
                f"{MOST_WEIGHT_BYTES:,}"
            )

    def source(self) -> str:
        bundle = self._bundle
        kernels = {name for launch in bundle.launches for name in launch.program.kernels}
        mark, zeros = f"[{len(_MARK)} x i8]", f"[{self._size - len(_MARK)} x i8]"
        escaped = "".join(f"\\{byte:02x}" for byte in _MARK)
        weights = f'{{{mark}, {zeros}}} {{{mark} c"{escaped}", {zeros} zeroinitializer}}'
        lines = [
            *(f"declare void @{name}(ptr, ptr, i64, i64, i64, ptr)" for name in sorted(kernels)),
            f"@{_WEIGHTS} = constant {weights}, align {CACHE_LINE}",
            f"@{fingerprint_symbol(bundle.name)} = constant i32 {bundle.fingerprint}",
        ]
        for number, (launch, starts) in enumerate(zip(bundle.launches, self._starts, strict=True)):
            constants, words = f"convswap.constants.{number}", []
            for call in launch.program.calls:
                words += [_address(call.kernel), _address(constants, 8 * call.first_constant)]
                words += map(str, call.operand_words)
            lines.append(_words(constants, [_address(_WEIGHTS, start) for start in starts]))
            lines.append(_words(calls_symbol(number), words))
        return "\n".join(lines)

    def fill(self, object_file: bytearray) -> None:
        """Put the weights in the place that `source` left for them."""
        first = object_file.index(_MARK)
        for launch, starts in zip(self._bundle.launches, self._starts, strict=True):
            for constant, start in zip(launch.program.constants, starts, strict=True):
                np.ndarray(constant.shape, constant.dtype, object_file, first + start)[...] = (
                    constant
                )


def _address(symbol: str, offset: int = 0) -> str:
    return f"ptrtoint (ptr getelementptr (i8, ptr @{symbol}, i64 {offset}) to i64)"


def _words(name: str, words: Sequence[str]) -> str:
    return f"@{name} = constant [{len(words)} x i64] [{', '.join(f'i64 {w}' for w in words)}]"
