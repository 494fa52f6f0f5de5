import pytest
from simulated import World

from steplog.merging.protocol.messages import Release, Restart, Write
from steplog.merging.protocol.outputs import Begun, Restarted
from steplog.meters import Kind


def steps(rank, *values):
    for value in values:
        rank.log("x", value)
        rank.step()


def test_nothing_is_stored_before_every_rank_has_passed_the_step():
    world = World(2)
    steps(world.ranks[0], 1.0, 1.0)
    steps(world.ranks[1], 3.0)
    world.deliver()
    assert world.series("x") == {1: 2.0}


def test_a_closed_rank_holds_up_nobody():
    world = World(2)
    steps(world.ranks[0], 1.0, 1.0)
    steps(world.ranks[1], 3.0)
    world.ranks[1].close()
    world.deliver()
    assert world.series("x") == {1: 2.0, 2: 1.0}


@pytest.mark.parametrize("dense", [False, True])
def test_incomplete_steps_are_stored_provisionally_after_ten_seconds_and_again_on_commit(dense):
    world = World(3, dense=dense)
    for rank in world.ranks:
        steps(rank, *[float(rank.rank)] * 2)
    world.deliver(world.ranks[0], world.ranks[2])
    world.advance(9.9)
    assert not world.rows(provisional=True)
    world.advance(0.2)
    assert world.series("x", provisional=True) == {1: 1.0, 2: 1.0}
    assert [rows.missing for rows in world.rows(provisional=True)] == [(1,)]
    assert "rank 1" in "".join(world.warnings.values())
    world.deliver()
    assert world.series("x") == {1: 1.0, 2: 1.0}
    assert [rows.missing for rows in world.rows()] == [()]


def test_provisional_rows_do_not_count_twice_in_totals():
    world = World(2)
    for _ in range(3):
        for rank in world.ranks:
            rank.log("n", 10, kind=Kind.SUM, reset=False)
            rank.step()
        world.deliver(world.ranks[0])
        world.advance(11)
    assert world.series("n", provisional=True) == {1: 10, 2: 20, 3: 30}
    world.deliver()
    assert world.series("n") == {1: 20, 2: 40, 3: 60}


def test_a_rank_that_lags_by_the_timeout_is_dropped_and_counts_again_when_it_returns():
    world = World(2, timeout=30)
    fast, slow = world.ranks
    steps(fast, 1.0, 1.0)
    world.deliver()
    world.advance(32)
    assert world.series("x") == {1: 1.0, 2: 1.0}
    assert [rows.missing for rows in world.rows()] == [(1,)]
    assert any("without rank 1" in message for message in world.warnings.values())

    steps(slow, 9.0, 9.0, 3.0)
    steps(fast, 1.0)
    world.deliver()
    assert world.series("x") == {1: 1.0, 2: 1.0, 3: 2.0}
    assert world.rows()[-1].missing == ()


def test_a_dropped_rank_that_stays_one_message_behind_counts_again():
    world = World(2, timeout=30)
    fast, slow = world.ranks
    steps(fast, 1.0)
    world.deliver()
    world.advance(32)
    steps(slow, 3.0)
    for _ in range(3):
        steps(fast, 1.0)
        world.deliver(fast)
        steps(slow, 3.0)
        world.deliver(slow)
    assert world.series("x")[4] == 2.0


def test_the_askers_are_told_whom_they_wait_for():
    world = World(4)
    for rank in world.ranks[:2]:
        steps(rank, 1.0)
    world.ranks[1].ask("compute")
    world.deliver()
    world.advance(6)
    assert [answer.awaited for answer in world.answers()] == [(2, 3)]


def test_a_jump_ends_the_window_that_it_crosses():
    world = World(1, log_every=100)
    for to in (60, 120, 180, 310):
        world.ranks[0].log("n", 1, kind=Kind.SUM)
        world.ranks[0].step(to)
    world.finish()
    assert world.series("n") == {120: 2, 310: 2}


def test_a_rate_is_on_rank_0s_clock():
    world = World(2, log_every=2)
    for rank, seconds in zip(world.ranks, (0.5, 7.0), strict=True):
        for _ in range(2):
            rank.log("tokens", 100, kind=Kind.RATE)
            rank.step(seconds=seconds)
    world.finish()
    assert world.series("tokens") == {2: 400.0}


def test_the_lowest_ranks_kind_wins_a_conflict_whoever_came_first():
    world = World(2, log_every=2)
    low, high = world.ranks
    high.log("x", 50.0, kind=Kind.SUM)
    low.step(), high.step()
    world.deliver()
    low.log("x", 1.0)
    high.log("x", 50.0, kind=Kind.SUM)
    low.step(), high.step()
    world.finish()
    assert world.series("x") == {2: 1.0}
    assert "as average on rank 0 but as sum on rank 1" in world.warnings["conflict x"]


def test_rows_list_higher_priority_first_then_the_lowest_ranks_order():
    world = World(2)
    low, high = world.ranks
    for name in "cba":
        high.log(name, 1.0)
    high.log("first", 1.0, priority=101)
    for name in "ab":
        low.log(name, 1.0)
    low.step(), high.step()
    world.deliver(high)
    world.deliver(low)
    assert list(world.rows()[0].values[0]) == ["first", "a", "b", "c"]


@pytest.mark.parametrize("loggers", [(0, 1, 2, 3), (1, 2), (3,)])
def test_nested_replicas_count_once_whichever_of_them_log(loggers):
    world = World(8)
    for rank in world.ranks:
        base, place = rank.rank // 4 * 4, rank.rank % 4  # two meshes of 2 x 2
        if place in loggers:
            cross = {base + other for other in (place, place ^ 1, place ^ 2)}
            rank.log("n", 5, kind=Kind.SUM, replicas=cross, nested=True)
        rank.step()
    world.finish()
    assert world.series("n") == {1: 10}


def test_the_lowest_rank_wins_a_write_and_a_lone_writer_is_kept():
    world = World(3)
    for rank in reversed(world.ranks):
        rank.push(Write(0, 0, 0.0, {"lr": rank.rank, f"only {rank.rank}": 1}))
        world.deliver(rank)
    world.finish()
    written = [
        item for out in world.outputs if isinstance(out, Write) for item in out.values.items()
    ]
    assert sorted(written) == [("lr", 0), ("only 0", 1), ("only 1", 1), ("only 2", 1)]


def test_a_restart_waits_for_all_ranks_and_abandons_no_step_before_it():
    world = World(2)
    for rank in world.ranks:
        steps(rank, 10.0, 10.0, 10.0)
        rank.push(Restart(1))
        rank.at, rank.clock = 1, 0.0
        steps(rank, 20.0)
    world.deliver(world.ranks[0])
    assert not world.rows()
    world.finish()
    kinds = [out for out in world.outputs if isinstance(out, Begun | Restarted)]
    assert kinds == [Begun(None, None), Restarted(1), Begun(1, None)]
    assert [rows.steps.tolist() for rows in world.rows()] == [[1, 2, 3], [2]]


def test_a_rank_that_forgets_to_resume_cannot_hide_the_earlier_attempt():
    world = World(2, timeout=30)
    resumed, forgetful = world.ranks
    resumed.push(Restart(100))
    resumed.at = 100
    steps(resumed, 1.0)
    steps(forgetful, 9.0)
    world.deliver()
    world.advance(11)
    assert "load_state_dict" in "".join(world.warnings.values())
    world.advance(30)
    assert [out for out in world.outputs if isinstance(out, Begun)] == [Begun(100, None)]
    assert world.series("x") == {101: 1.0}
    assert not world.rows(provisional=True)


def test_a_group_that_one_rank_leaves_by_an_exception_stores_nothing():
    world = World(2)
    for rank in world.ranks:
        rank.enter("val")
        rank.log("x", 1.0)
        rank.leave(failed=rank.rank == 1)
    world.ranks[0].ask("group")
    world.finish()
    assert not world.rows()
    assert world.answers()[0].error == "rank 1 left it by an exception"


def test_a_groups_result_is_kept_until_every_rank_has_released_it():
    world = World(2)
    for rank in world.ranks:
        rank.enter("val")
        rank.log("x", float(rank.rank))
        rank.leave()
    first, second = world.ranks
    first.push(Release(first.group))
    world.deliver()
    second.ask("group")
    second.push(Release(second.group))
    world.deliver()
    assert world.computed() == {"x": 0.5}
    second.ask("group")
    world.deliver()
    assert world.answers()[-1].error


def evaluate(rank):
    rank.enter("val")
    rank.log("x", 1, kind=Kind.SUM)
    rank.leave()


def test_a_provisional_group_waits_for_the_restart_that_came_before_it():
    world = World(2)
    fast, slow = world.ranks
    fast.restart(7)
    evaluate(fast)
    world.deliver()
    world.advance(11)
    assert not world.rows(provisional=True)
    slow.restart(7)
    world.deliver()
    world.advance()
    assert world.series("val/x", provisional=True) == {7: 1}


def test_a_group_that_waits_for_a_dropped_rank_is_stored_before_the_restart():
    world = World(2, timeout=30)
    fast, _ = world.ranks
    fast.step(4)
    world.deliver()
    world.advance(20)
    evaluate(fast)
    fast.restart(2)
    world.deliver()
    world.advance(12)
    *_, row, restarted = world.outputs
    assert (row.values, row.provisional, restarted) == ([{"val/x": 1}], False, Restarted(2))


def test_what_a_dropped_rank_writes_on_abandoned_steps_stays_out_of_the_next_attempt():
    world = World(2, timeout=30)
    fast, slow = world.ranks
    fast.restart(2)
    world.deliver()
    world.advance(32)
    for step in (2, 3):
        slow.step(step)
        slow.push(Write(step, step, 0.0, {"score": 1}))
    world.finish()
    assert [out.step for out in world.outputs if isinstance(out, Write)] == [2]


def test_giving_a_rank_up_names_the_first_step_that_lacks_it():
    world = World(2, timeout=5)
    for rank, steps in zip(world.ranks, (9, 3), strict=True):
        for _ in range(steps):
            rank.step()
    world.deliver()
    world.advance(7)
    assert "without rank 1: step 4 has waited" in world.warnings["dropped [1]"]
