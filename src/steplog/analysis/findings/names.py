"""What a series is, by its name."""

from __future__ import annotations

import re
from typing import Literal

from steplog.values.layers import layer_series

Role = Literal["loss", "gradient"]


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({'|'.join(words.split())})(?![a-z])")


_HINT = re.compile(r"(?i)loss|nll|xent|entropy|mse|ce|norm")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_LOSS = _any_word("loss nll xent cross.?entropy ce bce mse")
_GRADIENT = re.compile(r"(?<![a-z])(gnorm|grad(ient)?s?([^a-z].*)?norms?)(?![a-z])")
_SOMETHING_ELSE = _any_word(
    "scale scaler scaling coef coeff lambda lr time timer timing ms sec seconds count num n std "
    "var variance frac fraction ratio diff delta loss.weights? max.grad.norm"
)
_HELD_OUT = _any_word("val valid validation eval dev test")
_OF_THE_WHOLE = _any_word("train training total global avg average mean batch step epoch lm")
_MOVING_TARGET = re.compile(
    r"(?i)(?<![a-z])(episod(es?|ic)|ep_rew|rollout|(reward|return)s?$|"
    r"(value|vf|critic|q|qf[0-9]?|td|policy|policy_gradient|pg|actor|discriminator|d)_loss|"
    r"loss[/_](value|critic|policy|actor|discriminator|d))(?![a-z])"
)
_LOSS_SCALE = _any_word("(loss|grad|amp).?scaler? scaler")
_OF_A_LAYER = re.compile(r"[a-z_]\.|\.[a-z_]|(layer|block)s?.?[0-9]|/[0-9]")
_WHOLE = ("total", "global", "all")


def role_of(name: str) -> Role | None:
    """Whether a series is a loss or a whole model's gradient norm. Only those are judged."""
    if not _HINT.search(name) or name.startswith("system/"):
        return None
    if (series := layer_series(name)) and series.layer not in _WHOLE:
        return None
    if _SOMETHING_ELSE.search(words := _spaced(name)):
        return None
    if _GRADIENT.search(words):
        return None if _OF_A_LAYER.search(words) else "gradient"
    *folders, leaf = words.split("/")
    return "loss" if _LOSS.search(leaf) or "loss" in folders else None


def is_gradient(name: str) -> bool:
    """Whether it is a gradient's norm, of a whole model or of one layer."""
    return bool(_GRADIENT.search(_spaced(name)))


def is_loss_scale(name: str) -> bool:
    return "cale" in name and bool(_LOSS_SCALE.search(_spaced(name)))


def may_rise(name: str) -> bool:
    """Whether a loss can climb in a healthy run: a held-out one, or one term of several."""
    words = _spaced(name)
    rest = _OF_THE_WHOLE.sub("", _LOSS.sub("", words.rpartition("/")[2]))
    return bool(_HELD_OUT.search(words)) or any(map(str.isalpha, rest))


def tells_of_moving_targets(name: str) -> bool:
    """Whether a run with this series learns by reinforcement, or against an adversary."""
    return bool(_MOVING_TARGET.search(name))


def _spaced(name: str) -> str:
    return _HUMP.sub("_", name).lower()
