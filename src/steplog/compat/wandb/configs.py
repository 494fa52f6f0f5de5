"""`wandb.config`: a dict whose keys are attributes too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from steplog import devices
from steplog._base.process import is_instance
from steplog.recording.config import as_config


class AttributeDict(MutableMapping[str, Any]):
    """A subclass sets its own attributes in `vars(self)`, with an underscore before them."""

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_") and key in self:
            return self[key]
        raise AttributeError(f"{type(self).__name__} has no key {key!r}")

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    _as_dict = as_dict

    def __repr__(self) -> str:
        return repr(dict(self))


class WandbConfig(AttributeDict):
    """As in W&B, values read back as plain data. Any may be changed, and none removed."""

    _items: dict[str, Any]
    _store: Callable[[dict[str, Any]], None] | None

    def __init__(
        self, items: dict[str, Any], store: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        vars(self).update(_items=items, _store=store)

    def update(self, d: Any = (), allow_val_change: bool | None = None) -> None:  # type: ignore[override]
        self._items.update(changes := as_items(d))
        if self._store is not None:
            self._store(changes)

    def setdefaults(self, d: Any) -> None:
        self.update({key: value for key, value in as_items(d).items() if key not in self})

    def persist(self) -> None:
        """Store the values again, as after a change inside one of them."""
        self.update(self._items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        raise TypeError("wandb.config: a key cannot be removed. Set it to None.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a checkpoint, belongs to no run."""
        return WandbConfig, (dict(self._items),)


def as_items(config: Any) -> dict[str, Any]:
    """The top level of a mapping, of an object's attributes, or of the YAML file at a path."""
    if config is None or (isinstance(config, tuple) and not config):
        return {}
    if isinstance(config, str):
        config = _from_file(config)
    elif hasattr(config, "flag_values_dict"):  # absl's FLAGS
        config = config.flag_values_dict()
    elif dataclasses.is_dataclass(config):
        config = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    elif not isinstance(config, Mapping):
        if not hasattr(config, "items") and not hasattr(config, "__dict__"):
            raise TypeError(
                f"wandb.config: got a {type(config).__name__}. Pass a dict, or an object with "
                "attributes."
            )
        config = config if hasattr(config, "items") else vars(config)
    if not is_instance(config, "omegaconf", "Container"):  # Reading an unset key would raise.
        config = {k: v.tolist() if devices.is_array(v) else v for k, v in config.items()}
    return {key.strip("-"): value for key, value in as_config(config, "wandb.config", str).items()}


def _from_file(path: str) -> dict[str, Any]:
    """W&B's files have `lr: {value: 0.1}`."""
    import yaml

    with open(path, encoding="utf-8") as file:
        loaded = yaml.safe_load(file) or {}
    return {
        key: item["value"] if isinstance(item, dict) and "value" in item else item
        for key, item in loaded.items()
        if key != "wandb_version"
    }
