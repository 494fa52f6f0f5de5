"""Rank 0's end of a channel. `wire` describes the protocol.

Whatever the number of ranks, a poll makes one `Keys` call when idle and four when there is data,
and up to three more while ranks are joining.
"""

import os
from collections.abc import Iterable

from steplog.ranks import wire
from steplog.ranks.transport import LinkError


class StoreHub:
    """`transport.Hub` on a key-value store."""

    def __init__(self, keys: wire.Keys, channel: str, world_size: int) -> None:
        self._keys = keys
        self._channel = channel
        self._names = wire.Names(f"steplog/{os.urandom(12).hex()}")
        self._closed = False

        self._joining = True
        self._greetings: set[tuple[int, bytes]] = set()
        self._answered: set[int] = set()

        self._epoch = 0
        self._received = [1] + [0] * (world_size - 1)  # Frames by rank; nonzero means joined.
        self._pieces: dict[int, list[bytes]] = {}
        self._repeating: set[int] = set()
        self._receipts: set[int] = set()

        self._outbox: list[tuple[list[int], bytes]] = []
        self._letters = [0] * world_size
        self._parcel_count = 0
        self._parcels: list[tuple[int, int]] = []  # Number and pieces of those perhaps unread.

    def poll(self) -> list[tuple[int, bytes]]:
        self._check_open()
        if self._joining:
            self._greet()
        keys, names = self._keys, self._names
        inbox = names.inbox(self._epoch)
        if not keys.exists(inbox):
            return []
        self._epoch += 1
        items = {names.receipt(rank): b"%d" % self._received[rank] for rank in self._repeating}
        items[names.epoch] = b"%d" % self._epoch
        self._receipts |= self._repeating
        self._repeating.clear()
        keys.write(items)
        frames = keys.read(inbox) or b""
        keys.delete(inbox)
        return self._unpack(frames)

    def send(self, ranks: Iterable[int], message: bytes) -> None:
        readers = sorted(set(ranks))
        if not readers:
            return
        if readers[0] < 1 or readers[-1] >= len(self._letters):
            raise ValueError(f"Expected ranks from 1 to {len(self._letters) - 1}, got {readers}.")
        self._outbox.append((readers, message))

    def flush(self) -> None:
        self._check_open()
        outbox, self._outbox = self._outbox, []
        items: dict[str, bytes] = {}
        for readers, message in outbox:
            parcel, count, body = self._parcel_count, 0, message
            if len(message) > wire.MAX_LETTER:
                count, body = self._write_parcel(message), b""
            for rank in readers:
                header = wire.LETTER.pack(self._received[rank], parcel, count, len(readers))
                items[self._names.letter(rank, self._letters[rank])] = header + body
                self._letters[rank] += 1
            if len(items) >= 32768:  # TCPStore also limits the keys of one call.
                self._keys.write(items)
                items = {}
        if items:
            self._keys.write(items)

    def all_read(self) -> bool:
        self._check_open()
        return not self._outbox and self._all_taken()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        keys, names = self._keys, self._names
        keys.delete(names.epoch)  # First: its absence tells the spokes to stop.
        if not self._all_taken():
            self._delete_unread()
        stale = [names.inbox(0), names.inbox(1), names.taken, wire.hello_key(self._channel)]
        stale += [names.receipt(rank) for rank in self._receipts]
        stale += [
            wire.answer_key(self._channel, r) for r in self._answered if not self._received[r]
        ]
        for key in stale:
            keys.delete(key)

    def _check_open(self) -> None:
        if self._closed:
            raise LinkError("the channel is closed")

    def _greet(self) -> None:
        hello = wire.hello_key(self._channel)
        # A greeting may be a dead process's. Only a frame under the new prefix proves a rank alive.
        if all(self._received):
            self._joining = False
            self._greetings.clear()
            self._keys.delete(hello)
            return
        greetings = wire.HELLO.iter_unpack(self._keys.read(hello) or b"")
        fresh = [each for each in greetings if each not in self._greetings]
        if not fresh:
            return
        self._greetings.update(fresh)
        items = {self._names.epoch: b"%d" % self._epoch}
        for rank, nonce in fresh:
            if rank < len(self._received):  # The world may have been larger before a restart.
                items[wire.answer_key(self._channel, rank)] = nonce + self._names.prefix.encode()
                self._answered.add(rank)
        self._keys.write(items)

    def _unpack(self, frames: bytes) -> list[tuple[int, bytes]]:
        # Rank 0 runs this loop for every message of every rank, hence the locals.
        unpack, header, whole = wire.FRAME.unpack_from, wire.FRAME.size, wire.WHOLE
        received, total = self._received, len(frames)
        messages = []
        end = 0
        while end < total:
            rank, number, size, kind = unpack(frames, end)
            start = end + header
            end = start + size
            if number != received[rank]:
                self._repeating.add(rank)
                continue
            received[rank] = number + 1
            if kind == whole:
                messages.append((rank, frames[start:end]))
            elif kind != wire.JOINED:
                self._pieces.setdefault(rank, []).append(frames[start:end])
                if kind == wire.LAST_PIECE:
                    messages.append((rank, b"".join(self._pieces.pop(rank))))
        return messages

    def _write_parcel(self, message: bytes) -> int:
        if len(self._parcels) >= 64:
            self._parcels = [
                parcel
                for parcel in self._parcels
                if self._keys.exists(self._names.pieces(*parcel)[0])
            ]
        starts = range(0, len(message), wire.MAX_WRITE)
        pieces = self._names.pieces(self._parcel_count, len(starts))
        for key, start in zip(pieces, starts, strict=True):
            self._keys.write({key: message[start : start + wire.MAX_WRITE]})
        self._parcels.append((self._parcel_count, len(starts)))
        self._parcel_count += 1
        return len(starts)

    def _all_taken(self) -> bool:
        return int(self._keys.read(self._names.taken) or 0) == sum(self._letters)

    def _delete_unread(self) -> None:
        keys, names = self._keys, self._names
        for rank, count in enumerate(self._letters):
            # A spoke deletes its letters oldest first, so the unread ones are the newest.
            for number in reversed(range(count)):
                if not keys.exists(names.letter(rank, number)):
                    break
                keys.delete(names.letter(rank, number))
        for parcel, count in self._parcels:
            for key in (*names.pieces(parcel, count), names.readers(parcel)):
                keys.delete(key)
