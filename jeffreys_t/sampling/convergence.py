"""The convergence criteria: effective sample size, R-hat and divergences."""

import numpy as np

from jeffreys_t.sampling.draws import Draws

REFERENCE_DRAW_COUNT = 4000
_MIN_ESS, _MAX_RHAT_EXCESS = 400, 0.01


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
