"""One private connection to the process group's key-value store, or else to JAX's.

A Link keeps the group's store alive (rank 0 may host it) but not the group, so it works on after
`destroy_process_group`. All runs of a group share one: torch looks up the host's name for each new
connection, which takes seconds when a name server drops the question. Only the worker thread uses
the connection. No operation waits for a key.
"""

import itertools
import socket
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from steplog._base.process import at_fork
from steplog.ranks import wire
from steplog.ranks.hub import StoreHub
from steplog.ranks.identity import world_group
from steplog.ranks.jax_service import ServiceKeys, jax_world
from steplog.ranks.spoke import StoreSpoke
from steplog.ranks.transport import Hub, LinkError, Spoke

_ABSENT = b"\xffsteplog: no such key"
_CONNECT_SECONDS = 30.0


class Connection:
    """`wire.Keys` on a torch store. The first failure is final."""

    def __init__(self, store: Any) -> None:
        self._original = store
        self._clone: Any = None
        self._failure: str | None = None

    def exists(self, key: str) -> bool:
        return bool(self._call(lambda store: store.check([key])))

    def read(self, key: str) -> bytes | None:
        # `get` waits for a missing key. `compare_set` hands back the expected value instead.
        value: bytes = self._call(lambda store: store.compare_set(key, _ABSENT, _ABSENT))
        return None if value == _ABSENT else value

    def write(self, items: dict[str, bytes]) -> None:
        self._call(lambda store: store.multi_set(list(items), list(items.values())))

    def append(self, key: str, value: bytes) -> None:
        self._call(lambda store: _append(store, key, value))

    def add(self, key: str, amount: int) -> int:
        return int(self._call(lambda store: store.add(key, amount)))

    def delete(self, key: str) -> None:
        self._call(lambda store: store.delete_key(key))

    def _call(self, operation: Callable[[Any], Any]) -> Any:
        if self._failure is None:
            try:
                if self._clone is None:
                    self._clone = _connect(self._original)
                return operation(self._clone)
            except Exception as error:
                # torch prints a C++ trace for every call on a broken socket: make no more.
                reason = str(error).partition("\n")[0]
                self._failure = f"the process group's store failed ({reason})"
        raise LinkError(self._failure)


def _connect(store: Any) -> Any:
    inner = store
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    if has_server := hasattr(inner, "port"):
        # torch would redial a dead server, noisily, for the group's whole timeout.
        socket.create_connection((inner.host, inner.port), _CONNECT_SECONDS).close()
    if hasattr(store, "clone"):  # From torch 2.8 on.
        return store.clone()
    if not has_server:
        return store  # A FileStore can be shared, as it holds no lock while it waits.
    # This leaves out the group's prefixes, which Python cannot read. `wire` does not rely on them.
    client = sys.modules["torch.distributed"].TCPStore
    return client(inner.host, inner.port, timeout=inner.timeout, wait_for_workers=False)


def _append(store: Any, key: str, value: bytes) -> None:
    if store.has_extended_api():
        store.append(key, value)
        return
    # torch's own fallback, which FileStore uses, spins for ever if the key is deleted under it.
    seen = b""
    while (found := store.compare_set(key, seen, seen + value)) != seen + value:
        seen = b"" if found == seen else found


class Link:
    """Opens channels over a torch store. Making a link, a hub or a spoke does no I/O."""

    _relays = sys.platform == "linux"

    def __init__(self, store: Any) -> None:
        self._keys: wire.Keys = Connection(store)

    def hub(self, channel: str, world_size: int) -> Hub:
        return StoreHub(self._keys, channel, world_size)

    def spoke(self, channel: str, rank: int, world_size: int, node: str | None = None) -> Spoke:
        """Spokes on one machine that name the same `node` post through one of them."""
        return StoreSpoke(self._keys, channel, rank, world_size, node if self._relays else None)


class JaxLink(Link):
    """Opens channels over `jax.distributed`'s service, which ends when JAX shuts it down."""

    _relays = False  # It would not keep a rank's own appends in order with its relay's.

    def __init__(self, client: Any) -> None:
        self.client = client
        self._keys = ServiceKeys(client)


_links: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()
_jax_link: "weakref.ref[JaxLink] | None" = None  # JAX's client cannot be a weak key.
_inherited: list[Link] = []
_channels: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def _start_afresh() -> None:
    # A forked child must not talk on its parent's socket, nor end the parent's server.
    _inherited.extend(_links.values())
    _links.clear()
    _channels.clear()


at_fork(after_in_child=_start_afresh)


def next_channel(kind: str) -> str:
    """Name this process's next channel of a kind. Ranks pair theirs by the order of opening."""
    return f"{kind}-{next(_channels[kind])}"


def find_link() -> Link | None:
    """The default process group's link, else JAX's, or None while there is neither. No I/O."""
    if (group := world_group()) is None:
        return _find_jax_link()
    if (link := _links.get(group)) is None and (store := _store_of(group)) is not None:
        link = _links.setdefault(group, Link(store))
    return link


def _store_of(group: Any) -> Any:
    """None if another thread has just destroyed the group."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    try:
        return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)
    except KeyError:
        return None


def _find_jax_link() -> Link | None:
    global _jax_link
    if (world := jax_world()) is None:
        return None
    link = _jax_link() if _jax_link else None
    if link is None or link.client is not world.client:
        link = JaxLink(world.client)
        _jax_link = weakref.ref(link)
    return link
