"""The package compiles its kernels without changing numba, the interpreter or the process tree."""

import os
import subprocess
import sys

ISOLATION_SCRIPT = """
import gc, sys
from numba.core import event
def get_state():
    listeners = {kind: len(each) for kind, each in event._registered.items() if each}
    return listeners, gc.isenabled(), sys.unraisablehook
expected, commands = get_state(), []
import jeffreys_t as jt
def record_command(name, arguments):
    if name == "subprocess.Popen" and "python" in str(arguments[0]):
        commands.append(arguments[1])
sys.addaudithook(record_command)
from jeffreys_t.utils.jit import compile_kernel
assert compile_kernel(lambda: 1)() == 1
jt.fit("y ~ 1", {"y": [i**0.5 for i in range(30)]})
assert (get_state(), commands) == (expected, [])
"""


def run_script(directory, source, **environment):
    (script := directory / "script.py").write_text(source)
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, script], **options)


def test_import_and_fit_leave_other_libraries_unchanged(tmp_path):
    process = run_script(tmp_path, ISOLATION_SCRIPT)
    assert process.returncode == 0, process.stderr


def test_disabled_jit_allows_the_import_and_is_named_by_a_fit(tmp_path):
    source = 'import jeffreys_t as jt; print("imported"); jt.fit("y ~ 1", {"y": [1, 2, 4, 8.5]})'
    process = run_script(tmp_path, source, NUMBA_DISABLE_JIT="1")
    assert process.stdout == "imported\n"
    assert "RuntimeError: jeffreys_t needs numba's compiler" in process.stderr


def test_kernels_compile_without_a_writable_cache_directory(tmp_path):
    source = """if True:
        from numba.core import caching
        caching.CacheImpl._locator_classes = []  # As if nothing were writable.
        from jeffreys_t.utils.jit import compile_callback, compile_kernel
        def double_value(value):
            return 2 * value
        callback = compile_callback(double_value, "int64(int64)")
        print(compile_kernel(double_value)(3), callback.ctypes(4))
    """
    process = run_script(tmp_path, source)
    assert (process.stdout, process.stderr) == ("6 8\n", "")
