"""Compile with numba, with a disk cache that is invalidated when a callee changes."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn, cast

import numba
from numba.extending import is_jitted

# Enough for SIMD sums and fused multiply-adds, while infinities and NaN keep their meaning.
SIMD = {"reassoc", "contract", "nsz"}


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first call, without the GIL. `options` go to `numba.njit`."""
    if vars(numba.config)["DISABLE_JIT"]:
        return _raise_jit_disabled
    return _apply_cached(partial(numba.njit, nogil=True, **options), function)


def compile_simd(function: Callable[..., Any]) -> Any:
    """Compile `function`, allowing sums and products to be reordered so that loops use SIMD."""
    return compile_kernel(function, fastmath=SIMD)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` as part of each calling kernel, under that kernel's options.

    Every kernel optimizes all of its callees again, so this suits a short function with long ones.
    """
    return compile_kernel(function, inline="always")


def compile_callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile now, into a C function whose address other libraries can call."""
    return _apply_cached(partial(numba.cfunc, signature), function)


def _apply_cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    renamed = _copy_with_digest(function)
    try:
        return decorator(cache=True, error_model="numpy")(renamed)
    except RuntimeError:  # No writable cache directory: compile in each process instead.
        return decorator(error_model="numpy")(renamed)


def _raise_jit_disabled(*_: Any) -> NoReturn:
    raise RuntimeError(
        "jeffreys_t needs numba's compiler, which NUMBA_DISABLE_JIT turns off. Unset that "
        "environment variable, and restart Python."
    )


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
