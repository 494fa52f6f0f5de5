"""The names of the series that `watch` logs, for all that must tell them from others."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

STATS = ("activation_max", "activation_rms", "grad_norm", "weight_norm", "update_ratio")
_NAME = re.compile(rf"(?s)(.+?)/({'|'.join(STATS)})/(.+)")

#: The beginnings, as "layers/grad_norm/", of the names that `watch` has logged in this process,
#: and whether that watch can be told of a gradient scaler. The wandb drop-in's cannot.
watched: dict[str, bool] = {}


class LayerSeries(NamedTuple):
    """The parts of a name such as "layers/grad_norm/blocks.3.mlp"."""

    prefix: str
    stat: str
    layer: str


def layer_series(name: str) -> LayerSeries | None:
    """Take a name apart if it has the form of a layer's. Users may log such names too."""
    return LayerSeries(*match.groups()) if (match := _NAME.fullmatch(name)) else None


def note_watch(prefix: str, *, takes_scaler: bool) -> None:
    watched.update({f"{prefix}/{stat}/": takes_scaler for stat in STATS})


def is_watched(name: str, *, taking_scaler: bool = False) -> bool:
    series = layer_series(name)
    takes_scaler = watched.get(f"{series.prefix}/{series.stat}/") if series else None
    return bool(takes_scaler) if taking_scaler else takes_scaler is not None


def forward_sorted(names: Iterable[str]) -> list[str]:
    """Given names as first logged, move the layers that were late into their places.

    A layer that thaws, or an expert that is called, after the first step begins its series late.
    But its weights' series began with the others, in forward order.
    """
    names = list(names)
    positions: dict[tuple[str, str], dict[str, int]] = {}
    for position, name in enumerate(names):
        if series := layer_series(name):
            positions.setdefault(series[:2], {})[series.layer] = position
    for (prefix, _), own in positions.items():
        weights = positions.get((prefix, "weight_norm"), {})
        if own.keys() <= weights.keys():
            in_order = [names[own[layer]] for layer in weights if layer in own]
            for position, name in zip(own.values(), in_order, strict=True):
                names[position] = name
    return names
