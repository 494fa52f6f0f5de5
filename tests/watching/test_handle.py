"""What `watch` leaves alone, what it refuses, and how long it lasts."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
from single import python
from torch import nn
from versions import has_version, needs
from watched import (
    Model,
    assert_equal,
    batch,
    by_hand,
    layers_in,
    loss_of,
    sgd,
    stored_layers,
    train,
)

import steplog as sl
from steplog.analysis.families import families


def one_step(model, run, **options):
    loss_of(model, batch(1)).backward()
    run.step(**options)


def hooks_of(model, optimizer):
    dicts = [d for m in model.modules() for d in (m._forward_hooks, m._forward_pre_hooks)]
    dicts += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    dicts += [each._post_accumulate_grad_hooks or {} for each in model.parameters()]
    return [hook for hooks in dicts for hook in hooks.values()]


def test_copies_and_pickles_hold_nothing_of_steplog_and_keep_the_users_hooks(tmp_path):
    optimizer = sgd(model := Model())
    own = model.head.register_forward_hook(slice)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, optimizer, name="a"), sl.watch(model):
        torch.save(model, saved := io.BytesIO())
        average = torch.optim.swa_utils.AveragedModel(model).module
        loaded = pickle.loads(pickled := pickle.dumps((model, optimizer)))
        for twin in (copy.deepcopy(model), average, loaded[0]):
            assert hooks_of(twin, loaded[1]) == [slice]
            assert b"steplog" not in pickle.dumps(twin) + pickled + saved.getvalue()
        own.remove()
        assert slice not in hooks_of(model, optimizer)
        one_step(copy.deepcopy(model), run)
    assert stored_layers(tmp_path) == {}


def test_there_are_no_hooks_in_idle_steps_or_after_remove(tmp_path):
    optimizer, has_hooks = sgd(model := Model()), []
    with sl.Run(tmp_path, loggers=[]) as run:
        with sl.watch(model, optimizer, every=2) as handle:
            for _ in range(3):
                has_hooks.append(bool(hooks_of(model, optimizer)))
                one_step(model, run)
        handle.remove()
        one_step(model, run)
    assert has_hooks == [False, True, False] or not has_version("torch", "2.5")
    assert hooks_of(model, optimizer) == []
    assert not any(vars(module._forward_hooks) for module in model.modules())
    assert list(stored_layers(tmp_path)["layers/grad_norm/head"]) == [2]


def test_a_watch_lives_as_long_as_its_model_and_no_longer(tmp_path):
    optimizer = sgd(model := Model())
    with sl.Run(tmp_path, loggers=[]) as run:
        sl.watch(model, optimizer, every=2)
        gc.collect()
        for tokens in (105, 205, 305):
            one_step(model, run, to=tokens)
        weights = weakref.ref(model.head.weight)
        del model, optimizer
        gc.collect()
        assert weights() is None
        run.step()
    assert list(stored_layers(tmp_path)["layers/grad_norm/head"]) == [205]


def test_a_name_is_taken_until_its_watch_is_removed_or_its_run_is_over(tmp_path):
    models = [Model(), Model()]
    for trial, model in enumerate(models):
        with sl.Run(tmp_path / str(trial), loggers=[]) as run:
            handle = sl.watch(model)
            with pytest.raises(ValueError, match='name="layers" is in use'):
                sl.watch(Model())
            one_step(model, run)
        assert "layers/grad_norm/head" in stored_layers(tmp_path / str(trial))
    handle.remove()
    assert [hooks_of(model, sgd(model)) for model in models] == [[], []]


def test_the_runs_of_two_threads_get_their_own_models_and_groups_divert_nothing(tmp_path):
    def work(name):
        model = nn.Sequential(nn.Identity(), nn.Linear(1, 1)) if name == "a" else Model()
        with sl.Run(tmp_path / name, loggers=[]) as run, sl.watch(model), sl.group("train"):
            model(torch.ones(1) if name == "a" else batch(1)).sum().backward()
            both.wait(30)
            run.step()

    both, threads = threading.Barrier(2), [threading.Thread(target=work, args=n) for n in "ab"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert layers_in(stored_layers(tmp_path / "a"), "grad_norm") == ["1"]
    assert "head" in layers_in(stored_layers(tmp_path / "b"), "grad_norm")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": lambda x: x}, TypeError, "must be a torch.nn.Module"),
        ({"model": nn.ReLU()}, ValueError, "ReLU has no parameters"),
        ({"optimizer": []}, TypeError, "If the model has several"),
        ({"stats": ["update"]}, ValueError, "needs the optimizer"),
        ({"stats": ["grads"]}, ValueError, "stats must be some of"),
        ({"stats": ()}, ValueError, "stats must be some of"),
        ({"every": 0}, ValueError, "1 or more"),
        ({"every": 1.5}, TypeError, "a number of steps"),
        ({"scaler": 1024}, TypeError, "GradScaler"),
        ({"include": "blocks"}, ValueError, "matches no layer. The layers are shift, head"),
        ({"include": [3]}, TypeError, "takes globs"),
        ({"name": ""}, ValueError, "cannot be empty"),
        ({"name": None}, TypeError, "must be a str"),
    ],
)
def test_a_mistake_raises_at_the_call_and_leaves_no_hook(arguments, error, words):
    model = Model()
    with pytest.raises(error, match=words):
        sl.watch(**{"model": model, **arguments})
    assert hooks_of(model, sgd(model)) == []


def test_a_fault_in_a_hook_or_a_name_in_use_warns_once_and_training_goes_on(
    tmp_path, monkeypatch, caplog
):
    with sl.Run(tmp_path / "taken", loggers=[]) as run, sl.watch(model := Model()):
        for _ in range(2):
            sl.log_averaged("layers/grad_norm/head", 1)
            one_step(model, run)
    assert caplog.text.count("is already logged as average") == 1
    monkeypatch.setattr(torch.Tensor, "aminmax", lambda _: 1 / 0)
    model = Model()
    assert train(model, tmp_path / "fault", parts=lambda tokens: [tokens]) == {}
    assert caplog.text.count("ZeroDivisionError") == 1
    assert all(map(torch.equal, model.parameters(), by_hand()[1]))


def test_a_backward_pass_that_raised_and_a_rewind_leave_nothing_behind(tmp_path):
    optimizer = sgd(model := Model())
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, optimizer):
        one_step(model, run)
        failing = model.shift.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError) as kept:
            loss_of(model, batch(5)).backward()
        failing.remove()
        optimizer.zero_grad()
        run.rewind(0)
        one_step(model, run)
    assert kept.traceback
    expected = {name: at for name, at in by_hand(1)[0].items() if "update" not in name}
    assert_equal(stored_layers(tmp_path), expected)


@needs("torch", "2.7")
def test_tracing_and_transforms_go_through_a_watched_model(tmp_path, caplog):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model):
        torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        for strict in (False, True):
            graph = torch.export.export(model, (x,), strict=strict).graph
            assert [node.name for node in graph.nodes if node.op == "call_function"] == ["linear"]
        run.step()
    assert stored_layers(tmp_path) == {}
    assert "no longer measured" not in caplog.text


def test_a_layer_that_thaws_late_keeps_its_place_in_its_family(tmp_path):
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model := Model()):
        one_step(model, run)
        model.frozen.requires_grad_(True)
        one_step(model, run)
    members = families(sl.open_run(tmp_path).names())["layers/grad_norm/*"]
    assert layers_in(members, "grad_norm")[:4] == ["shift", "embed", "frozen", "blocks.0.norm"]


def test_the_progress_line_leaves_the_layers_out(tmp_path, capsys):
    with sl.Run(tmp_path) as run, sl.watch(model := Model(), name="net"):
        one_step(model, run)
        sl.log_averaged("mine/grad_norm/head", 1)
        one_step(model, run)
    shown = capsys.readouterr().out
    assert "mine/grad_norm/head" in shown
    assert "net/" not in shown


def test_the_name_alone_imports_no_torch(tmp_path):
    python("import sys; from steplog import *; watch; assert 'torch' not in sys.modules", tmp_path)
