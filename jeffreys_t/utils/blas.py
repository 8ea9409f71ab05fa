"""Limit BLAS to one thread during a call.

The matrices have too few columns to gain from more. The thread pools of NumPy and SciPy busy-wait
after a call, and compete with each other and the chains: a normal fit took five times as long.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)
_lock, _limit, _caller_count = threading.Lock(), ExitStack(), 0


def limit_blas_threads[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function`; with contextlib's decorator, warnings would point at contextlib."""

    @wraps(function)
    def call_with_limit(*arguments: P.args, **options: P.kwargs) -> T:
        with _limit_threads():
            return function(*arguments, **options)

    return call_with_limit


@contextmanager
def _limit_threads() -> Iterator[None]:
    """Apply the process-wide limit, and restore the previous one when the last caller exits."""
    global _caller_count
    with _lock:
        if not _caller_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _caller_count += 1
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if not _caller_count:
                _limit.close()
