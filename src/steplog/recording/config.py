"""A run's configuration as JSON-like data."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import sys
from collections.abc import Mapping, Set
from types import SimpleNamespace
from typing import Any

import numpy as np

_MAX_DEPTH = 32
_MAX_ARRAY = 1000


def as_config(config: Any, call: str) -> dict[str, Any]:
    """Copy a mapping, dataclass, Namespace or OmegaConf. Other objects in it become their repr."""
    converted = {} if config is None else _convert(config, ())
    if not isinstance(converted, dict):
        raise TypeError(
            f"{call}: config must be a mapping, a dataclass instance, a Namespace or an OmegaConf "
            f"dict, got {type(config).__name__}. Pass vars(config)."
        )
    return converted


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _convert(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray) and value.size <= _MAX_ARRAY:
        value = value.tolist()
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if id(value) in parents or len(parents) >= _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, _loaded("omegaconf", "Container")):
        value = _resolved(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif isinstance(value, (SimpleNamespace, _loaded("argparse", "Namespace"))):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _convert(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        items = sorted(value, key=repr) if isinstance(value, Set) else value
        return [_convert(item, parents) for item in items]
    try:
        return repr(value)
    except Exception:  # such as a half-built model's
        return object.__repr__(value)


def _resolved(config: Any) -> Any:
    """Return one level of an OmegaConf. What cannot be resolved, as if unused, stays as written."""
    omegaconf = sys.modules["omegaconf"]
    level = omegaconf.OmegaConf.to_container(config, resolve=False)
    if isinstance(level, dict | list):
        for key in level if isinstance(level, dict) else range(len(level)):
            with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
                level[key] = config[key]
    return level
