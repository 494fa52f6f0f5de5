"""The routes for histograms, samples, files and tables."""

import math

import numpy as np
import pytest
from single import start
from starlette.testclient import TestClient
from viewer.page_kit import write_attempt

import steplog as sl
from steplog.viewer import make_app


def client(root):
    return TestClient(make_app([str(root)]), base_url="http://localhost")


def get(web, route, **params):
    response = web.get(f"api/{route}", params=params)
    assert response.status_code == 200, response.text
    return response.json()


def columns(root, histograms, **params):
    """`histograms` are (edges, counts[, other fields]), for the steps from 1 on."""
    records = (
        {
            "type": "histogram",
            "edges": [*map(float, edges)],
            "counts": [*map(int, counts)],
            **dict(*more),
        }
        for edges, counts, *more in histograms
    )
    write_attempt(root / "a", [(step, {"h": record}) for step, record in enumerate(records, 1)])
    return get(client(root), "histograms", run="a", name="h", **params)


def test_no_nan_or_outlier_falls_between_columns_and_none_stretches_the_grid(tmp_path):
    histograms = [([-1, 0, 1], [50, 50])] * 1000
    histograms[332] = [-1, 0, 1, 5e4, 5e4], [50, 50, 0, 1]
    histograms[449] = [-9e30, 0, 1], [60, 40]
    histograms[606] = [-1, 0, 1], [50, 50], {"nonfinite": 3}
    histograms[608] = [], [], {"nonfinite": 100}
    found = columns(tmp_path, histograms, points=10, bins=2)
    assert found["edges"] == [-1, 0, 1]
    assert (found["first_steps"][3], found["steps"][3], found["count"]) == (301, 400, 1000)
    assert (found["max"][3], found["max_steps"][3], found["above"][3]) == (5e4, 333, 1)
    assert (found["min"][4], found["min_steps"][4], found["below"][4]) == (-9e30, 450, 60)
    assert (found["nonfinite"][6], found["nonfinite_steps"][6]) == (103, 607)
    assert (sum(found["above"]), sum(found["below"]), sum(found["nonfinite"])) == (1, 60, 103)
    assert list(map(sum, found["counts"])) == pytest.approx(found["total"])
    assert found["quantiles"]["0.75"] == pytest.approx([0.495] * 10)


@pytest.mark.parametrize(
    ("histogram", "edges"),
    [
        (([0, 1, 1e9, 1e9], [20, 0, 1]), [0, 1]),  # In every step, or in the only one.
        (([0, 0, 1], [1000, 2]), [0, 1]),  # Nearly all are 0.
        (([3, 3], [5]), [2.5, 3.5]),
        (([-1.7e308, 1.7e308], [5]), [-1.7e308, 1.7e308]),
        (([], [], {"nonfinite": 1}), [0, 1]),
    ],
)
def test_the_grid_spans_the_usual_values(tmp_path, histogram, edges):
    found = columns(tmp_path, [histogram], bins=1)
    assert (found["edges"], found["counts"]) == (edges, [[sum(histogram[1])]])


def test_a_column_of_one_histogram_has_its_statistics(tmp_path):
    rng = np.random.default_rng(0)
    samples = [rng.normal(step, 1, 200) for step in range(6)]
    binned = [np.histogram(sample, 3000) for sample in samples]
    found = columns(tmp_path, [(edges, counts) for counts, edges in binned], bins=5)
    for q, quantiles in found["quantiles"].items():
        assert quantiles == pytest.approx(np.quantile(samples, float(q), axis=1), abs=0.003)
    assert found["mean"] == pytest.approx(np.mean(samples, axis=1), abs=0.003)
    expected = [np.histogram(sample, found["edges"])[0] for sample in samples]
    np.testing.assert_allclose(found["counts"], expected, atol=1)


def test_every_step_of_any_run_is_listed_and_gives_each_runs_own_value(tmp_path):
    for name, steps in {"a": range(1, 1001), "b": range(5, 701)}.items():
        rows = [(s, {"t": {"type": "text", "text": f"{name}{s}"}}) for s in steps]
        write_attempt(tmp_path / name, rows)
    web, query = client(tmp_path), {"run": ["a", "b", "gone"], "name": "t"}
    listed = get(web, "steps", **query)
    assert (listed["steps"], list(listed["errors"])) == (list(range(1, 1001)), ["gone"])
    for step, texts in {1: ["a1", None], 351: ["a351", "b351"], 900: ["a900", "b700"]}.items():
        items = get(web, "samples", step=step, **query)["items"]
        assert [item and item["text"] for item in items.values()] == texts


def test_a_file_has_a_fixed_type_and_is_served_in_ranges(tmp_path):
    data = b"<script>alert(1)</script>" + np.random.default_rng(0).bytes(5 * 2**20)
    (tmp_path / "film.mp4").write_bytes(data)
    with start(tmp_path / "runs/a") as run:
        run.write({"v": sl.Video(tmp_path / "film.mp4")})
    web, size = client(tmp_path / "runs"), len(data)
    [item] = get(web, "media", run="a", name="v")["items"]
    whole = web.get(item["url"], headers={"range": "lines=1-2"})
    assert (whole.status_code, whole.content == data) == (200, True)
    assert [whole.headers[key] for key in ("content-type", "x-content-type-options")] == [
        "video/mp4",
        "nosniff",
    ]
    spans = {
        "2-5": (2, 5),
        "7-": (7, size - 1),
        "-3": (size - 3, size - 1),
        "9-99999999": (9, size - 1),
    }
    for wanted, (first, last) in spans.items():
        part = web.get(item["url"], headers={"range": f"bytes={wanted}"})
        assert (part.status_code, part.content == data[first : last + 1]) == (206, True)
        assert part.headers["content-range"] == f"bytes {first}-{last}/{size}"
    assert web.get(item["url"], headers={"range": f"bytes={size}-"}).status_code == 416
    assert web.get("api/image", params={"run": "a", "file": item["file"]}).content == data
    for file, status in {
        "videos/000002.mp4": 404,
        "videos/1.html": 400,
        "manifest.json": 400,
    }.items():
        assert web.get(f"api/file?run=a&file=attempt-0001/{file}").status_code == status


PROMPTS = ["Add 2", "add 3", "Halve 8", "é.*"]
TABLES = {
    "a": {"prompt": PROMPTS, "reward": [0.5, math.nan, None, 2.0], "out": ["x", "y", "z", "w"]},
    "b": {"prompt": PROMPTS, "reward": [4.0, 3.0, 2.0, 1.0], "out": ["x", "y", "needle", "v"]},
    "other": {"prompt": [*PROMPTS[:3], "Double 4"], "reward": [1.0, 3.0, 2.0, 0.0]},
    "shuffled": {"prompt": [PROMPTS[i] for i in (2, 0, 3, 1)], "reward": [3.0, 1.0, 0.0, 2.0]},
    "odd": {
        "chat": [[{"role": "user", "content": "hi\nyou"}, {"role": "bot", "content": "yes"}], None],
        "big": [2**63 - 1, 0],
        "seen": [[sl.Image(np.eye(2), "eye"), sl.Audio([0.5], 8000)], "failed"],
    },
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for name, data in TABLES.items():
        with start(root / name) as run:
            run.write({"t": sl.Table(data)})
    web = client(root)

    def table(*runs, **query):
        items = get(web, "samples", run=runs, name="t", step=0)["items"].values()
        named = {key: [item[key] for item in items] for key in ("file", "time")}
        return get(web, "table", run=runs, **named, **query)

    table.web = web
    return table


@pytest.mark.parametrize(
    ("runs", "query", "rows"),
    [
        (["a"], {"sort": "reward"}, [[0, 3, 1, 2]]),
        (["a"], {"sort": "reward", "descending": 1}, [[3, 0, 1, 2]]),
        (["a"], {"search": "ADD", "sort": "out", "descending": 1}, [[1, 0]]),
        (["a"], {"search": "É.*"}, [[3]]),
        (["a"], {"search": "0.5"}, [[0]]),
        (["a"], {"rows": 3, "offset": 300, "sort": "gone"}, [[3]]),
        (["a", "b"], {"search": "needle"}, [[2], [2]]),
        (["a", "b"], {"search": "needle", "pair": 0}, [[], [2]]),
        (["a", "b"], {"sort": "reward", "side": 1}, [[3, 2, 1, 0]] * 2),
        (["a", "shuffled"], {}, [[0, 1, 2, 3], [1, 3, 0, 2]]),
        (["a", "shuffled"], {"sort": "reward", "side": 1}, [[3, 0, 1, 2], [2, 1, 3, 0]]),
        (["a", "shuffled"], {"search": "0.5"}, [[0], [1]]),
        (["b", "other"], {"sort": "reward"}, [[3, 2, 1, 0], [3, 0, 2, 1]]),
    ],
)
def test_tables_are_searched_and_sorted_and_stay_paired_if_they_share_prompts(
    table, runs, query, rows
):
    assert [part["rows"] for part in table(*runs, **query)["tables"]] == rows


def test_what_paired_tables_share_is_given_once(table):
    page = table("a", "b")
    assert page["shared"]["columns"] == [{"name": "prompt", "kind": "short", "cells": PROMPTS}]
    assert [column["cells"] for column in page["tables"][0]["columns"]] == [
        [0.5, "NaN", None, 2.0],
        ["x", "y", "z", "w"],
    ]


def test_cells_are_readable_and_their_files_are_served(table):
    chat, big, seen = (column["cells"] for column in table("odd")["tables"][0]["columns"])
    assert (chat, big) == (["user: hi\nyou\n\nbot: yes", None], [str(2**63 - 1), "0"])
    assert seen[1] == [{"type": "text", "caption": "failed"}]
    picture, sound = (table.web.get(file["url"]) for file in seen[0])
    assert picture.content == TABLES["odd"]["seen"][0][0].to_png()
    assert (picture.headers["content-type"], sound.headers["content-type"]) == (
        "image/png",
        "audio/wav",
    )
    assert table.web.get(seen[0][0]["url"].replace("row=0", "row=1")).status_code == 404
    assert table("odd", search="EYE")["tables"][0]["rows"] == [0]
