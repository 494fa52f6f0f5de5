"""Parts, executors and rounds, as the author of a runner meets them."""

import numpy as np
import pytest
import torch

import steplog as sl
from steplog.runners import (
    BaseRunner,
    GenericModelPart,
    GraphExecutor,
    ModelPart,
    evaluate,
    value,
)


class Source(GenericModelPart):
    takes_input = True


class Layer(GenericModelPart):
    has_weights = True
    data_id = "gold"

    def __init__(self, below):
        self.below = below

    @value
    def doubled(self, context):
        return context.model(context.feed.get("x", context.batch)) * 2

    @value
    def loss(self, context):
        return context[self.doubled].mean()


class Doubling(BaseRunner):
    """Feeds each session its own last answer, for `rounds` rounds."""

    class Executable(BaseRunner.Executable):
        last, taken = None, 0

        def next_to_execute(self):
            fetches, _ = super().next_to_execute()
            return fetches, self.executor.feeds(self.last) if self.last else []

        def collect_results(self, results):
            self.last, self.taken = [each["doubled"] for each in results], self.taken + 1
            if self.taken == self.executor.rounds:
                losses = [results[0]["loss"]] if self.compute_losses else []
                self.set_result(sum(self.last), losses, None, None, None)

    def __init__(self, name, decoder, rounds=1, feeds=lambda last: [{"x": x} for x in last]):
        super().__init__(name, decoder)
        self.rounds, self.feeds = rounds, feeds

    @property
    def fetches(self):
        return {"doubled": self.decoder.doubled, "loss": self.decoder.loss}

    @property
    def loss_names(self):
        return ["loss"]


def test_an_executor_finds_its_parts_through_any_depth_and_cycles():
    source = Source()
    inner = Layer([source])
    outer = Layer({"inner": inner})
    source.back = outer
    runner = Doubling("out", outer)
    assert runner.feedables == {source}
    assert runner.parameterizeds == {inner, outer}
    assert all(hasattr(runner, name) for name in runner.dependencies)
    assert runner.decoder_data_id == "gold"
    assert Doubling("out", source).decoder_data_id is None


def test_an_executor_must_say_what_it_fetches():
    with pytest.raises(TypeError, match="fetches"):
        GraphExecutor(set())


def test_a_model_in_place_of_a_part_is_refused_with_the_cure():
    with pytest.raises(TypeError, match=r"ModelPart\(\)"):
        Doubling("out", torch.nn.Identity())


def test_an_executable_is_the_subclasss_and_has_no_result_until_it_sets_one():
    runner = Doubling("out", Layer(None))
    executable = runner.get_executable(compute_losses=False, summaries=False, num_sessions=2)
    assert isinstance(executable, Doubling.Executable)
    assert (executable.executor, executable.result) == (runner, None)
    assert executable.next_to_execute() == ({"doubled": runner.decoder.doubled}, [])
    executable.collect_results([{"doubled": np.ones(1)}] * 2)
    assert executable.result.outputs.tolist() == [2]


def test_each_session_gets_its_own_feeds_over_many_rounds():
    runner = Doubling("out", Layer(None), rounds=3)
    found = evaluate([lambda x: x, lambda x: x * 5], [1.0, 2.0], runner)
    assert found.outputs["out"].tolist() == [2**3 + 10**3, 2 * (2**3 + 10**3)]


def test_a_round_runs_each_session_once_for_all_unfinished_executables():
    calls, layer = [], Layer(None)
    runners = [Doubling("short", layer), Doubling("long", layer, rounds=3)]
    found = evaluate(lambda x: calls.append(1) or x, [1.0], runners)
    assert (found.outputs["short"][0], found.outputs["long"][0], len(calls)) == (2, 8, 3)


def test_an_executable_that_never_ends_meets_the_bound():
    runner = Doubling("out", Layer(None), rounds=6)
    with pytest.raises(RuntimeError, match=r"Doubling has not ended after 5 rounds.*max_rounds"):
        evaluate(abs, [1.0], runner, max_rounds=5)
    assert evaluate(abs, [1.0], runner, max_rounds=6).outputs["out"].tolist() == [64]


@pytest.mark.parametrize("feeds", [lambda last: [{}], lambda last: {"x": 1, "y": 2}])
def test_a_feed_list_of_the_wrong_length_is_refused(feeds):
    with pytest.raises(ValueError, match=r"Doubling.*for 2 session.*one dict for each"):
        evaluate([abs, abs], [1.0], Doubling("out", Layer(None), 2, feeds))


def test_two_runners_cannot_feed_one_key_differently():
    runners = [Doubling(name, Layer(None), rounds=2) for name in "ab"]
    with pytest.raises(ValueError, match="another runner feeds"):
        evaluate(abs, [1.0], runners)


def test_a_value_that_needs_itself_is_named():
    class Loop(Layer):
        @value
        def doubled(self, context):
            return context[self.loss]

    with pytest.raises(RuntimeError, match=r"Loop\.doubled depends on itself"):
        evaluate(abs, [1.0], Doubling("out", Loop(None)))


class Summarising(BaseRunner):
    class Executable(BaseRunner.Executable):
        def collect_results(self, results):
            logits = results[0]["logits"]
            picture = {"picture": np.zeros((2, 2), np.uint8)} if 3 in logits else None
            self.set_result(logits, [], {"mean": logits.mean()}, {"spread": logits}, picture)

    @property
    def fetches(self):
        return {"logits": self.decoder.logits}


def test_summaries_are_stored_with_the_group(tmp_path):
    with sl.Run(tmp_path, loggers=[], health=False) as run:
        run.step(to=7)
        found = evaluate(abs, [1.0, 2.0, 3.0], Summarising("s", ModelPart()), batch_size=2)
    assert found.summaries["s/mean"] == 2
    stored = sl.open_run(tmp_path)
    mean = stored.series("val/s/mean")
    assert (mean.steps.tolist(), mean.values.tolist()) == ([7], [2])
    (spread,), (picture,) = (stored.series(f"val/s/{n}").values for n in ("spread", "picture"))
    assert (spread.count, spread.sum, picture.width) == (3, 6, 2)
