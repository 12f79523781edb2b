import queue
from contextlib import closing

import pytest

from trainonce.channel import Channel, Hub
from trainonce.chunk import events as ev
from trainonce.chunk.driver import Workers
from trainonce.chunk.inbox import Inbox
from trainonce.errors import TrainonceError
from trainonce.protocol import Warn


def test_a_monitor_outlives_storage_that_fails_and_any_other_error_is_an_event():
    events, errors = queue.SimpleQueue(), [OSError("stale handle"), OSError("again"), KeyError("lost")]

    def look():
        raise errors.pop(0)

    with closing(Workers(events.put)) as workers:
        workers.every("scheduler", 0, look)
        assert events.get(timeout=60) == ev.MonitorDied("scheduler", "'lost'")


@pytest.fixture
def inbox():
    with closing(Inbox()) as inbox:
        yield inbox


def next_event(inbox):
    while not (events := list(inbox.take(60))):
        pass
    (event,) = events
    return event


def test_a_call_that_is_not_known_gets_an_error_and_the_connection_goes_on(inbox):
    with closing(Hub("127.0.0.1", "127.0.0.1", {"rank": inbox.serve})) as hub:
        channel = Channel.connect(hub.address, "rank")
    long = "é" * 100_000
    channel.send({"do": "fly", "rank": 0})
    channel.send({"do": "warn", "rank": 0, "message": long})

    called = next_event(inbox)

    assert "another release of trainonce" in channel.receive()["error"]
    assert called.call == Warn(0, long)
    channel.close()
    assert next_event(inbox) == ev.HungUp(called.caller)


def test_nobody_waits_for_a_chunk_that_is_over():
    inbox = Inbox()
    inbox.close()
    with pytest.raises(TrainonceError, match="over"):
        inbox.call(ev.HungUp)
