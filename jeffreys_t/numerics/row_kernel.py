"""The interface by which an error family supplies its compiled likelihood to the samplers.

Each function of a `RowKernel` evaluates one block of m rows. It is a plain function with the C
signature (length, inputs, outputs, value, bounds) -> 0, which the sampler compiles on first use.
It writes the log likelihood to `value[0]`. `inputs` and `outputs` hold `length` values each:

    part     inputs                              outputs
    header   INVERSE_SCALE, NU, SKEW, ROW_COUNT  DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW
    next m   the residual r_i                    −(∂ log p / ∂r_i) / inputs[INVERSE_SCALE]
    last m   the factor c_i                      ∂ log p / ∂ log(scale of row i)

Row i has the standardized residual z_i = r_i × c_i × `inputs[INVERSE_SCALE]`. A point observation
contributes the log density of z_i; the caller adds the Jacobian of its scale. The rows after
`ROW_COUNT` are padding, with r_i = 0 and a finite c_i > 0, and must contribute nothing.

The header's entries from `CACHE` on are the kernel's own. They are NaN at the first block of each
evaluation, so that terms which depend only on ν and α are computed once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.utils.jit import compile_inline
from jeffreys_t.utils.typing import FloatArray

HEADER_SIZE = 12
INVERSE_SCALE, NU, SKEW, ROW_COUNT, CACHE = range(5)
DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW = range(3)


class RowKernel(NamedTuple):
    """The functions for point observations, and for rounded or censored ones."""

    evaluate_points: Callable[..., int]
    evaluate_intervals: Callable[..., int]
    # If set, this replaces `evaluate_points` where every c_i is 1. It may skip the last m outputs.
    evaluate_unscaled_points: Callable[..., int] | None = None


@compile_inline
def split_block(block: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return views of the three parts of `inputs` or `outputs`."""
    stop = (len(block) + HEADER_SIZE) // 2
    return block[:HEADER_SIZE], block[HEADER_SIZE:stop], block[stop:]


@compile_inline
def get_bounds(bounds: Any, length: int) -> FloatArray:
    """Return the `bounds` of a block of intervals as an array of shape (3, m).

    It holds each row's lower and upper limit less its response, in the units of r_i, and the
    number of times that the row occurs, which is 0 for padding.
    """
    return carray(bounds, (3, (int(length) - HEADER_SIZE) // 2), np.float64)
