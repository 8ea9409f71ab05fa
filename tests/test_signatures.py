"""Every public function, class and method has a signature that `inspect` and `help` can read."""

import inspect
from functools import cached_property

import pytest

import jeffreys_t as jt
from jeffreys_t.guard import Remedy
from jeffreys_t.results.sensitivity import Sensitivity
from jeffreys_t.results.table import RegressionTable
from jeffreys_t.stats.comparison import LogBayesFactor

PUBLIC_OBJECTS = {name: getattr(jt, name) for name in [*jt.__all__, "StudentTRegressor"]} | {
    result_type.__name__: result_type
    for result_type in (RegressionTable, LogBayesFactor, Remedy, Sensitivity)
}


def iter_public_callables(value):
    """Yield `value` and its public members, if they are callables that this package defines."""
    if isinstance(value, property | cached_property):
        value = value.fget if isinstance(value, property) else value.func
    if inspect.ismodule(value):
        module_name = value.__name__
    else:
        module_name = callable(value) and getattr(value, "__module__", None)
    if not (module_name and module_name.startswith("jeffreys_t")):
        return
    if callable(value) and not (
        inspect.isclass(value) and issubclass(value, BaseException | float)
    ):
        yield value
    if inspect.ismodule(value) or inspect.isclass(value):
        for name, member in inspect.getmembers(value):
            if not name.startswith("_"):
                yield from iter_public_callables(member)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_signatures_evaluate_without_imports_for_type_checking(name):
    for function in iter_public_callables(PUBLIC_OBJECTS[name]):
        inspect.signature(function)


def test_inherited_methods_and_properties_are_listed():
    functions = set(iter_public_callables(jt.Fit))
    assert {jt.Fit.plot, jt.Fit.loo, jt.Fit.fitted.fget, jt.Fit.idata.func} <= functions
