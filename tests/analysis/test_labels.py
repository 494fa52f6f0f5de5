"""Labels fit their width, and different ones never look alike."""

import re

from hypothesis import given
from hypothesis import strategies as st

from steplog.analysis.labels import distinct, label, natural, shorten


def test_a_label_is_the_name_else_the_folder(tmp_path, monkeypatch):
    assert label("baseline", "runs/a") == "baseline"
    assert label(None, "runs/a/") == label("", "s3://bucket/runs/a") == "a"
    monkeypatch.chdir(tmp_path)
    assert label(None, ".") == tmp_path.name


def test_runs_of_one_name_go_by_their_paths():
    assert distinct(["a", "b", "a"], ["x/a", "x/b", "y/a"]) == ["x/a", "b", "y/a"]
    assert distinct(["a", "a"], ["sweep/x/a", "sweep/y/a"]) == ["x/a", "y/a"]
    assert distinct(["a", "a", "b"], ["a", "b", "c"]) == ["a", "b", "c"]


def test_numbers_in_names_sort_by_their_size():
    names = ["lr0", "lr0.0001", "lr0.001", "lr0.25", "lr0.3", "lr2", "lr10", "v1.9", "v1.10"]
    assert sorted(names, key=natural, reverse=True) == names[::-1]


def test_what_fits_is_left_alone():
    assert shorten(["train/loss", "val/loss", ""], 10) == ["train/loss", "val/loss", ""]


def test_a_sweep_keeps_the_settings_that_differ():
    ends = [f"wd{wd}_seed{seed}" for wd in (0.1, 0.01) for seed in (0, 1)]
    labels = [f"llama_finetune_on_everything_{end}" for end in ends]
    assert shorten(labels, 16) == [f"…{end}" for end in ends]


def test_600_series_keep_their_layer_and_part():
    parts = "self_attention.query_key_value", "self_attention.dense", "mlp.dense_h_to_4h"
    keys = [(i, part, end) for i in range(100) for part in parts for end in ("weight", "bias")]
    short = shorten([f"grad_norm/layer_{i}/{part}.{end}" for i, part, end in keys], 32)
    assert len(set(short)) == 600
    for text, (i, _, end) in zip(short, keys, strict=True):
        assert len(text) <= 32
        assert f"layer_{i}/" in text
        assert text.endswith(end)


def test_labels_of_one_long_word_keep_the_letters_that_differ():
    labels = [f"{'x' * 40}{letter}{'y' * 40}" for letter in "ab"]
    assert shorten(labels, 7) == ["…xxayy…", "…xxbyy…"]


@given(st.lists(st.text("ab1_/…#\n", max_size=30), max_size=40), st.integers(4, 20))
def test_any_labels_fit_and_stay_as_different_as_they_were(labels, width):
    short = shorten(labels, width)
    assert all(len(text) <= width for text in short)
    assert len(set(short)) == len(set(labels)) == len(set(zip(labels, short, strict=True)))


def test_all_labels_lose_the_same_words_and_numbers_stay_whole():
    keys = [(lr, wd) for lr in (0.01, 0.0003, 1e-5) for wd in (0, 0.01)]
    labels = [f"llama_sft_lr{lr}_cosine_wd{wd}_seed{s}" for lr, wd in keys for s in (0, 1)]
    assert shorten(labels, 28)[::2] == [f"…lr{lr}_…wd{wd}_seed0" for lr, wd in keys]
    for text, (lr, wd) in zip(shorten(labels, 16)[::2], keys, strict=True):
        assert re.findall(r"[0-9][-.e0-9]*", text) == [str(lr), str(wd), "0"]
