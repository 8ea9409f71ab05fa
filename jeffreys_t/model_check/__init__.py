"""The guard for any PyMC or Bambi model, which it reads from the graph. Start at `check.py`."""

from jeffreys_t.model_check.check import check_model

__all__ = ["check_model"]
