"""The progress bar of a public call, which appears after a delay.

`track_progress` marks a public call, and code inside it reports its phases. A background thread
draws the bar, so it appears while the calling thread is busy. It is one line of plain text, because
importing a library for it takes that thread seconds while the caller competes for the GIL.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import wraps

_ENVIRONMENT_VARIABLE = "JEFFREYS_T_PROGRESSBAR"
_DISPLAY_DELAY, _REDRAW_INTERVAL = 1.0, 0.1  # Seconds.
_BAR_WIDTH, _MARKER_WIDTH = 24, 4  # The marker moves along the bar of a phase without a total.


@dataclass(eq=False)
class _Phase:
    label: str
    total: int = 0  # The number of steps, or 0 if it is unknown.
    completed_count: int = 0

    def set_completed_count(self, count: int) -> None:
        self.completed_count = count


class _TerminalLine:
    """A line of stderr. The cursor stays at its start, so that a warning overwrites it."""

    def __init__(self) -> None:
        self.stream, self.width = sys.stderr, 0

    def write(self, text: str) -> None:
        text = text.ljust(self.width)[: shutil.get_terminal_size().columns - 1]
        self.width = len(text.rstrip())
        with suppress(OSError):  # A closed terminal must not lose the result of the call.
            self.stream.write(f"\r{text}\r")
            self.stream.flush()


class _NotebookLine:
    """An output of the current notebook cell, which is updated in place."""

    def __init__(self) -> None:
        from IPython.display import display

        self.handle = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self.handle.update({"text/plain": text}, raw=True)


@dataclass(eq=False)
class _Call:
    """The outermost public call of a thread, and its phases from the outermost to the innermost."""

    phases: list[_Phase]
    start_time: float = field(default_factory=time.monotonic)
    context: Context = field(default_factory=copy_context)  # Identifies the notebook cell.
    line: _TerminalLine | _NotebookLine | None = None

    def format_line(self, is_compiling: bool) -> str:
        """Describe the outermost phase that has a total, or else the innermost phase."""
        phases, seconds = self.phases.copy(), time.monotonic() - self.start_time
        phase = next((phase for phase in phases if phase.total), phases[-1])
        if phase.total:
            fraction = min(phase.completed_count / phase.total, 1.0)
            bar, percentage = "=" * int(fraction * _BAR_WIDTH), f" {fraction:.0%}"
        else:
            offset = int(10 * seconds) % (_BAR_WIDTH - _MARKER_WIDTH + 1)
            bar, percentage = " " * offset + "=" * _MARKER_WIDTH, ""
        label = f"{phase.label} (compiling)" if is_compiling else phase.label
        return (
            f"[{bar:{_BAR_WIDTH}}] {seconds // 60:.0f}:{int(seconds) % 60:02} {label}{percentage}"
        )


class _Monitor:
    """Draws the bar of the oldest running call. Successive calls share its thread."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.lock, self.is_running = threading.Lock(), False
        self.calls: list[_Call] = []

    def add_call(self, call: _Call) -> None:
        with self.lock:
            self.calls.append(call)
            if not self.is_running:
                threading.Thread(target=self._redraw_until_idle, daemon=True).start()
                self.is_running = True

    def remove_call(self, call: _Call) -> None:
        """Stop drawing `call`, if it was added, and erase its line."""
        with self.lock:
            self.calls = [other for other in self.calls if other is not call]
            line, call.line = call.line, None
            if line:
                line.write("")

    def _redraw_until_idle(self) -> None:
        while True:
            time.sleep(_REDRAW_INTERVAL)
            with self.lock:
                if not self.calls:
                    self.is_running = False
                    return
                call = self.calls[0]
                if time.monotonic() - call.start_time > _DISPLAY_DELAY:
                    call.context.run(self._draw_call, call)

    def _draw_call(self, call: _Call) -> None:
        call.line = call.line or (_NotebookLine() if _is_notebook() else _TerminalLine())
        others = f" (1 of {len(self.calls)} calls)" if len(self.calls) > 1 else ""
        call.line.write(call.format_line(False) + others)


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)
_monitor = _Monitor()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_monitor.reset_state)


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
            call = _Call([_Phase(label)])
            token = _current_call.set(call)
            try:
                if options.get("progressbar", True) and is_progress_visible():
                    _monitor.add_call(call)
                return function(*arguments, **options)
            finally:
                _current_call.reset(token)
                _monitor.remove_call(call)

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
    """Erase the bar for the rest of the current call, so that a library can show its own."""
    if call := _current_call.get():
        _monitor.remove_call(call)


def is_progress_visible() -> bool:
    """Return whether bars are enabled, and the output is a terminal or a notebook."""
    if os.environ.get(_ENVIRONMENT_VARIABLE) == "0":
        return False
    return _is_notebook() or (not getattr(sys.stderr, "closed", True) and sys.stderr.isatty())


def _is_notebook() -> bool:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")
