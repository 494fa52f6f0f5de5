"""`evaluate` and the one-pass runners, in one process."""

import copy
import dataclasses
import gc
import itertools
import json
import math
import random
import weakref

import numpy as np
import pytest
import torch
from launch import stored
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import steplog as sl
from steplog.runners import (
    ClassificationRunner,
    LogitsRunner,
    ModelPart,
    PerplexityRunner,
    RegressionRunner,
    TensorRunner,
    evaluate,
)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))


@pytest.fixture
def data():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(37, 4, generator=generator), torch.arange(37) % 3)


@pytest.mark.parametrize("batch_size", [1, 8, 32])
def test_the_loss_does_not_depend_on_the_batch_size(batch_size):
    errors = [1.0] * 33 + [0.0, 4.0, 5.0, 0.0]  # whose squares have the mean 74 / 37
    examples = [(torch.zeros(1), error) for error in errors]
    found = evaluate(nn.Identity(), examples, RegressionRunner(), batch_size=batch_size)
    assert found.losses == pytest.approx({"predictions/mse": 2.0, "predictions/mae": 42 / 37})
    assert found.outputs["predictions"].tolist() == [0] * 37


def test_a_run_without_losses_needs_no_targets_and_does_not_spoil_the_next(model, data):
    runner, (x, y) = ClassificationRunner(), data.tensors
    without = evaluate(model, x, runner, compute_losses=False)
    assert without.losses == {}
    assert without.outputs["labels"].tolist() == model(x).argmax(1).tolist()
    assert evaluate(model, data, runner).losses == pytest.approx(
        {
            "labels/loss": functional.cross_entropy(model(x), y).item(),
            "labels/accuracy": (model(x).argmax(1) == y).double().mean().item(),
        }
    )


def test_a_cross_entropy_of_ln_100_is_a_perplexity_of_100():
    examples = [([1] * length, [7] * length) for length in (1, 5, 9)]
    found = evaluate(lambda x: torch.zeros(*x.shape, 100), examples, PerplexityRunner())
    assert found.losses == pytest.approx({"tokens/loss": math.log(100), "tokens/perplexity": 100})


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_perplexity_is_weighted_by_the_tokens_that_count(batch_size):
    table = nn.Embedding.from_pretrained(torch.tensor([[0.5, 0.5], [0.75, 0.25]]).log())
    examples = [([0, 0, 0], [1, -100, 1]), ([1], [1]), ([1, 1], [-100, -100])]
    found = evaluate(table, examples, PerplexityRunner(), batch_size=batch_size)
    assert found.losses["tokens/perplexity"] == pytest.approx((2 * 2 * 4) ** (1 / 3))
    expected = [math.log(2), math.log(4), math.nan]
    assert found.outputs["tokens"].tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: {"x": x, "y": y}])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_padding_reaches_neither_outputs_nor_losses(form, batch_size):
    table = nn.Embedding.from_pretrained(torch.tensor([[9.0], [1.0], [-2.0]]))
    examples = [form([1, 2, 1], [1, 0, 0]), form([2], [0]), form([1, 1], [1, 1])]
    runners = [RegressionRunner(), ClassificationRunner(), LogitsRunner()]
    found = evaluate(table, examples, runners, batch_size=batch_size)
    outputs = {name: [row.tolist() for row in rows] for name, rows in found.outputs.items()}
    assert outputs["predictions"] == [[1, -2, 1], [-2], [1, 1]]
    assert outputs["labels"] == [[1, 0, 1], [0], [1, 1]]
    assert list(map(len, outputs["logits"])) == [3, 1, 2]
    assert found.losses["predictions/mse"] == pytest.approx(9 / 6)
    assert found.losses["labels/accuracy"] == pytest.approx(5 / 6)


@pytest.mark.parametrize(("shape", "class_dim"), [((5, 3, 3, 3), None), ((5, 3, 3), 1)])
def test_channels_first_logits_and_an_ignored_label_are_torchs(shape, class_dim):
    torch.manual_seed(0)
    logits, labels = torch.randn(shape), torch.randint(4, (5, *shape[2:]))
    runner = ClassificationRunner(class_dim=class_dim, ignore_index=3)
    scores = {"sk": metrics.accuracy_score}
    found = evaluate(nn.Identity(), TensorDataset(logits, labels), runner, scores=scores)
    loss = functional.cross_entropy(logits, labels, ignore_index=3).item()
    accuracy = (logits.argmax(1) == labels)[labels != 3].double().mean().item()
    expected = {"labels/loss": loss, "labels/accuracy": accuracy, "labels/sk": accuracy}
    assert found.losses | found.scores == pytest.approx(expected)


def test_a_librarys_score_gets_only_the_tokens_that_count():
    table = nn.Embedding.from_pretrained(torch.eye(2))
    examples, scores = [([0, 1, 1], [0, -100, 0]), ([1], [1])], {"sk": metrics.accuracy_score}
    found = evaluate(table, examples, ClassificationRunner(), scores=scores)
    assert found.scores == pytest.approx({"labels/sk": 2 / 3})


def test_a_binary_score_gets_the_probability_of_class_one():
    examples = [(0.5, 0), (-1.0, 0), (0.0, 1), (2.0, 1)]
    runner, scores = ClassificationRunner(probabilities=True), {"auc": metrics.roc_auc_score}
    assert evaluate(lambda x: x, examples, runner, scores=scores).scores == {"labels/auc": 0.75}


def test_the_padding_of_targets_alone_does_not_count():
    examples = [([1.0, 1.0], [3.0, 3.0]), ([1.0, 1.0], [3.0])]
    assert evaluate(abs, examples, RegressionRunner("y")).losses["y/mse"] == 4


def test_unshifted_targets_that_equal_the_input_are_pointed_out():
    examples = [{"input_ids": [0, 1, 1], "labels": [0, 1, 1]}]
    with pytest.warns(UserWarning, match="shift=True"):
        evaluate(nn.Embedding(2, 2), examples, PerplexityRunner())


def test_examples_may_be_dataclasses_of_numpy_doubles():
    example = dataclasses.make_dataclass("Example", ["features", "label"])(np.ones(2), 5.0)
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    model.register_forward_hook(lambda _, args, output: output.squeeze())
    nn.init.ones_(model[0].weight)
    found = evaluate(model, [example] * 3, RegressionRunner("y"), batch_size=2)
    assert (found.outputs["y"].tolist(), found.losses["y/mae"]) == ([2, 2, 2], 3)


def test_a_forward_with_keyword_arguments_gets_the_other_tensors():
    examples = [{"x": 1.0, "extra": 2.0, "y": 3.0}]
    found = evaluate(lambda x, **more: x + more["extra"], examples, RegressionRunner("y"))
    assert found.losses["y/mse"] == 0
    wrapper = type("Wrapper", (nn.Module,), {"forward": lambda it, **all: sum(all.values())})
    assert evaluate(wrapper(), examples, RegressionRunner("y")).losses["y/mse"] == 0


def test_a_modules_forward_method_is_run_in_eval_mode_too(data):
    norm = nn.BatchNorm1d(4)
    evaluate(norm.forward, data, LogitsRunner())
    assert norm.num_batches_tracked == 0


def test_a_compiled_models_submodule_can_be_read(model, data):
    compiled = torch.compile(model, backend="eager")
    evaluate(compiled, data, LogitsRunner())
    found = evaluate(compiled, data, TensorRunner("hidden", "0")).outputs["hidden"]
    np.testing.assert_allclose(found, model[0](data.tensors[0]).detach(), atol=1e-6)


def test_runners_share_one_forward_pass(model, data):
    calls, x = [], data.tensors[0]
    expected = {"logits": model(x), "hidden": model[0](x), "top": model(x).amax(1)}
    model[0].register_forward_hook(lambda *_: calls.append(1))
    runners = [ClassificationRunner(), LogitsRunner(), TensorRunner("hidden", "0")]
    runners.append(TensorRunner("top", lambda output: output.amax(1)))
    found = evaluate(model, data, runners, batch_size=10)
    assert len(calls) == 4
    for name, tensor in expected.items():
        np.testing.assert_allclose(found.outputs[name], tensor.detach(), atol=1e-6)
    assert len(model[0]._forward_hooks) == 1


def test_a_representation_is_the_mean_of_the_real_positions():
    table = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor([[9.0], [1.0], [3.0]])))
    found = evaluate(table, [[1, 2], [2]], TensorRunner("vector", "0", pool=True))
    assert found.outputs["vector"].tolist() == [[2], [3]]


def test_an_ensemble_averages_probabilities():
    def member(probabilities):
        return lambda x: torch.tensor([probabilities]).log().expand(len(x), -1)

    members = [member([0.9, 0.1]), member([0.3, 0.7])]
    found = evaluate(members, [(0.0, 1)], ClassificationRunner(probabilities=True))
    assert found.outputs["labels"][0].tolist() == pytest.approx([0.6, 0.4])
    assert found.losses["labels/loss"] == pytest.approx(-math.log(0.4))


def test_an_ensemble_of_one_model_twice_is_that_model(model, data):
    runners = [ClassificationRunner(), LogitsRunner(), PerplexityRunner()]
    alone, twice = evaluate(model, data, runners), evaluate([model, model], data, runners)
    assert twice.losses == alone.losses
    for name, outputs in alone.outputs.items():
        np.testing.assert_array_equal(twice.outputs[name], outputs)


class Restless(nn.Module):
    """Changes a buffer and draws random numbers even in eval mode."""

    def __init__(self, fails):
        super().__init__()
        self.norm, self.frozen, self.fails = nn.BatchNorm1d(4), nn.Dropout().eval(), fails
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        assert not self.norm.training
        assert not torch.is_grad_enabled()
        self.calls += 1 + torch.rand(()) + random.random() + np.random.rand()
        if self.fails:
            raise KeyError("broken")
        return self.norm(x)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_found(data, fails):
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    model = Restless(fails)
    before = copy.deepcopy(model.state_dict())
    expected = seed() or draws()
    seed()
    try:
        evaluate(model, data, ClassificationRunner())
    except KeyError:
        assert fails
    assert draws() == expected
    assert [each.training for each in model.modules()] == [True, True, False]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_only_one_batchs_activations_are_alive(model, data):
    seen, alive = [], []

    def watched(x):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(output := model(x)))
        return output

    gc.disable()
    try:
        evaluate(watched, data, [ClassificationRunner(), LogitsRunner()], batch_size=10)
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]


def test_outputs_stream_to_a_file_while_it_runs(tmp_path):
    path, sizes = tmp_path / "out" / "labels.jsonl", []

    def examples():
        for index in range(40):
            sizes.append(path.with_suffix(".jsonl.partial").stat().st_size)
            yield torch.tensor([math.nan if index == 3 else index]), 0.0

    scores = {"count": lambda outputs, references: len(outputs)}
    found = evaluate(abs, examples(), RegressionRunner(), batch_size=1, output=path, scores=scores)
    lines = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert lines == [{"index": i, "predictions": "NaN" if i == 3 else i} for i in range(40)]
    assert (found.outputs, found.scores) == ({}, {"predictions/count": 40})
    assert sizes[0] == 0 < sizes[-1]
    assert list(path.parent.iterdir()) == [path]


def test_a_postprocess_shapes_the_outputs_and_what_is_scored(model, data):
    runner = ClassificationRunner(postprocess=lambda labels: ["abc"[each] for each in labels])
    scores = {"a": lambda outputs, references: outputs.count("a")}
    found, labels = evaluate(model, data, runner, scores=scores), model(data.tensors[0]).argmax(1)
    assert found.outputs["labels"] == ["abc"[each] for each in labels]
    assert found.scores == {"labels/a": (labels == 0).sum()}


def test_a_dataloader_is_read_whole_and_in_order(model, data):
    loader = DataLoader(data, batch_size=5, shuffle=True, drop_last=True, num_workers=1)
    found = evaluate(model, loader, ClassificationRunner()).outputs["labels"]
    assert found.tolist() == model(data.tensors[0]).argmax(1).tolist()


def test_a_model_that_works_in_place_leaves_the_dataset_and_the_references_alone():
    dataset = TensorDataset(torch.ones(5), torch.arange(5.0))
    scores = {"gap": lambda outputs, references: (references - outputs).sum()}
    found = evaluate(torch.Tensor.neg_, dataset, RegressionRunner("y"), scores=scores, batch_size=2)
    assert (found.scores, dataset.tensors[0].tolist()) == ({"y/gap": 15}, [1] * 5)


def test_inputs_and_targets_can_be_named():
    examples = [{"id": "x", "a": 5.0, "b": 2.0, "gold": 1.0}]
    runner = RegressionRunner(decoder=ModelPart(inputs=["a", "b"], data_id="gold"))
    assert evaluate(lambda p, q: p - q, examples, runner).losses["predictions/mse"] == 4


def test_an_empty_dataset_gives_no_number(model):
    with pytest.warns(UserWarning, match="no examples"):
        found = evaluate(model, [], ClassificationRunner(), scores={"n": lambda a, b: 1})
    assert (found.outputs, found.losses, found.scores) == ({"labels": []}, {}, {})


def test_under_a_run_it_is_a_group_that_takes_the_models_own_logs(tmp_path):
    def model(x):
        sl.log_summed("seen", len(x))
        return x

    examples, scores = [(1.0, 3.0)] * 5, {"n": lambda outputs, references: len(outputs)}
    with sl.Run(tmp_path, loggers=[], health=False) as run:
        model([0])
        run.step()
        evaluate(model, examples, RegressionRunner("y"), batch_size=2, scores=scores, name="test")
    expected = {"seen": 1, "test/seen": 5, "test/y/mse": 4, "test/y/mae": 2, "test/y/n": 5}
    assert stored(tmp_path) == {name: {1: figure} for name, figure in expected.items()}


@pytest.mark.parametrize("shown", [True, False])
def test_progress_counts_examples(monkeypatch, capsys, model, data, shown):
    monkeypatch.setattr(
        "steplog.runners.passes.progress.monotonic", itertools.count(0, 10).__next__
    )
    evaluate(model, data, ClassificationRunner(), batch_size=20, progress=shown)
    lines = capsys.readouterr().err.splitlines()
    assert lines[:1] == ["val: ##########---------- 20/37, 2.0 a second, 8 s left"][:shown]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"runners": []}, "expected runners"),
        ({"runners": ClassificationRunner}, "expected runners"),
        ({"runners": [LogitsRunner(), LogitsRunner()]}, "Give each series a name"),
        ({"runners": [LogitsRunner("a"), LogitsRunner("b")], "scores": {"f": max}}, '"a/f"'),
        ({"runners": TensorRunner("t", "nope")}, "no submodule 'nope'"),
        ({"runners": LogitsRunner(postprocess=lambda batch: batch[:1])}, "one for each"),
        ({"runners": RegressionRunner()}, "one target for each prediction"),
        ({"scores": {"f": 0.5}}, "must be callable"),
        ({"scores": {"f": lambda a, b: "good"}}, "must be a number"),
        ({"model": []}, "ensemble is empty"),
        ({"dataset": [(torch.zeros(4), "cat")]}, "Pass class indices"),
        ({"dataset": [(torch.zeros(4), 0.5)]}, "not whole numbers"),
        ({"dataset": [(torch.zeros(4), 255)]}, "ignore_index=255"),
        ({"dataset": [(torch.zeros(4), [0, 1, 1])]}, "class_dim"),
        ({"batch_size": 0}, "batch_size must be 1 or more"),
        ({"dataset": {"x": [1]}}, "expected a dataset"),
        ({"dataset": torch.zeros(3, 4)}, "compute_losses=False"),
        ({"dataset": [torch.zeros(1, 4), torch.zeros(1, 3)]}, "Pass a collate_fn"),
        ({"dataset": DataLoader([1, 2], sampler=SubsetRandomSampler([0]))}, "Pass Subset"),
    ],
)
def test_a_mistake_names_its_cure(model, data, change, message):
    arguments = {"model": model, "dataset": data, "runners": ClassificationRunner()} | change
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        evaluate(**arguments)


@pytest.mark.gpu
def test_an_ensemble_may_span_devices(model, data):
    members = [copy.deepcopy(model).cuda(), model]
    expected = evaluate(model, data, ClassificationRunner()).losses
    assert evaluate(members, data, ClassificationRunner()).losses == pytest.approx(expected)
