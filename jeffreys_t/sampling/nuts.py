"""NUTS on a compiled density. Only this module uses nutpie's private model interface."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import types

from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.jit import compile_callback
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray

_DOUBLES = types.CPointer(types.float64)
_POLL_SECONDS = 0.03
_PYMC_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "energy_error": "energy_error",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


@dataclass(frozen=True)
class SamplerConfiguration:
    """The tuning and the integrator of NUTS.

    With `is_exact_on_normal`, a step on a standard normal density is a rotation by the step size.
    """

    tune: int
    target_accept: float
    is_exact_on_normal: bool = False
    max_step_size: float = math.pi
    max_tree_depth: int = 10


@dataclass(frozen=True)
class NutsRun:
    """Positions of shape (chain, draw, dimension), their log densities, and NUTS statistics."""

    positions: FloatArray
    log_densities: FloatArray
    stats: dict[str, np.ndarray]
    step_count: int  # Leapfrog steps of all chains, with tuning.


def _copy_position(dimension: int, out_dimension: int, position: Any, out: Any, data: Any) -> int:
    for j in range(dimension):
        out[j] = position[j]
    return 0


@cache
def _compile_expand_function() -> Any:
    return compile_callback(
        _copy_position, types.int64(types.uint64, types.uint64, _DOUBLES, _DOUBLES, types.voidptr)
    )


def run_nuts(
    density: CompiledCallback,
    draw_initial_position: Callable[[np.random.Generator], FloatArray],
    configuration: SamplerConfiguration,
    settings: SamplerSettings,
    rng: np.random.Generator,
    max_steps: float = math.inf,
) -> NutsRun | None:
    """Sample from `density`. Ctrl-C stops the chains and is raised.

    With a finite `max_steps`, return None if the run takes more leapfrog steps or diverges. The
    chains stop as soon as that is known, and the result does not depend on when that is.
    """
    from arro3.core import list_flatten
    from nutpie import _lib  # Its package imports ArviZ, which takes a second.

    d = density.dimension
    model = _lib.PyMcModel(
        _lib.LogpFunc(*density.addresses, density),
        _lib.ExpandFunc(d, d, _compile_expand_function().address, 0, None),
        _lib.PyVariable.new_variables(["z"], ["float64"], [[d]], {"d": d}, {"z": ["d"]}),
        d,
        {"d": d},
        {},
        lambda seed: draw_initial_position(np.random.default_rng(seed)),
        None,
    )
    chains, draws, tune = (
        int(settings.chains),
        int(settings.draws),
        int(settings.tune or configuration.tune),
    )
    options = _lib.PyNutsSettings.Diag(int(rng.integers(2**63)))
    options.update(
        {"target_accept": configuration.target_accept, "max_step_size": configuration.max_step_size}
    )
    options.update_settings(
        options.as_dict()["settings"]
        | {
            "num_chains": chains,
            "num_draws": draws,
            "num_tune": tune,
            "maxdepth": configuration.max_tree_depth,
        }
        | {"trajectory_kind": "ExactNormal" if configuration.is_exact_on_normal else "Euclidean"}
    )
    finished_count, has_failed = 0, False

    def is_failure(step_count: int, divergence_count: int) -> bool:
        return step_count > max_steps or (divergence_count > 0 and max_steps < math.inf)

    def record_progress(progress: list[Any]) -> None:
        nonlocal finished_count, has_failed
        finished_count = sum(chain.finished_draws for chain in progress)
        has_failed = is_failure(
            sum(chain.total_num_steps for chain in progress),
            sum(chain.divergences for chain in progress),
        )

    sampler = _lib.PySampler.from_pymc(
        options,
        min(chains, settings.usable_cores),
        model,
        _lib.ProgressType.none(),
        record_progress,
        int(1000 * _POLL_SECONDS),
        _lib.PyStorage.arrow(),
    )
    try:
        with show_progress_bar("Sampling", chains * (tune + draws), settings.progressbar) as show:
            while not _wait_for_sampler(sampler):
                show(finished_count)
                if has_failed:
                    sampler.abort()
                    return None
    except BaseException:
        sampler.abort()
        raise
    positions, stats = sampler.take_results().get_arrow_trace()

    def gather_statistic(name: str) -> np.ndarray:
        return np.stack([chain.column(name).to_numpy()[tune:] for chain in stats])

    step_count = sum(int(chain.column("n_steps").to_numpy().sum()) for chain in stats)
    if is_failure(step_count, gather_statistic("diverging").sum()):
        return None
    flat = [list_flatten(chain.column("z")).to_numpy().reshape(-1, d)[tune:] for chain in positions]
    renamed = {pymc_name: gather_statistic(name) for name, pymc_name in _PYMC_NAMES.items()}
    return NutsRun(np.stack(flat), gather_statistic("logp"), renamed, step_count)


def _wait_for_sampler(sampler: Any) -> bool:
    """Return whether `sampler` finishes within the polling interval."""
    try:
        sampler.wait(_POLL_SECONDS)
    except TimeoutError as error:
        # nutpie's own timeout has no Python frame. One from a signal handler is the caller's.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return False
    return True
