"""Spends compilation where it can pay: each method's best guess, then the likeliest gains."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from convswap.ir.plan import Choice
from convswap.support.errors import ParityError
from convswap.tuning.layer import Layer
from convswap.tuning.trials import Tuner

# Further tilings tried in a model, or one for each distinct layer if those are more.
FURTHER_TILINGS = 28
# No tiling makes up for a best guess that takes this many times the leader's time.
_OUT_OF_REACH = 1.6
_LEAST_ROOM = 0.02
# Layers are packed and compiled a group at a time, and timed while nothing compiles.
_GROUP_KERNELS, _GROUP_WEIGHTS = 24, 2**23

_Round = Mapping[Layer, Sequence[Choice]]


def measure_layers(layers: Sequence[Layer], progress: Callable[[int, int], None]) -> None:
    """Give every layer its trials. Layers that are alike share them, unless one failed."""
    waiting = [layer for layer in layers if not layer.recall()]
    while waiting:
        alike: dict[str, list[Layer]] = defaultdict(list)
        for layer in waiting:
            alike[layer.key].append(layer)
        tuners = {first: first.tuner() for first, *_ in alike.values()}
        _search(tuners, {first: len(alike[first.key]) for first in tuners}, progress)
        waiting = []
        for first, *others in alike.values():
            if first.remember(tuners[first].trials):
                for other in others:
                    other.trials = first.trials
            else:
                waiting += others
    progress(1, 1)


def _search(
    tuners: Mapping[Layer, Tuner],
    counts: Mapping[Layer, int],
    progress: Callable[[int, int], None],
) -> None:
    further = max(FURTHER_TILINGS, len(tuners))
    first_guesses = {layer: _first_guesses(tuner) for layer, tuner in tuners.items()}
    done, total = 0, sum(map(len, first_guesses.values())) + further

    def run(entries: _Round) -> None:
        nonlocal done
        for group in _groups(entries):
            progress(done, total)
            for layer in group:
                tuners[layer].enter(entries[layer], pool)
            pool.finish()
            for layer in group:
                try:
                    tuners[layer].judge()
                except ParityError as error:
                    raise ParityError(f"{layer.conv.name}: {error}") from None
                done = min(done + len(entries[layer]), total)

    with next(iter(tuners)).backend.compiler() as pool:
        run(first_guesses)
        run(_most_promising(tuners, counts, further))


def _first_guesses(tuner: Tuner) -> list[Choice]:
    """Each generated method's first tiling, and all that needs no compiling here."""
    first = {_method(choice): choice for choice in reversed(tuner.untried)}
    generated = tuner.backend.is_generated
    return [c for c in tuner.untried if c is first[_method(c)] or not generated(c)]


def _most_promising(
    tuners: Mapping[Layer, Tuner], counts: Mapping[Layer, int], most: int
) -> _Round:
    """A kernel has room to improve as far as its rate of arithmetic is below the model's best."""
    rates = {layer: dict(_rates(tuner)) for layer, tuner in tuners.items()}
    best_rate: dict[str, float] = defaultdict(float)
    for layer, by_method in rates.items():
        for _, rate in by_method.values():
            best_rate[layer.spec.precision] = max(best_rate[layer.spec.precision], rate)

    entries: dict[Layer, list[Choice]] = defaultdict(list)
    gains: list[tuple[float, Layer, Choice]] = []
    for layer, tuner in tuners.items():
        leading = min((seconds for seconds, _ in rates[layer].values()), default=0.0)
        places: Counter[tuple[str, str]] = Counter()
        for choice in tuner.untried:
            method = _method(choice)
            places[method] += 1
            if method not in rates[layer]:  # its first tiling failed, and another may not
                entries[layer].append(choice)
                continue
            seconds, rate = rates[layer][method]
            if seconds <= _OUT_OF_REACH * leading:
                room = max(1 - rate / (best_rate[layer.spec.precision] or 1), _LEAST_ROOM)
                chance = (leading / seconds) ** 4 / math.sqrt(places[method])
                gains.append((counts[layer] * leading * room * chance, layer, choice))
    for _, layer, choice in sorted(gains, key=lambda each: -each[0])[:most]:
        entries[layer].append(choice)
    return entries


def _rates(tuner: Tuner) -> Iterator[tuple[tuple[str, str], tuple[float, float]]]:
    """For each generated method that was timed, its seconds and multiply-adds a second."""
    for trial in tuner.trials:
        method = tuner.backend.find(trial.choice) if trial.choice else None
        if trial.choice and trial.seconds and method and method.generated:
            work = method.multiply_adds(tuner.spec, tuner.density, trial.choice.tiling)
            yield _method(trial.choice), (trial.seconds, work / trial.seconds)


def _groups(entries: _Round) -> Iterator[list[Layer]]:
    group: list[Layer] = []
    kernels = weights = 0
    for layer, choices in entries.items():
        generated = sum(map(layer.backend.is_generated, choices))
        group.append(layer)
        kernels += generated
        weights += (generated + 1) * math.prod(layer.spec.weight_shape)
        if not generated or kernels >= _GROUP_KERNELS or weights >= _GROUP_WEIGHTS:
            yield group
            group, kernels, weights = [], 0, 0
    if group:
        yield group


def _method(choice: Choice) -> tuple[str, str]:
    return choice.implementation, choice.method
