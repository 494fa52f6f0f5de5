"""The settings beside a log as its config. YAML's tags stay plain data: nothing is run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from steplog._base.escaping import encodable
from steplog.importers.points import SourcePoints
from steplog.importers.source import LFS_CURE, SourceError, is_lfs_pointer
from steplog.importers.text.textfiles import read_text

MAX_BYTES = 2**18
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Aliases let a small file stand for a huge config.
#: YAML 1.1 takes 1e-3 for text. So would a person take 12e4567, which may be a commit.
SMALL_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE]-[0-9]+")


def read_hparams(path: Path, points: SourcePoints) -> None:
    """Add to the config. The points matter more, so a fault here is only reported."""
    if not path.is_file():
        return
    import yaml

    try:
        if is_lfs_pointer(text := read_text(path, points, MAX_BYTES)):
            raise ValueError(f"it {LFS_CURE}")
        config = storable(json.loads(text) if path.suffix == ".json" else _read_yaml(text))
        if not isinstance(config, dict):
            raise ValueError("it is no mapping")
    except (yaml.YAMLError, SourceError, ValueError, RecursionError) as error:
        points.skip("A config that cannot be read", f"{path.name}: {' '.join(str(error).split())}")
        return
    if "wandb_version" in config:  # Its config.yaml wraps each value.
        wrapped = ((key, each) for key, each in config.items() if isinstance(each, dict))
        config = {key: each.get("value") for key, each in wrapped if key != "_wandb"}
    # Lightning's file has the lists that its event files give as text. Any other may be shared by
    # several logs, which know better.
    for key, value in config.items():
        if key not in points.config or path.name == "hparams.yaml":
            points.config[key] = value


def storable(value: Any, depth: int = 0) -> Any:
    """Parsed JSON as a manifest can hold it. Raises ValueError if it is too deep."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {encodable(key): storable(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [storable(each, depth + 1) for each in value]
    return encodable(value) if isinstance(value, str) else value


def _read_yaml(text: str) -> Any:
    import yaml

    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    node = yaml.compose(text, yaml.SafeLoader)
    return {} if node is None else _plain(node, 0, iter(range(MAX_VALUES)))


def _plain(node: Any, depth: int, budget: Iterator[int]) -> Any:
    import yaml

    if depth > MAX_DEPTH or next(budget, None) is None:
        raise ValueError(f"it has over {MAX_DEPTH} levels or {MAX_VALUES:,} values")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, budget) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        pairs = ([_plain(part, depth + 1, budget) for part in pair] for pair in node.value)
        return {str(key): value for key, value in pairs}
    kind = node.tag.removeprefix("tag:yaml.org,2002:")
    if kind in ("null", "bool", "int", "float"):
        with suppress(ValueError, LookupError):
            value = yaml.constructor.SafeConstructor().construct_object(node)
            str(value)  # which refuses an integer that is too long for JSON, as hex can give
            return value
    if node.style is None and SMALL_NUMBER.fullmatch(node.value):
        return float(node.value)
    return kind.removeprefix("python/name:") if kind.startswith("python/name:") else node.value
