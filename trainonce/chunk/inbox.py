"""The one queue of a chunk's events: what its threads post, and what its ranks say."""

from __future__ import annotations

import selectors
import socket
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from trainonce.channel import Channel
from trainonce.chunk import events as ev
from trainonce.errors import TrainonceError
from trainonce.protocol import Reply, read_call, write_reply


class Inbox:
    """The loop reads the ranks' connections itself, which spares each update a change of thread."""

    def __init__(self) -> None:
        self._posted: deque[ev.Event | _Connection] = deque()
        self._waiters: set[_Waiter] = set()
        self._closed = False
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)

    def post(self, event: ev.Event | _Connection) -> None:
        self._posted.append(event)
        with suppress(OSError):  # it is ringing already, or the chunk is over
            self._button.send(b".")

    def call(self, event_from: Callable[[ev.Asker], ev.Event]) -> Reply:
        """Post an event, and wait for its answer."""
        self._waiters.add(waiter := _Waiter())
        if self._closed:
            waiter.answer(_OVER)
        self.post(event_from(waiter))
        try:
            return waiter.reply.result()
        finally:
            self._waiters.discard(waiter)

    def serve(self, channel: Channel) -> None:
        self.post(_Connection(channel.hand_over()))

    def take(self, timeout: float | None) -> Iterator[ev.Event]:
        """What has come, after waiting so long for it. The ranks go first: one that died did so before the news."""
        ready = [key.data for key, _ in self._selector.select(timeout)]
        if None in ready:
            self._bell.recv(1 << 16)
        posted = len(self._posted) if None in ready else 0
        for connection in filter(None, ready):
            yield from self._read(connection)
        for _ in range(posted):
            if isinstance(item := self._posted.popleft(), _Connection):
                self._selector.register(item.socket, selectors.EVENT_READ, item)
            else:
                yield item

    def close(self) -> None:
        self._closed = True
        for waiter in list(self._waiters):
            waiter.answer(_OVER)
        late = [item.socket for item in list(self._posted) if isinstance(item, _Connection)]
        known = [key.data.socket for key in self._selector.get_map().values() if key.data]
        for each in (*late, *known, self._bell, self._button):
            each.close()
        self._selector.close()

    def _read(self, connection: _Connection) -> Iterator[ev.Event]:
        try:
            data = connection.socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self._selector.unregister(connection.socket)
            connection.socket.close()
            yield ev.HungUp(connection)
        *lines, connection.unread = (connection.unread + data).split(b"\n")
        for line in lines:
            try:
                call = read_call(line)
            except TrainonceError as error:
                connection.answer(error)
            else:
                yield ev.Called(connection, call)


_OVER = TrainonceError("The chunk is over.")


class _Connection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = b""

    def answer(self, reply: Reply | Exception) -> None:
        with suppress(OSError):  # that it has gone is an event of its own
            self.socket.sendall(write_reply(reply))


class _Waiter:
    def __init__(self) -> None:
        self.reply: Future[Reply] = Future()

    def answer(self, reply: Reply | Exception) -> None:
        with suppress(InvalidStateError):
            if isinstance(reply, Exception):
                self.reply.set_exception(reply)
            else:
                self.reply.set_result(reply)
