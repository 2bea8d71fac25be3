"""Walking the unpruned and the pruned network side by side, one layer at a time.

Batches stay paused between layers, so each crosses each network once. As the activations shrink
with depth, more batches join, within a fixed amount of memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.compress.analysis.network import Network
from convswap.compress.analysis.tape import Replay
from convswap.compress.data.batches import Batch

MEMORY = 1 << 30


@dataclass
class Pair:
    """One batch, paused at the same step of both networks."""

    original: Replay
    pruned: Replay
    images: int


class Sweep:
    def __init__(self, network: Network, batches: Sequence[Callable[[], Batch]]) -> None:
        self.replaced: dict[int, Tensor] = {}  # the pruned network's tensors, by the original's id
        self._network = network
        self._waiting = list(reversed(batches))
        self._pairs: list[Pair] = []

    def admit(self, weight: Tensor, images: int) -> int:
        """Start batches until there are enough for this layer, and say how many images run."""
        held = sum(self._bytes(pair, weight) for pair in self._pairs)
        running = sum(pair.images for pair in self._pairs)
        while self._waiting and running < images:
            if self._pairs and held + self._bytes(self._pairs[-1], weight) > MEMORY:
                break
            batch = self._waiting.pop()()
            tape, values = self._network.start(batch)
            pair = Pair(Replay(tape, values, {}), Replay(tape, values, self.replaced), len(batch))
            self._pairs.append(pair)
            held, running = held + self._bytes(pair, weight), running + pair.images
            for position in tape.calls(weight)[:1]:
                self._advance(pair, position)
        return running

    def visits(self, weight: Tensor) -> Iterator[Pair]:
        """Every batch, paused just before each of its convolutions with this weight."""
        for pair in list(self._pairs):
            ahead = [at for at in pair.original.tape.calls(weight) if at >= pair.original.position]
            for position in ahead:
                if not self._advance(pair, position):
                    break
                # Later calls are reached on a copy, as the first has yet to use the new weights.
                later = None
                if position == ahead[0] and len(ahead) > 1:
                    later = Pair(pair.original.fork(), pair.pruned.fork(), pair.images)
                yield pair
                pair = later or pair

    def _advance(self, pair: Pair, position: int) -> bool:
        try:
            pair.original.advance(position)
            pair.pruned.advance(position)
            source = pair.original.tape.steps[position].args[0]
            if pair.pruned.resolve(source).shape == pair.original.resolve(source).shape:
                return True
        except (RuntimeError, IndexError):
            if pair.original.tape.reusable:
                raise
        # The pruned network has left the original's path, by detecting other objects for example.
        self._pairs = [other for other in self._pairs if other is not pair]
        return False

    @staticmethod
    def _bytes(pair: Pair, weight: Tensor) -> int:
        tape = pair.original.tape
        return 2 * tape.paused_bytes(min(tape.calls(weight), default=pair.original.position))
