"""A run's configuration as JSON-like data, within limits and without credentials."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
from collections.abc import Callable, Mapping, Set
from types import SimpleNamespace
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog._base.process import is_instance

MAX_VALUES = 500_000
MAX_CHARACTERS = 16_000_000
MAX_KEY = 4096
MAX_DIGITS = 4000  # Python turns no integer of over 4,300 digits into text.
_MAX_DEPTH = 32
_MAX_ARRAY = 1000
_TOO_LARGE = 10**MAX_DIGITS
_USE_A_FILE = "Keep large data in a file, and put its path in the config."


def masked(config: Any, call: str, held: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `config`, masked, over the top-level keys that are `held`; and the masked keys."""
    from steplog._base import secrets  # here, since its patterns take a while to compile

    values, keys = secrets.mask_config(as_config(config, call))
    return as_config(held | values, call) if held else values, keys  # The limits are for the whole.


def as_config(config: Any, call: str, spell: Callable[[Any], str] = repr) -> dict[str, Any]:
    """Copy a mapping, dataclass, Namespace or OmegaConf. `spell` makes text of other objects."""
    try:
        converted = {} if config is None else _Copier(spell).copy(config, ())
    except _PastLimit as error:
        raise ValueError(f"{call}: {error}") from None
    if not isinstance(converted, dict):
        raise TypeError(
            f"{call}: config must be a mapping, a dataclass instance, a Namespace or an OmegaConf "
            f"dict, got {type(config).__name__}. Pass vars(config)."
        )
    return converted


class _PastLimit(Exception):
    def __init__(self, problem: str, path: tuple[str, ...], cure: str) -> None:
        from steplog._base.secrets import mask_text

        where = f' under "{mask_text(".".join(path)):.80}"' if path else ""
        super().__init__(f"{problem}, and this one passes that{where}. {cure}")


class _Copier:
    """Counts what it copies. A shared part is copied once, and counted wherever it stands."""

    def __init__(self, spell: Callable[[Any], str]) -> None:
        self._spell = spell
        self._values = self._characters = self._cycles = 0
        self._parents: set[int] = set()
        #: By id and depth: the original, which keeps the id taken; its copy; and the two counts.
        self._copied: dict[tuple[int, int], tuple[Any, Any, int, int]] = {}

    def copy(self, value: Any, path: tuple[str, ...]) -> Any:
        """`path` holds the keys that lead to `value`."""
        if type(value) is float or type(value) is bool or value is None:
            self._count(1, 0, path)
            return value
        if type(value) is str:
            self._count(1, len(value), path)
            return encodable(value)
        if type(value) is int:
            self._count(1, _digits(value, path), path)
            return value
        place = id(value), len(self._parents)
        if id(value) in self._parents:
            self._cycles += 1
            return self.copy("...", path)
        if place in self._copied:
            _, copy, values, characters = self._copied[place]
            self._count(values, characters, path)
            return copy
        values, characters, cycles = self._values, self._characters, self._cycles
        copy = self._copy_object(value, path)
        if cycles == self._cycles:  # Where a cycle is cut depends on the way in.
            self._copied[place] = value, copy, self._values - values, self._characters - characters
        return copy

    def _copy_object(self, value: Any, path: tuple[str, ...]) -> Any:
        try:
            level = _one_level(value, self._spell)
        except Exception:  # such as a lazy mapping's
            level = _as_text(repr, value)
        if not isinstance(level, dict | list):
            return self.copy(level, path)
        if len(self._parents) >= _MAX_DEPTH:
            return self.copy("...", path)
        self._count(1, 0, path)
        self._parents.add(id(value))
        copy: Any
        if isinstance(level, list):
            copy = [self.copy(item, path) for item in level]
        else:
            copy = {}
            for key, item in level.items():
                name = self._key(key, path)
                while name in copy or (name != key and name in level):  # as for 1 and "1"
                    name += "_"
                    self._count(0, len(name), path)
                copy[name] = self.copy(item, (*path, name))
        self._parents.remove(id(value))
        return copy

    def _key(self, key: Any, path: tuple[str, ...]) -> str:
        if isinstance(key, int):
            _digits(key, path)
        name = _as_text(str, key)
        if len(name) > MAX_KEY:
            problem = f"a config's key may have {MAX_KEY:,} characters"
            raise _PastLimit(problem, path, "Make the long text a value, under a short key.")
        self._count(0, len(name), path)
        return name

    def _count(self, values: int, characters: int, path: tuple[str, ...]) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES:
            problem = f"a config may hold {MAX_VALUES:,} values, a shared one counting each time"
            raise _PastLimit(problem, path, _USE_A_FILE)
        if self._characters > MAX_CHARACTERS:
            raise _PastLimit(f"a config may hold {MAX_CHARACTERS:,} characters", path, _USE_A_FILE)


def _digits(number: int, path: tuple[str, ...]) -> int:
    """Return about how many digits an integer has, or raise if those are too many."""
    if not -_TOO_LARGE < number < _TOO_LARGE:
        problem = f"a config's integer may have {MAX_DIGITS:,} digits"
        raise _PastLimit(problem, path, "Pass hex() of it.")
    return number.bit_length() * 3 // 10


def _as_text(convert: Callable[[Any], str], value: Any) -> str:
    try:
        return encodable(convert(value))
    except Exception:  # such as a half-built model's
        return object.__repr__(value)


def _one_level(value: Any, spell: Callable[[Any], str]) -> Any:
    """Return a plain scalar, or a dict or list whose items have yet to be converted."""
    if isinstance(value, enum.Enum):
        return value.name and encodable(value.name)  # An empty Flag has none.
    if isinstance(value, np.generic | np.ndarray) and value.size <= _MAX_ARRAY:
        value = value.tolist()
    if value is None:
        return None
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return encodable(str(value))
    if isinstance(value, os.PathLike):
        return encodable(os.fsdecode(value))
    if is_instance(value, "omegaconf", "Container"):
        return _resolved(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
        value = vars(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | Set):
        return sorted(value, key=repr) if isinstance(value, Set) else list(value)
    return _as_text(spell, value)


def _resolved(config: Any) -> Any:
    """Return one level of an OmegaConf. What cannot be resolved, as if unused, stays as written."""
    import omegaconf

    level: Any = omegaconf.OmegaConf.to_container(config, resolve=False)
    if isinstance(level, dict | list):
        for key in level if isinstance(level, dict) else range(len(level)):
            with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
                level[key] = config[key]
    return level
