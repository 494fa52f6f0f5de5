"""Which runs are seeds of one config."""

import math

import pytest

from steplog.analysis.seeds import group_labels, in_order, key_groups, seed_groups, swept

NAMING = (
    "seed data_seed trainer.randomSeed output_dir outdir out paths.output_dir logging_dir log-dir "
    "saveDir checkpoint_dir default_root_dir hydra.run.dir name run_name exp_name wandb.name "
    "run_id slurm_job_id date timestamp start_time created_at"
)
SETTINGS = (
    "lr data_dir model_name_or_path model.name optimizer.name dataset_name ckpt_path dropout "
    "output_dim log_every update cutoff_date max_time layout_file model_id"
)


@pytest.mark.parametrize("key", NAMING.split())
def test_a_key_that_only_names_a_run_splits_no_group(key):
    configs = [{"wd": i // 2, key: f"x{i}"} for i in range(4)]
    assert seed_groups(configs) == ["wd=0", "wd=0", "wd=1", "wd=1"]


@pytest.mark.parametrize("key", SETTINGS.split())
def test_a_setting_splits_a_group(key):
    assert seed_groups([{key: "a", "seed": 0}, {key: "b", "seed": 1}]) == [f"{key}=a", f"{key}=b"]


@pytest.mark.parametrize("key", ["name", "exp_name", "wandb.name"])
def test_a_name_that_seeds_share_splits_a_group(key):
    configs = [{key: name, "seed": seed} for name in ("resnet", "vit") for seed in (0, 1)]
    assert seed_groups(configs) == [f"{key}=resnet"] * 2 + [f"{key}=vit"] * 2
    one_run_repeated = [{key: f"run-{seed}", "seed": seed} for seed in (0, 1, 1)]
    assert seed_groups(one_run_repeated) == ["all seeds"] * 3


def test_a_run_without_a_config_is_in_no_group():
    configs = [{"seed": 0, "top": math.nan}, {}, {"seed": 1, "top": float("nan")}]
    assert seed_groups(configs) == ["all seeds", None, "all seeds"]


def test_values_share_a_group_only_if_they_are_equal():
    values = [1, "1", True, "true", None, "", "unset", [1], "[1]", 0.001, "0.001"]
    assert len(set(key_groups([{}, *({"k": value} for value in values)], "k"))) == len(values) + 1
    assert key_groups([{"k": 1}, {"k": 1.0}, {}], "k") == ["k=1", "k=1", "k=unset"]


def test_groups_by_several_keys_are_in_order_of_their_values():
    configs = [{"lr": lr, "wd": wd, "seed": 0} for wd in (None, 0.1) for lr in (0.001, 1e-5)]
    groups = key_groups(configs * 2, "lr", "wd")
    assert list(in_order(groups, configs * 2, ["lr", "wd"])) == [
        f"lr={lr}, wd={wd}" for lr in ("1e-05", "0.001") for wd in ("0.1", "null")
    ]
    tricky = [{"a": "x, b=y", "b": "z"}, {"a": "x", "b": "y, b=z"}]
    assert len(set(key_groups(tricky, "a", "b"))) == 2


def test_a_groups_label_loses_its_keys_before_its_values():
    keys = ["optim.lr", "optim.weight_decay"]
    configs = [dict(zip(keys, values, strict=True)) for values in [(1e-5, 0.01), (0.0003, 0)]]
    groups = in_order(key_groups(configs, *keys), configs, keys)
    assert group_labels(groups, keys, 40) == list(groups)
    assert group_labels(groups, keys, 28)[0] == "lr=1e-05, weight_decay=0.01"
    assert group_labels(groups, keys, 12) == ["1e-05, 0.01", "0.0003, 0"]


def test_the_swept_keys_are_settings_then_seeds_then_names():
    configs = [{"output_dir": f"o{i}", "seed": i, "lr": i, "same": 0} for i in (1, 2)]
    assert swept([*configs, {}]) == ["lr", "seed", "output_dir"]
    assert swept([configs[0], {}]) == ["lr", "same", "seed", "output_dir"]
