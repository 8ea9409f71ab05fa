"""A linear predictor maps terms to columns, and needs no response to be fitted or saved."""

import json
from functools import partial

import numpy as np
import patsy
import pytest
from numpy.testing import assert_array_equal

from jeffreys_t.design import build_design
from jeffreys_t.design.expression import bind_terms, resolve_name
from jeffreys_t.design.formula import format_term, parse_right_side
from jeffreys_t.design.linear_predictor import fit_linear_predictor
from jeffreys_t.io.codec import ValueCodec
from jeffreys_t.io.design import _deserialize_linear_predictor, _serialize_linear_predictor


@pytest.mark.parametrize(
    "right_side", ["1", "x:g + z", "0 + g * h", "g:h", "bs(x, df=4) * C(k) + h", "x + g / h"]
)
def test_term_slices_match_patsy(data, right_side):
    design, expected = build_design(f"y ~ {right_side}", data), patsy.dmatrix(right_side, data)
    slices = {format_term(term): s for term, s in design.encoding.term_slices.items()}
    assert slices.keys() == expected.design_info.term_name_slices.keys()
    for label, expected_slice in expected.design_info.term_name_slices.items():
        actual_columns = design.observations.X[:, slices[label]]
        assert actual_columns.shape == expected[:, expected_slice].shape
        combined = np.hstack([actual_columns, expected[:, expected_slice]])
        assert np.linalg.matrix_rank(combined) == actual_columns.shape[1]


def test_term_slices_omit_the_columns_of_empty_cells(data):
    predictor = build_design("y ~ g * h", data[(data.g != "b") | (data.h != "v")]).encoding
    interaction_slice = predictor.term_slices[predictor.terms[-1]]
    assert predictor.coefficient_names[interaction_slice] == ("g[T.c]:h[T.v]",)


def test_term_lists_its_data_columns_and_factors(data):
    predictor = build_design("y ~ h + I(x * z):C(k)", data).encoding
    assert [predictor.list_data_columns(t) for t in predictor.terms] == [[], ["h"], ["x", "z", "k"]]
    factors = predictor.get_factor_levels(predictor.terms[-1])
    assert {atom.label: list(levels) for atom, levels in factors.items()} == {"C(k)": [0, 1, 2, 3]}


def test_one_sided_formula_is_fitted_saved_and_evaluated(data):
    names, codec = list(data), ValueCodec()
    terms = parse_right_side("~ h + center(x) + z", names, ())[0]
    expressions = bind_terms(terms, names, partial(resolve_name, {}))
    predictor, X = fit_linear_predictor(
        terms, expressions, dict(data), data.index, allow_boolean_factors=True
    )
    assert_array_equal(X.T, [np.ones(24), data.h == "v", data.x - data.x.mean(), data.z])
    record = json.loads(json.dumps(_serialize_linear_predictor(predictor, X, codec)))
    loaded = _deserialize_linear_predictor(record, X.copy(), data.index, codec, True)
    assert_array_equal(loaded.build_matrix(dict(data[:2]), data.index[:2]), X[:2])
