"""Something that went wrong in a run."""

from __future__ import annotations

from dataclasses import dataclass, field

_MOST_SAID = 5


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


def as_warning(findings: list[Finding]) -> str:
    """Put findings in one message. Of the names that fail in one step, it names the first."""
    alike: dict[object, list[Finding]] = {}
    for index, finding in enumerate(findings):
        key = ("step", finding.step) if finding.kind == "nonfinite" else index
        alike.setdefault(key, []).append(finding)
    said, unsaid = [], len(findings)
    for first, *rest in list(alike.values())[:_MOST_SAID]:
        said.append(first.message)
        if rest:
            names = f"{len(rest):,} more name{'s' * (len(rest) > 1)}"
            said.append(f"{names} followed in that step; the run's events list them in order.")
        unsaid -= 1 + len(rest)
    if unsaid:
        said.append(f"{unsaid:,} more like it are in the run's events.")
    return " ".join(said)
