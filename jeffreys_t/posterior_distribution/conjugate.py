"""The posterior of the normal model, which needs no draws for linear expressions."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import special

from jeffreys_t.numerics import student_t
from jeffreys_t.numerics.least_squares import iter_row_slices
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
from jeffreys_t.sampling.conjugate import NormalPosterior
from jeffreys_t.specification.families import Normal
from jeffreys_t.utils.typing import FloatArray

_SIGMA = LinearForm({Parameter("sigma"): 1.0})
_EVENT_FUNCTIONS = (*RELATIONS, operator.and_, operator.or_)
# The posterior quantiles of its argument at which a function is checked for monotonicity.
_PROBE_PROBABILITIES = special.ndtr(np.linspace(-6, 6, 2001))
_SIGMA_NODE_COUNT, _DIRECTION_COUNT = 2000, 20_000
_MIN_RELATIVE_SD, _MIN_SD = 1e-9, 1e-100  # The quantile solver needs a positive scale.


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
        self,
        combinations: FloatArray,
        shifts: FloatArray,
        probabilities: FloatArray,
        thresholds: Sequence[float] = (0.0,),
        sigma: FloatArray | None = None,
    ) -> FloatArray:
        if shifts.shape[1] > 1:
            arguments = combinations, shifts, probabilities, thresholds, sigma
            return super().summarize_combinations(*arguments)
        posterior = self.closed_form
        location = combinations @ posterior.coefficients + shifts[:, 0]
        scale = posterior.compute_marginal_scale(combinations)
        if sigma is not None:
            means = location[:, None] / self._sigma_nodes
            return _mix_normals(means, scale[:, None] / posterior.scale, probabilities, thresholds)
        excess = location - np.array(thresholds)[:, None]
        t = np.divide(excess, scale, out=np.where(excess > 0, np.inf, -np.inf), where=scale > 0)
        quantiles = self._compute_t_quantiles(location, scale, probabilities)
        return np.vstack([quantiles, special.stdtr(posterior.df, t)])

    def compute_joint_multiplier(
        self,
        combinations: FloatArray,
        shifts: FloatArray,
        probabilities: FloatArray,
        sigma: FloatArray | None = None,
    ) -> float:
        """Integrate the multivariate t over its radius exactly, and over fixed directions."""
        from scipy import linalg, optimize

        if shifts.shape[1] > 1 or sigma is not None:
            return super().compute_joint_multiplier(combinations, shifts, probabilities, sigma)
        df, ci_prob = self.closed_form.df, probabilities[2] - probabilities[1]
        roots = combinations[combinations.any(axis=1)] @ self.closed_form.factor
        roots /= np.linalg.norm(roots, axis=1, keepdims=True)
        roots = roots @ linalg.orth(roots.T)
        if (rank := roots.shape[1]) < 2:
            return 1.0
        directions = np.random.default_rng(0).standard_normal((_DIRECTION_COUNT, rank))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        chunks = iter_row_slices(_DIRECTION_COUNT, len(roots))
        maxima = np.concatenate([np.abs(directions[x] @ roots.T).max(axis=1) for x in chunks])

        def compute_excess_probability(t: float) -> float:
            return special.fdtr(rank, df, (t / maxima) ** 2 / rank).mean() - ci_prob

        scheffe_t = math.sqrt(rank * special.fdtri(rank, df, ci_prob))
        joint_t = optimize.brentq(compute_excess_probability, 0, 2 * scheffe_t)
        return max(1.0, joint_t / special.stdtrit(df, probabilities[2]))

    def compute_mean_quantiles(
        self, rows: Rows, probabilities: FloatArray, log_base: float
    ) -> FloatArray:
        if not log_base:
            return self.compute_location_quantiles(rows, probabilities)
        location, scale = self._compute_marginals(rows, False)
        variance_factors = log_base / 2 / compute_sqrt_weights(rows) ** 2

        def compute_chunk(chunk: slice) -> FloatArray:
            means = location[chunk, None] + variance_factors[chunk, None] * self._sigma_nodes**2
            sds = scale[chunk, None] / self.closed_form.scale * self._sigma_nodes
            return _mix_normals(means, sds, probabilities)

        return map_row_chunks(compute_chunk, len(rows.X), _SIGMA_NODE_COUNT, "Predicting")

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

    @cached_property
    def _sigma_nodes(self) -> FloatArray:
        """Equally likely values of σ, for quadrature."""
        probabilities = (np.arange(_SIGMA_NODE_COUNT) + 0.5) / _SIGMA_NODE_COUNT
        return self.closed_form.compute_sigma_quantiles(probabilities)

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


def _mix_normals(
    means: FloatArray, sds: FloatArray, probabilities: FloatArray, thresholds: Sequence[float] = ()
) -> FloatArray:
    """Return the quantiles of each row's equal mixture of normals, then P(above) each threshold."""
    sds = np.broadcast_to(np.maximum(sds, _MIN_RELATIVE_SD * np.abs(means) + _MIN_SD), means.shape)
    scale = sds[:, 0].min()
    mixture = Normal().build_mixture(np.full(means.shape[1], scale), {}, probabilities)
    tails = [special.ndtr((means - threshold) / sds).mean(axis=1) for threshold in thresholds]
    return np.vstack([mixture.compute_quantiles(means, scale / sds), *tails])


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
