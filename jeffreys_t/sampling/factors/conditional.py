"""The posterior given the levels' effects: an ordinary one in the dense columns, with an offset."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.factors.design import LevelDesign
from jeffreys_t.sampling.factors.joint_step import JointRows
from jeffreys_t.sampling.factors.row_blocks import RowBlocks
from jeffreys_t.utils.typing import FloatArray

_MIN_LATENT_WEIGHT = 1e-8  # A smaller one could make the dense columns numerically dependent.


class State(NamedTuple):
    """A value of every parameter, in no particular coordinates of β."""

    effects: FloatArray  # α.
    dense: FloatArray  # δ.
    tail: FloatArray  # A position of `TargetDensity` without θ.


@dataclass(frozen=True, eq=False)
class ConditionalTarget:
    """Coordinates around `center`: δ = center.dense + δ′ and α = center.effects + α′ − Cδ′.

    `target` is the posterior of δ′ at α′ = 0. Its columns are those of D − ZC, which vary only
    within levels, so δ′ and α′ are nearly independent.
    """

    design: LevelDesign
    center: State
    level_means: FloatArray  # C.
    target: TargetDensity

    @classmethod
    def from_state(
        cls,
        spec: RegressionSpec,
        design: LevelDesign,
        center: State,
        weights: FloatArray | None = None,
    ) -> Self:
        """Center at `center`, and take the means of levels with the rows' latent `weights`."""
        data = spec.observations
        weights = np.ones(data.n) if weights is None else weights.clip(min=_MIN_LATENT_WEIGHT)
        level_means = design.regress_on_levels(design.dense, weights * data.sqrt_weights**2)
        level_means[:, 0] = 0  # The shift of all levels, which moves with the skewness.
        y = data.adjusted_response - design.levels @ center.effects - design.dense @ center.dense
        X = design.dense - design.levels @ level_means
        reduced = replace(data, X=X, y=y, offset=None, terms=("",) * X.shape[1])
        target = TargetDensity.from_spec(replace(spec, observations=reduced))
        return cls(design, center, level_means, target)

    @property
    def initial_position(self) -> FloatArray:
        return np.append(np.zeros(self.target.p), self.center.tail)

    def map_to_state(self, positions: FloatArray, effects: FloatArray) -> State:
        """Return the state at `positions` and `effects` (α′), which may have leading axes."""
        dense = positions[..., : self.target.p] @ self.target.basis.T
        effects = self.center.effects + effects - dense @ self.level_means.T
        return State(effects, self.center.dense + dense, positions[..., self.target.p :])

    def map_to_parameters(
        self, positions: FloatArray, effects: FloatArray
    ) -> dict[str, FloatArray]:
        state = self.map_to_state(positions, effects)
        beta = self.design.map_to_coefficients(state.effects, state.dense)
        return self.target.map_to_parameters(positions) | {"beta": beta}

    @cached_property
    def blocks(self) -> RowBlocks:
        return RowBlocks(self.target, self.design.levels)

    @cached_property
    def joint_rows(self) -> JointRows | None:
        """None unless the errors are normal given the latent weights."""
        target, level_count = self.target, self.design.sparse_factors[0].shape[1]
        if target.has_intervals or target.layout.has_skew:
            return None
        sigma_df = target.spec.sigma_df + 1 - level_count
        return JointRows(self.blocks.columns[1:], target.observations.n, level_count, sigma_df)
