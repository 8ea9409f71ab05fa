"""Split a long compiled loop into calls. Python handles Ctrl-C only between them."""

import time
from collections.abc import Iterator

_OPERATIONS_PER_CALL = 1e8  # An operation takes about a nanosecond.
_SECONDS_PER_CALL = 0.1
_MAX_GROWTH = 64


def iter_step_ranges(step_count: int, operations_per_step: float) -> Iterator[tuple[int, int]]:
    """Partition range(`step_count`) into the (start, stop) of each call."""
    size = max(1, int(_OPERATIONS_PER_CALL / operations_per_step))
    for start in range(0, step_count, size):
        yield start, min(start + size, step_count)


def iter_timed_slices(step_count: int) -> Iterator[slice]:
    """Partition range(`step_count`) for steps of unknown cost, by timing the caller's loop body.

    The partition differs between runs, so the result must not depend on it.
    """
    start, size = 0, 1
    while start < step_count:
        start_time = time.perf_counter()
        yield slice(start, start := min(start + size, step_count))
        seconds = max(time.perf_counter() - start_time, _SECONDS_PER_CALL / _MAX_GROWTH)
        size = max(1, int(size * _SECONDS_PER_CALL / seconds))
