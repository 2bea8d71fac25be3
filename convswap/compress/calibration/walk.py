"""Walking the original and the changed network side by side, one layer at a time.

Batches stay paused between layers, so each crosses each network once. As the activations shrink
with depth, more batches join, within a fixed amount of memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.compress.calibration.observer import Observation
from convswap.compress.calibration.outputs import comparable
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.tape import Playback
from convswap.compress.data.sampling import LazyBatch

MEMORY = 1 << 30


@dataclass
class PausedBatch:
    """One batch, paused at the same call of both networks."""

    original: Playback
    changed: Playback
    images: int


class LayerWalk:
    def __init__(
        self, recorded: RecordedModel, batches: Sequence[LazyBatch], observer: Observation | None
    ) -> None:
        """An observer learns from the walk what would otherwise take another pass."""
        self.replaced: dict[int, Tensor] = {}  # the changed network's tensors, by the original's id
        self._recorded = recorded
        self._waiting = list(reversed(batches))
        self._paused_batches: list[PausedBatch] = []
        self._observer = observer
        self._to_show = len(observer.batches) if observer else 0

    def admit(self, weight: Tensor, images: int) -> int:
        """Start batches until there are enough for this layer, and say how many images run."""
        held = sum(self._bytes(paused, weight) for paused in self._paused_batches)
        running = sum(paused.images for paused in self._paused_batches)
        while self._waiting and running < images:
            if (
                self._paused_batches
                and held + self._bytes(self._paused_batches[-1], weight) > MEMORY
            ):
                break
            paused = self._start()
            self._paused_batches.append(paused)
            held, running = held + self._bytes(paused, weight), running + paused.images
            for position in paused.original.tape.convolutions(weight)[:1]:
                self._advance(paused, position)
        return running

    def visits(self, weight: Tensor) -> Iterator[PausedBatch]:
        """Every batch, paused just before each of its convolutions with this weight."""
        for paused in list(self._paused_batches):
            positions = paused.original.tape.convolutions(weight)
            ahead = [at for at in positions if at >= paused.original.position]
            for position in ahead:
                if not self._advance(paused, position):
                    break
                # Later calls are reached on a copy, as the first has yet to use the new weights.
                later = None
                if position == ahead[0] and len(ahead) > 1:
                    later = PausedBatch(
                        paused.original.fork(), paused.changed.fork(), paused.images
                    )
                yield paused
                paused = later or paused

    def finish(self) -> None:
        """Take the observer's batches to the end of the changed network."""
        while self._paused_batches or self._to_show:
            paused = self._paused_batches.pop(0) if self._paused_batches else self._start()
            if self._observer and paused.changed.handlers:
                self._observer.spread.add(paused.images, comparable(paused.changed.finish()))

    def _start(self) -> PausedBatch:
        batch = self._waiting.pop()()
        tape, values = self._recorded.start(batch)
        changed = self._recorded.playback(tape, values, self.replaced)
        if self._observer and self._to_show:
            changed.handlers, self._to_show = self._observer.handlers, self._to_show - 1
        return PausedBatch(self._recorded.playback(tape, values, {}), changed, len(batch))

    def _advance(self, paused: PausedBatch, position: int) -> bool:
        try:
            paused.original.advance(position)
            paused.changed.advance(position)
            source = paused.original.tape.calls[position].args[0]
            if paused.changed.resolve(source).shape == paused.original.resolve(source).shape:
                return True
        except (RuntimeError, IndexError):
            if paused.original.tape.reusable:
                raise
        # The changed network has left the original's path, by detecting other objects for example.
        self._paused_batches = [other for other in self._paused_batches if other is not paused]
        return False

    @staticmethod
    def _bytes(paused: PausedBatch, weight: Tensor) -> int:
        tape = paused.original.tape
        start = min(tape.convolutions(weight), default=paused.original.position)
        return 2 * tape.paused_bytes(start)
