"""Numbers, durations and ranks as people read them."""

from __future__ import annotations

from collections.abc import Iterable


def format_number(number: float) -> str:
    """Five significant digits; whole and large numbers in full, with thousands marked."""
    in_full = abs(number) < 1e15 and (abs(number) >= 1e4 or number % 1 == 0)
    return f"{number:,.0f}" if in_full else f"{number:.5g}"


def clock(seconds: int) -> str:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 1, 4-7", cut short after a dozen spans."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:12])
    if len(spans) > 12:
        text += f", ... ({len(ordered)} in all)"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
