"""Make, on another rank or after a resume, a meter like a given one, and merge states into it."""

from typing import Any

from .base import REGISTRY, BaseMeter, attributes, class_name, snapshot
from .data import plain
from .restoring import is_array, restore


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
