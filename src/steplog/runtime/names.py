"""What a name may be, and the rule that it means one thing."""

from __future__ import annotations

from steplog._base.python310 import add_note
from steplog.merging.protocol.specs import MAX_NAMES

MAX_NAME_LENGTH = 1024


def quoted(name: object) -> str:
    text = repr(name)
    text = f'"{text[1:-1]}"' if isinstance(name, str) else text
    return text if len(text) <= 80 else f"{text[:77]}..."


def named(error: Exception, call: str, name: object) -> Exception:
    """Put the call and the metric before an error's message, keeping its type."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{call}({quoted(name)}): {error.args[0]}",)
    else:
        add_note(error, f"in {call}({quoted(name)})")
    return error


def check_name(name: object, prefix: str = "") -> str:
    """Return the name as a plain str."""
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, got {type(name).__name__}. Pass the name first.")
    if not name:
        raise ValueError('a name cannot be empty. Pass one such as "train/loss".')
    if len(prefix) + len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a name may have {MAX_NAME_LENGTH:,} characters, its groups' included, and this has "
            f"{len(prefix) + len(name):,}. Use a shorter one."
        )
    try:
        return name.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(
            "the name holds a lone surrogate, which is not text. Decode it with errors='replace'."
        ) from None


class Claims:
    """Where each stored name of a run comes from on this rank, and as what."""

    def __init__(self) -> None:
        self._claims: dict[str, tuple[str, str]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._claims

    def __len__(self) -> int:
        return len(self._claims)

    def check(self, name: str, source: str, what: str, pending: int = 0) -> bool:
        """Raise unless `name` is free or already means this; say whether it is new.

        `pending` new names of the same call have been checked but not yet claimed.
        """
        held = self._claims.get(name)
        if held is None:
            if len(self._claims) + pending >= MAX_NAMES:
                raise ValueError(
                    f"a run may have {MAX_NAMES:,} names, and this would be one more. Keep steps "
                    "and ids out of names; for many like values use log_distribution."
                )
            return True
        if held[0] != source:
            raise ValueError(
                f"{quoted(name)} already comes from {held[0]}, so it cannot also come from "
                f"{source}. Give one of them another name."
            )
        if held[1] != what:
            raise ValueError(
                f"{quoted(name)} is already logged as {held[1]}, so it cannot also be logged as "
                f"{what}. Give one of them another name."
            )
        return False

    def claim(self, name: str, source: str, what: str) -> None:
        self._claims[name] = (source, what)
