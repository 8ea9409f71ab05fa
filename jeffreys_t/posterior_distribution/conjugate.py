"""The posterior of the normal model, which needs no draws for linear expressions."""

import math
import operator
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import special

from jeffreys_t.conjugate import NormalPosterior
from jeffreys_t.numerics import student_t
from jeffreys_t.numerics.row_statistics import map_row_chunks
from jeffreys_t.posterior_distribution.expression import (
    RELATIONS,
    Expression,
    LinearForm,
    Operation,
    Parameter,
    evaluate_tree,
    iter_nodes,
)
from jeffreys_t.posterior_distribution.location_scale import Rows, compute_sqrt_weights
from jeffreys_t.posterior_distribution.sampled import PosteriorDistribution
from jeffreys_t.utils.typing import FloatArray

_SIGMA = LinearForm({Parameter("sigma"): 1.0})
_EVENT_FUNCTIONS = (*RELATIONS, operator.and_, operator.or_)
# The posterior quantiles of its argument at which a function is checked for monotonicity.
_PROBE_PROBABILITIES = special.ndtr(np.linspace(-6, 6, 2001))


class ConjugateDistribution(PosteriorDistribution):
    """Exact for predictions, and for expressions in σ alone or in one contrast."""

    @cached_property
    def closed_form(self) -> NormalPosterior:
        return NormalPosterior.from_spec(self.regression.spec)

    @np.errstate(all="ignore")  # The caller refuses quantiles that are not finite.
    def compute_quantiles(self, expression: Expression, probabilities: FloatArray) -> FloatArray:
        """Transform the quantiles of the argument of `expression`, if it is monotonic."""
        if argument := _find_argument(expression):
            probes = np.array([-np.inf, np.inf])
            if isinstance(expression, Operation):
                probes = self._compute_argument_quantiles(argument, _PROBE_PROBABILITIES)
            values = _substitute_argument(expression, probes)
            is_increasing = (values[1:] >= values[:-1]).all()
            if is_increasing or (values[1:] <= values[:-1]).all():
                tails = probabilities if is_increasing else 1 - probabilities
                quantiles = self._compute_argument_quantiles(argument, tails)
                return _substitute_argument(expression, quantiles)
        return super().compute_quantiles(expression, probabilities)

    def compute_hdi(self, expression: Expression, ci_prob: float) -> FloatArray:
        if expression == _SIGMA:
            return self.closed_form.compute_sigma_hdi(ci_prob)
        if isinstance(expression, LinearForm) and _SIGMA.parameters.isdisjoint(expression.weights):
            return self.compute_quantiles(expression, 0.5 + np.array([-0.5, 0.5]) * ci_prob)
        return super().compute_hdi(expression, ci_prob)

    def compute_probability(self, event: Expression) -> float:
        """Add the probabilities of the intervals of the argument in which `event` occurs."""
        functions = {x.function for x in iter_nodes(event) if isinstance(x, Operation)}
        if not functions.issubset(_EVENT_FUNCTIONS) or not (argument := _find_argument(event)):
            return super().compute_probability(event)
        roots = {-form.constant / _get_slope(form) for form in _list_forms(event)}
        total = sum(
            self._compute_argument_probability(argument, lower, upper)
            for lower, upper in pairwise([-math.inf, *sorted(roots), math.inf])
            if _occurs_above(event, lower)
        )
        return min(float(total), 1.0)

    def summarize_combinations(
        self, combinations: FloatArray, shifts: FloatArray, probabilities: FloatArray
    ) -> FloatArray:
        posterior = self.closed_form
        location = combinations @ posterior.coefficients + shifts[:, 0]
        scale = posterior.compute_marginal_scale(combinations)
        t = np.divide(location, scale, out=np.where(location > 0, np.inf, -np.inf), where=scale > 0)
        quantiles = self._compute_t_quantiles(location, scale, probabilities)
        return np.vstack([quantiles, special.stdtr(posterior.df, t)])

    def compute_location_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return self._compute_t_quantiles(*self._compute_marginals(rows, False), probabilities)

    def compute_predictive_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return self._compute_t_quantiles(*self._compute_marginals(rows, True), probabilities)

    def compute_predictive_cdf(self, rows: Rows, values: FloatArray) -> FloatArray:
        location, scale = self._compute_marginals(rows, True)
        return special.stdtr(self.closed_form.df, (values - location) / scale)

    def compute_predictive_log_density(self, rows: Rows, values: FloatArray) -> FloatArray:
        location, scale = self._compute_marginals(rows, True)
        with np.errstate(over="ignore"):
            z = (values - location) / scale
            return student_t.compute_log_density(z, self.closed_form.df) - np.log(scale)

    def estimate_log_marginal_likelihood(
        self, nu_min: float, rng: np.random.Generator
    ) -> tuple[float, float]:
        return self.closed_form.log_marginal_likelihood, 0.0

    def _compute_marginals(self, rows: Rows, with_error: bool) -> tuple[FloatArray, FloatArray]:
        """Return the location and the scale of the t of Xβ at `rows`, or of a new response."""
        variance_factors = with_error / compute_sqrt_weights(rows) ** 2

        # A chunk has few levels of a large factor, so its product skips most columns.
        def compute_scales(chunk: slice) -> FloatArray:
            return self.closed_form.compute_marginal_scale(rows.X[chunk], variance_factors[chunk])

        scale = map_row_chunks(compute_scales, len(rows.X), rows.X.shape[1], "Predicting")
        return rows.X @ self.closed_form.coefficients, scale

    def _compute_t_quantiles(
        self, location: FloatArray, scale: FloatArray, probabilities: FloatArray
    ) -> FloatArray:
        return location + special.stdtrit(self.closed_form.df, probabilities)[:, None] * scale

    def _compute_argument_quantiles(
        self, argument: LinearForm, probabilities: FloatArray
    ) -> FloatArray:
        if argument == _SIGMA:
            return self.closed_form.compute_sigma_quantiles(probabilities)
        combination = argument.collect_weights("beta", self.regression.observations.p)
        return self.summarize_combinations(combination[None], np.zeros((1, 1)), probabilities)[
            :-1, 0
        ]

    def _compute_argument_probability(
        self, argument: LinearForm, lower: float, upper: float
    ) -> float:
        if argument == _SIGMA:
            return self.closed_form.compute_sigma_probability(lower, upper)
        combination = argument.collect_weights("beta", self.regression.observations.p)
        return self.closed_form.compute_interval_probability(combination, lower, upper)


def _find_argument(expression: Expression) -> LinearForm | None:
    """Return the x for which each form in `expression` is slope·x + constant, with `_get_slope`.

    Return None unless x exists, and is either σ or a contrast of the coefficients.
    """
    first, *others = _list_forms(expression)
    slope = _get_slope(first)
    argument = LinearForm({parameter: x / slope for parameter, x in first.weights.items()})
    has_closed_form = argument == _SIGMA or _SIGMA.parameters.isdisjoint(argument.weights)
    return argument if has_closed_form and all(map(first.is_proportional, others)) else None


def _list_forms(expression: Expression) -> list[LinearForm]:
    """Return the linear forms in `expression` that are not constants."""
    return [x for x in iter_nodes(expression) if isinstance(x, LinearForm) and x.weights]


def _get_slope(form: LinearForm) -> float:
    """Return the largest absolute weight, with the sign of the weight of the first parameter."""
    first = min(form.weights, key=operator.attrgetter("name", "indices"))
    return math.copysign(max(map(abs, form.weights.values())), form.weights[first])


def _substitute_argument(expression: Expression, values: FloatArray) -> FloatArray:
    """Evaluate `expression` at each of the `values` of its argument."""

    def evaluate_form(form: LinearForm) -> FloatArray:
        return form.constant + (
            _get_slope(form) * values if form.weights else np.zeros(len(values))
        )

    return evaluate_tree(expression, evaluate_form)


def _occurs_above(event: Expression, limit: float) -> bool:
    """Return whether `event` occurs where its argument is just above `limit`."""

    def compute_sign(form: LinearForm) -> float:
        if not form.weights:
            return form.constant
        slope = _get_slope(form)
        return slope if -form.constant / slope <= limit else -slope

    return bool(evaluate_tree(event, compute_sign))
