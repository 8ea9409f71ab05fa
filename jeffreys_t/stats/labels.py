"""The names by which tables and expressions refer to scalar parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from jeffreys_t.design.coordinates import list_coordinates
from jeffreys_t.design.formula import INTERCEPT
from jeffreys_t.fitted_model import PARAMETER_DIMS
from jeffreys_t.posterior_distribution.expression import MedianIntercept, Parameter
from jeffreys_t.regression_spec import RegressionSpec

# These never denote a term, even in a fit that lacks the parameter.
RESERVED_LABELS = {"sigma": Parameter("sigma"), "nu": Parameter("nu")}


@dataclass(frozen=True)
class ParameterLabels:
    """The coefficient of each term, and every other scalar parameter by its label."""

    coefficients: dict[str, Parameter]
    auxiliary: dict[str, Parameter]

    @classmethod
    def from_names(cls, terms: Sequence[str], parameter_names: Sequence[str]) -> Self:
        return cls(
            {term: Parameter("beta", (k,)) for k, term in enumerate(terms)},
            {name: Parameter(name) for name in parameter_names if name != "beta"},
        )

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Self:
        """Label every scalar but the group effects, of which there may be thousands."""
        terms, coordinates = spec.observations.terms, list_coordinates(spec.observations)
        auxiliary: dict[str, Parameter] = {}
        for name in spec.parameter_names:
            if name not in PARAMETER_DIMS:
                auxiliary[name] = Parameter(name)
            elif name not in ("beta", "group_effects"):
                prefix = "log_sigma_" if name == "log_sigma" else ""
                for k, label in enumerate(coordinates[PARAMETER_DIMS[name]]):
                    auxiliary[prefix + label] = Parameter(name, (k,))
            is_mode_skew = name == "skew" and spec.family.has_mode_coefficients
            if is_mode_skew and "sigma" in auxiliary and INTERCEPT in terms:
                auxiliary[f"median_{INTERCEPT}"] = MedianIntercept(
                    name, intercept_index=terms.index(INTERCEPT), family=spec.family
                )
        return cls(cls.from_names(terms, ()).coefficients, auxiliary)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Every scalar by its label in `summary`. A term with a reserved name is in backticks."""
        reserved = RESERVED_LABELS | self.auxiliary
        quoted = {f"`{k}`" if k in reserved else k: v for k, v in self.coefficients.items()}
        return quoted | self.auxiliary
