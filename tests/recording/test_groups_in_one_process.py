import pytest
from single import Total, in_thread, start, stored

import steplog as sl


def test_training_and_validation_do_not_leak_into_each_other(tmp_path):
    run = start(tmp_path, log_every=2)
    sl.log_averaged("loss", 1.0)
    run.step()
    with sl.group("val") as val:
        sl.log_averaged("loss", lambda: 50.0)
    sl.log_averaged("loss", 3.0)
    run.step()
    assert val.compute() == val.compute() == {"loss": 50}
    assert stored(run) == {"loss": {2: 2}, "val/loss": {1: 50}}


def test_nested_groups_join_their_names(tmp_path):
    run = start(tmp_path)
    with sl.group("val") as outer:
        sl.log_summed("n", 1)
        with sl.group("a") as diverted:
            sl.log_summed("n", 10)
        with sl.group("b", divert=False):
            sl.log_summed("n", 100)
    assert (outer.compute(), diverted.compute()) == ({"n": 101}, {"n": 10})
    assert stored(run) == {"val/n": {0: 101}, "val/a/n": {0: 10}, "val/b/n": {0: 100}}


def test_an_epoch_group_feeds_the_steps_too(tmp_path):
    run = start(tmp_path)
    with sl.group("epoch", divert=False):
        for value in (1.0, 3.0):
            sl.log_averaged("loss", value)
            sl.log_meter("own", Total, value=value)
            run.step()
    each = {1: 1, 2: 3}
    assert stored(run) == {"loss": each, "own": each, "epoch/loss": {2: 2}, "epoch/own": {2: 4}}


def test_each_entry_starts_empty_whatever_reset_says(tmp_path):
    run = start(tmp_path)
    for _ in range(2):
        run.step()
        with sl.group("val") as val:
            sl.log_summed("n", 5, reset=False)
    assert stored(run) == {"val/n": {1: 5, 2: 5}}
    assert val.compute() == {"n": 5}


def test_a_group_left_by_an_exception_stores_nothing(tmp_path):
    run = start(tmp_path)
    val = sl.group("val")

    def validate():
        with val:
            sl.log_summed("n", 5)
            raise KeyError

    with pytest.raises(KeyError):
        validate()
    with pytest.raises(RuntimeError, match="left by an exception"):
        val.compute()
    sl.log_summed("n", 1)
    run.step()
    assert stored(run) == {"n": {1: 1}}


def test_a_group_works_without_a_run():
    with sl.group("val") as val:
        for hit in (1, 0, 0, 0, 0):
            sl.log_averaged("accuracy", hit)
        sl.log_gathered("text", "a")
        with pytest.raises(RuntimeError, match="after the with block"):
            val.compute()
    assert val.compute() == {"accuracy": 0.2, "text": ["a"]}


def test_a_group_diverts_only_its_own_thread(tmp_path):
    run = start(tmp_path)
    with sl.group("val"):
        in_thread(lambda: sl.log_summed("n", 1))
        sl.log_summed("n", 10)
    run.step()
    assert stored(run) == {"n": {1: 1}, "val/n": {0: 10}}


def test_replicated_changes_nothing_on_one_rank(tmp_path):
    run = start(tmp_path)
    with sl.replicated(None), sl.replicated([0]):
        sl.log_summed("n", 5)
    sl.log_summed("n", 1)
    run.step()
    assert stored(run) == {"n": {1: 6}}


def test_a_familiar_name_follows_its_own_thread_into_and_out_of_a_group(tmp_path):
    run = start(tmp_path)

    def validate():
        with sl.group("val"):
            sl.log_averaged("x", 9.0)
            sl.log_averaged("x", 9.0)
            in_thread(lambda: sl.log_averaged("x", 3.0))

    sl.log_averaged("x", 1.0)
    in_thread(validate)
    sl.log_averaged("x", 2.0)
    run.step()
    assert stored(run) == {"x": {1: 2}, "val/x": {0: 9}}
