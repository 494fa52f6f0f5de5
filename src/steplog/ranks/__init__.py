"""Who this process is, how bytes travel between ranks, and exact sharding."""

from steplog.ranks.identity import (
    get_rank,
    get_world_size,
    group_rank,
    identity_may_change,
    ranks_of,
    ranks_started_here,
)
from steplog.ranks.link import Link, find_link, next_channel
from steplog.ranks.sampler import ShardSampler
from steplog.ranks.startup import get_device, initialize_distributed_training
from steplog.ranks.transport import Hub, LinkError, Spoke

__all__ = [
    "Hub",
    "Link",
    "LinkError",
    "ShardSampler",
    "Spoke",
    "find_link",
    "get_device",
    "get_rank",
    "get_world_size",
    "group_rank",
    "identity_may_change",
    "initialize_distributed_training",
    "next_channel",
    "ranks_of",
    "ranks_started_here",
]
