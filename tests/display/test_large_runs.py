"""Runs with more keys, more series or longer names than there is room for."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest

import steplog as sl
from steplog.display.sparkline import sparkline


def output(cli, what):
    if what == "notebook":
        return sl.open_run("runs/a")._repr_html_()
    if what == "report":
        cli("report", "runs")
        return re.search("<main>.*</main>", Path("report.html").read_text("utf-8"), re.DOTALL)[0]
    result = cli(what, "runs/a" if what == "show" else "runs")
    return result.stdout + result.stderr


@pytest.mark.parametrize("what", ["ls", "show", "report", "notebook"])
def test_a_huge_mapping_in_a_config_is_counted_and_hides_no_other_key(cli, store, what):
    arguments = {f"option{i}": 1 for i in range(150)}
    labels = {i: f"class {i}" for i in range(22_000)}
    store("runs/a", config={"model": {"id2label": labels, "depth": 12}, "args": arguments})
    store("runs/b", config={"model": {"depth": 24}})
    text = output(cli, what)
    assert "21,995 more keys of model.id2label" in text
    assert set(re.findall(r"id2label\.(\d+)", text)) == set("01234")
    assert all(key in text for key in ("model.depth", "args.option149"))


def test_show_bounds_a_flat_config_and_a_long_value(cli, store):
    store("run", config={"classes": list(range(22_000))} | {f"key{i}": i for i in range(2000)})
    text = cli("show", "run").stdout
    assert "1,501 more keys" in text
    assert text.count("\n") < 530


@pytest.mark.parametrize("what", ["show", "notebook"])
@pytest.mark.parametrize("pattern", ["layers/{}/norm", "train/m{}", "class_{}/loss", "acc/{1}"])
def test_the_main_series_are_shown_among_600(cli, store, what, pattern):
    words = (str(i).translate(str.maketrans("0123456789", "abcdefghij")) for i in range(600))
    crowd = [pattern.format(*pair) for pair in enumerate(words)]
    store("runs/a", {name: [1] for name in (*crowd, "train/loss", "val/bleu")})
    text = output(cli, what)
    assert all(name in text for name in ("train/loss", "val/bleu", crowd[0]))
    assert crowd[-1] not in text


def test_a_report_charts_the_loss_among_600_series(cli, store):
    store("runs/a", {name: [1] for name in (*(f"train/m{i}" for i in range(600)), "train/loss")})
    headings = re.findall("<h3>(.*?)</h3>", output(cli, "report"))
    assert (len(headings), headings[-1]) == (60, "train/loss")


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_long_names_that_differ_in_the_middle_stay_different(cli, store, on_terminal, locale):
    names = [f"{'very_long_name_' * 4}{word}{'_and_its_ending' * 4}" for word in ("red", "blue")]
    for name in names:
        store(
            f"runs/{name}", {n: [1] for n in names}, config={"out": name} | dict.fromkeys(names, 1)
        )
    for command, count in (("ls", 1), ("show", 2)):
        assert all(name in cli(command, "runs").stdout for name in names)
        text = on_terminal(command, "runs", LC_ALL=locale, NO_COLOR="1", COLUMNS="100")
        cut = [line.split()[0] for line in text.splitlines()[1:] if re.search(r"…|\.\.", line)]
        assert [sum(word in name for name in cut) for word in ("red", "blue")] == [count, count]
        assert names[0] not in cut


@pytest.mark.parametrize("what", ["show", "report", "notebook"])
def test_of_too_many_series_the_unusual_ones_come_first(cli, store, what):
    rng = np.random.default_rng(0)
    series = {f"norm/layer_{i}": rng.lognormal(0, 0.1, 80).tolist() for i in range(150)}
    series["norm/layer_141"][50:] = [1000 + step % 3 for step in range(30)]
    series["norm/layer_120"][70] = math.nan
    store("runs/a", {"note": ["text"]} | series)
    assert re.findall(r"norm/layer_(\d+)", output(cli, what))[:3] == ["141", "120", "0"]


@pytest.mark.parametrize("points", [100, 400, 4000])
def test_a_sparkline_makes_no_spikes_of_noise(store, points):
    rng, steps = np.random.default_rng(0), np.arange(points)
    store("runs/a", {"y": (10 * (steps >= points // 2) + rng.normal(0, 0.5, points)).tolist()})
    line = sparkline(sl.open_run("runs/a").series("y"), 20, "01234567")
    assert set(line[:10]) <= set("01")
    assert set(line[10:]) <= set("67")
    assert sum(a != b for a, b in itertools.pairwise(line)) <= 8
