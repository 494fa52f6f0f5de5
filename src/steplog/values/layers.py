"""The names of the series that `watch` logs, for all that must tell them from others."""

from __future__ import annotations

import re
from typing import NamedTuple

STATS = ("activation_max", "activation_rms", "grad_norm", "weight_norm", "update_ratio")
_NAME = re.compile(rf"(?s)(.+?)/({'|'.join(STATS)})/(.+)")

#: The beginnings, as "layers/grad_norm/", of the names that `watch` has logged in this process.
watched: set[str] = set()


class LayerSeries(NamedTuple):
    """The parts of a name such as "layers/grad_norm/blocks.3.mlp"."""

    prefix: str
    stat: str
    layer: str


def layer_series(name: str) -> LayerSeries | None:
    """Take a name apart if it has the form of a layer's. Users may log such names too."""
    return LayerSeries(*match.groups()) if (match := _NAME.fullmatch(name)) else None
