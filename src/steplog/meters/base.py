"""The meter interface, and the state handling that every subclass inherits.

A state never shares anything mutable with a meter. Classes are found again only in `REGISTRY`,
which their own definition fills: nothing is pickled or imported by name.
"""

import inspect
import numbers
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any, ClassVar

from typing_extensions import Self

from .data import ATOMS, MAX_DEPTH, plain
from .restoring import describe, is_array, recreate, restore

REGISTRY: dict[str, type["BaseMeter"]] = {}


def class_name(cls: type) -> str:
    """The name under which every rank knows a class, however the rank was started."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


class BaseMeter(ABC):
    """A statistic that can be merged. Subclasses define `log`, `compute` and `merge`.

    `merge` combines ranks and `_extend` combines time. Both obey two laws, up to float rounding:

    - Identity: combining with an empty meter, on either side, does not change `compute()`.
    - Associativity: `(a + b) + c` computes what `a + (b + c)` does.

    Order may matter: states arrive in rank order, and oldest first.
    """

    round: int | None = None

    _transient: ClassVar[frozenset[str]] = frozenset()  # attributes left out of the state
    _built_in: ClassVar[bool] = True
    _slots: ClassVar[tuple[str, ...]] = ()
    # The constructor's arguments, described; or, as text, why they cannot be.
    _meter_arguments: dict[str, Any] | str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = cls.__module__.startswith(f"{__package__}.")
        cls._slots = tuple(
            name
            for parent in cls.__mro__
            for name, member in vars(parent).items()
            if isinstance(member, MemberDescriptorType)
        )
        REGISTRY[class_name(cls)] = cls

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if not cls._built_in and (args or kwargs):
            vars(self)["_meter_arguments"] = _describe_arguments(cls, args, kwargs)
        return self

    def __init__(self, round: int | None = None) -> None:
        if round is not None and not isinstance(round, numbers.Integral):
            raise TypeError(f"round must be a number of decimal places or None, got {round!r:.60}")
        self.round = None if round is None else int(round)

    @abstractmethod
    def log(self, *args: Any, **kwargs: Any) -> None:
        """Add one observation."""

    @abstractmethod
    def compute(self) -> Any:
        """Return the statistic, changing nothing."""

    @abstractmethod
    def merge(self, other_state: dict[str, Any]) -> None:
        """Add the state of another rank's meter for the same steps."""

    def _extend(self, later_state: dict[str, Any]) -> None:
        """Add the state of later steps."""
        self.merge(later_state)

    def _hand_over(self, successor: Self) -> None:  # noqa: B027
        """Give a running timestamp to the meter of the next step."""

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the attributes as plain data."""
        state = attributes(self)
        for name, value in state.items():
            if type(value) not in ATOMS:
                state[name] = snapshot(self, name, value)
        if isinstance(self._meter_arguments, dict):
            state["_init"] = plain(self._meter_arguments)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over a state. Each attribute keeps the type that it has now."""
        current = {} if self._built_in else attributes(self)
        for name, value in state_dict.items():
            if name == "_init":
                vars(self)["_meter_arguments"] = plain(value)
            else:
                value = restore(current.get(name), plain(value), _load_nested)
                object.__setattr__(self, name, value)  # frozen dataclasses too

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any]) -> Self:
        """Return a new meter that holds this state."""
        arguments = state_dict.get("_init")
        if arguments is None and not cls._built_in and _needs_arguments(cls):
            meter = cls.__new__(cls)  # the state is all that is known of this meter
        else:
            meter = cls._construct(arguments)
        meter.load_state_dict(state_dict)
        return meter

    @classmethod
    def _construct(cls, arguments: dict[str, Any] | None) -> Self:
        if arguments is None:
            return cls()
        kwargs = {name: _recreate(value) for name, value in arguments["kwargs"].items()}
        return cls(*map(_recreate, arguments["args"]), **kwargs)


def attributes(meter: BaseMeter) -> dict[str, Any]:
    """The attributes that make up a meter's state, not copied."""
    found = vars(meter).copy()
    for name in meter._slots:
        if hasattr(meter, name):
            found[name] = getattr(meter, name)
    for name in ("_meter_arguments", "__orig_class__", *meter._transient):
        found.pop(name, None)
    return found


def snapshot(meter: BaseMeter, name: str, value: Any) -> Any:
    """One entry of a meter's state as plain data."""
    try:
        return plain(value if meter._built_in else _nested_as_states(value, MAX_DEPTH))
    except TypeError as error:
        raise TypeError(
            f"{type(meter).__name__} cannot save its attribute {name!r}: {error} "
            "Or define state_dict and load_state_dict, and leave it out."
        ) from None


def _nested_as_states(value: Any, levels: int) -> Any:
    if isinstance(value, BaseMeter):
        return value.state_dict()
    if levels == 0:
        raise TypeError("the data contains itself or is nested too deeply. Flatten it.")
    if isinstance(value, Mapping):
        return {key: _nested_as_states(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | deque) and not ATOMS.issuperset(map(type, value)):
        items = [_nested_as_states(item, levels - 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _load_nested(template: Any, value: Any) -> Any:
    if not isinstance(template, BaseMeter):
        return value
    template.load_state_dict(value)
    return template


def _needs_arguments(cls: type) -> bool:
    try:
        inspect.signature(cls.__init__).bind(None)  # type: ignore[misc]
    except TypeError:
        return True
    return False


def _describe_arguments(
    cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | str:
    """Copies now, since the constructor or `log` may change what was passed. Never raises: a
    meter that is used on its own needs no description."""
    described = []
    for key, value in (*enumerate(args), *kwargs.items()):
        try:
            described.append(_describe(value))
        except TypeError as error:
            if isinstance(key, int):
                names = list(inspect.signature(cls.__init__).parameters)[1:]  # type: ignore[misc]
                key = names[min(key, len(names) - 1)] if names else key
            return (
                f"{cls.__name__} cannot be rebuilt from its argument {key!r}: {error} "
                "Or create the object inside __init__."
            )
    return {
        "args": described[: len(args)],
        "kwargs": dict(zip(kwargs, described[len(args) :], strict=True)),
    }


def _describe(argument: Any) -> list[Any]:
    if not isinstance(argument, BaseMeter):
        return describe(argument)
    return ["meter", blueprint(argument)]


def _recreate(description: list[Any]) -> Any:
    if description[0] != "meter":
        return recreate(description)
    return build(description[1])


class UnknownMeter(LookupError):
    """A blueprint names a class that this process has not defined."""


def blueprint(meter: BaseMeter) -> dict[str, Any]:
    """Describe a still-empty meter as plain data, or raise `TypeError` with the cure."""
    if isinstance(meter._meter_arguments, str):
        raise TypeError(meter._meter_arguments)
    state = {key: snapshot(meter, key, value) for key, value in meter.state_dict().items()}
    name = class_name(type(meter))
    REGISTRY[name] = type(meter)  # of two classes with one name, the one in use wins
    return {"class": name, "arguments": plain(meter._meter_arguments), "state": state}


def build(blueprint: dict[str, Any]) -> BaseMeter:
    """Return a new, empty meter like the one described."""
    cls = REGISTRY.get(blueprint["class"])
    if cls is None:
        raise UnknownMeter(
            f"the meter class {blueprint['class']!r} is not defined in this process. "
            "Define or import it on every rank."
        )
    meter = cls._construct(blueprint["arguments"])
    meter.load_state_dict(_typed(meter, blueprint["state"]))
    return meter


def merge_into(target: BaseMeter, state: dict[str, Any], over_time: bool) -> None:
    """Add a plain state to `target`, from later steps or from another rank. `state` is kept."""
    state = _typed(target, state)
    if over_time:
        target._extend(state)
    else:
        target.merge(state)


def _typed(meter: BaseMeter, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` in the types that a user's meter expects; nested meters stay states."""
    if meter._built_in:
        return state
    templates = attributes(meter)
    if type(meter).state_dict is not BaseMeter.state_dict:
        templates = {
            key: templates[key] if _is_plain_form(saved, templates.get(key)) else saved
            for key, saved in meter.state_dict().items()
        }
    return {key: restore(templates.get(key), plain(value), _nested) for key, value in state.items()}


def _is_plain_form(saved: Any, attribute: Any) -> bool:
    """Whether a class's own `state_dict` kept an attribute's layout, and did not re-encode it."""
    if isinstance(saved, dict):
        return isinstance(attribute, dict | BaseMeter)
    return isinstance(saved, list) and (is_array(attribute) or isinstance(attribute, set))


def _nested(template: Any, value: Any) -> Any:
    return _typed(template, value) if isinstance(template, BaseMeter) else value
