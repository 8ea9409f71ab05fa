"""The selection of a `ProprietyRule`, and the policy that a registered rule inherits."""

from dataclasses import replace

import numpy as np
import pytest

from jeffreys_t import priors
from jeffreys_t.design import build_design
from jeffreys_t.guard import assess_propriety, assessment
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.specification.families import FAMILIES, StudentT, resolve_family
from jeffreys_t.specification.regression_spec import RegressionSpec
from tests.guard.cases import build_observations, simulate_continuous


class ExtendedFamily(StudentT):
    shape_names = ("nu", "extra")


@pytest.fixture
def spec():
    observations = build_observations(*simulate_continuous(12, 2))
    return RegressionSpec(observations, ExtendedFamily(), priors.Independence(), "auto")


def register_rule(monkeypatch, threshold):
    """Register a rule for `ExtendedFamily` whose ν* is `threshold`."""

    class ExtendedRule(ProprietyRule):
        family_types = (ExtendedFamily,)

        def is_applicable(self):
            return "extra" in self.spec.parameter_names

        def find_perfect_fit(self):
            return None

        def find_singularities(self):
            return [Singularity(threshold, violation_count=12)]

        def certify_propriety(self, nu):
            return threshold < nu

    monkeypatch.setattr(assessment, "RULES", [*assessment.RULES, ExtendedRule])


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
    assert report.reason.endswith("requires ν > 0.5. ν ≥ 0.75 is proved to be sufficient.")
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
