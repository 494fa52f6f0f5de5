"""Training telemetry that is right on any number of ranks, free to call, and kept."""

import typing as _typing

from steplog.loggers import (
    Callback,
    CSVLogger,
    JSONLLogger,
    Logger,
    MLflowLogger,
    ProgressLogger,
    TensorBoardLogger,
    WandbLogger,
)
from steplog.meters import (
    AveragedExponentMeter,
    AverageMeter,
    BaseMeter,
    CachedLambda,
    DelayedScalar,
    DistributionMeter,
    FrequencyMeter,
    GatherMeter,
    LastMeter,
    MaxMeter,
    MinMeter,
    RateMeter,
    ShardedNormMeter,
    StdMeter,
    StopwatchMeter,
    SummedMeter,
    cached_lambda,
    safe_round,
)
from steplog.ranks import (
    ShardSampler,
    get_device,
    get_rank,
    get_world_size,
    initialize_distributed_training,
)
from steplog.recording.attaching import attach
from steplog.recording.console import log, log_accuracy, logAccuracy
from steplog.recording.groups import group
from steplog.recording.objects import log_distribution, log_gathered, log_meter
from steplog.recording.replicas import replicated
from steplog.recording.run import Run
from steplog.recording.scalars import (
    log_averaged,
    log_averaged_exponent,
    log_dict,
    log_last,
    log_max,
    log_min,
    log_rate,
    log_sharded_norm,
    log_std,
    log_summed,
)
from steplog.recording.timers import (
    log_event_end,
    log_event_occurence,
    log_event_occurrence,
    log_event_start,
    timed,
)
from steplog.values import Audio, Histogram, Image, Table, Video

if _typing.TYPE_CHECKING:
    from steplog.reading import list_runs, load_table, open_run
    from steplog.watching import watch
else:

    def __getattr__(name: str) -> object:
        if name == "watch":
            from steplog.watching import watch

            return watch
        if name not in ("list_runs", "load_table", "open_run"):  # The reader loads on first use.
            raise AttributeError(f"module 'steplog' has no attribute {name!r}")
        from steplog import reading

        return getattr(reading, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


from steplog.text import configure_logging, get_logger

__version__ = "0.1.0"

__all__ = [
    "Audio",
    "AverageMeter",
    "AveragedExponentMeter",
    "BaseMeter",
    "CSVLogger",
    "CachedLambda",
    "Callback",
    "DelayedScalar",
    "DistributionMeter",
    "FrequencyMeter",
    "GatherMeter",
    "Histogram",
    "Image",
    "JSONLLogger",
    "LastMeter",
    "Logger",
    "MLflowLogger",
    "MaxMeter",
    "MinMeter",
    "ProgressLogger",
    "RateMeter",
    "Run",
    "ShardSampler",
    "ShardedNormMeter",
    "StdMeter",
    "StopwatchMeter",
    "SummedMeter",
    "Table",
    "TensorBoardLogger",
    "Video",
    "WandbLogger",
    "attach",
    "cached_lambda",
    "configure_logging",
    "get_device",
    "get_logger",
    "get_rank",
    "get_world_size",
    "group",
    "initialize_distributed_training",
    "list_runs",
    "load_table",
    "log",
    "logAccuracy",
    "log_accuracy",
    "log_averaged",
    "log_averaged_exponent",
    "log_dict",
    "log_distribution",
    "log_event_end",
    "log_event_occurence",
    "log_event_occurrence",
    "log_event_start",
    "log_gathered",
    "log_last",
    "log_max",
    "log_meter",
    "log_min",
    "log_rate",
    "log_sharded_norm",
    "log_std",
    "log_summed",
    "open_run",
    "replicated",
    "safe_round",
    "timed",
    "watch",
]
