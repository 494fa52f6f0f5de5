import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import steplog as sl
from steplog.runners import Evaluation, ExecutionResult, evaluate, reduce_execution_results


def result(outputs=(), losses=(), scalars=None, histograms=None, images=None, **more):
    return ExecutionResult(outputs, losses, scalars, histograms, images, **more)


def test_losses_are_weighted_by_the_outputs_of_their_batch():
    reduced = reduce_execution_results([result([0, 1, 2, 3], [1.0]), result([4], [6.0])])
    assert (reduced.outputs, reduced.losses, reduced.weight) == ([0, 1, 2, 3, 4], [2.0], 5)


def test_a_given_weight_replaces_the_number_of_outputs():
    batches = [result([0], [2.0], {"x": 2}, weight=10), result([1], [1.0], {"x": 1}, weight=100)]
    reduced = reduce_execution_results(batches)
    assert [*reduced.losses, reduced.scalar_summaries["x"]] == pytest.approx([120 / 110] * 2)


def test_a_result_without_outputs_weighs_one():
    assert reduce_execution_results([result([], [1.0]), result(None, [3.0])]).losses == [2.0]


def test_results_without_losses_do_not_dilute_the_loss():
    assert reduce_execution_results([result([0, 1]), result([2], [3.0])]).losses == [3.0]


def test_a_batch_of_weight_zero_does_not_count_but_a_nan_does():
    nothing, nan = result([0], [math.nan], weight=0), result([0], [math.nan])
    assert reduce_execution_results([nothing, result([1], [3.0])]).losses == [3.0]
    assert math.isnan(reduce_execution_results([nan, result([1], [3.0])]).losses[0])


def test_no_results_reduce_to_an_empty_one():
    reduced = reduce_execution_results([])
    assert (reduced.outputs, reduced.losses, reduced.scalar_summaries) == ([], [], None)


def test_outputs_of_one_shape_make_an_array_and_ragged_ones_a_list():
    even = reduce_execution_results([result(np.ones((2, 3))), result(torch.zeros(1, 3))]).outputs
    assert even.tolist() == [[1] * 3, [1] * 3, [0] * 3]
    ragged = reduce_execution_results([result(np.ones((2, 3))), result(np.ones((1, 2)))]).outputs
    assert isinstance(ragged, list)
    assert [len(each) for each in ragged] == [3, 3, 2]


def test_a_summary_of_only_the_second_batch_is_kept():
    picture = sl.Image(np.zeros((2, 2), np.uint8))
    second = result([1], [], {"s": 4.0}, {"h": np.array([1.0, 3.0])}, {"i": picture})
    reduced = reduce_execution_results([result([0]), second])
    assert reduced.scalar_summaries == {"s": 4.0}
    assert reduced.histogram_summaries["h"].mean == 2.0
    assert reduced.image_summaries == {"i": picture}


def test_histograms_merge_whatever_their_bins():
    binned = sl.Histogram([0, 1, 2], [1, 2], sum=3.5)
    same = reduce_execution_results([result(histograms={"h": binned})] * 2).histogram_summaries
    assert list(same["h"].counts) == [2, 4]
    mixed = [result(histograms={"h": each}) for each in (binned, torch.tensor([10.0, math.nan]))]
    merged = reduce_execution_results(mixed).histogram_summaries["h"]
    assert (merged.count, merged.sum, merged.nonfinite) == (4, 13.5, 1)


def test_results_of_different_runners_are_refused():
    with pytest.raises(ValueError, match="Reduce each runner's apart"):
        reduce_execution_results([result([0], [1.0]), result([0], [1.0, 2.0])])


def test_results_and_runners_that_the_first_release_pickled_still_work():
    data = Path(__file__).with_name("released.pickle").read_bytes()
    evaluation, batch, *runners = pickle.loads(data)
    assert evaluation == Evaluation({"labels": [1]}, {"labels/loss": 0.5})
    assert batch == result([1], [2.0], {"a": 3.0})
    series = [each.output_series for each in runners]
    assert series == ["c", "predictions", "tokens", "greedy", "beam"]
    examples = [(torch.tensor([0.0, 1.0]), label) for label in (1, 1, 1, 0)]
    assert evaluate(torch.nn.Identity(), examples, runners[0]).losses["c/accuracy"] == 0.75
