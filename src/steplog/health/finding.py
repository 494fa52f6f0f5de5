"""Something that went wrong in a run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """A `store.Event` that has yet to get its time."""

    kind: str
    step: int
    ranks: tuple[int, ...]
    message: str
    #: The metric concerned, if any.
    name: str | None = None
    stacks: dict[int, str] = field(default_factory=dict)
