"""A regression and its posterior draws, from which every statistic is computed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jeffreys_t.design.coordinates import build_obs_coordinate, list_coordinates
from jeffreys_t.guard import ProprietyReport
from jeffreys_t.posterior_distribution import PosteriorDistribution, build_distribution
from jeffreys_t.regression import Regression
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.specification.observations import Observations
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.progress import track_progress
from jeffreys_t.utils.typing import FloatArray

if TYPE_CHECKING:
    import xarray as xr

# The dim of each vector parameter.
PARAMETER_DIMS = {
    "beta": "term",
    "log_sigma": "scale_term",
    "group_sd": "group_column",
    "group_cor": "group_pair",
    "group_effects": "group_effect",
}


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """A guarded regression and draws from its posterior."""

    regression: Regression
    draws: Draws

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, which may hold compiled code, but keep the user's changes to `idata`."""
        state = {"regression": replace(self.regression), "draws": self.draws}
        return state | ({"idata": self.idata} if "idata" in vars(self) else {})

    @property
    def observations(self) -> Observations:
        return self.regression.observations

    @property
    def spec(self) -> RegressionSpec:
        return self.regression.spec

    @property
    def propriety(self) -> ProprietyReport:
        """The guard's report, with the lower bound on ν that applies."""
        return self.regression.propriety

    @property
    def nu_is_unknown(self) -> bool:
        return "nu" in self.spec.parameter_names

    @cached_property
    def distribution(self) -> PosteriorDistribution:
        """The posterior, in closed form if it has one."""
        return build_distribution(self.regression, self.draws)

    @cached_property
    def median_location(self) -> FloatArray:
        """The posterior median of each observation's median response, without the offset."""
        # Not X times the medians of the coefficients, which changes when a column is shifted.
        return self.distribution.compute_location_quantiles(self.observations, np.array([0.5]))[0]

    @cached_property
    def idata(self) -> "xr.DataTree":
        """The draws as ArviZ takes them: the parameters, and every free variable of `model`."""
        import xarray as xr

        draws, observations, axes = self.draws, self.observations, ("chain", "draw")
        coords = dict(zip(axes, map(np.arange, draws.shape), strict=True))
        dims = {name: PARAMETER_DIMS[name] for name in draws.values if name in PARAMETER_DIMS}
        posterior = {
            name: ((*axes, dims[name]) if name in dims else axes, draws[name].copy())
            for name in self.spec.parameter_names
        }
        labels = {k: v for k, v in list_coordinates(observations).items() if k in dims.values()}
        stats = {name: (axes, values.copy()) for name, values in draws.stats.items()}
        attrs = {"inference_library": "jeffreys_t", "sample_dims": list(axes)}
        groups = {
            "posterior": xr.Dataset(posterior, coords | labels, attrs),
            "sample_stats": xr.Dataset(stats, coords, attrs),
            "observed_data": xr.Dataset(
                {"y": ("obs", observations.y.copy())},
                {"obs": build_obs_coordinate(observations.index)},
            ),
        }
        return add_whitened_covariances(xr.DataTree.from_dict(groups), self)

    @cached_property
    @track_progress("Building the model")
    def model(self) -> Any:
        """The same posterior as a PyMC model, built on first use."""
        from jeffreys_t.builders import build_model

        return build_model(self.regression)


def add_whitened_covariances(idata: xr.DataTree, fit: FittedModel) -> xr.DataTree:
    """Add each group term's RΣRᵀ to the posterior in `idata`, unless it is there; return `idata`.

    They are free variables of `fit.model`, and PyMC's functions require draws of all of those.
    """
    import xarray as xr

    observations, shape = fit.observations, fit.draws.shape
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    for k, term in enumerate(observations.groups):
        name = f"whitened_cov_{k}"
        if "posterior" in idata and name not in idata["posterior"]:
            root = fit.distribution.location_scale.term_draws[k].covariance_root
            root = term.compute_whitening(observations.sqrt_weights) @ root
            values = (root @ root.mT).reshape(*shape, *root.shape[1:])
            dims = *coords, f"{name}_dim_0", f"{name}_dim_1"  # As `pm.sample` names them.
            idata["posterior"][name] = xr.DataArray(values, coords, dims)
    return idata
