"""In one process, the stored values equal those computed by hand."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from versions import needs
from watched import (
    ALL,
    FORWARD_ORDER,
    Model,
    assert_equal,
    batch,
    by_hand,
    finish,
    layers_in,
    loss_of,
    sgd,
    stored_layers,
    train,
)

import steplog as sl

EXPECTED, _ = by_hand()


def test_awkward_layers_under_accumulation_equal_one_batch_by_hand(tmp_path):
    found = train(Model(), tmp_path)
    assert_equal(found, EXPECTED)
    assert layers_in(found, "weight_norm") == FORWARD_ORDER
    never_called = ("shift", "unused")
    assert layers_in(found, "activation_max") == [n for n in FORWARD_ORDER if n not in never_called]


def test_the_weights_stay_the_same_bit_for_bit(tmp_path):
    train(model := Model(), tmp_path, parts=lambda tokens: [tokens])
    assert all(map(torch.equal, model.parameters(), by_hand()[1]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_pass_is_not_counted(tmp_path, reentrant):
    model = Model()
    model.through = partial(checkpointing.checkpoint, use_reentrant=reentrant)
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    found = train(model, tmp_path)
    assert_equal(found, EXPECTED)
    assert layers_in(found, "weight_norm") == FORWARD_ORDER


@needs("torch", "2.5")
def test_a_selective_checkpoint_does_not_see_the_hooks_operators(tmp_path):
    def policy(_, operator, *args, **kwargs):
        saves = operator in (torch.ops.aten.addmm.default, torch.ops.aten.aminmax.default)
        seen.add(operator)
        return choices.MUST_SAVE if saves else choices.PREFER_RECOMPUTE

    seen, choices, model = set(), checkpointing.CheckpointPolicy, Model()
    contexts = partial(checkpointing.create_selective_checkpoint_contexts, policy)
    model.through = partial(checkpointing.checkpoint, use_reentrant=False, context_fn=contexts)
    model.blocks[0].forward = lambda x, b=model.blocks[0]: x + b.down(b.up(b.norm(x)).relu())
    model.blocks[1].forward = lambda x, b=model.blocks[1]: x + b.down(b.up(b.norm(x)).relu())
    assert_equal(train(model, tmp_path), EXPECTED)
    assert torch.ops.aten.aminmax.default not in seen


def test_a_row_keeps_its_windows_worst_step_and_every_skips_steps(tmp_path):
    expected, _ = by_hand(6)
    worst = {
        n: {e: max(p[s] for s in range(e - 2, e + 1)) for e in (3, 6)} for n, p in expected.items()
    }
    assert_equal(train(Model(), tmp_path / "a", 6, run={"log_every": 3}), worst)
    third = {name: {3: points[3], 6: points[6]} for name, points in expected.items()}
    assert_equal(train(Model(), tmp_path / "b", 6, every=3), third)


def test_stats_and_include_choose_the_series(tmp_path):
    found = train(Model(), tmp_path, stats=["grad"], include=["blocks.1.*", "head"])
    names = ["blocks.1.norm", "blocks.1.up", "blocks.1.down", "head"]
    assert list(found) == [f"layers/grad_norm/{name}" for name in names]
    assert_equal(found, {name: EXPECTED[name] for name in found})


@pytest.mark.parametrize("knows_optimizer", [False, True])
@pytest.mark.parametrize("steps_in_one", [1, 3])
def test_a_closure_and_several_updates_in_a_step(tmp_path, knows_optimizer, steps_in_one):
    optimizer = sgd(model := Model())

    def closure():
        optimizer.zero_grad()
        for part in batch(step).split(6):
            loss_of(model, part).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    handle = sl.watch(model, optimizer if knows_optimizer else None, stats=["grad", "weight"])
    with handle, sl.Run(tmp_path, loggers=[]) as run:
        for step in (1, 2, 3):
            optimizer.step(closure)
            if step % steps_in_one == 0:
                run.step()
    expected = {name: points for name, points in EXPECTED.items() if "_norm/" in name}
    if steps_in_one > 1:
        expected = {name: {1: max(points.values())} for name, points in expected.items()}
    assert_equal(stored_layers(tmp_path), expected)


def test_passes_without_gradients_count_only_as_a_part_of_a_training_pass(tmp_path):
    class Backbone(nn.Linear):
        __call__ = torch.no_grad()(nn.Linear.__call__)

    model, x = nn.Sequential(Backbone(1, 1), nn.Linear(1, 1)), torch.ones(1, 1)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, stats=["activation"]):
        model(x).backward()
        for quiet in (torch.no_grad, torch.inference_mode):
            with quiet():
                model(x * 1e6)
                model[1](x * 1e6)
                checkpointing.checkpoint(model[1], x * 1e6, use_reentrant=False)
        model.eval()(x * 1e6)
        run.step()
    found = stored_layers(tmp_path)
    assert found["layers/activation_max/0"] == {1: pytest.approx(abs(model[0](x).item()))}
    assert found["layers/activation_max/1"] == {1: pytest.approx(abs(model(x).item()))}


def scaled_training(folder, *, overflows, steps, fused=False, tell_optimizer=True):
    model, scaler = Model(), torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, **{"fused": True} if fused else {})
    given = {"optimizer": optimizer, "stats": ALL} if tell_optimizer else {}
    taken = 0
    with sl.Run(folder, loggers=[]) as run, sl.watch(model, scaler=scaler, **given):
        for step in range(1, steps + 1):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, batch(taken + 1))
            scaler.scale(loss * math.inf if step in overflows else loss).backward()
            taken += step not in overflows
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step()
    return stored_layers(folder)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"tell_optimizer": False}])
def test_a_scalers_factor_is_taken_out_and_its_skipped_step_is_no_finding(tmp_path, options):
    def backward(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, tokens)
        loss.backward()

    expected = {}
    for name, points in by_hand(2, backward)[0].items():
        expected[name] = {1: points[1], 3: points[2]}
        if "grad_norm" not in name and "update_ratio" not in name:
            expected[name][2] = points[2]
        if "update_ratio" in name and "tell_optimizer" in options:
            del expected[name]
    assert_equal(scaled_training(tmp_path, overflows=[2], steps=3, **options), expected, 1e-3)
    assert sl.open_run(tmp_path).events() == []


def test_gradients_that_no_scale_cures_are_stored_in_the_end(tmp_path):
    found = scaled_training(tmp_path, overflows=range(99), steps=21)["layers/grad_norm/head"]
    assert list(found) == [20, 21]  # The scale of step 20 is 2**8 / 2**19.
    assert not any(map(math.isfinite, found.values()))


def test_a_nan_in_backward_stays_in_the_layers_that_it_reached_despite_clipping(tmp_path):
    def spoil(module, args, output):
        output.register_hook(lambda gradient: gradient * math.nan)

    model = Model()
    model.blocks[0].register_forward_hook(spoil)
    found = train(model, tmp_path, 1, evaluates=False)
    bad = [
        n for n in layers_in(found, "grad_norm") if math.isnan(found[f"layers/grad_norm/{n}"][1])
    ]
    assert bad == ["shift", "embed", "blocks.0.norm", "blocks.0.up", "blocks.0.down", "head"]


def test_the_output_is_what_a_later_hook_has_made_of_it_however_large(tmp_path):
    model = nn.Sequential(nn.Linear(1, 2))
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model):
        model[0].register_forward_hook(lambda *_: torch.full((2,), -(2.0**100)))
        model(torch.ones(1))
        run.step()
    assert list(stored_layers(tmp_path).values()) == [{1: 2.0**100}] * 2


def test_a_critics_gradient_is_the_one_that_its_optimizer_used(tmp_path):
    critic, x = nn.Linear(1, 1, bias=False), torch.ones(1)
    optimizer = sgd(critic)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(critic, optimizer, name="gan/critic"):
        critic(x * 2).backward()
        optimizer.step()
        critic(x * 100).backward()  # for the generator
        run.step()
    assert stored_layers(tmp_path)["gan/critic/grad_norm/weight"] == {1: 2}


def test_long_steps_and_many_calls_lose_nothing(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    inputs = torch.linspace(9, 1, 2400).reshape(80, 30, 1)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, optimizer):
        for update in inputs:
            optimizer.zero_grad()
            sum(map(model, update)).backward()
            optimizer.step()
        run.step()
    expected = {
        "layers/activation_max/0": {1: 9},
        "layers/activation_rms/0": {1: inputs.square().mean().sqrt().item()},
        "layers/grad_norm/0": {1: inputs[0].sum().item()},
        "layers/weight_norm/0": {1: 1},
    }
    assert_equal(stored_layers(tmp_path), expected)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse, self.lazy = nn.Embedding(11, 4, sparse=True), nn.LazyLinear(4)
        self.rnn, self.half_ = nn.LSTM(4, 4), nn.Linear(4, 4).half()
        self.complex = nn.Linear(4, 4, dtype=torch.cfloat)
        self.attention, self.thawed = nn.MultiheadAttention(4, 2), nn.Linear(4, 4)
        self.count = nn.Parameter(torch.ones(1, dtype=torch.long), requires_grad=False)

    def forward(self, tokens):
        x = self.rnn(self.lazy(self.sparse(tokens)))[0]
        x = self.complex(self.attention(x, x, x)[0].cfloat()).abs()
        self.half_(x[:0].half())
        return self.half_(self.thawed(x).half() * 20000).float().mean() / 20000


def test_odd_tensors_and_parameters_that_change_after_the_call(tmp_path):
    model, outputs = Odd(), {}
    for name, module in model.named_children():
        module.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))
    model.thawed.requires_grad_(False)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model):
        model.thawed.requires_grad_(True)
        model.rnn.load_state_dict(copy.deepcopy(model.rnn.state_dict()), assign=True)
        model(batch(1)).backward()
        run.step()
    found = stored_layers(tmp_path)
    for name, module in model.named_children():
        gradients = [p.grad.to_dense().flatten().cdouble() for p in module.parameters(False)]
        output = (outputs[name][0] if isinstance(outputs[name], tuple) else outputs[name]).cdouble()
        rms = output.abs().square().mean().sqrt().item()
        assert found[f"layers/grad_norm/{name}"][1] == pytest.approx(
            torch.cat(gradients).norm().item(), 1e-4
        )
        assert found[f"layers/activation_rms/{name}"][1] == pytest.approx(rms, 1e-4)
    assert "layers/grad_norm/attention.out_proj" in found
    assert not [name for name in found if name.endswith("count")]


def test_a_resume_in_a_window_goes_on_with_its_worst_value_and_the_same_steps(tmp_path):
    expected, _ = by_hand(6)
    optimizer, state = sgd(model := Model()), None
    with sl.watch(model, optimizer, every=2, stats=ALL):
        for steps in ((1, 2, 3), (4, 5, 6)):
            with sl.Run(tmp_path, loggers=[], log_every=6) as run:
                if state:
                    run.load_state_dict(state)
                for step in steps:
                    loss_of(model, batch(step)).backward()
                    finish(model, optimizer)
                    run.step()
                state = run.state_dict()
    worst = {name: {6: max(p[2], p[4], p[6])} for name, p in expected.items()}
    assert_equal(stored_layers(tmp_path), worst)


def test_a_lone_ranks_nan_gradient_is_found_at_its_step_inside_a_wide_window(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    with sl.Run(tmp_path, loggers=[], log_every=10) as run, sl.watch(model):
        for step in range(1, 11):
            model.zero_grad()
            model(torch.ones(1)).backward(torch.tensor([math.nan if step == 3 else 1.0]))
            run.step()
    (event,) = sl.open_run(tmp_path).events()
    assert (event.step, event.name) == (3, "layers/grad_norm/weight")
