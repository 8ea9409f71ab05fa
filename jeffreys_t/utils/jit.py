"""Compile with numba, with a disk cache that is invalidated when a callee changes."""

import gc
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import is_jitted

# Enough for SIMD sums and fused multiply-adds, while infinities and NaN keep their meaning.
SIMD = {"reassoc", "contract", "nsz"}


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT for this package only: its kernels cannot run as Python.

    numba reads the setting when it decorates a function, and again while it compiles one.
    """
    with global_compiler_lock:
        settings = vars(numba.config)
        previous, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0
        try:
            yield
        finally:
            settings["DISABLE_JIT"] = previous


@contextmanager
def _raise_ignored_interrupt() -> Iterator[None]:
    """Raise a KeyboardInterrupt that Python ignored because it occurred in a callback from LLVM.

    Ctrl-C during code generation always occurs there, and numba would then raise a RuntimeError.
    """
    previous_hook, is_interrupted = sys.unraisablehook, False

    def record_interrupt(unraisable: Any) -> None:
        nonlocal is_interrupted
        if unraisable.exc_type is KeyboardInterrupt:
            is_interrupted = True
        else:
            previous_hook(unraisable)

    sys.unraisablehook = record_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        if is_interrupted:
            raise KeyboardInterrupt from None


@contextmanager
def _prepare_compilation() -> Iterator[None]:
    """Enable the JIT, and pause garbage collection, which would take 6% of the time."""
    with _enable_jit(), _raise_ignored_interrupt():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@_enable_jit()
def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first call, without the GIL. `options` go to `numba.njit`."""
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(_copy_with_digest(function), **options)
    compile_signature = dispatcher.compile

    @_prepare_compilation()
    def compile_without_literals(argument_types: tuple[Any, ...]) -> Any:
        """numba would compile again for each constant that a calling kernel passes."""
        return compile_signature(tuple(map(numba.types.unliteral, argument_types)))

    dispatcher.compile = compile_without_literals
    with suppress(RuntimeError):  # No writable cache directory: compile in each process instead.
        dispatcher.enable_caching()
    return dispatcher


def compile_internal(function: Callable[..., Any]) -> Any:
    """Compile `function` without a Python wrapper, which is faster. A call from Python crashes."""
    return compile_kernel(function, no_cpython_wrapper=True)


def compile_simd(function: Callable[..., Any]) -> Any:
    """Compile `function`, allowing sums and products to be reordered so that loops use SIMD."""
    return compile_kernel(function, fastmath=SIMD)


def compile_internal_simd(function: Callable[..., Any]) -> Any:
    """Compile `function` as `compile_simd` does, for calls from kernels only."""
    return compile_kernel(function, fastmath=SIMD, no_cpython_wrapper=True)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` as part of each calling kernel, under that kernel's options.

    Every kernel optimizes all of its callees again, so this suits a short function with long ones.
    """
    return compile_kernel(function, inline="always")


@_prepare_compilation()
def compile_callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile now, into a C function whose address other libraries can call."""
    renamed = _copy_with_digest(function)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(renamed)
    except RuntimeError:  # No writable cache directory.
        return numba.cfunc(signature, error_model="numpy")(renamed)


def _copy_with_digest(function: Callable[..., Any]) -> FunctionType:
    """Copy `function` under a name with a digest of its file and of the kernels it may call.

    numba names cache files after the function and watches only that function's own file, so
    it would otherwise serve stale machine code after a callee in another file changed.
    """
    original = cast(FunctionType, function)
    callees = [v.py_func.__qualname__ for v in original.__globals__.values() if is_jitted(v)]
    source = Path(original.__code__.co_filename).read_bytes()
    digest = hashlib.sha256(source + " ".join(sorted(callees)).encode()).hexdigest()
    copy = FunctionType(original.__code__, original.__globals__, None, original.__defaults__)
    copy.__qualname__ = f"{original.__qualname__}_{digest[:8]}"
    copy.__doc__ = original.__doc__
    return copy
