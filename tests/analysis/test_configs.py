"""How settings are spelled, compared and ordered."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steplog.analysis.configs import compare_configs, differing, levels, spell_setting

LOOKALIKES = ["", " ", "a", "a ", "a  b", "a b", "a\u200b", "1", "1.0", "NaN", "null", '"a"', "[]"]
VALUES = st.recursive(
    st.sampled_from([*LOOKALIKES, None, True, 1, 1.0, math.nan]) | st.text() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=4,
)


def test_text_has_quotes_only_where_it_could_be_mistaken():
    expected = [
        ("adamw", "adamw"),
        ("my net/é", "my net/é"),
        (0.001, "0.001"),
        ("0.001", '"0.001"'),
        ("1e-3", '"1e-3"'),
        ("", '""'),
        ("unset", '"unset"'),
        ("None", '"None"'),
        (None, "null"),
        (math.inf, "Infinity"),
        ("Infinity", '"Infinity"'),
        ("a\n", '"a\\n"'),
        ("a\u200b", '"a\\u200b"'),
        (2**63 - 1, "9223372036854775807"),
    ]
    assert [(value, spell_setting(value)) for value, _ in expected] == expected


@given(VALUES, VALUES)
def test_values_differ_exactly_if_they_look_different(a, b):
    same = json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)
    assert (spell_setting(a) == spell_setting(b)) == same
    assert differing([{"k": a}, {"k": b}]) == ([] if same else ["k"])
    assert spell_setting(a).isprintable()


def test_an_empty_config_differs_in_all_but_real_differences_come_first():
    configs = [{"a10": 1, "a9": 1, "z": 1}, {"a10": 1, "a9": 1, "z": 2}]
    assert compare_configs(configs) == [("z", True), ("a9", False), ("a10", False)]
    assert compare_configs([*configs, {}]) == [("z", True), ("a9", True), ("a10", True)]
    assert differing([*configs, {}]) == ["z", "a10", "a9"]
    assert compare_configs([{}, {}]) == []


def test_levels_are_numbers_by_size_and_then_the_rest():
    values = ["v10", 2**63 - 1, None, "1e-4", 2**63 - 2, 0.001, "v9", 0.001]
    found = levels([{}, *({"k": value} for value in values)], "k")
    assert found.texts == ['"1e-4"', "0.001", str(2**63 - 2), str(2**63 - 1), "null", "v9", "v10"]
    assert found.of == [None, 6, 3, 4, 0, 2, 1, 5, 1]


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1e-5, "1e-4", 3e-4, 1e-2], "log"),
        ([-1, 0, 0.5], "linear"),
        ([2, 4, 6], "linear"),
        ([0, 1e-4, 1e-2, 1], "ordinal"),
        ([1, 2, None], "ordinal"),
        ([1, 2, math.inf], "ordinal"),
        ([2**63 - 2, 2**63 - 1], "ordinal"),
        ([1, 10**400], "ordinal"),
    ],
)
def test_each_value_has_a_place_of_its_own_on_the_axis(values, scale):
    found = levels([{"k": value} for value in values], "k")
    places = range(len(values)) if scale == "ordinal" else map(float, values)
    assert (found.scale, found.places) == (scale, list(places))
