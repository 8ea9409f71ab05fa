"""Build validated observations and their linear predictor from a formula or from arrays."""

from jeffreys_t.design.build import build_design
from jeffreys_t.design.linear_predictor import LinearPredictor
from jeffreys_t.design.model_frame import Design, NewRows

__all__ = ["Design", "LinearPredictor", "NewRows", "build_design"]
