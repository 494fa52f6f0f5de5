"""What the server says of a family."""

import base64
import re

import numpy as np
import pytest
from starlette.testclient import TestClient
from viewer.page_kit import write_attempt
from wide_runs import layers, write_table

from steplog._base.settings import Settings
from steplog.viewer.app import build
from steplog.viewer.catalog import RunIndex
from steplog.viewer.layers.pictures import row_labels

SERIES = layers(90, 700)
NAMES, TABLE = list(SERIES), np.array(list(SERIES.values()))
# Of neighbours, the small one spikes and the large one is as ever.
TABLE[40], TABLE[41] = TABLE[40] / TABLE[40].mean() * 1e-6, TABLE[41] / TABLE[41].mean() * 1e3
TABLE[40, 300] *= 500
TABLE[70, 600] = np.nan
TABLE[10, 500:] = 0


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("layers")
    series = dict(zip(NAMES, TABLE, strict=True))
    write_table(root / "a", series, Settings(journal_bytes=2**19))
    write_attempt(root / "b", [(1, {"loss": 1})])
    return root


def client(root, **settings):
    app = build(RunIndex([root], Settings(**settings)), None, [])
    return TestClient(app, base_url="http://localhost")


def family(web, status=200, **params):
    response = web.get("api/family", params={"run": "a", "pattern": "grad_norm/*"} | params)
    assert response.status_code == status, response.text
    return response.json()


def table(answer, mode, key, dtype="<f4"):
    return np.frombuffer(base64.b64decode(answer[mode][key]), dtype).reshape(-1, len(answer["x"]))


def test_a_cell_is_the_highest_of_its_steps_and_rows_are_in_the_order_logged(root):
    answer = family(client(root))
    assert answer["names"] == NAMES != sorted(NAMES)
    spans = zip(answer["step"], answer["last_step"], strict=True)
    expected = np.column_stack([np.nanmax(TABLE[:, a - 1 : b], axis=1) for a, b in spans])
    np.testing.assert_allclose(table(answer, "heat", "values"), expected, rtol=1e-6)
    ratios = expected[11:] / np.median(expected[11:], axis=1, keepdims=True)
    np.testing.assert_allclose(table(answer, "heat", "ratios")[11:], ratios, rtol=1e-5)


@pytest.mark.parametrize("relative", [0, 1])
def test_all_rows_in_one_band_still_show_the_spike_the_nan_and_the_collapse(root, relative):
    answer = family(client(root), rows=1, relative=relative)
    [rows], [heed] = table(answer, "heat", "rows", "<i4"), table(answer, "heat", "heed")
    at = np.searchsorted(answer["last_step"], [301, 601, 550])
    assert rows[at].tolist() == [40, 70, 10]
    assert np.flatnonzero(heed == np.inf).tolist() == [at[1]]


def test_a_choice_of_lines_has_the_unusual_ones_and_a_band_around_all(root):
    answer = family(client(root), mode="lines", rows=8, open=NAMES[33], x_min=250, x_max=350)
    rows = answer["lines"]["rows"]
    assert len(rows) == 8
    assert {10, 33, 40, 70} <= set(rows)
    assert answer["step"] == answer["last_step"] == [*range(250, 351)]
    zoomed = TABLE[:, 249:350]
    np.testing.assert_allclose(table(answer, "lines", "values"), zoomed[rows], rtol=1e-6)
    np.testing.assert_allclose(table(answer, "lines", "high")[0], zoomed.max(axis=0), rtol=1e-6)


def test_a_cache_too_small_for_the_grid_gives_the_same_answer(root):
    assert family(client(root, cache_bytes=50_000)) == family(client(root))


def test_empty_ranges_absent_families_and_bad_requests_get_plain_answers(root):
    web = client(root)
    assert family(web, only="5")["names"] == [NAMES[0], NAMES[2]]
    assert family(web, run="b", among=["a", "b"]) == family(web, x="series:no") == {"absent": True}
    for mode in "heat", "lines":
        for x in "step", "elapsed":
            assert family(web, mode=mode, x=x, x_min=1e30, x_max=2e30)["x"] == []
    assert "no family 'train/*'" in family(web, 404, pattern="train/*")["error"]
    assert "heat or lines" in family(web, 400, mode="pie")["error"]
    runs = web.get("api/unusual", params={"run": ["b", "gone"]}).json()["runs"]
    assert runs == {"b": {"judged": 1, "found": []}, "gone": {"error": "There is no run 'gone'."}}


def test_a_rows_label_tells_it_from_the_rows_that_have_none():
    parts = [
        f"{p}_layernorm.{kind}" for p in ("input", "post_attention") for kind in ("weight", "bias")
    ]
    names = [f"grad_norm/layer_{i}/{part}" for i in range(60) for part in parts]
    for row, text in row_labels(names, "grad_norm/*", [5], 16, 24):
        pattern = ".*".join(map(re.escape, f"grad_norm/{text}".split("…")))
        layer = names[row - row % 4 :][:4]
        assert [name for name in layer if re.fullmatch(pattern, name)] == [names[row]]
