"""The chains of the Gibbs sampler, and the loop that doubles their length within a budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.gibbs.positions import Density
from jeffreys_t.sampling.gibbs.sweeps import Steps, run_sweeps
from jeffreys_t.sampling.method import SamplingResult
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray

_INITIAL_STEP_SIZE, _ADAPTATION_RATE = 0.2, 0.1  # The rate applies to the log step size.


class Chain:
    """A position for each power of the density, and the effects of any levels."""

    def __init__(
        self,
        target: TargetDensity,
        callback: CompiledCallback,
        position: FloatArray,
        steps: Steps,
        rng: np.random.Generator,
    ) -> None:
        self.callback, self.density = callback, Density.from_target(target, callback)
        self.steps, self.rng = steps, rng
        self.powers, self.positions = np.ones(1), np.array([position])
        self.step_sizes, self.sweep_count = np.array([_INITIAL_STEP_SIZE]), 0
        self.effects = np.zeros(len(steps.level_rows.levels.starts) - 1 if steps.level_rows else 0)

    def add_tempering(self, powers: FloatArray) -> None:
        """Start a copy of the position at each of `powers`, the first of which is 1."""
        self.powers, self.positions = powers, self.positions.repeat(len(powers), axis=0)
        self.step_sizes = self.step_sizes.repeat(len(powers))

    def run_sweeps(self, adaptation_rate: float, thinning: int, out: FloatArray) -> None:
        state = self.powers, self.positions, self.effects, self.step_sizes, self.sweep_count
        run_sweeps(self.density, *self.steps, *state, adaptation_rate, thinning, self.rng, out)
        self.sweep_count += len(out) * thinning


class GibbsChains(ABC):
    """All chains of a fit. A subclass chooses their steps, and converts their states to draws.

    A state is a position followed by the effects. Arrays of states have the axes (chain, draw).
    """

    def __init__(
        self,
        chains: list[Chain],
        settings: SamplerSettings,
        warmup_lengths: list[int],
        min_operations: float = 0.0,
    ) -> None:
        self.chains, self.settings, self.warmup_lengths = chains, settings, warmup_lengths
        self.min_operations = min_operations  # The first run is thinned to use about this many.
        self.states: FloatArray | None = None  # None starts the next run with a warm-up.
        self.operation_count, self.thinning = 0.0, 1

    @property
    @abstractmethod
    def sweep_cost(self) -> float:
        """The approximate number of operations in one sweep of one chain."""

    @abstractmethod
    def build_result(self, states: FloatArray) -> SamplingResult: ...

    def fit_proposals(self, states: FloatArray) -> None:  # noqa: B027
        """Adapt the steps to earlier `states`. By default they stay as they are."""

    def iter_doublings(self, max_operations: float) -> Iterator[SamplingResult]:
        """Yield the draws so far, and again after each doubling within `max_operations`."""
        draw_count = self.settings.draws
        unthinned_cost = len(self.chains) * draw_count * self.sweep_cost
        if self.states is None:
            # Halving from the maximum lets the last doubling use the whole budget.
            remaining = max_operations - self.operation_count
            self.thinning = max(1, int(0.9 * remaining / unthinned_cost))
            while self.thinning > max(1, 2 * self.min_operations / unthinned_cost):
                self.thinning //= 2
            for length in self.warmup_lengths:
                self.fit_proposals(self._run_chains("Tuning", length, _ADAPTATION_RATE))
            self.states = self._run_chains("Sampling", draw_count)
        while True:
            yield self.build_result(self.states)
            if self.operation_count + self.thinning * unthinned_cost > 1.1 * max_operations:
                return
            self.fit_proposals(self.states)
            latest = self._run_chains("Sampling", draw_count)
            # The earlier half may precede the discovery of a narrow mode.
            yield self.build_result(latest)
            self.states = np.hstack([self.states, latest])[:, 1::2].copy()
            self.thinning *= 2

    def _run_chains(self, label: str, draw_count: int, adaptation_rate: float = 0.0) -> FloatArray:
        chains, first = self.chains, self.chains[0]
        out = np.empty((len(chains), draw_count, first.positions.shape[1] + len(first.effects)))
        options = repeat(adaptation_rate), repeat(self.thinning)
        draw_cost = len(chains) * self.thinning * self.sweep_cost
        # This call makes no sweep. It compiles in this thread, where Ctrl-C can stop it.
        first.run_sweeps(adaptation_rate, self.thinning, out[0, :0])
        with (
            ThreadPoolExecutor(min(len(chains), self.settings.usable_cores)) as pool,
            show_progress_bar(label, draw_count, self.settings.progressbar) as show_progress,
        ):
            for start, stop in iter_step_ranges(draw_count, draw_cost):
                list(pool.map(Chain.run_sweeps, chains, *options, out[:, start:stop]))
                show_progress(stop)
        self.operation_count += draw_count * draw_cost
        return out
