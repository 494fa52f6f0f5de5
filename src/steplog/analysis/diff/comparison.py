"""Two runs compared, as data. A is the first run, and B the second."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from steplog.analysis.configs import differing
from steplog.analysis.diff.code import FileChange, compare_edits
from steplog.analysis.diff.series import Parting, compare_series
from steplog.store.format import roles
from steplog.store.format.environment import Checkout, Environment
from steplog.store.format.schema import leaves
from steplog.store.read import environment
from steplog.store.read.snapshot import Parent, Snapshot

_MOST_ATTEMPTS = 20  # That are looked through for a change of code.

#: By key, the values under "a" and "b". A run that lacks the key is left out.
Differences = dict[str, dict[str, Any]]


class Side(NamedTuple):
    """What is known of one of the two runs."""

    path: str
    parent: Parent | None
    has_history: bool
    config: dict[str, Any]
    names: list[str]
    environment: Environment | None
    git: Checkout | None
    world_size: int | None
    #: The attempt that `environment` is of, and the newest before it that ran other code.
    attempt: int
    other_code: int | None


class Comparison(NamedTuple):
    a: Side
    b: Side
    config: Differences
    facts: Differences  # argv, cwd, python, job and ranks.
    packages: Differences
    hardware: Differences
    git: Differences
    edits: list[FileChange]
    series: list[Parting]
    only_a: list[str]  # Names of series.
    only_b: list[str]

    def plain(self) -> dict[str, Any]:
        """For `--json`. In `environment`, what does not differ is left out."""
        edits = [change._asdict() for change in self.edits]
        git = self.git | ({"diff": edits} if edits else {})
        parts = {"packages": self.packages, "hardware": self.hardware, "git": git}
        series = {one.name: dict(zip(one._fields[1:], one[1:], strict=True)) for one in self.series}
        return {
            "config": self.config,
            "environment": self.facts | {key: part for key, part in parts.items() if part},
            "series": series,
            "only_in": {"a": self.only_a, "b": self.only_b},
        }


def compare(first: Snapshot, second: Snapshot) -> Comparison:
    """What one run has not recorded is not known to differ."""
    a, b = _side(first), _side(second)
    one, other = a.environment, b.environment
    facts = _known_to_differ({"ranks": a.world_size}, {"ranks": b.world_size})
    packages, hardware = {}, {}
    if one and other:
        keys = "argv", "cwd", "python", "job"
        facts = _differences(*({k: getattr(e, k) for k in keys} for e in (one, other))) | facts
        packages = _differences(one.packages, other.packages)
        hardware = _differences(one.hardware, other.hardware)
    in_a, in_b = set(a.names), set(b.names)
    return Comparison(
        a,
        b,
        config=_differences(a.config, b.config),
        facts=facts,
        packages=dict(sorted(packages.items())),
        hardware=hardware,
        git=_known_to_differ(*map(_state, (a.git, b.git))),
        edits=compare_edits(a.git, b.git),
        series=compare_series(first, second, [name for name in a.names if name in in_b]),
        only_a=[name for name in a.names if name not in in_b],
        only_b=[name for name in b.names if name not in in_a],
    )


def _side(run: Snapshot) -> Side:
    *earlier, newest = map(run.attempt_of, roles.owners(run.manifests))
    own, manifest = environment.of_run(run), newest.manifest
    git = own.git if own else manifest.git_commit and Checkout(commit=manifest.git_commit)
    other_code = None
    if git:
        shown = {attempt for attempt, horizon in run.horizons() if not horizon.hides_all_from(None)}
        for attempt in [attempt for attempt in earlier[::-1] if attempt in shown][:_MOST_ATTEMPTS]:
            was = (found := environment.of_attempt(run, attempt)) and found.git
            if _known_to_differ(_code(was or None), _code(git)):
                other_code = attempt.number
                break
    ranks = None if manifest.pid is None else manifest.world_size  # An import does not know.
    config = dict(leaves(run.config))
    facts = own, git or None, ranks, newest.number, other_code
    return Side(run.path, run.parent, run.has_history, config, run.names(), *facts)


def _code(git: Checkout | None) -> dict[str, Any]:
    return {"commit": git.commit, "checksum": git.checksum} if git else {}


def _state(git: Checkout | None) -> dict[str, Any]:
    return _code(git) | {"branch": git and git.branch}


def _known_to_differ(a: Mapping[str, Any], b: Mapping[str, Any]) -> Differences:
    found = _differences(a, b).items()
    return {key: pair for key, pair in found if None not in (a.get(key), b.get(key))}


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Differences:
    sides = ("a", a), ("b", b)
    return {key: {s: its[key] for s, its in sides if key in its} for key in differing([a, b])}
