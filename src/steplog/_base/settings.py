"""The periods and bounds that tests need to vary. Times are seconds, and sizes bytes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Whoever needs one of these takes this object as an argument. Users have no way to set it."""

    # Merging and the runtime.
    #: After this, what is incomplete is stored provisionally, and waiting calls speak up.
    patience: float = 10.0
    #: Incomplete steps on rank 0, above which they are coalesced.
    max_backlog: int = 256 * 2**20
    #: Stream entries (of about 50 bytes) above which the worker counts as not keeping up.
    max_entries: int = 2**20
    #: Between a rank's looks for a call from rank 0.
    listen_every: float = 1.5
    #: That `close` waits for the loggers.
    logger_patience: float = 30.0

    # Health checks and text logs.
    #: Until the first system sample, and between later ones.
    first_sample: float = 2.0
    sample_every: float = 10.0
    #: Between comparisons of timed sections, in a world of up to 256 ranks.
    straggler_period: float = 2.0
    #: The shortest pause that can be a stall.
    stall_floor: float = 30.0
    #: That rank 0 waits for the other ranks' copies of a warning.
    warning_hold: float = 2.0

    # Writing the store.

    # The mirror.

    # Loggers.

    # Reading, the viewer and the commands.

    # Importers and devices.


DEFAULT = Settings()
