"""Importing the package and building a model must not affect other PyTensor or PyMC code."""

import subprocess
import sys

# This runs in a new process, because other tests have already imported the package.
SCRIPT = """
import sys

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.compile import get_mode, optdb
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.db import RewriteDatabase
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_funcify_and_cache_key

DISPATCHERS = [
    _default_transform, _logprob, _vectorize_node, numba_funcify, numba_funcify_and_cache_key
]
rng = np.random.default_rng(0)
X, y = rng.normal(size=(30, 2)), rng.normal(size=30)


def list_rewrites(database):
    names = set(database._names)
    for name in database._names:
        if isinstance(database[name], RewriteDatabase):
            names |= list_rewrites(database[name])
    return names


def list_external_dispatches():
    return {
        (index, op_type, function)
        for index, dispatcher in enumerate(DISPATCHERS)
        for op_type, function in dispatcher.registry.items()
        if not op_type.__module__.startswith("jeffreys_t")
    }


def format_optimized_graph():
    with pm.Model() as model:
        mu = X @ pm.Normal("beta", shape=2)
        pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=mu, observed=y)
    graph = FunctionGraph(model.value_vars, [model.logp()])
    get_mode("NUMBA").optimizer.rewrite(graph)
    return pytensor.dprint(graph, file="str")


def record_state():
    return format_optimized_graph(), str(pytensor.config), list_external_dispatches()


expected_state, original_rewrites = record_state(), list_rewrites(optdb)

import jeffreys_t as jt

jt.student_t_regression(X, y).logp()

for actual, expected in zip(record_state(), expected_state, strict=True):
    assert actual == expected, (actual, expected)
assert "jax" not in sys.modules
# The only entry is the hook that registers the package's own Ops with JAX.
new_rewrites = list_rewrites(optdb) - original_rewrites
assert new_rewrites == {"jeffreys_t_register_jax_dispatch"}, new_rewrites
"""


def test_import_and_builder_leave_other_models_unchanged():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
