"""`jax.distributed`: who this process is there, and `wire.Keys` on its key-value service.

Nothing here imports jax. JAX has no public name for its client or for the distributed process id,
and `jax.process_index()` would start a back end, so both come from its private state.

The service cannot append, but reads and deletes a directory in one atomic call. So each key is a
directory: a plain value is its one entry, and each append adds another.
"""

import itertools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from steplog.ranks.transport import LinkError


class JaxWorld(NamedTuple):
    rank: int
    size: int
    client: Any


def jax_world() -> JaxWorld | None:
    """None until `jax.distributed.initialize` has connected, and once `shutdown` has begun."""
    module = sys.modules.get("jax._src.distributed")
    state: Any = getattr(module, "global_state", None)
    if (client := getattr(state, "client", None)) is None:
        return None
    # JAX publishes its client before connecting it, and a call in between aborts the job. So look
    # for what `initialize` sets afterwards.
    if getattr(getattr(module, "_ENABLE_PREEMPTION_SERVICE", None), "value", True):
        connected = state.preemption_sync_manager is not None
    else:
        connected = "partition_index" in vars(state)
    return JaxWorld(state.process_id, state.num_processes, client) if connected else None


class ServiceKeys:
    """`wire.Keys` on JAX's coordination service. The first failure is final."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._writer = os.urandom(8).hex()
        self._appends = itertools.count()
        self._failure: str | None = None

    def exists(self, key: str) -> bool:
        return self.read(key) is not None

    def read(self, key: str) -> bytes | None:
        entries = self._call(lambda client: client.key_value_dir_get_bytes(key))
        return b"".join(value for _, value in sorted(entries)) if entries else None

    def write(self, items: dict[str, bytes]) -> None:
        for key, value in items.items():
            self._set(f"{key}/value", value)

    def append(self, key: str, value: bytes) -> None:
        self._set(f"{key}/{self._writer}-{next(self._appends):016x}", value)

    def add(self, key: str, amount: int) -> int:
        return int(self._call(lambda client: client.key_value_increment(f"{key}/value", amount)))

    def delete(self, key: str) -> None:
        self._call(lambda client: client.key_value_delete(key))

    def _set(self, entry: str, value: bytes) -> None:
        self._call(lambda client: client.key_value_set_bytes(entry, value, allow_overwrite=True))

    def _call(self, operation: Callable[[Any], Any]) -> Any:
        if self._failure is None:
            world = jax_world()
            if world is None or world.client is not self._client:
                self._failure = "jax.distributed was shut down before the run was closed"
            else:
                try:
                    return operation(self._client)
                except Exception as error:
                    reason = str(error).partition("\n")[0]
                    self._failure = f"jax.distributed's service failed ({reason})"
        raise LinkError(self._failure)
