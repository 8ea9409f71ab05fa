"""Random generators for results, seeded by numbers and never by names or display text."""

import zlib

import numpy as np
from numpy.typing import ArrayLike

from jeffreys_t.priors import ContinuousPrior, DiscretePrior, Prior
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.utils.typing import Seed

_PROBE_NU_EXCESSES = np.array([0.7, 3.1, 17.0])


def create_refit_rng(prior: Prior, nu_min: float) -> np.random.Generator:
    """Return a generator that is the same on every call, and differs between priors or `nu_min`."""
    if isinstance(prior, DiscretePrior):
        prior_values = np.ravel(prior.atoms())
    else:
        assert isinstance(prior, ContinuousPrior)
        prior_values = prior.log_density(_PROBE_NU_EXCESSES)
    # Single precision keeps rounding error in the density from changing the seed.
    with np.errstate(over="ignore"):
        values = np.append([prior.a, prior.lower, nu_min], prior_values).astype(np.float32)
    return np.random.default_rng(_compute_checksum(values))


def create_prediction_rng(random_seed: Seed, draws: Draws, *rows: ArrayLike) -> np.random.Generator:
    """Return a generator seeded by `random_seed`, the posterior `draws` and the arrays of `rows`.

    Under one seed, predictions from two fits or for two sets of rows would otherwise have the same
    errors, which would cancel in their difference.
    """
    entropy = np.random.default_rng(random_seed).integers(2**32, size=4).tolist()
    arrays = [*(draws[name] for name in sorted(draws.values)), *rows]
    return np.random.default_rng([*entropy, *map(_compute_checksum, arrays)])


def _compute_checksum(values: ArrayLike) -> int:
    return zlib.crc32(np.ascontiguousarray(values, dtype="<f8").data)
