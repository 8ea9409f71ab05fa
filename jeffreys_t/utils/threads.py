"""Run independent tasks on every core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from jeffreys_t.utils.blas import limit_blas_threads
from jeffreys_t.utils.progress import show_progress_bar

_MAX_THREAD_COUNT = 8  # More would wait for the GIL, and each holds a task's arrays in memory.
_PENDING_TASKS_PER_THREAD = 4
_core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)


@contextmanager
def limit_cores(count: int | None) -> Iterator[None]:
    """Apply a call's `cores` argument to the phases that do not receive it."""
    with _core_limit.set(count):
        yield


def count_usable_cores() -> int:
    return _core_limit.get() or os.process_cpu_count() or 1


@limit_blas_threads
def map_in_threads[T, R](
    function: Callable[[T], R], tasks: Sequence[T], label: str, cores: int | None = None
) -> list[R]:
    """Apply `function` to each of `tasks`. An interrupt cancels the tasks that have not started."""
    # The first task compiles kernels and fills caches, which threads would each do again.
    results = [function(task) for task in tasks[:1]]
    thread_count = min(cores or count_usable_cores(), _MAX_THREAD_COUNT)
    executor = ThreadPoolExecutor(thread_count)
    try:
        with show_progress_bar(label, len(tasks)) as update_progress:
            buffer_size = _PENDING_TASKS_PER_THREAD * thread_count
            for result in executor.map(function, tasks[1:], buffersize=buffer_size):
                results.append(result)
                update_progress(len(results))
    except BaseException:
        executor.shutdown(wait=False, cancel_futures=True)
        raise
    executor.shutdown()
    return results
