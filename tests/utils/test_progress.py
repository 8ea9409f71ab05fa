"""One progress bar covers every public call, from its first phase."""

import inspect
import io
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr

import numpy as np
import pytest

import jeffreys_t as jt
from jeffreys_t import regression
from jeffreys_t.utils import progress
from jeffreys_t.utils.progress import close_progress_bar, show_progress_bar, track_progress
from jeffreys_t.utils.warnings import warn_caller

DATA = "y ~ 1", {"y": np.sin(np.arange(30.0))}


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for_text(self, pattern):
        deadline = time.monotonic() + 60
        while not re.search(pattern, self.getvalue()):
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.005)

    def render_line(self):
        line = ""
        for text in self.getvalue().split("\r"):
            line = text + line[len(text) :]
        return line.strip()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(progress, "_DISPLAY_DELAY", 0)
    monkeypatch.setattr(progress, "_REDRAW_INTERVAL", 0.005)
    monkeypatch.delenv("JEFFREYS_T_PROGRESSBAR", raising=False)
    return Terminal()


@track_progress("Outer")
def run_tracked(function, progressbar=True):
    return function()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("build_design", "Reading the data"),
        ("assess_propriety", "Checking propriety"),
        ("Posterior", "Finding the modes"),
    ],
)
def test_bar_names_the_phase_that_blocks_the_caller(name, label, terminal, monkeypatch):
    original = getattr(regression, name)

    def call_after_redraw(*arguments, **options):
        terminal.wait_for_text(label)
        return original(*arguments, **options)

    monkeypatch.setattr(regression, name, call_after_redraw)
    with redirect_stderr(terminal):
        jt.check_propriety(*DATA)
    assert label in terminal.getvalue()
    assert terminal.render_line() == ""


def test_nested_calls_share_the_outermost_total(terminal):
    @track_progress("Inner")
    def run_inner():
        with show_progress_bar("Inner steps", 10), show_progress_bar("Hidden", 1, False):
            update_progress(3)
            terminal.wait_for_text(r"Steps 75% \|\S{18} {6}\| 00:\d\d")

    def run_steps():
        nonlocal update_progress
        with show_progress_bar("Steps", 4) as update_progress:
            run_inner()

    update_progress = None
    with redirect_stderr(terminal):
        run_tracked(run_steps)
    assert not re.search("Inner|Hidden|\n", terminal.getvalue())


def test_interrupt_erases_the_bar(terminal):
    def raise_interrupt():
        terminal.wait_for_text("Outer")
        raise KeyboardInterrupt

    with redirect_stderr(terminal), pytest.raises(KeyboardInterrupt):
        run_tracked(raise_interrupt)
    assert terminal.render_line() == ""


def test_closed_bar_is_not_redrawn(terminal):
    def close_after_redraw():
        terminal.wait_for_text("Outer")
        close_progress_bar()
        time.sleep(0.15)
        assert terminal.render_line() == ""

    with redirect_stderr(terminal):
        run_tracked(close_after_redraw)


def test_warning_starts_on_an_erased_line(terminal):
    def warn_after_redraw():
        terminal.wait_for_text("Outer")
        warn_caller("A warning.")
        assert terminal.render_line() == ""

    with redirect_stderr(terminal), pytest.warns(jt.ConvergenceWarning):
        run_tracked(warn_after_redraw)


def test_each_thread_has_its_own_bar(terminal):
    def run_phase(index):
        track_progress(f"Call {index}")(terminal.wait_for_text)(
            "(?s)(?=.*Call 0)(?=.*Call 1)(?=.*Call 2)"
        )

    with redirect_stderr(terminal), ThreadPoolExecutor(3) as executor:
        list(executor.map(run_phase, range(3)))
    assert set(re.findall(r"Call (\d)", terminal.getvalue())) == set("012")


@pytest.mark.parametrize("cause", ["keyword", "variable", "pipe", "delay"])
def test_bar_is_hidden(cause, terminal, monkeypatch):
    stream = io.StringIO() if cause == "pipe" else terminal
    monkeypatch.setenv("JEFFREYS_T_PROGRESSBAR", "0" if cause == "variable" else "1")
    monkeypatch.setattr(progress, "_DISPLAY_DELAY", 1000 if cause == "delay" else 0)
    with redirect_stderr(stream):
        run_tracked(lambda: run_tracked(lambda: time.sleep(0.15)), progressbar=cause != "keyword")
    assert stream.getvalue() == ""


def test_every_method_of_fit_is_tracked():
    functions = [jt.fit, jt.load, jt.compare, jt.log_bayes_factor, jt.coverage_study]
    functions += [jt.build_table, jt.plot_coefficients]
    functions += [getattr(x, "fget", x) for name, x in vars(jt.Fit).items() if name[0] != "_"]
    assert [f for f in functions if f.__code__ is not run_tracked.__code__] == []
    assert "ci_prob" in inspect.signature(jt.Fit.predict).parameters


@pytest.mark.skipif(sys.platform == "win32", reason="The kernel uses a Unix socket.")
def test_notebook_shows_and_erases_the_bar(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    from traitlets.config import Config

    source = f"""if True:
        import runpy, time
        module = runpy.run_path({progress.__file__!r})
        module["track_progress"]("Waiting")(time.sleep)(2)"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    config = Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "kernel")})
    nbclient.NotebookClient(notebook, config=config, timeout=120).execute(
        env=os.environ | {"JEFFREYS_T_PROGRESSBAR": "1"}
    )
    terminal = Terminal("".join(output.text for output in notebook.cells[0].outputs), newline="")
    assert "Waiting" in terminal.getvalue()
    assert terminal.render_line() == ""
