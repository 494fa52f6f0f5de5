"""Changing one object of a framework, so that its copies and pickles lack the change.

A wrapper in an instance's `__dict__` cannot be pickled, and in a copy it would call the original.
`copy` and `pickle` ask the instance for `__getstate__`, so one is put there that leaves them out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class _Patches:
    """What has been changed in an object. It stands as that object's `__getstate__`."""

    def __init__(self, target: Any) -> None:
        # `object` has no `__getstate__` before Python 3.11.
        self._own = getattr(target, "__getstate__", vars(target).copy)
        #: The methods that others had put on the instance, which copies keep.
        self._before = {name: value for name, value in vars(target).items() if callable(value)}
        #: By name, each method as it was before it was wrapped.
        self.methods: dict[str, Any] = {"__getstate__": self._own}
        self.cleaners: dict[str, Callable[[Any], Any]] = {}

    def __call__(self) -> dict[str, Any]:
        state = {name: value for name, value in self._own().items() if name not in self.methods}
        state |= {name: self._before[name] for name in self.methods if name in self._before}
        return state | {name: clean(state[name]) for name, clean in self.cleaners.items()}


def _patches(target: Any) -> _Patches:
    if not isinstance(state := getattr(target, "__getstate__", None), _Patches):
        state = target.__getstate__ = _Patches(target)
    return state


def wrap(target: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace a method of `target` by `wrapper(method)`, in place of any earlier wrapper."""
    method = _patches(target).methods.setdefault(name, getattr(target, name))
    setattr(target, name, wrapper(method))


def clean_copies(target: Any, name: str, clean: Callable[[Any], Any]) -> None:
    """Give copies of `target` `clean(value)` for an attribute's value."""
    _patches(target).cleaners[name] = clean
