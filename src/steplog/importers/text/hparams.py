"""Lightning's hparams.yaml as a config. Tags stay plain data: nothing in the file is run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from steplog.importers.points import SourcePoints
from steplog.importers.source import SourceError
from steplog.importers.text.records import MAX_DEPTH
from steplog.importers.text.textfiles import read_text

MAX_BYTES = 2**18
MAX_VALUES = 100_000  # Aliases let a small file stand for a huge config.


def read_hparams(path: Path, points: SourcePoints) -> None:
    """Add to the config. The points matter more, so a fault here is only reported."""
    if not path.is_file():
        return
    import yaml

    try:
        text = read_text(path, points, MAX_BYTES)
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        node = yaml.compose(text, yaml.SafeLoader)
        config = {} if node is None else _plain(node, 0, iter(range(MAX_VALUES)))
        if not isinstance(config, dict):
            raise ValueError("it is no mapping")
    except (yaml.YAMLError, SourceError, ValueError) as error:
        points.skip("A config that cannot be read", f"{path.name}: {' '.join(str(error).split())}")
    else:
        points.config |= config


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
    return kind.removeprefix("python/name:") if kind.startswith("python/name:") else node.value
