"""Running executables on one batch, round by round."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from steplog.runners.executors import GraphExecutor, NextExecute
from steplog.runners.parts import Context, GenericModelPart
from steplog.runners.results import ExecutionResult

Executable = GraphExecutor.Executable[Any]


def _feeds(requests: list[tuple[Executable, NextExecute]], sessions: int) -> list[dict[Any, Any]]:
    merged: list[dict[Any, Any]] = [{} for _ in range(sessions)]
    for executable, (_, feeds) in requests:
        who = type(executable.executor).__name__
        if not isinstance(feeds, list | tuple) or len(feeds) not in (0, sessions):
            got = len(feeds) if isinstance(feeds, list | tuple) else f"a {type(feeds).__name__} of"
            raise ValueError(
                f"{who}: next_to_execute gave {got} feeds for {sessions} session(s). Give a list "
                "with one dict for each session, or []."
            )
        for into, feed in zip(merged, feeds, strict=False):
            for key, fed in feed.items():
                if into.setdefault(key, fed) is not fed:
                    raise ValueError(
                        f"{who} feeds {key!r}, which another runner feeds in the same round. Use "
                        "a key of its own, or evaluate the two apart."
                    )
    return merged


def execute(
    executables: Sequence[Executable],
    sessions: Sequence[tuple[Any, Any, Any]],
    parts: Collection[GenericModelPart],
    max_rounds: int,
    on_any_rank: Callable[[list[bool]], list[bool]] | None = None,
) -> list[ExecutionResult]:
    """Run each session (model, batch, padding) once a round until all executables end.

    With `on_any_rank`, an executable that has ended repeats its last request while its twin on
    another rank goes on, since a sharded model needs all ranks in each forward pass.
    """
    asked: dict[int, NextExecute] = {}
    for number in range(max_rounds + 1):
        running = [executable.result is None for executable in executables]
        needed = running if on_any_rank is None else on_any_rank(running)
        if not any(needed):
            return [
                executable.result for executable in executables if executable.result is not None
            ]
        if number == max_rounds:
            break
        for index, executable in enumerate(executables):
            if running[index]:
                asked[index] = executable.next_to_execute()
        requests = [(each, asked[index]) for index, each in enumerate(executables) if needed[index]]
        fetched = []
        feeds = _feeds(requests, len(sessions))
        for (model, batch, padding), feed in zip(sessions, feeds, strict=True):
            context = Context(model, batch, feed, parts, padding)
            fetched.append([context.resolve(fetches) for _, (fetches, _) in requests])
            del context  # What nobody fetched is freed before the next session runs.
        for position, (executable, _) in enumerate(requests):
            if executable.result is None:
                executable.collect_results([values[position] for values in fetched])
        del fetched
    late = [
        type(each.executor).__name__ for each, on in zip(executables, needed, strict=True) if on
    ]
    raise RuntimeError(
        f"{', '.join(late)} has not ended after {max_rounds:,} rounds. Its collect_results must "
        "call set_result; if it needs more rounds, raise max_rounds."
    )
