"""One chain of the factor sampler, with the steps of the stochastic EM that starts it."""

import math

import numpy as np

from jeffreys_t.sampling.factors.conditional import ConditionalTarget, State
from jeffreys_t.sampling.factors.level_steps import estimate_log_volume, update_levels
from jeffreys_t.sampling.factors.sweeps import (
    Tuning,
    compute_errors,
    run_sweeps,
    write_effects,
    write_residuals,
)
from jeffreys_t.sampling.modes.lbfgs import build_objective, maximize_objective
from jeffreys_t.sampling.modes.search import TOLERANCE
from jeffreys_t.utils.typing import FloatArray

_INITIAL_STEP_SIZE = 0.5
_VOLUME_DRAW_COUNT = 200


class Chain:
    """A position of the conditional target, and the effects α′, which start at its center."""

    def __init__(self, conditional: ConditionalTarget, rng: np.random.Generator) -> None:
        self.conditional, self.rng = conditional, rng
        self.workspace, self._callbacks = conditional.blocks.create_workspace()
        self.position = conditional.initial_position
        self.effects = np.zeros_like(conditional.center.effects)
        self.step_size = np.array([_INITIAL_STEP_SIZE])

    @property
    def state(self) -> State:
        return self.conditional.map_to_state(self.position.copy(), self.effects)

    @property
    def log_sigma(self) -> float:
        return self.position[self.conditional.target.layout.log_sigma]

    def draw_effects(self) -> None:
        workspace, bounds = self.workspace, self.conditional.blocks.bounds
        write_residuals(workspace, self.position)
        errors = compute_errors(workspace, self.position)
        update_levels(workspace.levels, bounds, errors, self.effects, workspace.residuals, self.rng)
        write_effects(workspace, self.effects)

    def maximize_position(self, R: FloatArray) -> float:
        """Move to the mode given the effects, where RᵀR/σ² is about the curvature in θ."""
        target = self.conditional.target
        objective = build_objective(target, self._callbacks[0])
        return maximize_objective(objective, R, self.position, not target.atoms, TOLERANCE)

    def compute_latent_weights(self) -> FloatArray:
        """Return each row's expected latent weight, divided by its squared relative scale."""
        write_residuals(self.workspace, self.position)
        inverse_scales, nu, _, median = compute_errors(self.workspace, self.position)
        cells = self.conditional.blocks.cells
        factors = inverse_scales[cells] * math.exp(self.log_sigma)
        z = self.workspace.residuals[cells] * factors
        z = z / self.conditional.target.compute_theta_scale(self.position) + median
        return (nu + 1) / (nu + np.minimum(np.abs(z), 1e100) ** 2) * factors**2

    def estimate_log_marginal_density(self) -> float:
        """Return the log density at `position`, with the effects integrated out."""
        workspace, bounds = self.workspace, self.conditional.blocks.bounds
        write_residuals(workspace, self.position)
        errors = compute_errors(workspace, self.position)
        arguments = errors, workspace.residuals, _VOLUME_DRAW_COUNT, self.rng
        volume = estimate_log_volume(workspace.levels, bounds, *arguments)
        return self._callbacks[0](self.position)[0].item() + volume

    def run_sweeps(
        self, tuning: Tuning, has_joint_step: bool, thinning: int, out: FloatArray
    ) -> None:
        """Fill each row of `out` with the position and the effects after `thinning` sweeps."""
        run_sweeps(
            self.workspace,
            self.conditional.blocks.bounds,
            self.conditional.joint_rows if has_joint_step else None,
            tuning,
            self.step_size,
            self.position,
            self.effects,
            thinning,
            self.rng,
            out,
        )
