"""Which runs belong together: the seeds of one config, or the runs with one value of a key."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# A key that may be an input, such as `data_dir`, `ckpt_path` or `model.name`, is not here: a group
# that is split too finely shows, and a mean over different configs does not.
_NAMES_A_RUN = re.compile(
    r"""seed
      | ^(name|id|time)$
      | (^|\.)(out|output|uuid|date|datetime|timestamp|(created|started|launched)(_at)?)$
      | (^|[._])(run|exp|experiment|job|trial|wandb|mlflow|logger)[._]?(name|id|date|timestamp)$
      | (^|[._])(start|launch)_?time$
      | (^|[._])(out|output|save|log|logging|result|run|exp|experiment|work|wandb|tensorboard|tb)
        s?[._]?(dir|directory|folder|path|file|root)$
      | (^|\.)(checkpoint|ckpt|default_root)s?[._]?(dir|dirpath|folder)$""",
    re.VERBOSE,
)
_LOOKS_LIKE_NO_TEXT = re.compile(r"|unset|true|false|null|[-+.\de]*\d|[\"[{].*", re.DOTALL)


def seed_groups(configs: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """Each run's group, named by the settings that tell it from the others.

    The configs have dotted keys. A run without one is in no group.
    """
    given = [config for config in configs if config]
    keys = [key for key in {key: None for c in given for key in c} if _differs(given, key)]
    seeds = [key for key in keys if "seed" in key.lower()]
    keys = [key for key in keys if not _names_a_run(key) or _names_seeds(given, key, seeds)]
    return [
        ", ".join(_pair(config, key) for key in keys if key in config) or "all seeds"
        if config
        else None
        for config in configs
    ]


def key_groups(configs: Sequence[Mapping[str, Any]], key: str) -> list[str]:
    return [_pair(config, key) for config in configs]


def _differs(configs: Sequence[Mapping[str, Any]], key: str) -> bool:
    first = configs[0].get(key, ...)
    # Most keys are plainly the same in all, which is quicker to see than to spell them out.
    others = (c for c in configs if type(v := c.get(key, ...)) is not type(first) or v != first)
    return any(_pair(config, key) != _pair(configs[0], key) for config in others)


def _names_a_run(key: str) -> bool:
    return bool(_NAMES_A_RUN.search(re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()))


def _names_seeds(configs: Sequence[Mapping[str, Any]], key: str, seeds: list[str]) -> bool:
    """A name that runs of different seeds share, such as "resnet", is that of their experiment."""
    if not key.lower().endswith("name"):
        return False
    runs = {(_pair(c, key), *(_pair(c, seed) for seed in seeds)) for c in configs if key in c}
    return len({run[0] for run in runs}) < len(runs)


def _pair(config: Mapping[str, Any], key: str) -> str:
    """Equal text for equal values only. 1 and 1.0 are equal; 1, "1" and True are not."""
    if key not in config:
        return f"{key}=unset"
    value = config[key]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) in (int, float) or (
        isinstance(value, str) and not _LOOKS_LIKE_NO_TEXT.fullmatch(value)
    ):
        return f"{key}={value}"
    return f"{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
