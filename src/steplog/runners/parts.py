"""Model parts: named values that are computed on demand, once in each session and round."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, overload


class GenericModelPart:
    """Offers values, which are methods marked with `@value`.

    Parts that compare equal share their values, so a frozen dataclass makes a good part.
    """

    #: Whether the part reads the batch, and whether it has weights.
    takes_input = False
    has_weights = False

    @property
    def dependencies(self) -> list[str]:
        """The names of the attributes that hold the parts, or collections of parts, that it uses.

        By default, all attributes that do.
        """
        return [name for name, held in vars(self).items() if _parts_in(held)]


def _parts_in(held: Any) -> list[GenericModelPart]:
    items = held.values() if isinstance(held, Mapping) else held
    items = items if isinstance(held, Mapping | list | tuple | set | frozenset) else [held]
    return [item for item in items if isinstance(item, GenericModelPart)]


def reachable(parts: Iterable[GenericModelPart]) -> set[GenericModelPart]:
    """Return the parts and all that they depend on."""
    found: set[GenericModelPart] = set()
    waiting = list(parts)
    while waiting:
        if (part := waiting.pop()) not in found:
            found.add(part)
            for name in part.dependencies:
                waiting += _parts_in(getattr(part, name, None))
    return found


class Fetch(NamedTuple):
    """A value of a part, not yet computed."""

    part: GenericModelPart
    function: Callable[[Any, Context], Any]

    def __repr__(self) -> str:
        return f"{type(self.part).__name__}.{self.function.__name__}"


class value:
    """Marks a method `(self, context)` of a part. `part.name` is then a handle to fetch."""

    def __init__(self, function: Callable[[Any, Context], Any]) -> None:
        self._function = function
        self.__doc__ = function.__doc__

    @overload
    def __get__(self, part: None, owner: type) -> value: ...
    @overload
    def __get__(self, part: GenericModelPart, owner: type) -> Fetch: ...
    def __get__(self, part: GenericModelPart | None, owner: type) -> value | Fetch:
        return self if part is None else Fetch(part, self._function)


class Padding(NamedTuple):
    """Which positions of the first input and of the targets are real, if they had to be padded."""

    inputs: Any = None
    targets: Any = None


_COMPUTING = object()


class Context:
    """One session in one round. `context[part.name]` gives a value, computing it the first time.

    Attributes:
        model: The session's model.
        batch: The batch, on that model's device.
        feed: The executables' extra feeds. A handle as a key replaces that value.
        parts: All parts that take part in this evaluation.
    """

    def __init__(
        self,
        model: Any,
        batch: Any,
        feed: Mapping[Any, Any] | None = None,
        parts: Collection[GenericModelPart] = (),
        _padding: Padding | None = None,
    ) -> None:
        self.model = model
        self.batch = batch
        self.feed = feed or {}
        self.parts = parts
        self._padding = _padding or Padding()
        self._values = dict(self.feed)

    def __getitem__(self, fetch: Fetch) -> Any:
        if fetch not in self._values:
            self._values[fetch] = _COMPUTING
            try:
                self._values[fetch] = fetch.function(fetch.part, self)
            except BaseException:
                del self._values[fetch]
                raise
        elif self._values[fetch] is _COMPUTING:
            raise RuntimeError(f"{fetch!r} depends on itself. Break the cycle with a feed.")
        return self._values[fetch]

    def resolve(self, fetches: Any) -> Any:
        """Return dicts, lists and tuples of handles with the values in their place."""
        if isinstance(fetches, Fetch):
            return self[fetches]
        if isinstance(fetches, Mapping):
            return {key: self.resolve(item) for key, item in fetches.items()}
        if type(fetches) in (list, tuple):
            return type(fetches)(map(self.resolve, fetches))
        return fetches
