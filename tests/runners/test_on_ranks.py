"""`evaluate` on real ranks."""

import copy
import functools
import json
import warnings

import numpy as np
import pytest
import sacrebleu
import torch
import torchmetrics
from launch import model_ranks, quiet, stored
from sklearn import datasets, metrics
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import steplog as sl
from steplog.runners import (
    BeamSearchRunner,
    ClassificationRunner,
    GreedyRunner,
    RegressionRunner,
    evaluate,
)


@pytest.fixture(scope="module")
def digits():
    pixels, labels = datasets.load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16), torch.tensor(labels)
    torch.manual_seed(0)
    model = nn.Linear(64, 10).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(10):
        nn.functional.cross_entropy(model(x[359:]), y[359:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, x[:359], y[:359]


def on_digits(rank, model, x, y, folder):
    scores = {
        "labels/f1": functools.partial(metrics.f1_score, average="macro"),
        "p/auc": functools.partial(metrics.roc_auc_score, multi_class="ovr"),
    }
    runners = [ClassificationRunner(), ClassificationRunner("p", probabilities=True)]
    with sl.Run(folder, loggers=[], health=False):
        return evaluate(model, list(zip(x, y, strict=True)), runners, scores=scores, batch_size=50)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_scores_on_digits_are_scikit_learns(digits, world_size, tmp_path):
    model, x, y = digits
    probabilities = model(x).softmax(1).detach().numpy()
    labels = probabilities.argmax(1)
    expected = {
        "labels/accuracy": metrics.accuracy_score(y, labels),
        "labels/loss": metrics.log_loss(y, probabilities),
        "labels/f1": metrics.f1_score(y, labels, average="macro"),
        "p/auc": metrics.roc_auc_score(y, probabilities, multi_class="ovr"),
    }
    assert 0.5 < expected["labels/accuracy"] < 0.99
    found = quiet(model_ranks(world_size, on_digits, *digits, tmp_path))
    kept = stored(tmp_path)
    assert {name: kept[f"val/{name}"][0] for name in expected} == pytest.approx(expected)
    for each in found:
        assert {k: (each.losses | each.scores)[k] for k in expected} == pytest.approx(expected)
        assert each.outputs["labels"].tolist() == labels.tolist()


def test_a_torchmetrics_metric_sees_the_whole_set_once_and_is_left_alone(digits):
    model, x, y = digits

    def job(rank):
        f1 = torchmetrics.F1Score("multiclass", num_classes=10, average="macro")
        scores = {"f1": f1, "all": torchmetrics.MetricCollection({"f1": f1.clone()})}
        examples = list(zip(x, y, strict=True))
        found = evaluate(model, examples, ClassificationRunner(), scores=scores)
        return found.scores, f1.update_called

    f1 = pytest.approx(metrics.f1_score(y, model(x).argmax(1), average="macro"))
    assert quiet(model_ranks(2, job)) == [({"labels/f1": f1, "labels/all/f1": f1}, False)] * 2


def words(sequences):
    return [" ".join(f"w{token}" for token in tokens) for tokens in sequences]


def counter():
    """A language model in which token n is followed by n + 1, and 0 ends a sequence."""
    return nn.Sequential(nn.Embedding.from_pretrained(torch.eye(12).roll(1, 1) * 9, freeze=False))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_bleu_is_sacrebleus(world_size):
    references = words([[*range(start + 1, 10), 4, 0] for start in range(7)])
    outputs = words([[*range(start + 1, 12), 0] for start in range(7)])

    def job(rank):
        runner = GreedyRunner(end_token=0, postprocess=words)
        examples = [([start], reference) for start, reference in enumerate(references)]
        scores = {"bleu": sacrebleu.corpus_bleu, "chrf": sacrebleu.CHRF().corpus_score}
        return evaluate(counter(), examples, runner, scores=scores, batch_size=2).scores

    expected = {
        "greedy/bleu": sacrebleu.corpus_bleu(outputs, [references]).score,
        "greedy/chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
    }
    assert 20 < expected["greedy/bleu"] < 90
    assert quiet(model_ranks(world_size, job)) == [expected] * world_size


def test_every_example_counts_once_and_in_order_even_if_a_rank_gets_nothing(tmp_path):
    cases = [(n, size, kind) for n in (0, 1, 5, 50) for size in (1, 4) for kind in (list, iter)]

    def job(rank):
        warnings.filterwarnings("ignore", "evaluate: the dataset has no examples")
        found = []
        for length, size, kind in cases:
            examples = kind([(float(i), 0.0) for i in range(length)])
            each = evaluate(abs, examples, RegressionRunner("y"), batch_size=size)
            found.append((list(each.outputs["y"]), each.losses.get("y/mae")))
        examples = [(float(i), 0.0) for i in range(100)]
        evaluate(abs, examples, RegressionRunner("y"), batch_size=1, output=tmp_path / "y.jsonl")
        return found

    expected = [(list(range(n)), (n - 1) / 2 if n else None) for n, _, _ in cases]
    assert quiet(model_ranks(3, job)) == [expected] * 3
    lines = (tmp_path / "y.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"index": i, "y": i} for i in range(100)]


def wrapped(model, how):
    if how == "ddp":
        return DistributedDataParallel(model)
    from torch.distributed._composable.fsdp import fully_shard

    for module in [*model.children(), model]:
        fully_shard(module)
    return model


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_uneven_batch_counts_do_not_hang_a_wrapped_model(how, tmp_path):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    examples = [(torch.randn(4), index % 3) for index in range(9)]

    def job(rank):
        model = wrapped(copy.deepcopy(plain), how)
        getattr(model, "module", model)[0].register_forward_pre_hook(
            lambda _, args: sl.log_summed("seen", len(args[0]))
        )
        with sl.Run(tmp_path, loggers=[], health=False) as run:
            found = []
            for length in (9, 1):
                run.step()
                found.append(
                    evaluate(model, examples[:length], ClassificationRunner(), batch_size=2)
                )
            model(torch.randn(2, 4)).sum().backward()  # Training still works.
        return [(each.losses, each.outputs["labels"].tolist()) for each in found]

    alone = [evaluate(plain, examples[:length], ClassificationRunner()) for length in (9, 1)]
    expected = [(pytest.approx(each.losses), each.outputs["labels"].tolist()) for each in alone]
    assert quiet(model_ranks(3, job)) == [expected] * 3
    assert stored(tmp_path)["val/seen"] == {1: 9, 2: 1}


def test_sharded_decoders_do_not_hang_when_ranks_end_in_different_rounds():
    def job(rank):
        runners = [GreedyRunner(end_token=0), BeamSearchRunner(end_token=0, beams=2)]
        return evaluate(wrapped(counter(), "fsdp"), [[10], [2], [8]], runners, batch_size=1).outputs

    sequences = [[*range(start + 1, 12), 0] for start in (10, 2, 8)]
    alone = evaluate(counter(), [[10], [2], [8]], BeamSearchRunner(end_token=0, beams=2)).outputs
    assert quiet(model_ranks(2, job)) == [{"greedy": sequences} | alone] * 2


def test_all_ranks_use_rank_zeros_batch_statistics_and_keep_their_own():
    def job(rank):
        norm = nn.BatchNorm1d(1)
        norm.running_mean += rank + 1
        found = evaluate(
            norm, torch.ones(2, 1), RegressionRunner(), batch_size=1, compute_losses=False
        )
        return found.outputs["predictions"].tolist(), norm.running_mean.item()

    assert quiet(model_ranks(2, job)) == [([0, 0], 1), ([0, 0], 2)]


def test_one_rank_may_evaluate_alone(tmp_path):
    def job(rank):
        with sl.Run(tmp_path, loggers=[], health=False):
            if rank == 1:
                evaluate(abs, [(1.0, 4.0)] * 3, RegressionRunner("y"), local=True)

    quiet(model_ranks(2, job))
    assert stored(tmp_path) == {"val/y/mse": {0: 9}, "val/y/mae": {0: 3}}


def test_a_dataset_that_is_sharded_already_is_noticed():
    def job(rank):
        examples = [(np.float32(index), 0.0) for index in range(5)]
        with pytest.raises(ValueError, match="Pass the whole dataset on every rank"):
            evaluate(abs, examples[rank::2], RegressionRunner())
        evaluate(abs, iter(examples[rank:4:2]), RegressionRunner())

    assert "sharded already" in model_ranks(2, job)[0].stderr
