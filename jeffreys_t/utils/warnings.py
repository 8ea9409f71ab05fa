"""Attribute warnings to the caller's frame, and read that frame's namespace."""

import inspect
import os
import warnings
from collections import ChainMap
from collections.abc import Mapping
from importlib import resources
from typing import Any

from jeffreys_t.utils.progress import close_progress_bar

_PACKAGE_NAME = __name__.partition(".")[0]


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior, and no fallback sampler is left."""


def warn_caller(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Issue a warning that is attributed to the first frame outside this package."""
    prefix = f"{resources.files(_PACKAGE_NAME)}{os.sep}"
    close_progress_bar()
    warnings.warn(message, category, skip_file_prefixes=(prefix,))


def get_caller_namespace() -> Mapping[str, Any]:
    """Return the names visible in the first frame outside this package; a formula may use them."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE_NAME:
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals) if frame else {}
