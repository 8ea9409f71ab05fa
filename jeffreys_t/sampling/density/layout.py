"""The coordinates of a position, the vector on which the samplers work."""

import math
from typing import NamedTuple, Self

import numpy as np

from jeffreys_t.numerics.least_squares import solve_least_squares
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class ParameterLayout(NamedTuple):
    """The indices of (θ, scale slopes, atanh α, log σ, u). Compiled code reads only the fields.

    θ is the whitened β, and u = log(ν − nu_lower). The *auxiliary* coordinates lie between θ and
    log σ: the slopes of a scale model and the skewness α, either of which may be absent. For a
    fixed or discrete ν, u selects its value and is not a coordinate of NUTS.
    """

    p: int  # θ has this length.
    skew_start: int
    log_sigma: int
    u: int

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Self:
        p, scale_design = spec.observations.p, spec.observations.scale_design
        skew_start = p + (0 if scale_design is None else scale_design.shape[1] - 1)
        log_sigma = skew_start + ("skew" in spec.family.shape_names)
        return cls(p, skew_start, log_sigma, log_sigma + 1)

    def drop_theta(self) -> ParameterLayout:
        """Return the layout of the errors' parameters alone, for residuals computed elsewhere."""
        return ParameterLayout(*(index - self.p for index in self))

    @property
    def theta(self) -> slice:
        return slice(self.p)

    @property
    def scale_slopes(self) -> slice:
        return slice(self.p, self.skew_start)

    @property
    def skew(self) -> slice:
        return slice(self.skew_start, self.log_sigma)

    @property
    def auxiliary(self) -> slice:
        return slice(self.p, self.log_sigma)

    @property
    def scale_indices(self) -> list[int]:
        """The coordinates that the matrix from `whiten_scale_design` multiplies."""
        return [*range(self.p, self.skew_start), self.log_sigma]

    @property
    def dimension(self) -> int:
        return self.u + 1

    @property
    def slope_count(self) -> int:
        return self.skew_start - self.p

    @property
    def has_skew(self) -> bool:
        return self.skew_start < self.log_sigma

    @property
    def has_auxiliary(self) -> bool:
        return self.p < self.log_sigma


@compile_kernel
def read_layout(indices: FloatArray) -> ParameterLayout:
    """Return the layout that a callback received as `np.array(layout, float)`."""
    return ParameterLayout(int(indices[0]), int(indices[1]), int(indices[2]), int(indices[3]))


def get_nu_lower(spec: RegressionSpec) -> float:
    """Return ν − exp(u), which is 0 for a fixed or discrete ν."""
    return 0.0 if spec.nu_prior.atoms else float(spec.nu_prior.lower)


def whiten_scale_design(design: FloatArray | None) -> FloatArray:
    """Return B such that `design`·B has centered, orthogonal columns of variance 1, then ones."""
    if design is None:
        return np.ones((1, 1))
    ones = np.ones(len(design))
    constant, factor = solve_least_squares(design, ones, ones)
    complement = np.linalg.qr((ones @ design @ factor)[:, None], mode="complete")[0][:, 1:]
    return np.column_stack([factor @ complement * math.sqrt(len(design)), constant])
