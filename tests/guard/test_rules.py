"""The selection of a `ProprietyRule`, and the policy that a registered rule inherits."""

from dataclasses import replace
from enum import Enum

import numpy as np
import pytest

from jeffreys_t import priors
from jeffreys_t.design import build_design
from jeffreys_t.families import FAMILIES, StudentT, resolve_family
from jeffreys_t.guard import assess_propriety, assessment, remedies
from jeffreys_t.guard.findings import Finding, compute_nu_margin
from jeffreys_t.guard.problem import ProprietyProblem
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.regression_spec import RegressionSpec
from tests.guard.cases import build_observations, simulate_continuous

Condition = Enum("Condition", ["THRESHOLD"])


class ExtendedFamily(StudentT):
    shape_names = ("nu", "extra")


@pytest.fixture
def spec():
    observations = build_observations(*simulate_continuous(12, 2))
    return RegressionSpec(observations, ExtendedFamily(), priors.Independence(), "auto")


def register_rule(monkeypatch, threshold):
    """Register a rule for `ExtendedFamily` whose ν* is `threshold`."""

    class ExtendedProblem(ProprietyProblem):
        def evaluate_conditions(self, nu_min):
            verdict = "proper" if threshold < self.compute_threshold_limit(nu_min) else "improper"
            suggested_nu_min = threshold + compute_nu_margin(12)
            return Finding(verdict, Condition.THRESHOLD, nu_min, threshold, suggested_nu_min)

    rule = ProprietyRule(
        lambda spec: "extra" in spec.parameter_names,
        ExtendedProblem,
        lambda problem, finding: f"ν* is {finding.nu_threshold}.",
        remedies.suggest_for_nu_threshold,
        family_types=(ExtendedFamily,),
    )
    monkeypatch.setattr(assessment, "RULES", [*assessment.RULES, rule])


@pytest.mark.parametrize(("nu_min", "expected_nu_min"), [("auto", 0), (0, 0), (5, 5)])
def test_model_without_rule_has_unknown_verdict(spec, nu_min, expected_nu_min):
    spec = replace(spec, nu_min=nu_min)
    report = assess_propriety(spec)
    assert (report.verdict, report.nu_min) == ("unknown", expected_nu_min)
    assert "extra" in report.reason
    assert assess_propriety(replace(spec, family=StudentT())).verdict == "proper"


@pytest.mark.parametrize("family_name", FAMILIES)
@pytest.mark.parametrize("sigma", [None, "~ x"])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | g)"])
def test_subclass_of_known_family_has_unknown_verdict(formula, sigma, family_name):
    x, y = np.random.default_rng(8).normal(size=(2, 40))
    design = build_design(formula, {"x": x, "y": y, "g": np.arange(40) % 8}, sigma=sigma)
    family, prior = resolve_family(family_name, "independence", None, 2)
    spec = RegressionSpec(design.observations, family, prior, "auto")
    assert assess_propriety(spec).verdict in ("proper", "not refuted")
    report = assess_propriety(replace(spec, family=type("OtherTails", (type(family),), {})()))
    assert report.verdict == "unknown"
    assert "OtherTails" in report.reason


def test_registered_rule_gets_automatic_nu_min(monkeypatch, spec):
    register_rule(monkeypatch, 0.5)
    report = assess_propriety(spec)
    assert (report.verdict, report.nu_min, report.floor_is_automatic) == ("proper", 0.75, True)
    assert report.reason == "ν* is 0.5."
    assert assess_propriety(replace(spec, family=StudentT())).nu_min == 0


@pytest.mark.parametrize(
    ("nu_min", "expected_text"), [("auto", "would be 3.25"), (3, "3, does not exceed")]
)
def test_registered_rule_gets_refusal_with_remedy(monkeypatch, spec, nu_min, expected_text):
    register_rule(monkeypatch, 3.0)
    report = assess_propriety(replace(spec, nu_min=nu_min))
    assert report.verdict == "improper"
    assert expected_text in report.reason
    assert assess_propriety(replace(spec, **report.remedies[0].options)).verdict == "proper"
