import enum
import json
import math
from collections import Counter, deque
from http import HTTPStatus

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from steplog.meters import from_json, plain, to_json

atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.binary(max_size=4),
    st.text("a$é\0\ud83d\ude00", max_size=3),
    st.sampled_from(["$float", "$dict", "nan"]),
)
data = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(atoms | st.tuples(atoms), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(data)
@example({"$float": "nan"})
@example([1.0, 1e16, -0.0, 5e-324, 1, True])
@example([math.inf, -math.inf, 10**400])
@example([1, 2**64, -(2**63) - 1])
@example({"\ud83d" + "\ude00": "\ud83d" + "\ude00"})
def test_plain_data_survives_strict_json(value):
    text = to_json(value)
    json.loads(text.encode(), parse_constant=pytest.fail)
    assert ascii(from_json(text)) == ascii(value)


def test_integers_survive_beyond_pythons_limit_on_digits():
    assert from_json(to_json([10**5000])) == [10**5000]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "NaN",
        "1e999",
        '{"$what":1}',
        '{"$int":1}',
        '{"$bytes":"!"}',
        '{"$dict":[[[],1]]}',
        '{"$dict":["ab"]}',
        pytest.param("[" * 5000 + "]" * 5000, id="deep"),
    ],
)
def test_bad_json_raises_value_error(text):
    with pytest.raises(ValueError, match="not the JSON"):
        from_json(text)


def test_plain_leaves_only_built_in_types():
    value = [
        Counter("aa"),
        deque([np.float64(1)]),
        {np.int8(2)},
        HTTPStatus.OK,
        enum.Enum("Method", {"GET": "GET"}, type=str).GET,
        torch.ones(1, dtype=torch.bfloat16),
        jnp.ones(1, "bfloat16"),
        np.ones(1, np.longdouble),
    ]
    assert repr(plain(value)) == "[{'a': 2}, [1.0], [2], 200, 'GET', [1.0], [1.0], [1.0]]"


@pytest.mark.parametrize("convert", [plain, to_json])
def test_what_is_not_plain_is_named(convert):
    with pytest.raises(TypeError, match="complex"):
        convert({"a": [1j]})
    with pytest.raises(TypeError, match="key"):
        convert({frozenset([1]): 1})
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="contains itself"):
        convert(loop)
