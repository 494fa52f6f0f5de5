"""Which names make a family."""

import pytest

from steplog.analysis.families import families, place

PARTS = "self_attention.query_key_value.weight", "mlp.fc1.weight", "mlp.fc2.bias", "norm"
TRAIN = "loss", "lr", "grad_norm", "ppl", "top1", "top5", "tokens", "epoch", "z_loss", "step_time"
TRAIN += "loss_1", "loss_2"


def spread(template, parts=PARTS, count=6):
    return [template.format(i=i, part=part) for i in range(count) for part in parts]


@pytest.mark.parametrize(
    ("template", "pattern", "unnumbered"),
    [
        ("grad_norm/layer_{i}/{part}", "grad_norm/*", "grad_norm/embedding"),
        ("layers/grad_norm/blocks.{i}.{part}", "layers/grad_norm/*", "layers/grad_norm/head"),
        ("gradients/model.layers.{i}.{part}", "gradients/*", "gradients/lm_head.weight"),
        ("grad_2.0_norm/net.{i}.{part}", "grad_2.0_norm/*", "grad_2.0_norm/head.bias"),
        ("train/model.layers.{i}.{part}", "train/*", "train/model.embed.weight"),
        ("stats/blocks.{i}.{part}/grad_norm", "stats/*/grad_norm", "stats/head/grad_norm"),
        ("model.layers.{i}.{part}", "*", "lm_head.weight"),
    ],
)
def test_all_layers_of_a_model_are_one_family_in_the_order_given(template, pattern, unnumbered):
    members = [unnumbered, *reversed(spread(template))]
    others = [f"train/{name}" for name in TRAIN] + ["loss", "grad_norm/total"]
    assert families(others[:5] + members + others[5:]) == {pattern: members}


@pytest.mark.parametrize(
    ("template", "parts", "pattern"),
    [
        ("actor/{i}/{part}", ("return", "length"), "actor/*/{part}"),
        ("task_{i}/{part}", ("loss", "acc"), "task_*/{part}"),
        ("train/layer_{i}_{part}", ("grad_norm", "act_rms"), "train/layer_*_{part}"),
        ("weights/layers.{i}.fc/{part}", ("mean", "std"), "weights/*/{part}"),
        ("model.layers.{i}.fc.{part}", ("grad_norm", "weight_norm"), "*.{part}"),
        ("system/gpu{i}/{part}", ("memory", "busy"), "system/gpu*/{part}"),
    ],
)
def test_different_measures_are_different_families(template, parts, pattern):
    expected = {pattern.format(part=part): spread(template, [part]) for part in parts}
    assert families([*spread(template, parts), "actor/mean/return", "train/loss"]) == expected


def test_unrelated_series_and_a_few_numbered_ones_are_no_family():
    names = [f"{folder}/{name}" for folder in ("train", "val") for name in TRAIN]
    assert families([*names, *(f"eval/bleu{n}" for n in (1, 2, 3, 4))]) == {}


def test_the_layers_of_a_watched_model_need_no_numbers():
    names = [f"critic/{stat}/{part}" for stat in ("grad_norm", "activation_max") for part in "ab"]
    assert families(names) == {
        "critic/grad_norm/*": names[:2],
        "critic/activation_max/*": names[2:],
    }


def test_a_members_place_is_what_the_pattern_leaves_open():
    assert place("grad_norm/layer_1/fc.weight", "grad_norm/*") == "layer_1/fc.weight"
    assert place("actor/3/return", "actor/*/return") == "3"
    assert place("train/layer_3_rms", "train/layer_*_rms") == "layer_3_rms"
