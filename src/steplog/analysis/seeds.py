"""Which runs belong together: the seeds of one config, or those that agree in some keys."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from steplog.analysis.configs import differing, setting_order, spell_setting
from steplog.analysis.labels import shorten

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


def seed_groups(configs: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """Each run's group, named by the settings that tell it from the others.

    The configs have dotted keys. A run without one is in no group.
    """
    keys = telling_keys(configs)
    return [
        ", ".join(_pair(config, key) for key in keys if key in config) or "all seeds"
        if config
        else None
        for config in configs
    ]


def key_groups(configs: Sequence[Mapping[str, Any]], *keys: str) -> list[str]:
    return [", ".join(_pair(config, key) for key in keys) for config in configs]


def in_order(
    groups: Sequence[str | None], configs: Sequence[Mapping[str, Any]], keys: Sequence[str]
) -> dict[str, Mapping[str, Any]]:
    """Each group with one of its configs, in order of its values of `keys`."""
    one = {group: config for group, config in zip(groups, configs, strict=True) if group}
    ordered = sorted(one, key=lambda group: [setting_order(one[group], key) for key in keys])
    return {group: one[group] for group in ordered}


def group_labels(
    groups: Mapping[str, Mapping[str, Any]], keys: Sequence[str], width: int
) -> list[str]:
    """The groups' names in `width` characters. The keys give way before the values do."""
    ends = [key.rpartition(".")[2] for key in keys]
    titles = [f"{end}=" for end in (ends if len(set(ends)) == len(keys) else keys)]
    labels = list(groups)
    for prefixes in titles, [""] * len(keys):
        if keys and any(len(text) > width for text in labels):
            pairs = list(zip(prefixes, keys, strict=True))
            labels = [", ".join(p + _value(c, key) for p, key in pairs) for c in groups.values()]
    return shorten(labels, width)


def swept(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys to compare runs by: those that differ, with what only names a run last.

    A run without a config does not make all keys differ, unless only one run has one.
    """
    given = [config for config in configs if config]
    keys = differing(given if len(given) > 1 else configs)
    return sorted(keys, key=lambda key: 1 if _is_seed(key) else 2 * _names_a_run(key))


def telling_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys that tell one config from another, rather than one seed from another."""
    configs = [config for config in configs if config]
    keys = [key for key in differing(configs) if len({_value(c, key) for c in configs}) > 1]
    seeds = list(filter(_is_seed, keys))
    return [key for key in keys if not _names_a_run(key) or _names_seeds(configs, key, seeds)]


def _is_seed(key: str) -> bool:
    return "seed" in key.lower()


def _names_a_run(key: str) -> bool:
    return bool(_NAMES_A_RUN.search(re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()))


def _names_seeds(configs: Sequence[Mapping[str, Any]], key: str, seeds: list[str]) -> bool:
    """A name that runs of different seeds share, such as "resnet", is that of their experiment."""
    if not key.lower().endswith("name"):
        return False
    runs = {(_pair(c, key), *(_pair(c, seed) for seed in seeds)) for c in configs if key in c}
    return len({run[0] for run in runs}) < len(runs)


def _pair(config: Mapping[str, Any], key: str) -> str:
    return f"{key}={_value(config, key)}"


def _value(config: Mapping[str, Any], key: str) -> str:
    """Equal text for equal values only. 1 and 1.0 are equal; 1, "1" and True are not."""
    if key not in config:
        return "unset"
    value = config[key]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = spell_setting(value)
    return f'"{text}"' if text == value and ", " in text else text  # Or it would read as two.
