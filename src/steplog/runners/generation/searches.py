"""Greedy and beam search over log-probabilities. They know nothing of models or sessions."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch


class Move(NamedTuple):
    """The next round's rows: which row each continues (None if all go on in place), and how."""

    parents: torch.Tensor | None
    tokens: torch.Tensor


class Greedy:
    def __init__(self, examples: int, max_tokens: int, ends: Collection[int]) -> None:
        self.sequences: list[list[int]] = [[] for _ in range(examples)]
        self._rows = self.sequences
        self._max_tokens, self._ends = max_tokens, ends

    def advance(self, scores: torch.Tensor) -> Move | None:
        """Take each row's scores for its next token. Return None when all examples have ended."""
        tokens = scores.argmax(-1)
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        going = [index for index, row in enumerate(self._rows) if row[-1] not in self._ends]
        if not going or len(self._rows[0]) == self._max_tokens:
            return None
        if len(going) == len(self._rows):
            return Move(None, tokens)
        self._rows = [self._rows[index] for index in going]
        return Move(torch.tensor(going), tokens[going])


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]


class Beam:
    """Keeps each example's `beams` likeliest open sequences, and its `beams` best ended ones.

    An ended sequence scores its log-probability over `length ** length_penalty`. It must be among
    the `beams` likeliest candidates of its round. An example ends when it has `beams` ended
    sequences, and its best open one would not join them if it ended now.
    """

    def __init__(
        self,
        examples: int,
        max_tokens: int,
        ends: Collection[int],
        beams: int,
        length_penalty: float,
    ) -> None:
        #: For each example, best first.
        self.ended: list[list[Hypothesis]] = [[] for _ in range(examples)]
        self._going = self.ended
        self._rows = [Hypothesis(0.0, []) for _ in range(examples)]
        self._max_tokens, self._ends = max_tokens, ends
        self._beams, self._length_penalty = beams, length_penalty

    def advance(self, scores: torch.Tensor) -> Move | None:
        vocabulary, width = scores.shape[1], len(self._rows) // len(self._going)
        so_far = scores.new_tensor([row.score for row in self._rows])
        totals = (scores + so_far[:, None]).view(len(self._going), -1)
        # Enough that `beams` stay open even if each row's every end token is among them.
        best, places = totals.topk(min(self._beams * (1 + len(self._ends)), totals.shape[1]))
        length = len(self._rows[0].tokens) + 1
        divisor = length**self._length_penalty

        going, chosen = [], []
        for index, candidates in enumerate(zip(best.tolist(), places.tolist(), strict=True)):
            ended, still_open = self._going[index], list[tuple[int, Hypothesis]]()
            for place, (score, flat) in enumerate(zip(*candidates, strict=True)):
                if score == -math.inf:
                    break
                parent, token = index * width + flat // vocabulary, flat % vocabulary
                tokens = [*self._rows[parent].tokens, token]
                if token not in self._ends and length < self._max_tokens:
                    still_open.append((parent, Hypothesis(score, tokens)))
                elif place < self._beams:
                    ended.append(Hypothesis(score / divisor, tokens))
            ended.sort(key=lambda each: -each.score)
            del ended[self._beams :]
            if not still_open:
                continue
            parent, first = still_open[0]
            if len(ended) < self._beams or first.score / divisor > ended[-1].score:
                going.append(ended)
                filler = [(parent, first._replace(score=-math.inf))] * self._beams
                chosen += (still_open + filler)[: self._beams]
        if not going:
            return None
        self._going, self._rows = going, [row for _, row in chosen]
        parents = torch.tensor([parent for parent, _ in chosen])
        return Move(parents, torch.tensor([row.tokens[-1] for row in self._rows]))
