"""Under torch.compile: the same values, no graph break, and at most two graphs."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from versions import needs
from watched import (
    FORWARD_ORDER,
    Block,
    Model,
    assert_equal,
    batch,
    by_hand,
    layers_in,
    loss_of,
    stored_layers,
    train,
)

import steplog as sl

EXPECTED, WEIGHTS = by_hand(4)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def halves(tokens):
    return tokens.chunk(2)


@pytest.mark.parametrize("every", [1, 2])
def test_a_whole_model_with_checkpoints_makes_one_graph_and_one_for_idle_steps(
    tmp_path, compiler, every
):
    model = Model()
    model.through = partial(checkpoint, use_reentrant=False)
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=False)
    found = train(compiled, tmp_path, 4, halves, evaluates=False, every=every)
    assert_equal(found, {n: {s: p[s] for s in p if s % every == 0} for n, p in EXPECTED.items()})
    assert layers_in(found, "weight_norm") == FORWARD_ORDER
    assert compiler.frame_count == every
    torch.testing.assert_close(list(model.parameters()), WEIGHTS)


def test_compiled_blocks_among_eager_layers_keep_the_values_and_the_order(tmp_path, compiler):
    model = Model()
    model.blocks[0] = torch.compile(model.blocks[0], backend=compiler, fullgraph=True)
    model.blocks[1].compile(backend=compiler, fullgraph=True)
    model.rnn.compile(backend=compiler, fullgraph=True)
    found = train(model, tmp_path, 4, halves)
    assert_equal(found, EXPECTED)
    assert layers_in(found, "weight_norm") == FORWARD_ORDER


@needs("torch", "2.5")  # Before, each block has a graph of its own in any case.
@pytest.mark.parametrize("options", [{"every": 2}, {"include": "1?.*"}])
def test_twelve_compiled_blocks_share_two_graphs(tmp_path, compiler, options):
    blocks = [torch.compile(Block(), backend=compiler, fullgraph=True) for _ in range(12)]
    model, x = torch.nn.Sequential(*blocks), torch.randn(3, 6, requires_grad=True)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, **options):
        for _ in range(4):
            model(x).sum().backward()
            run.step()
    assert compiler.frame_count == 2
    with torch.no_grad():
        last = blocks[11]._orig_mod
        for block in blocks[:11]:
            x = block._orig_mod(x)
        peak = last.up(last.norm(x)).abs().max().item()
    assert stored_layers(tmp_path)["layers/activation_max/11.up"][4] == pytest.approx(peak, 1e-4)


def test_a_model_that_was_compiled_and_called_before_is_watched_and_let_go(tmp_path, compiler):
    model = torch.compile(Model(), backend=compiler, fullgraph=True)
    loss_of(model, batch(1)).backward()
    model.zero_grad()
    assert_equal(train(model, tmp_path, 4, lambda tokens: [tokens]), EXPECTED)
    model(batch(1))
    assert "square" not in compiler.graphs[-1].code
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_inductor_gives_the_eager_values(tmp_path, compiler):
    torch.manual_seed(0)
    block, x = Block(), torch.randn(3, 6)
    for name, model in (("eager", block), ("compiled", torch.compile(block, fullgraph=True))):
        with sl.Run(tmp_path / name, loggers=[]) as run, sl.watch(model, stats=["activation"]):
            for step in (1, 2):
                model(x * step)
                model(x + step)
                run.step()
    eager, compiled = stored_layers(tmp_path / "eager"), stored_layers(tmp_path / "compiled")
    assert_equal(compiled, eager)
    assert list(compiled) == list(eager)
    assert len(eager) == 6
