"""Which series to compare runs by, and which of its values is the best."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from steplog.analysis.families import families
from steplog.analysis.filter import choose, searching
from steplog.store.read.snapshot import Snapshot

_WORDS = {  # The first direction with a word in the name counts: "reward_loss" is a loss.
    "min": "loss losses error errors err perplexity ppl nll cross_entropy crossentropy xent ce kl "
    "kld mse rmse mae mape wer cer fid lpips brier ece bpb bpc latency",
    "max": "accuracy accuracies acc f1 auc auroc ap map precision recall iou miou dice bleu rouge "
    "rougel psnr ssim reward rewards return returns score scores success top1 top5 top10 top_1 "
    "top_5 top_10 em exact_match ndcg mrr",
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
        alike = {name for members in families(known).values() for name in members}
        known.sort(key=lambda name: (name in alike, not _held_out(name), -names[name]))
        return [Goal(name, direction_of(name)) for name in known[:1]]
    found = []
    for text in asked:
        pattern, direction = (text, "") if text in names else split_goal(text)
        found += [Goal(n, direction or direction_of(n)) for n in choose([*names], [pattern])]
    return found


def results(names: Counter[str], count: int) -> list[str]:
    """At most `count` series that tell how runs did, in their order.

    Those are the names with a direction, where there are any. Each prefix, such as `train/`, gives
    one before any gives a second, held-out ones first. Per-layer and `system/` series are a last
    resort.
    """
    layers = {name for members in families(names).values() for name in members}
    own = [name for name in names if not name.startswith("system/")]
    single = [name for name in own if name not in layers]
    fit = [name for name in single if direction_of(name) != "last"] or single or own or [*names]
    taken, ranks = Counter[str](), {}
    for name in sorted(fit, key=lambda name: (name.rpartition("/")[2] != "loss", -names[name])):
        taken[prefix := name.partition("/")[0] if "/" in name else f"{_held_out(name)}"] += 1
        ranks[name] = taken[prefix], not _held_out(name), -names[name]
    chosen = set(sorted(ranks, key=ranks.__getitem__)[:count])
    return [name for name in fit if name in chosen]


def searched(pattern: str, names: Sequence[str]) -> list[Goal]:
    """The names that hold a regular expression, whose parts may end as in `loss|gap:max`."""
    asked: dict[str, str] = {}

    def strip(part: re.Match[str]) -> str:
        text, direction = split_goal(part[0])
        if not (text and direction) or any(name.endswith(part[0]) for name in names):
            return part[0]
        asked.update(dict.fromkeys(compress(names, searching(text, names)[0]), direction))
        return text

    found = compress(names, searching(re.sub("[^|]+", strip, pattern), names)[0])
    return [Goal(name, asked.get(name) or direction_of(name)) for name in found]


def split_goal(text: str) -> tuple[str, str]:
    """`NAME:min` as the name and the direction, which is empty if none is given."""
    name, colon, direction = text.rpartition(":")
    return (name, direction) if colon and direction in ("min", "max", "last") else (text, "")


def direction_of(name: str) -> str:
    """By the words of its last part, else of all of it. "last" if they do not tell."""
    for words in (words_of(name.rpartition("/")[2]), words_of(name)):
        for direction, known in _WORDS.items():
            if not words.isdisjoint(known.split()):
                return direction
    return "last"


def best_of(run: Snapshot, goal: Goal) -> Best | None:
    """NaN and infinity are never best, unless there is nothing else."""
    series = run.series(goal.name)
    values = series.values
    if not len(values) or values.dtype == object:
        return None
    at = -1
    if goal.direction != "last" and (finite := np.isfinite(values)).any():
        at = int(np.where(finite, values if goal.direction == "min" else -values, np.inf).argmin())
    return Best(float(values[at]), int(series.steps[at]), float(values[-1]))


def _held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(words_of(name))


def words_of(name: str) -> set[str]:
    """With each pair of neighbours, as `cross_entropy`. `valLoss` is two words, and `mIoU` one."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    words = re.findall(r"(?:f|top)[0-9]+|[a-z]+|[0-9]+", spaced)
    return {*words, *map("_".join, pairwise(words))}
