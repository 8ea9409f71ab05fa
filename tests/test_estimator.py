"""The scikit-learn estimator."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import jeffreys_t as jt

EXPECTED_FAILURES = {
    "check_regressors_no_decision_function": (
        "Its response is its first feature, and an exact fit has an improper posterior."
    )
}


@parametrize_with_checks(
    [jt.StudentTRegressor()], expected_failed_checks=lambda estimator: EXPECTED_FAILURES
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(9)
    frame = pd.DataFrame({"x": rng.normal(2000, 1, 60), "z": rng.normal(size=60)})
    frame = frame.assign(g=list("abc") * 20, h=list("pqrs") * 15, w=rng.uniform(0.5, 2, 60))
    return frame.assign(y=2 * frame.x + (frame.g == "b") + rng.normal(size=60))


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_normal_family_matches_weighted_least_squares(frame, fit_intercept):
    X = frame[["x", "z"]]
    model = jt.StudentTRegressor(family="normal", fit_intercept=fit_intercept)
    model.fit(X, frame.y, weights=frame.w)
    design = sm.add_constant(X) if fit_intercept else X
    expected = sm.WLS(frame.y, design, frame.w).fit()
    np.testing.assert_allclose(model.coef_, expected.params[["x", "z"]])
    np.testing.assert_allclose(model.predict(X), expected.fittedvalues)
    limits = expected.get_prediction(design, weights=frame.w).conf_int(obs=True, alpha=0.2)
    np.testing.assert_allclose(model.predict_interval(X, 0.8, weights=frame.w), limits)
    assert list(model.fit_.summary().index[-3:]) == ["x", "z", "sigma"]


@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_one_hot_features_are_aliased(frame, sparse_threshold):
    def fit_pipeline(regressor, drop):
        encoder = make_column_transformer(
            (OneHotEncoder(drop=drop), ["g", "h"]),
            ("passthrough", ["z"]),
            sparse_threshold=sparse_threshold if drop is None else 0,
        )
        return make_pipeline(encoder, regressor).fit(frame, frame.y)

    actual = fit_pipeline(jt.StudentTRegressor(family="normal"), None)
    expected = fit_pipeline(LinearRegression(), "first")
    np.testing.assert_allclose(actual.predict(frame), expected.predict(frame))
    assert np.flatnonzero(~actual[-1].support_).tolist() == [2, 6]
    limits = actual[-1].predict_interval(actual[:-1].transform(frame))
    np.testing.assert_allclose(limits.mean(axis=1), expected.predict(frame))


@pytest.mark.parametrize("family", ["t", "skew_t"])
def test_predictions_resist_an_outlier_and_match_the_fit(frame, family):
    X, y = frame[["x", "z"]], frame.y.mask(frame.index == 0, 1e6)
    model = jt.StudentTRegressor(family=family, random_state=0).fit(X, y)
    assert model.coef_ == pytest.approx([2, 0], abs=0.4)
    np.testing.assert_allclose(model.predict(X), model.fit_.fitted, atol=0.04)


def test_constant_features_leave_an_intercept(frame):
    X = np.full((60, 2), 0.1)
    model = jt.StudentTRegressor(family="normal").fit(X, frame.y)
    assert (model.intercept_, *model.coef_) == pytest.approx([frame.y.mean(), 0, 0])
    assert model.predict_interval(X[:3]).shape == (3, 2)


def test_package_imports_without_scikit_learn():
    code = (
        "import sys; sys.modules['sklearn'] = None\n"
        "import jeffreys_t as jt\n"
        "assert 'StudentTRegressor' not in jt.__all__\n"
        "jt.StudentTRegressor"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "jeffreys_t[sklearn]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("container", ["array", "sparse", "mixed frame", "list of rows"])
def test_float32_total_is_aliased(container):
    rng = np.random.default_rng(4)
    parts = rng.uniform(300, 340, (60, 3)).round(2)
    narrow, other = parts.astype("float32"), rng.integers(0, 9, 60)
    y = parts @ [1, -2, 3] + other + rng.normal(size=60)
    X = np.column_stack([narrow, narrow.sum(axis=1), other.astype("float32")])
    if container == "list of rows":
        X = list(X)
    elif container != "array":
        X = sparse.csr_array(X) if container == "sparse" else pd.DataFrame(X).astype({4: int})
    estimator = jt.StudentTRegressor(family="normal").fit(X, y)
    expected = sm.OLS(y, sm.add_constant(np.column_stack([parts, other]))).fit()
    assert estimator.coef_ == pytest.approx(np.insert(expected.params[1:], 3, 0), rel=1e-9)
    intervals = expected.get_prediction().conf_int(obs=True)
    assert estimator.predict_interval(X) == pytest.approx(intervals, rel=1e-9)


@pytest.mark.parametrize("sigma", [["z"], [1], (-1,), "~ z"], ids=str)
def test_sigma_selects_the_features_of_the_scale_model(frame, sigma):
    y = frame.z + (frame.y - 2 * frame.x) * np.exp(frame.z)
    model = jt.StudentTRegressor(family="normal", sigma=sigma, random_state=0)
    model.fit(frame[["x", "z"]], y)
    assert model.fit_.observations.scale_terms == ("Intercept", "z")
    widths = np.ptp(model.predict_interval(pd.DataFrame({"x": 2000, "z": [0, 1]})), axis=1)
    assert np.log(widths[1] / widths[0]) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("sigma", "expected"), [([2], ("x2",)), ([0, 1, 2], ("x0", "x1")), ([], None)], ids=str
)
def test_sigma_accepts_one_hot_features(frame, sigma, expected):
    X = pd.get_dummies(frame.g).to_numpy(float)
    model = jt.StudentTRegressor(family="normal", sigma=sigma, random_state=0).fit(X, frame.y)
    assert model.fit_.observations.scale_terms == (("Intercept", *expected) if expected else ())
    means = frame.groupby("g").y.transform("mean")
    np.testing.assert_allclose(model.predict(X), means, atol=0.06)


@pytest.mark.parametrize("feature", ["w", 2, True, 0.5])
def test_sigma_rejects_an_unknown_feature(frame, feature):
    with pytest.raises(ValueError, match=r"not a feature.* 0 to 1.*'x', 'z'"):
        jt.StudentTRegressor(sigma=[feature]).fit(frame[["x", "z"]], frame.y)
