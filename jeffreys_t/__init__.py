"""Objective Bayesian regression on PyMC, with a guard against improper posteriors."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from jeffreys_t import priors
from jeffreys_t.api import check_propriety, fit, load
from jeffreys_t.guard import ImproperPosteriorError, ProprietyReport
from jeffreys_t.plots.forest import plot_coefficients
from jeffreys_t.results.fit import Fit
from jeffreys_t.results.table import build_table
from jeffreys_t.simulation import coverage_study
from jeffreys_t.stats.comparison import compare, log_bayes_factor
from jeffreys_t.utils.warnings import ConvergenceWarning

if TYPE_CHECKING:
    from jeffreys_t.builders import (
        GroupCovariance,
        IndependenceJeffreys,
        JeffreysRule,
        NuPrior,
        SkewStudentT,
        check_model,
        normal_regression,
        set_model_data,
        student_t_logcdf,
        student_t_regression,
    )
    from jeffreys_t.estimator import StudentTRegressor as StudentTRegressor

__version__ = version("jeffreys_t")
__all__ = [
    "ConvergenceWarning",
    "Fit",
    "GroupCovariance",
    "ImproperPosteriorError",
    "IndependenceJeffreys",
    "JeffreysRule",
    "NuPrior",
    "ProprietyReport",
    "SkewStudentT",
    "build_table",
    "check_model",
    "check_propriety",
    "compare",
    "coverage_study",
    "fit",
    "load",
    "log_bayes_factor",
    "normal_regression",
    "plot_coefficients",
    "priors",
    "set_model_data",
    "student_t_logcdf",
    "student_t_regression",
]


def __getattr__(name: str) -> Any:
    """PyMC takes seconds to import and `fit` does not need it, so its names load on first use."""
    if name == "StudentTRegressor":  # Not in __all__, so that `import *` needs no scikit-learn.
        return import_module("jeffreys_t.estimator").StudentTRegressor
    if name in __all__:
        return getattr(import_module("jeffreys_t.builders"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
