"""Which series to compare runs by, and which of its values is the best."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steplog.cli.finding import choose
from steplog.store.read.reader import RunReader

_WORDS = {  # The first direction with a word in the name counts: "reward_loss" is a loss.
    "min": "loss losses error err perplexity ppl nll mse rmse mae mape wer cer fid bpb bpc latency",
    "max": "accuracy acc f1 auc auroc ap map precision recall iou miou dice bleu rouge rougel psnr "
    "ssim reward return score success top em",
}
_HELD_OUT = {"val", "valid", "validation", "eval", "dev"}


class Goal(NamedTuple):
    name: str
    direction: str  # "min", "max" or "last"

    def __str__(self) -> str:
        return f"{self.direction} {self.name}"


class Best(NamedTuple):
    value: float
    step: int
    last: float


def goals(asked: Sequence[str], names: Counter[str]) -> list[Goal]:
    """`names` counts the runs that have each series."""
    if not asked:
        known = [name for name in names if direction_of(name) != "last"]
        known.sort(key=lambda name: (_HELD_OUT.isdisjoint(_words(name)), -names[name]))
        return [Goal(name, direction_of(name)) for name in known[:1]]
    found = []
    for text in asked:
        pattern, _, direction = text.rpartition(":")
        if text in names or direction not in ("min", "max", "last"):
            pattern, direction = text, ""
        found += [Goal(n, direction or direction_of(n)) for n in choose([*names], [pattern])]
    return found


def direction_of(name: str) -> str:
    """By the words of its last part, else of all of it. "last" if they do not tell."""
    for words in (_words(name.rpartition("/")[2]), _words(name)):
        for direction, known in _WORDS.items():
            if not words.isdisjoint(known.split()):
                return direction
    return "last"


def best_of(run: RunReader, goal: Goal) -> Best | None:
    """NaN and infinity are never best, unless there is nothing else."""
    series = run.series(goal.name)
    values = series.values
    if not len(values) or values.dtype == object:
        return None
    at = -1
    if goal.direction != "last" and (finite := np.isfinite(values)).any():
        at = int(np.where(finite, values if goal.direction == "min" else -values, np.inf).argmin())
    return Best(float(values[at]), int(series.steps[at]), float(values[-1]))


def _words(name: str) -> set[str]:
    return set(re.findall(r"f1|[a-z]+", name.lower()))
