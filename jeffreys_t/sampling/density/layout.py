"""Where each parameter lies in a position, the vector on which the samplers work."""

from typing import NamedTuple, Self

from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class ParameterLayout(NamedTuple):
    """The indices of (θ, scale slopes, atanh α, log σ, u). Compiled code reads only the fields.

    θ is the whitened β, and u = log(ν − nu_lower). The *auxiliary* coordinates lie between θ and
    log σ: the slopes of a scale model and the skewness α, either of which may be absent. For a
    fixed or discrete ν, u selects its value and is not a coordinate of NUTS.
    """

    p: int  # The length of θ.
    skew_start: int
    log_sigma: int
    u: int

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Self:
        p, scale_design = spec.observations.p, spec.observations.scale_design
        skew_start = p + (0 if scale_design is None else scale_design.shape[1] - 1)
        log_sigma = skew_start + ("skew" in spec.family.shape_names)
        return cls(p, skew_start, log_sigma, log_sigma + 1)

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
