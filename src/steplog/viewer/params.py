"""A request's parameters, checked."""

from __future__ import annotations

import math
import re

from starlette.datastructures import QueryParams

from steplog._base.python310 import level_names

_STEPS = -(2**63), 2**63 - 1


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Params:
    """An empty parameter counts as not given."""

    def __init__(self, query: QueryParams) -> None:
        self._query = query

    def all(self, key: str) -> list[str]:
        return self._query.getlist(key)

    def required(self, key: str) -> str:
        if key not in self._query:
            raise Refusal(400, f"The parameter {key!r} is missing.")
        return self._query[key]

    def text(self, key: str, pattern: str = "(?s).*", expected: str = "") -> str:
        if (text := self._query.get(key, "")) and not re.fullmatch(pattern, text):
            raise Refusal(400, f"{key}: expected {expected}, got {text[:100]!r}.")
        return text

    def whole(self, key: str, low: int = _STEPS[0], high: int = _STEPS[1]) -> int | None:
        return _whole(key, text, low, high) if (text := self.text(key)) else None

    def widths(self) -> list[int]:
        return [_whole("width", text, 8, 1000) for text in self.all("width") if text]

    def number(self, key: str) -> float | None:
        text = self.text(
            key, r"-?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+ ]?[0-9]+)?|-?Infinity", "a number"
        )
        value = float(text.replace(" ", "+")) if text else math.inf
        return value if math.isfinite(value) else None

    def flag(self, key: str) -> bool:
        return self.text(key, "0|1", "0 or 1") == "1"

    def axis(self) -> str:
        expected = "step, time, elapsed or series:NAME"
        return self.text("x", "(?s)step|time|elapsed|series:.*", expected) or "step"

    def level(self) -> int:
        levels = level_names()
        pattern = "(?i)[0-9]{1,9}|" + "|".join(map(re.escape, levels))
        text = self.text("level", pattern, "a level such as WARNING").upper()
        return int(text) if text.isdecimal() else levels.get(text, 0)


def _whole(key: str, text: str, low: int, high: int) -> int:
    if not (re.fullmatch("-?[0-9]{1,19}", text) and low <= int(text) <= high):
        expected = f"a whole number from {low} to {high}"
        raise Refusal(400, f"{key}: expected {expected}, got {text[:100]!r}.")
    return int(text)
