"""Mergeable statistics. No I/O, no ranks, and no import of torch or JAX."""

from .base import BaseMeter, UnknownMeter, blueprint, build, class_name, merge_into
from .codec import from_json, to_json
from .data import ATOMS, plain
from .distribution import DistributionMeter
from .scalars import CachedLambda, DelayedScalar, cached_lambda, is_masked, safe_round, scalar
from .statistics import (
    AveragedExponentMeter,
    AverageMeter,
    GatherMeter,
    Kernel,
    Kind,
    LastMeter,
    MaxMeter,
    MinMeter,
    ShardedNormMeter,
    StdMeter,
    SummedMeter,
)
from .timers import FrequencyMeter, RateMeter, StopwatchMeter

__all__ = [
    "ATOMS",
    "AverageMeter",
    "AveragedExponentMeter",
    "BaseMeter",
    "CachedLambda",
    "DelayedScalar",
    "DistributionMeter",
    "FrequencyMeter",
    "GatherMeter",
    "Kernel",
    "Kind",
    "LastMeter",
    "MaxMeter",
    "MinMeter",
    "RateMeter",
    "ShardedNormMeter",
    "StdMeter",
    "StopwatchMeter",
    "SummedMeter",
    "UnknownMeter",
    "blueprint",
    "build",
    "cached_lambda",
    "class_name",
    "from_json",
    "is_masked",
    "merge_into",
    "plain",
    "safe_round",
    "scalar",
    "to_json",
]
