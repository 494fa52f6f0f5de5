"""Calls that wait for rank 0's answer."""

from __future__ import annotations

from steplog._base.formatting import name_ranks
from steplog._base.threads import Flag
from steplog.merging.protocol.messages import Answer

#: Of the one answer that rank 0 sends unasked: the folder that it chose.
FOLDER_TOKEN = "folder"


def explain(awaited: tuple[int, ...], linked: bool, cure: str) -> str:
    """Say whom a call is waiting for, and what may help."""
    if not awaited:
        return "waiting for this process's device or disk."
    message = f"waiting for {name_ranks(awaited)}."
    if not linked:
        message += " There is no process group: call initialize_distributed_training()."
    if cure == "group":
        return f"{message} If only some ranks enter the group, pass local=True to group()."
    return (
        f"{message} If only some ranks open the run, pass local=True to Run(); if a rank takes "
        "fewer steps than the others, have it call run.step(to=...)."
    )


class Waiter:
    """Filled in by the worker. `answer` stays None if rank 0 cannot be reached."""

    def __init__(self) -> None:
        self.done = Flag()
        self.answer: Answer | None = None
        #: Whom rank 0 has said it is waiting for.
        self.awaited: tuple[int, ...] = ()


class Waiters:
    """The unanswered requests of one rank, by token."""

    def __init__(self) -> None:
        self.by_token: dict[str, Waiter] = {}
        #: Why no answer will come any more, once that is so.
        self.failure: str | None = None
        self.folder: str | None = None
        #: Parts of a token: restarts, and calls that gave up, whose late answers are void.
        self.era = self.given_up = 0

    def __bool__(self) -> bool:
        return bool(self.by_token)

    def expect(self, token: str) -> Waiter:
        waiter = self.by_token.setdefault(token, Waiter())
        if self.failure is not None:
            self.fail(self.failure)
        return waiter

    def abandon(self, token: str) -> None:
        self.by_token.pop(token, None)

    def deliver(self, answer: Answer) -> None:
        if answer.token == FOLDER_TOKEN:
            self.folder = answer.values
        if answer.awaited:
            if (waiter := self.by_token.get(answer.token)) is not None:
                waiter.awaited = answer.awaited
        elif (waiter := self.by_token.pop(answer.token, None)) is not None:
            waiter.answer = answer
            waiter.done.set()

    def fail(self, why: str) -> None:
        self.failure = self.failure or why
        for token in list(self.by_token):
            if (waiter := self.by_token.pop(token, None)) is not None:
                waiter.done.set()
