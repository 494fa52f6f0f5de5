import math

import numpy as np
import pytest
import torch
from single import start, stored

import steplog as sl
from steplog.meters import Kind
from steplog.recording.blocks import ValueBlock

NAMES = [f"layers/{index}" for index in range(700)]


@pytest.mark.parametrize(
    ("kind", "merge"),
    [
        (Kind.AVERAGE, np.mean),
        (Kind.MAX, np.max),
        (Kind.SUM, np.sum),
        (Kind.NORM, np.linalg.norm),
    ],
)
def test_a_block_is_merged_as_its_elements_would_be(tmp_path, kind, merge):
    table = np.random.default_rng(0).normal(size=(5, 2, len(NAMES)))
    run, block, buffer = (
        start(tmp_path),
        ValueBlock(NAMES, kind),
        torch.empty(700, dtype=torch.float64),
    )
    for micro_batches in table:
        for values in micro_batches:
            block.log(buffer.copy_(torch.from_numpy(values)))
        run.step()
        run.flush()
    points = stored(run)
    assert list(points) == NAMES
    found = [list(points[name].values()) for name in NAMES]
    np.testing.assert_allclose(np.transpose(found), merge(table, axis=1), rtol=1e-12)


def test_a_block_follows_groups_and_runs_and_refuses_another_shape(tmp_path):
    block = ValueBlock(["a", "b"])
    for folder in "xy":
        run = start(tmp_path / folder)
        block.log(torch.tensor([1, 2]))
        with sl.group("val", divert=False):
            block.log(torch.tensor([3.0, 4.0], requires_grad=True))
        with pytest.raises(ValueError, match=r"shape \(2,\), got \(3,\)"):
            block.log(torch.ones(3))
        run.step()
        assert stored(run) == {"a": {1: 2}, "b": {1: 3}, "val/a": {0: 3}, "val/b": {0: 4}}


@pytest.mark.parametrize("weight", [1.0, 3, torch.tensor(2.0)])
def test_a_wide_dict_of_floats_and_tensors_keeps_each_value_and_the_order(tmp_path, weight):
    sorts = [
        float,
        lambda x: torch.tensor(float(x), requires_grad=True),
        lambda x: torch.tensor(float(x)),
        lambda x: torch.tensor([x]),
    ]
    names = [f"m{index}" for index in range(2400)]
    run = start(tmp_path)
    for step in range(1, 4):
        values = [math.nan if step == 3 and i in (1, 2, 4) else step + i for i in range(2400)]
        sl.log_dict({name: sorts[i % 4](values[i]) for i, name in enumerate(names)}, weight)
        run.step()
    points = stored(run)
    assert list(points) == names
    assert [points[name][2] for name in names] == list(range(2, 2402))
    assert [event.name for event in sl.open_run(tmp_path).events()] == ["m1", "m2", "m4"]
