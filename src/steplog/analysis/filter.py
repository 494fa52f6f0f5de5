"""Which runs pass a filter, and which series a pattern names. docs/sweeps.md has the grammar."""

from __future__ import annotations

import difflib
import json
import math
import operator
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from steplog.analysis.configs import as_number
from steplog.analysis.labels import natural

_TERM = re.compile(
    r"""(?P<key>[^\s<>=!]+) \s* (?P<relation>[=!<>]=|[=<>]) \s*
        (?P<value>"[^"]*" | '[^']*' | \[[^]]*] | [^\s<>=]\S*) (?!\S)
      | \S+""",
    re.VERBOSE,
)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONSTANTS = {"none": None, "null": None, "true": True, "false": False}
_MARKS = "damaged", "stalled", "nonfinite", "diverged"  # which stand beside a status
_STATUSES = "running", "finished", "failed", "interrupted", "lost", "unreadable", *_MARKS
_OWN_KEYS = "run.name", "run.status", "run.tag"
_HOW = "Write terms such as lr>1e-4, with spaces between them. All must hold."


class Candidate(NamedTuple):
    """A run as a filter sees it."""

    name: str
    folder: str  # As it is shown, so without what all runs' paths begin with.
    status: str
    config: Mapping[str, Any]  # Under dotted keys.
    damaged: bool = False
    health: str | None = None
    tags: Sequence[str] = ()
    home: str | None = None  # The folder that an import would give it, where its own is a mere id.

    @property
    def statuses(self) -> list[str]:
        words = self.status, "damaged" if self.damaged else None, self.health
        return [word for word in words if word]


class Matches(NamedTuple):
    passed: list[bool]  # For each run.
    problems: list[str]  # A sentence for each term that is not understood. No run passes that.


class _UnknownKeyError(ValueError):
    pass


def matching(text: str, runs: Sequence[Candidate], *, all_read: bool = True) -> Matches:
    """Until the configs are `all_read`, a key that no run has is no problem."""
    passed, problems = [True] * len(runs), []
    for term in _TERM.finditer(text):
        key, relation, value = term.groups()
        try:
            verdicts = _comparing(key, relation, value, runs) if key else _naming(term[0], runs)
        except ValueError as error:
            verdicts = [False] * len(runs)
            if all_read or not isinstance(error, _UnknownKeyError):
                problems.append(f"{term[0]}: {error}")
        passed = list(map(operator.and_, passed, verdicts))
    return Matches(passed, problems)


def choose(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that the patterns match, in the patterns' order. All, if there is no pattern."""
    chosen: list[str] = []
    for pattern in patterns:
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"No series matches {pattern!r}. {hint(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen if patterns else names))


def hint(wanted: str, names: Sequence[str]) -> str:
    near = [name for name in names if wanted.lower() in name.lower()][:4]
    if near := near or difflib.get_close_matches(wanted, names, n=4):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    some = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"There are: {some}." if names else "There are none yet."


def searching(pattern: str, texts: Sequence[str]) -> tuple[list[bool], str]:
    """Which texts hold the regular expression, in any case.

    What is no valid one is looked for as it is, and the second result then says why.
    """
    # Not `re`, which can take hours over `(\w+_?)+x`, during which no other thread runs.
    import regex

    # It compiles a repeat by spelling it out, which its timeout does not cover.
    counts = [int(count) + 1 for count in re.findall(r"\{(\d+)", pattern)]
    if math.prod(counts) * 2 ** pattern.count(")+") > 10**5:
        raise ValueError("This repeats too much. Write + in place of a large count.")
    try:
        compiled, doubt = regex.compile(pattern, regex.IGNORECASE), ""
    except Exception as error:  # Flags that clash raise KeyError or ValueError.
        compiled = regex.compile(regex.escape(pattern), regex.IGNORECASE)
        doubt = f"This is not a regular expression: {error}."
    deadline = time.monotonic() + 1

    def found(text: str) -> bool:
        return bool(compiled.search(text, timeout=max(deadline - time.monotonic(), 0.01)))

    try:
        return list(map(found, texts)), doubt
    except TimeoutError:
        raise ValueError("This takes too long to match. Avoid a repeat inside a repeat.") from None


def _naming(term: str, runs: Sequence[Candidate]) -> list[bool]:
    """A status, or a pattern for the name. What is no valid pattern may still be part of one."""
    texts = [text for run in runs for text in (run.name, run.folder, run.home or run.folder)]
    found, doubt = searching(term, texts)
    if re.search("[<>=]", term) or term.lower() in ("and", "or", "not", "&&"):
        doubt = _HOW
    verdicts = [term in run.statuses or any(found[3 * i : 3 * i + 3]) for i, run in enumerate(runs)]
    if doubt and not any(verdicts):
        raise ValueError(doubt)
    return verdicts


def _comparing(key: str, relation: str, text: str, runs: Sequence[Candidate]) -> list[bool]:
    held = [_values(run, key) for run in runs]
    named = [False] * len(runs)
    with suppress(ValueError):  # Sweeps often name a folder `lr=0.1`, and pass no config.
        named = _naming(key + relation + text, runs) if None in held else named
    # Runs without tags pass `tag!=old`, unless `tag` is only known here as a config's key.
    if key == "tag" and (any(run.tags for run in runs) or not any(held)):
        held = [() if its is None and not n else its for its, n in zip(held, named, strict=True)]
    if runs and all(values is None for values in held) and not any(named):
        keys = [*{name: None for run in runs for name in run.config}, *_OWN_KEYS]
        keys = [*dict.fromkeys([*keys, *(name.rpartition(".")[2] for name in keys)])]
        near = hint(key.removeprefix("config."), keys)
        raise _UnknownKeyError(f"No run has the key {key!r}. {near}")

    wanted = _literal(text)
    seen = [value for values in held for value in values or ()]
    if wanted == text and re.search("[<>=]", text) and text not in seen and not any(named):
        raise ValueError(_HOW)  # As for `lr>1,wd=0`.
    if relation in _ORDERS and not isinstance(wanted, str) and as_number(wanted) is None:
        raise ValueError(f"Only numbers and text have an order. Try {key}={text}.")
    if isinstance(wanted, str) and seen and not any(isinstance(v, str | dict) for v in seen):
        raise ValueError(f"{key} holds values such as {seen[0]!r}, and {wanted!r} is text.")
    if key in ("status", "run.status") and wanted not in (*_STATUSES, *seen):
        raise ValueError(f"There is no such status. {hint(text, _STATUSES)}")

    test, as_tag = _test(relation, wanted, text), _test(relation, _unquoted(text), text)
    return [
        by_name
        if values is None
        else any(map(as_tag if values is run.tags else test, values)) != (relation == "!=")
        for run, values, by_name in zip(runs, held, named, strict=True)
    ]


def _values(run: Candidate, key: str) -> Collection[Any] | None:
    """What the key stands for in this run. `lr` also stands for `optim.lr`."""
    own = dict(zip(_OWN_KEYS, ([run.name], run.statuses, run.tags), strict=True))
    if key in own:
        return own[key]
    for name in dict.fromkeys((key.removeprefix("config."), key)):
        if name in run.config:
            return [run.config[name]]
        ending = f".{name}"
        if full := next((full for full in run.config if full.endswith(ending)), None):
            return [run.config[full]]
    return own.get(f"run.{key}") or None


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _literal(text: str) -> Any:
    if (inner := _unquoted(text)) != text:
        return inner
    if text.startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(text)
    number = as_number(text)
    return _CONSTANTS.get(text.lower(), text) if number is None else number


def _test(relation: str, wanted: Any, text: str) -> Callable[[Any], bool]:
    """Values of different kinds are not equal, and have no order."""
    order = _ORDERS.get(relation)

    def test(value: Any) -> bool:
        if type(wanted) in (int, float):
            if (number := as_number(value)) is None:
                return False
            both_nan = number != number and wanted != wanted
            return bool(order(number, wanted) if order else number == wanted or both_nan)
        if order:
            return isinstance(value, str) and order(natural(value), natural(wanted))
        return bool(value == text or (type(value) is type(wanted) and value == wanted))

    return test
