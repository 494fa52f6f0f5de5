"""`wandb.plot`. steplog draws no custom chart, but keeps the table of one that has a table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from steplog.compat.wandb.absent import absent

_OF_TABLES = ("line", "scatter", "bar", "histogram")


class Plots:
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _OF_TABLES:
            return absent(f"plot.{name}", "Log a matplotlib figure instead.", self._warn)

        def chart(table: Any, *arguments: Any, **options: Any) -> Any:
            message = f"wandb.plot.{name} has no counterpart in steplog. Its table is stored."
            self._warn(f"wandb.plot.{name}", message)
            return table

        return chart
