"""Data sets for the guard's tests, and reference results in exact arithmetic."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pandas as pd

from jeffreys_t.design import build_design
from jeffreys_t.specification.observations import Observations
from tests.datasets import load

STACKLOSS = "datasets/stackloss", "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_"
LONGLEY = (
    "datasets/longley",
    "Employed ~ GNP_deflator + GNP + Unemployed + Armed_Forces + Population + Year",
)
HILLS = "MASS/hills", "time ~ dist + climb"
AFFAIRS = "AER/Affairs", "affairs ~ age + yearsmarried + religiousness + rating"


def read_observations(data, formula, **options):
    frame = load(data) if isinstance(data, str) else data
    return build_design(formula, frame, missing="drop", **options).observations


def build_observations(X, y, **row_arguments):
    """Build observations. `X=None` is a location model, and `row_arguments` may be scalars."""
    y = np.array(y, dtype=float)
    X = np.ones((len(y), 1)) if X is None else np.array(X, dtype=float)
    arrays = {
        name: np.array(np.broadcast_to(value, len(y)), np.int8 if name == "censored" else float)
        for name, value in row_arguments.items()
    }
    terms = tuple(f"x{j}" for j in range(X.shape[1]))
    return Observations(X, y, terms, pd.RangeIndex(len(y)), **arrays)


def simulate_continuous(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X, X @ rng.normal(size=p) + rng.standard_t(4, n)


def simulate_imputed(n, p, imputed_count, seed=0):
    """Simulate data whose first `imputed_count` responses are least-squares predictions."""
    X, y = simulate_continuous(n, p, seed)
    y[:imputed_count] = X[:imputed_count] @ np.linalg.lstsq(X[imputed_count:], y[imputed_count:])[0]
    return X, y


def reduce_rows(rows):
    """Return the nonzero rows of the reduced row echelon form of `rows`, as fractions."""
    remaining, reduce_rows = [[Fraction(str(value)) for value in row] for row in rows], []
    for j in range(len(remaining[0]) if remaining else 0):
        if pivot_row := next((row for row in remaining if row[j]), None):
            remaining.remove(pivot_row)
            pivot_row = [value / pivot_row[j] for value in pivot_row]
            remaining, reduce_rows = (
                [[a - row[j] * b for a, b in zip(row, pivot_row, strict=True)] for row in group]
                for group in (remaining, reduce_rows)
            )
            reduce_rows.append(pivot_row)
    return reduce_rows


def is_exact_fit(X, y):
    return len(reduce_rows(np.column_stack([X, y]).tolist())) == len(reduce_rows(X.tolist()))


def count_max_exact_fit(X, y):
    """Return the size of the largest exact fit, by enumerating every basis of a full-rank `X`."""
    p = X.shape[1]
    rows = [[Fraction(str(value)) for value in row] for row in np.column_stack([X, y]).tolist()]
    max_count = 0
    for basis in combinations(rows, p):
        solved = reduce_rows(basis)
        if len(solved) == p and solved[-1][p - 1] == 1:
            fits = [sum(row[j] * solved[j][p] for j in range(p)) == row[p] for row in rows]
            max_count = max(max_count, sum(fits))
    return max_count
