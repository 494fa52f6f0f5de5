"""Small files that lie in a run's folder, beside its attempts. None of them ever changes."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from steplog.store.format.files import Folder

T = TypeVar("T")


class LooseFiles(Generic[T]):
    """Those whose names match `pattern`, each of which holds one `record`. Each is read once."""

    def __init__(
        self,
        folder: Folder,
        report: Callable[[str, str], None],
        pattern: re.Pattern[str],
        record: type[T],
    ) -> None:
        self._folder, self._report, self._pattern, self._record = folder, report, pattern, record
        self._read: dict[str, T | None] = {}

    def records(self) -> list[T]:
        """In order of name."""
        names = sorted(filter(self._pattern.fullmatch, self._folder.files()))
        self._read = {n: self._read[n] if n in self._read else self._decode(n) for n in names}
        return [record for record in self._read.values() if record is not None]

    def _decode(self, name: str) -> T | None:
        try:
            return msgspec.json.decode(self._folder.read(name), type=self._record)
        except (ValueError, msgspec.DecodeError) as error:
            self._report(f"{self._folder}/{name}", f"the file is damaged ({error})")
            return None
