"""The convergence criteria: effective sample size, R-hat and divergences."""

from collections.abc import Callable, Iterable

import numpy as np

from jeffreys_t.draws import Draws
from jeffreys_t.utils.warnings import warn_caller

REFERENCE_DRAW_COUNT = 4000
_MIN_ESS, _MAX_RHAT_EXCESS = 400, 0.01
_DIVERGENCES_PER_FACTOR = 10  # In ranking runs, these count as one unit of run-length factor.


def compute_run_length_factor(draws: Draws) -> float:
    """Return how many times longer the run must be for its ESS and R-hat; below 1 is enough.

    The limits are relaxed in proportion below `REFERENCE_DRAW_COUNT` draws.
    """
    ess_bulk, ess_tail, rhat = draws.diagnostics
    relaxation = max(1, REFERENCE_DRAW_COUNT / draws.size)
    ess_factor = _MIN_ESS / relaxation / min(ess_bulk.min(), ess_tail.min())
    rhat_factor = (np.nanmax(rhat, initial=1) - 1) / (_MAX_RHAT_EXCESS * relaxation)
    return max(ess_factor, rhat_factor)


def has_converged(draws: Draws) -> bool:
    return not draws.divergences and compute_run_length_factor(draws) < 1


def select_attempt[T](
    attempts: Iterable[T],
    get_draws: Callable[[T], Draws],
    is_acceptable: Callable[[Draws], bool] = has_converged,
) -> T:
    """Return the first of `attempts` that is acceptable, or else the nearest to convergence."""

    def compute_convergence_gap(attempt: T) -> float:
        draws = get_draws(attempt)
        return compute_run_length_factor(draws) + draws.divergences / _DIVERGENCES_PER_FACTOR

    rejected = []
    for attempt in attempts:
        if is_acceptable(get_draws(attempt)):
            return attempt
        rejected.append(attempt)
    return min(rejected, key=compute_convergence_gap)


def warn_unless_converged(draws: Draws) -> None:
    if not has_converged(draws):
        ess_bulk, ess_tail, rhat = draws.diagnostics
        warn_caller(
            f"The sampler did not converge: {draws.divergences:,} divergences, R-hat up to "
            f"{np.nanmax(rhat, initial=1):.3f}, ESS down to {min(*ess_bulk, *ess_tail):.0f}. The "
            "credible intervals are approximate. The usual cause is a very small ν with few "
            "observations for each term: pass nu_min=1, drop terms, or increase draws."
        )
