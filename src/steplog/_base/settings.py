"""The periods and bounds that tests need to vary. Times are seconds, and sizes bytes."""

from __future__ import annotations

import msgspec


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Whoever needs one of these takes this object as an argument. Users have no way to set it."""

    # Merging and the runtime.
    #: After this, what is incomplete is stored provisionally, and waiting calls speak up.
    patience: float = 10.0
    #: Incomplete steps on rank 0, above which they are coalesced.
    max_backlog: int = 256 * 2**20
    #: Stream entries (of about 50 bytes) above which the worker counts as not keeping up.
    max_entries: int = 2**20
    #: Between the rounds of a worker that has nothing to store, and between a lone rank's chores.
    rest: float = 1.0
    #: Between a rank's looks for a call from rank 0.
    listen_every: float = 1.5
    #: The world size from which each node posts through one of its ranks.
    relay_from: int = 128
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
    #: Between a live attempt's signs of life, and without one until it counts as lost.
    heartbeat_every: float = 10.0
    lost_after: float = 60.0
    #: A process that outlives a signal by this long is running again.
    outlive_signal: float = 30.0
    #: Of rows that may wait for the disk.
    queued_rows: int = 64 * 2**20
    #: Before a failed write is tried again.
    write_retry: float = 0.5
    #: A journal file this large is full, and never written again.
    journal_bytes: int = 16 * 2**20
    #: A smaller journal is not worth importing pyarrow for.
    worth_sealing: int = 2**18
    #: A slow run's journal is ended at this age.
    journal_age: float = 3600.0
    #: Journals whose columns may wait; later ones are read back from the disk.
    seal_backlog: int = 4
    #: Shorter series share a row group, which costs a kilobyte of footer.
    group_points: int = 8192
    #: That git may take over the diff, and of which a run that closes sooner waits for the rest.
    git_timeout: float = 60.0
    git_patience: float = 1.0

    # The mirror.
    mirror_every: float = 15.0
    #: That the local store waits to learn its attempt's number, and `close` for the last upload.
    mirror_start: float = 3.0
    mirror_close: float = 60.0
    #: Doubles with each failure, up to `mirror_every`.
    mirror_retry: float = 0.25

    # Loggers.
    #: Before each further try of a call that raised: 51 in all.
    logger_pauses: tuple[float, ...] = tuple(0.05 * 2**k for k in range(10))
    #: After this, a fault is reported although tries are left, as each may take minutes.
    logger_quiet: float = 60.0
    #: That rows gather before they go to a service.
    service_delay: float = 2.0

    # Reading, the viewer and the commands.
    cache_bytes: int = 256 * 2**20
    #: That the viewer keeps of a long series.
    fewest_buckets: int = 4096
    #: Of a text log that the viewer reads at a time.
    log_block: int = 2**16
    #: That the viewer spends in one poll on the health of runs that must be judged from their rows.
    judging: float = 0.15
    #: Between the looks of `check --wait` at a folder, and behind a URL.
    check_every: float = 0.25
    check_url_every: float = 2.0
    #: That an end or a bad state must last before `check --wait` takes it for one.
    check_settles: float = 3.0
    #: That `export` holds at a time.
    export_cells: int = 2**20

    # Importers.
    #: Of an event file that are read at a time.
    event_chunk: int = 2**22


DEFAULT = Settings()
