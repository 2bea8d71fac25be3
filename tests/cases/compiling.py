"""Spares LLVM, which would take most of the tests' time."""

from convswap.backends.cpu.codegen.compiler import Processor
from convswap.backends.cpu.codegen.target import host_target
from convswap.tuning.trials import Tuner


def optimise_only(monkeypatch, is_wanted):
    """Other kernels that run here are compiled as they are written. Exports are not affected."""
    processor_of = Processor.of

    def of(target):
        only_inspected = target.cpu != host_target().cpu
        return processor_of(target)._replace(optimised=only_inspected or is_wanted(target))

    monkeypatch.setattr(Processor, "of", of)


def try_best_guesses_only(monkeypatch):
    """Planning meets each generated method in one tiling. The conformance tests run them all."""
    start = Tuner.__init__

    def start_with_few(tuner, *arguments, **options):
        start(tuner, *arguments, **options)
        best = {(each.implementation, each.method): each for each in reversed(tuner.untried)}
        generated = tuner.backend.is_generated
        tuner.untried = [c for c in tuner.untried if c in best.values() or not generated(c)]

    monkeypatch.setattr(Tuner, "__init__", start_with_few)
