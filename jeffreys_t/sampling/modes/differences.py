"""Local maxima from differences between the rows of a level, which are free of its effect."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from jeffreys_t.priors import Fixed, Independence
from jeffreys_t.sampling.modes.search import find_local_maxima
from jeffreys_t.specification.families import StudentT
from jeffreys_t.specification.observations import Observations
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import BoolArray, FloatArray

# A mode that fits half of the rows fits a quarter of the pairs, and may show only at a small ν.
_DIFFERENCE_MODELS = (StudentT(None), Independence(), 0.05), (StudentT(0.1), Fixed(0.1), 0.0)
_MIN_RELATIVE_SIGMA = 1e-5  # Tied differences would make the σ of a maximum 0.


def take_differences(
    data: Observations,
    X: FloatArray,
    y: FloatArray,
    indicators: sparse.csc_array,
    is_outlier: BoolArray,
    rng: np.random.Generator,
) -> Observations:
    """Return differences of random rows in each level, pairing outliers.

    `X` and `y` replace those of `data`, and the effects absorb the first column of `X`.
    `indicators` has a column for each level with an effect.
    """
    owners = np.repeat(np.arange(indicators.shape[1]), np.diff(indicators.indptr))
    rows = indicators.indices
    rows = rows[np.lexsort([rng.random(len(owners)), is_outlier[rows], owners])]
    is_pair = owners[1:] == owners[:-1]
    first, second = rows[1:][is_pair], rows[:-1][is_pair]
    # Tied limits of intervals would pass for an exact fit, so each gets a value in its interval.
    spread = np.abs(y[first] - y[second]).sum() / max(1, len(first))
    y = y + rng.uniform(*np.nan_to_num(data.bounds, posinf=spread, neginf=-spread))
    columns, variances = np.column_stack([X, y]), data.sqrt_weights**-2
    is_unaffected = indicators.sum(axis=1) == 0  # A reference level needs no difference.
    columns = np.vstack([columns[first] - columns[second], columns[is_unaffected]])
    variances = np.append(variances[first] + variances[second], variances[is_unaffected])
    X, index = columns[:, :-1].copy(), pd.RangeIndex(len(columns))
    X[:, 0] = rng.choice([-1.0, 1.0], len(X))  # The shift cancels, but X needs a column.
    return Observations(X, columns[:, -1].copy(), ("",) * X.shape[1], index, 1 / variances)


def estimate_typical_sigma(differences: Observations) -> float:
    sizes = np.abs(differences.y * differences.sqrt_weights)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def iter_difference_maxima(
    differences: Observations, max_count: int
) -> Iterator[tuple[FloatArray, float, float]]:
    """Yield β without its first entry, σ and ν at the `max_count` best maxima of each model."""
    min_sigma = _MIN_RELATIVE_SIGMA * estimate_typical_sigma(differences)
    for model in _DIFFERENCE_MODELS:
        for maximum in find_local_maxima(RegressionSpec(differences, *model))[:max_count]:
            values = maximum.target.map_to_all_parameters(maximum.position)
            yield values["beta"][1:], max(values["sigma"].item(), min_sigma), values["nu"].item()
