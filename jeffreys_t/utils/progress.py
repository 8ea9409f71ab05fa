"""The progress bar of a public call, which tqdm draws after a delay.

`track_progress` marks a public call, and code inside it reports its phases. A background thread
refreshes the bar, so that it appears while the calling thread is busy.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps

from tqdm import tqdm

_ENVIRONMENT_VARIABLE = "JEFFREYS_T_PROGRESSBAR"
_DISPLAY_DELAY, _REDRAW_INTERVAL = 1.0, 0.1  # Seconds.
_FORMAT, _FORMAT_WITH_TOTAL = "{desc} {elapsed}", "{desc} {percentage:.0f}% |{bar:24}| {elapsed}"


class _Bar(tqdm):
    """Without tqdm's monitor thread, and its default lock, which can start a process."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


@dataclass(eq=False)
class _Phase:
    label: str
    total: int = 0  # The number of steps, or 0 if it is unknown.
    completed_count: int = 0

    def set_completed_count(self, count: int) -> None:
        self.completed_count = count


class _Call:
    """The outermost public call of a thread, and its phases from the outermost to the innermost."""

    def __init__(self, label: str) -> None:
        self.phases, self._closed = [_Phase(label)], threading.Event()
        self._thread = threading.Thread(target=self._redraw_until_closed, daemon=True)

    def open_bar(self) -> None:
        self._thread.start()

    def close_bar(self) -> None:
        """Erase the bar, if there is one."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _redraw_until_closed(self) -> None:
        """Show the outermost phase that has a total, or else the innermost phase."""
        with _Bar(
            leave=False, delay=_DISPLAY_DELAY, mininterval=0, miniters=0, bar_format=_FORMAT
        ) as bar:
            while not self._closed.wait(_REDRAW_INTERVAL):
                phases = self.phases.copy()
                phase = next((phase for phase in phases if phase.total), phases[-1])
                bar.desc, bar.total = phase.label, phase.total
                bar.bar_format = _FORMAT_WITH_TOTAL if phase.total else _FORMAT
                bar.n = bar.last_print_n = min(phase.completed_count, phase.total)
                bar.update(0)


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


def track_progress[**P, T](label: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a public function, whose keyword `progressbar=False` hides its bar.

    Inside another such function it is a phase of that call, and shares its bar.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call_with_bar(*arguments: P.args, **options: P.kwargs) -> T:
            if _current_call.get():
                with show_progress_bar(label):
                    return function(*arguments, **options)
            call = _Call(label)
            token = _current_call.set(call)
            try:
                if options.get("progressbar", True) and is_progress_visible():
                    call.open_bar()
                return function(*arguments, **options)
            finally:
                _current_call.reset(token)
                call.close_bar()

        return call_with_bar

    return decorate_function


@contextmanager
def show_progress_bar(
    label: str, total: int = 0, is_enabled: bool = True
) -> Iterator[Callable[[int], None]]:
    """Report a phase of the current public call, if there is one and `is_enabled`.

    Yield a callback that takes the number of completed steps out of `total`, and draws nothing.
    """
    phase, call = _Phase(label, total), _current_call.get()
    phases = call.phases if call and is_enabled else []
    phases.append(phase)
    try:
        yield phase.set_completed_count
    finally:
        phases.remove(phase)


def close_progress_bar() -> None:
    """Erase the bar for the rest of the current call, before a warning or another bar."""
    if call := _current_call.get():
        call.close_bar()


def is_progress_visible() -> bool:
    """Return whether bars are enabled, and the output is a terminal or a notebook."""
    if os.environ.get(_ENVIRONMENT_VARIABLE) == "0":
        return False
    return _is_notebook() or (not getattr(sys.stderr, "closed", True) and sys.stderr.isatty())


def _is_notebook() -> bool:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")
