"""A small model with awkward layers, and its statistics worked out by hand in one process."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from torch import nn

import steplog as sl

ALL = ("grad", "weight", "activation", "update")
FORWARD_ORDER = [
    "shift",
    "embed",
    "frozen",
    "blocks.0.norm",
    "blocks.0.up",
    "blocks.0.down",
    "blocks.1.norm",
    "blocks.1.up",
    "blocks.1.down",
    "twice",
    "unused",
    "rnn",
    "head",
]


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.down, self.up = nn.Linear(9, width), nn.Linear(width, 9)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu_())


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x), x * 100


class Model(nn.Module):
    """Its layers are tied, frozen, unused or run twice, and are not defined in forward order."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shift = nn.Parameter(torch.randn(6))
        self.head, self.embed = nn.Linear(6, 11, bias=False), nn.Embedding(11, 6)
        self.head.weight = self.embed.weight
        self.rnn = Pair(6, 6)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.twice, self.unused = nn.Linear(6, 6), nn.Linear(2, 2)
        self.through = None

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens) + self.shift)
        for block in self.blocks:
            x = block(x) if self.through is None else self.through(block, x)
        x = self.twice(x)
        x = self.twice(x * 3) if self.through is None else self.through(self.twice, x * 3)
        return self.head(self.rnn(x)[0]).clone()


def batch(step):
    return torch.randint(11, (12, 4), generator=torch.Generator().manual_seed(step))


def loss_of(model, tokens):
    """A sum, so that parts of a batch add up to the whole."""
    logits = model(tokens).float().flatten(0, 1)
    return nn.functional.cross_entropy(logits, tokens.flip(1).flatten(), reduction="sum") / 48


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3)


def finish(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def size(tensors):
    return math.sqrt(sum(tensor.double().square().sum().item() for tensor in tensors))


def by_hand(steps=3, backward=lambda model, tokens: loss_of(model, tokens).backward()):
    """Return each series as {step: value}, and the final weights."""
    model, series, outputs = Model(), defaultdict(dict), defaultdict(list)
    optimizer = sgd(model)
    layers = {"shift": [model.shift]}
    for name, module in model.named_modules():
        if name and (held := list(module.parameters(recurse=False))):
            layers[name] = held
            module.register_forward_hook(
                lambda _, __, out, name=name: outputs[name].append(
                    (out[0] if isinstance(out, tuple) else out).detach().double().flatten()
                )
            )
    for step in range(1, steps + 1):
        outputs.clear()
        backward(model, batch(step))
        before = copy.deepcopy(layers)
        for name, held in layers.items():
            if gradients := [each.grad for each in held if each.grad is not None]:
                series[f"layers/grad_norm/{name}"][step] = size(gradients)
        finish(model, optimizer)
        for name, held in layers.items():
            series[f"layers/weight_norm/{name}"][step] = weights = size(before[name])
            change = size(new - old for new, old in zip(held, before[name], strict=True))
            series[f"layers/update_ratio/{name}"][step] = change / weights
        for name, parts in outputs.items():
            whole = torch.cat(parts)
            series[f"layers/activation_rms/{name}"][step] = whole.square().mean().sqrt().item()
            series[f"layers/activation_max/{name}"][step] = whole.abs().max().item()
    return dict(series), list(model.parameters())


def stored_layers(folder):
    run = sl.open_run(folder)
    series = (run.series(name) for name in run.names() if not name.startswith("system/"))
    return {s.name: dict(zip(s.steps.tolist(), s.values.tolist(), strict=True)) for s in series}


def assert_equal(found, expected, rel=1e-4):
    assert sorted(name for name in found if name.startswith("layers/")) == sorted(expected)
    for name, points in expected.items():
        assert found[name] == pytest.approx(points, rel=rel), name


def layers_in(found, stat):
    start = f"layers/{stat}/"
    return [name.removeprefix(start) for name in found if name.startswith(start)]


def train(
    model,
    folder,
    steps=3,
    parts=lambda tokens: tokens.split([2, 10]),
    run=None,
    evaluates=True,
    **options,
):
    """Train as `by_hand` does, but in uneven micro-batches, with an evaluation in each step."""
    optimizer = sgd(model)
    options = {"stats": ALL, **options}
    with sl.Run(folder, loggers=[], **run or {}) as opened, sl.watch(model, optimizer, **options):
        for step in range(1, steps + 1):
            for part in parts(batch(step)):
                loss_of(model, part).backward()
            finish(model, optimizer)
            if evaluates:
                with torch.no_grad():
                    model.eval()(batch(99))
                model.train()
            opened.step()
    return stored_layers(folder)
