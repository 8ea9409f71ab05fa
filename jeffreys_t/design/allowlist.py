"""The allowlist of functions for formulas, and of the syntax and the values of saved formulas."""

import ast
import re
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS


class FactorSpec:
    """The result of C(values, contrasts, levels=...): values to encode as a factor."""

    def __init__(self, values: Any, contrasts: Any = None, *, levels: Any = None) -> None:
        self.values, self.contrasts, self.levels = values, contrasts, levels


_UNQUALIFIED_FUNCTIONS = "abs sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh floor ceil"
_NUMPY_NAMES = """
    absolute fabs sign square cbrt power reciprocal arcsin arccos arctan arctan2 sinh cosh
    arcsinh arccosh arctanh hypot deg2rad rad2deg radians degrees round rint trunc mod add subtract
    multiply divide negative minimum maximum clip where select heaviside logaddexp logical_and
    logical_or logical_not isin digitize interp array asarray column_stack float64 int64 pi e inf
    mean median std var sum min max quantile percentile cumsum"""
_FORMULAIC_TRANSFORMS = (
    "I center scale standardize poly bs cr cs cc Treatment Sum Helmert Diff Poly"
)
_CONTRASTS = "treatment sum helmert diff poly SAS custom"

ALLOWLIST: dict[str, Any] = {
    **{
        f"np.{name}": getattr(np, name)
        for name in f"{_UNQUALIFIED_FUNCTIONS} {_NUMPY_NAMES}".split()
    },
    **{name: getattr(np, name) for name in _UNQUALIFIED_FUNCTIONS.split()},
    **{name: TRANSFORMS[name] for name in _FORMULAIC_TRANSFORMS.split()},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS.split()},
    **{kind.__name__: kind for kind in (bool, int, float, str)},
    "round": round,
    "pd.cut": pd.cut,
    "C": FactorSpec,
}
MODULES = {"np": np, "pd": pd}
BASES = tuple(ALLOWLIST[name] for name in ("poly", "bs", "cr", "cc"))

# None of these takes a path, or looks up a method by a name given as text, as `apply` does.
_ALLOWED_ATTRIBUTES = """
    abs round clip astype isin between where mask map replace pow values to_numpy
    mean median std var sum min max quantile rank cumsum cat codes
    str lower upper strip len startswith endswith contains
    dt year quarter month day hour minute days total_seconds
    day_of_week day_of_year dayofweek dayofyear weekday"""
_ALLOWED_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call, ast.keyword, ast.Attribute),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
    *(ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice),
)
# The end of a dtype name whose zone is not an IANA name, as in "datetime64[ns, dateutil//a/file]".
_ZONE_PATH = re.compile(r"dateutil/(?![\w+-]+(/[\w+-]+)*\](\[pyarrow\])?\Z)")


def check_allowed_syntax(source: str, label: str) -> None:
    """Raise unless `source` has only arithmetic, allowed attributes and calls of bound names."""
    for node in ast.walk(ast.parse(source, mode="eval")):
        if isinstance(node, ast.Attribute) and node.attr not in _ALLOWED_ATTRIBUTES.split():
            construct = f".{node.attr}"
        elif not isinstance(node, _ALLOWED_NODES):
            construct = f"Python's {type(node).__name__} syntax"
        else:
            continue
        raise ValueError(
            f"The term {label} uses {construct}, which a saved fit may not contain, because "
            "loading a file never runs code from it. Compute the term as a column, or in a "
            "user-defined function that you pass to jt.load(path, context={...})."
        )


def reject_zone_paths[Value](value: Value) -> Value:
    """Return `value`, or raise if it holds a dtype name whose time zone is a path.

    pandas opens that path wherever it reads text as a dtype: in `astype`, and also in operators,
    as in `flag ** text`. A term can compute the text, so every intermediate value is checked.
    """
    items: Any = ()
    if isinstance(value, str):
        if "[" in value and _ZONE_PATH.search(value):
            raise ValueError(
                f"The dtype {value!r:.100} names its time zone by a path, which may not be opened. "
                'Use an IANA name, such as "Europe/Paris".'
            )
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        items = value
    elif isinstance(dtype := getattr(value, "dtype", None), pd.CategoricalDtype):
        items = dtype.categories
    elif getattr(dtype, "kind", None) in ("O", "U", "T"):
        array: Any = value
        items = np.ravel(array).tolist() if isinstance(dtype, np.dtype) else array.unique()
    for item in items:
        reject_zone_paths(item)
    return value
