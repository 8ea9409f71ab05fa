"""Validation of options, with errors that list the valid values."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from jeffreys_t.utils.messages import format_list, suggest_name
from jeffreys_t.utils.typing import FloatArray


def check_choice(option: str, value: Any, choices: Sequence[str]) -> None:
    """Raise a ValueError that lists the choices unless `value` is one of them."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(
            f"{option}={value!r} is not known. Choose from "
            f"{format_list(map(repr, choices), max_count=20)}.{suggest_name(value, choices)}"
        )


def check_options(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise a TypeError if one of `names` is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise TypeError(f"There is no option {name!r}.{suggest_name(name, valid_names)}")


def check_boolean(option: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{option} must be True or False, not {value!r}.")


def check_count(option: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{option} must be a whole number from {minimum} up, not {value!r}.")


def get_interval_probabilities(ci_prob: Any) -> FloatArray:
    """Return the probabilities of the median and the limits of an equal-tailed interval."""
    if not (isinstance(ci_prob, Real) and 0 < float(ci_prob) < 1):
        raise ValueError(f"ci_prob must lie between 0 and 1, such as 0.95, not {ci_prob!r}.")
    return 0.5 + float(ci_prob) * np.array([0, -0.5, 0.5])
