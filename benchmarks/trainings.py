"""Small real trainings for the `findings` topic. Each gives a model, an optimizer and a loss.

All take their randomness from torch's generator, which the caller seeds.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import steplog as sl

CONTEXT = 16


@dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Callable[[], tuple[Tensor, Any]]
    loss: Callable[[Tensor, Any], Tensor]
    #: The learning rate's factor at each share of the training.
    schedule: Callable[[float], float] = lambda _: 1.0
    clip: float = math.inf
    half: bool = False


def mlp(inputs: int, outputs: int, width: int = 32) -> nn.Module:
    hidden = [each for _ in range(3) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), *hidden, nn.Linear(width, outputs))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.norm2 = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + self.out(functional.scaled_dot_product_attention(query, key, value, is_causal=True))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places(torch.arange(CONTEXT))
        return self.head(self.norm(self.blocks(x))).transpose(1, 2)


@functools.cache
def _text() -> Tensor:
    return torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))


def language() -> Training:
    """A transformer on the characters of Python's manual, with warm-up and a cosine."""

    def batch() -> tuple[Tensor, Tensor]:
        starts = torch.randint(len(_text()) - CONTEXT - 1, (8, 1))
        text = _text()[starts + torch.arange(CONTEXT + 1)]
        return text[:, :-1], text[:, 1:]

    def schedule(done: float) -> float:
        return min(done / 0.1, 0.55 + 0.45 * math.cos(math.pi * done))

    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    return Training(model, optimizer, batch, functional.cross_entropy, schedule, clip=1.0)


def _clusters(spread: float, size: int) -> Callable[[], tuple[Tensor, Tensor]]:
    centres = torch.randn(10, 16)

    def batch() -> tuple[Tensor, Tensor]:
        labels = torch.randint(10, (size,))
        return centres[labels] + spread * torch.randn(size, 16), labels

    return batch


def classifier() -> Training:
    """Overlapping classes, by SGD whose learning rate drops to a tenth twice."""
    model = mlp(16, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    batch, loss = _clusters(1.2, 64), functional.cross_entropy
    return Training(model, optimizer, batch, loss, lambda done: 0.1 ** int(done / 0.4))


def near_zero() -> Training:
    """Classes that hardly overlap, so that only a rare example has any loss."""
    model = mlp(16, 10)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    return Training(model, optimizer, _clusters(0.45, 64), functional.cross_entropy)


def _curve(size: int) -> Callable[[], tuple[Tensor, Tensor]]:
    weights = torch.randn(4) / 2

    def batch() -> tuple[Tensor, Tensor]:
        x = torch.randn(size, 4)
        return x, torch.tanh(x @ weights) + 0.05 * torch.randn(size)

    return batch


def negative() -> Training:
    """A Gaussian's log-likelihood, which passes through zero."""

    def loss(output: Tensor, y: Tensor) -> Tensor:
        return functional.gaussian_nll_loss(output[:, 0], y, output[:, 1].exp())

    model = mlp(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return Training(model, optimizer, _curve(64), loss, lambda done: 1 - done, clip=1.0)


def small_batches() -> Training:
    """A squared error over two examples."""
    model = mlp(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return Training(model, optimizer, _curve(2), lambda out, y: functional.mse_loss(out[:, 0], y))


def scaled() -> Training:
    """The classifier in float16, under a `GradScaler` that keeps trying a higher scale."""
    training = classifier()
    training.half = True
    return training


class Poles:
    """The cart-pole task, many at a time."""

    def __init__(self, count: int) -> None:
        self._random = np.random.default_rng(int(torch.randint(2**31, ())))
        self._state = self._random.uniform(-0.05, 0.05, (4, count))
        self._lengths = np.zeros(count)

    @property
    def state(self) -> Tensor:
        return torch.tensor(self._state.T, dtype=torch.float32)

    def push(self, right: Tensor) -> Tensor:
        """Return which poles are still up. The others begin anew."""
        _, speed, angle, spin = self._state
        force = (20 * right.numpy() - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * force) / (2 / 3 - np.cos(angle) ** 2 / 22)
        self._state += 0.02 * np.array([speed, force - turn * np.cos(angle) / 22, spin, turn])
        down = (abs(self._state[0]) > 2.4) | (abs(self._state[2]) > 0.21)
        self._state[:, down] = self._random.uniform(-0.05, 0.05, (4, down.sum()))
        self._lengths += 1
        if down.any():
            sl.log_averaged("episode_length", self._lengths[down].mean(), int(down.sum()))
        self._lengths[down] = 0
        return torch.tensor(~down)


def actor_critic() -> Training:
    """A2C on the cart-pole. It logs its policy and value losses too."""
    model, poles = mlp(4, 3), Poles(8)

    @torch.no_grad()
    def batch() -> tuple[Tensor, Any]:
        model.eval()
        steps = []
        for _ in range(4):
            actions = model(state := poles.state)[:, :2].softmax(1).multinomial(1)[:, 0]
            steps.append((state, actions, poles.push(actions)))
        returns = [model(poles.state)[:, 2]]
        for _, _, up in reversed(steps):
            returns.insert(0, 1 + 0.95 * up * returns[0])
        model.train()
        states, actions, _ = map(torch.cat, zip(*steps, strict=True))
        return states, (actions, torch.cat(returns[:-1]))

    def loss(output: Tensor, taken: Any) -> Tensor:
        advantage = taken[1] - output[:, 2]
        surprise = functional.cross_entropy(output[:, :2], taken[0], reduction="none")
        policy, value = (surprise * advantage.detach()).mean(), advantage.square().mean()
        sl.log_dict({"policy_loss": policy, "value_loss": value})
        return policy + value / 2

    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return Training(model, optimizer, batch, loss, clip=0.5)


def q_learning() -> Training:
    """DQN on the cart-pole, whose loss jumps whenever the target network is renewed."""
    model, target, poles = mlp(4, 2), mlp(4, 2), Poles(4)
    memory, seen = torch.zeros(4096, 10), 0

    @torch.no_grad()
    def batch() -> tuple[Tensor, Any]:
        nonlocal seen
        if seen % 400 == 0:
            target.load_state_dict(model.state_dict())
        greedy = model.eval()(state := poles.state).argmax(1)
        model.train()
        actions = torch.where(
            torch.rand(4) < max(0.1, 1 - seen / 2000), torch.randint(2, (4,)), greedy
        )
        outcome = torch.stack([actions, poles.push(actions)], 1)
        memory[seen % 4096 : seen % 4096 + 4] = torch.cat([state, poles.state, outcome], 1)
        seen += 4
        drawn = memory[torch.randint(min(seen, 4096), (64,))]
        values = 1 + 0.99 * drawn[:, 9] * target(drawn[:, 4:8]).amax(1)
        return drawn[:, :4], (drawn[:, 8:9].long(), values)

    def loss(output: Tensor, taken: Any) -> Tensor:
        return functional.smooth_l1_loss(output.gather(1, taken[0])[:, 0], taken[1])

    return Training(model, torch.optim.Adam(model.parameters(), 1e-3, fused=True), batch, loss)
