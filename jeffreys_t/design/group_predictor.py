"""The encoding of one group term `(columns | factor)`, on the training data and on new data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jeffreys_t.design.column_types import normalize_column
from jeffreys_t.design.expression import Expression
from jeffreys_t.design.formula import Atom, GroupFormula
from jeffreys_t.design.limits import MAX_GROUP_COLUMNS, check_group_sizes
from jeffreys_t.design.linear_predictor import LinearPredictor, fit_linear_predictor
from jeffreys_t.design.table import Columns
from jeffreys_t.design.variable import find_levels
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.specification.group_terms import GroupTerm
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray

_RANK_TOLERANCE = 1e-12  # It bounds a residual, relative to the norm of its column.


@dataclass(frozen=True, eq=False)
class GroupPredictor:
    """The encoding of the left side of the bar, and the fitted levels of the right side."""

    encoding: LinearPredictor
    level_values: pd.DataFrame  # A row for each level, and an object column for each variable.
    is_correlated: bool

    @property
    def factor(self) -> str:
        return ":".join(self.level_values)

    @property
    def data_columns(self) -> list[str]:
        """The names of the columns that new rows need."""
        return [*self.encoding.data, *self.level_values]

    @property
    def term_count(self) -> int:
        return 1 if self.is_correlated else len(self.encoding.coefficient_names)

    def build_terms(
        self,
        covariates: FloatArray,
        level_indices: IndexArray,
        level_values: pd.DataFrame | None = None,
    ) -> list[GroupTerm]:
        """Return one term, or one for each column if the effects are uncorrelated."""
        levels = _label_levels(self.level_values if level_values is None else level_values)
        names = self.encoding.coefficient_names
        parts = [(names, np.ascontiguousarray(covariates))]
        if not self.is_correlated:
            parts = [((name,), covariates[:, j : j + 1].copy()) for j, name in enumerate(names)]
        return [GroupTerm(self.factor, x, levels, level_indices, z) for x, z in parts]

    def encode_rows(self, columns: Columns, index: pd.Index) -> list[GroupTerm]:
        """Return the terms of new `columns`; their unseen levels follow the fitted ones."""
        labels = {
            x: normalize_column(columns[x], f"column {x!r}", index) for x in self.level_values
        }
        values = pd.concat([self.level_values, _tabulate_labels(labels)], ignore_index=True)
        variable_codes = [pd.factorize(values[name])[0] for name in values]
        codes = pd.factorize(combine_codes(variable_codes, len(values)))[0]
        return self.build_terms(
            self.encoding.build_matrix(columns, index),
            codes[len(self.level_values) :],
            values.iloc[np.unique(codes, return_index=True)[1]],
        )


def fit_group_predictors(
    formulas: Sequence[GroupFormula],
    expressions: Mapping[Atom, Expression],
    columns: Columns,
    index: pd.Index,
) -> tuple[tuple[GroupPredictor, ...], tuple[GroupTerm, ...]]:
    """Fit the encoding of `formulas` to the training `columns`; return it with their terms."""
    predictors, terms = [], list[GroupTerm]()
    check_group_sizes(len(formulas), 0)
    for formula in formulas:
        level_values, level_indices = _find_group_levels(formula.factor_names, columns)
        limit = MAX_GROUP_COLUMNS, f"The group term {formula.label}"
        encoding, covariates = fit_linear_predictor(
            formula.terms, expressions, columns, index, column_limit=limit
        )
        _check_rank(covariates, encoding.coefficient_names, formula)
        predictor = GroupPredictor(encoding, level_values, formula.is_correlated)
        predictors.append(predictor)
        terms += predictor.build_terms(covariates, level_indices)
        check_group_sizes(len(terms), sum(term.effect_count for term in terms))
        _check_levels(terms[-1])
    _check_distinct_columns(terms)
    return tuple(predictors), tuple(terms)


def _find_group_levels(names: Sequence[str], columns: Columns) -> tuple[pd.DataFrame, IndexArray]:
    """Return the observed combinations of the columns `names`, and the one of each row."""
    codes = [find_levels(columns[name]).get_indexer(columns[name].astype(object)) for name in names]
    _, first_rows, indices = np.unique(
        combine_codes(codes, len(codes[0])), return_index=True, return_inverse=True
    )
    return _tabulate_labels({name: columns[name].iloc[first_rows] for name in names}), indices


def _tabulate_labels(columns: Columns) -> pd.DataFrame:
    """Return `columns` as objects, with 3.0 as 3: one missing value makes integer labels floats."""
    values = {
        name: [int(x) if isinstance(x, float) and x.is_integer() else x for x in column.tolist()]
        for name, column in columns.items()
    }
    return pd.DataFrame(values, dtype=object)


def _label_levels(level_values: pd.DataFrame) -> pd.Index:
    """Return the values of one variable, or labels such as "a:b" for several, as in lme4."""
    if level_values.shape[1] == 1:
        return pd.Index(level_values.iloc[:, 0].tolist(), tupleize_cols=False)
    return pd.Index([":".join(map(str, row)) for row in level_values.to_numpy()])


def _check_levels(term: GroupTerm) -> None:
    if len(term.levels) == 1:
        raise ValueError(
            f"The grouping factor {term.factor} has only one level, {term.levels.tolist()[0]!r}, "
            "in the rows used, so its variance cannot be estimated. Remove its group term."
        )
    if term.levels.has_duplicates:
        duplicates = term.levels[term.levels.duplicated()].unique()
        raise ValueError(
            f"Several levels of {term.factor} would be named {format_list(map(repr, duplicates))}. "
            "Rename the values that give that name."
        )


def _check_rank(covariates: FloatArray, names: Sequence[str], formula: GroupFormula) -> None:
    """Raise if a column of `covariates` is zero, or in the span of the earlier ones."""
    scales = np.abs(covariates).max(axis=0)
    R = np.linalg.qr(covariates / np.where(scales > 0, scales, 1), mode="r")
    for j, name in enumerate(names):
        if j >= len(R) or abs(R[j, j]) <= _RANK_TOLERANCE * np.linalg.norm(R[:, j]):
            cause = f"collinear with {format_list(names[:j])}" if scales[j] else "0 in every row"
            raise ValueError(
                f"In the group term {formula.label}, the column {name} is {cause}, so its "
                "variance is not identified. Remove it from the term."
            )


def _check_distinct_columns(terms: Sequence[GroupTerm]) -> None:
    counts = Counter[tuple[str, str]]()
    for term in terms:
        factor = ":".join(sorted(term.factor.split(":")))
        counts.update((name, factor) for name in term.column_names)
    for (name, factor), count in counts.items():
        if count > 1:
            raise ValueError(
                f"{name} is in {count} group terms of {factor}, so only the sum of its variances "
                f"is identified. Keep it in one of them. (x | {factor}) includes an intercept, "
                f"and (0 + x | {factor}) does not."
            )
