"""The normal approximation at the main mode, from which the builders take their coordinates."""

from dataclasses import dataclass

from jeffreys_t.utils.typing import FloatArray


@dataclass(frozen=True)
class LaplaceApproximation:
    """The parameters at the heaviest mode. Each factor times its transpose is about a covariance.

    In a scale model, `sigma` is the geometric mean of the rows' scales. `nu` is set even if fixed.
    """

    beta: FloatArray
    sigma: float
    nu: float
    skew: float
    log_sigma: FloatArray  # It holds the coefficients of a scale model, or log σ alone.
    beta_factor: FloatArray
    log_sigma_factor: FloatArray
    is_multimodal: bool


@dataclass(frozen=True)
class GroupApproximation(LaplaceApproximation):
    """`parameters` holds every parameter, the group effects and their covariances included."""

    parameters: dict[str, FloatArray]
