"""`replicated`: telling steplog that several ranks hold the same data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

from steplog import devices, ranks
from steplog.recording.compile.tracing import as_block_in_graph
from steplog.runtime import scope as scopes
from steplog.runtime.scope import Replicas, Scope, thread


@lru_cache(maxsize=256)
def _within(outer: Replicas, members: tuple[int, ...]) -> Replicas:
    mask = sum(1 << rank for rank in members)
    union = outer.mask | mask
    if len(members) == 1 or union == outer.mask:
        return outer
    return Replicas(union, nested=outer.nested or union != mask)


def of_value(scope: Scope, value: Any) -> Scope:
    """Return the scope for a value that may itself know that other ranks hold it: a DTensor."""
    members = devices.holders(value)
    if members is None or scope.session.plan.local:
        return scope
    return scope.replicated(_within(scope.replicas, members))


@as_block_in_graph
def replicated(process_group: Any) -> AbstractContextManager[None]:
    """Declare that the ranks of `process_group` log the same data inside this block.

    For each name and step, the lowest of them that logged it counts. Blocks nest, as for tensor
    parallelism inside context parallelism. `process_group` may also be a one-dimensional
    `DeviceMesh`, a list of global ranks, or None for all ranks.
    """
    try:
        members = ranks.ranks_of(process_group)
    except (TypeError, ValueError) as error:
        raise type(error)(f"replicated(): {error}") from None
    if ranks.get_rank() not in members:
        raise ValueError(
            f"replicated(): rank {ranks.get_rank()} is not among {list(members)}. Pass the group "
            "that this rank belongs to."
        )
    return _block(members)


@contextmanager
def _block(members: tuple[int, ...]) -> Iterator[None]:
    outer, before, block = thread.replicas, scopes.current(), object()
    inside = None

    def leave() -> None:
        thread.replicas = outer
        if before is not None and thread.scope is inside:
            scopes.use(before)
        else:
            scopes.forget()
        scopes.leave_block(block)

    try:
        scopes.enter_block(block)
        thread.replicas = _within(outer, members)
        if before is not None:
            scopes.use(before.replicated(thread.replicas))
        inside = thread.scope
        yield
        leave()
    except BaseException:  # also Ctrl-C in `leave`, which is safe to repeat
        leave()
        raise
