"""Lets the reconciler's pass make way for requests, since Python runs only one of the two at a time."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LULL = 0.1  # a page's requests come in bursts, with shorter gaps than this
_WAITS_AT_MOST = 1.5  # in each pass, so that no number of readers can hold it up


class Traffic:
    def __init__(self) -> None:
        self.unanswered = 0
        self.last = 0.0
        self._patience = 0.0

    def begin_a_pass(self) -> None:
        self._patience = _WAITS_AT_MOST

    def make_way(self) -> None:
        while self._patience > 0 and (self.unanswered or time.monotonic() - self.last < _LULL):
            time.sleep(_LULL / 2)
            self._patience -= _LULL / 2


class CountTraffic:
    """A stream counts until it has begun."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        waiting = int(scope["type"] == "http")
        self._traffic.unanswered += waiting

        def answered() -> None:
            nonlocal waiting
            if waiting:
                waiting = 0
                self._traffic.unanswered -= 1
                self._traffic.last = time.monotonic()

        async def sending(message: Message) -> None:
            answered()
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            answered()
