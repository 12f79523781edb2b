from unittest import mock

from orchestrator.service.context import Refreshes


def test_readers_stop_refreshing_once_two_overlap_and_begin_again_after_a_quiet_moment():
    clock, refreshed = mock.Mock(), []
    refreshes = Refreshes(clock)

    def read(at, meanwhile=lambda: None):
        clock.monotonic.return_value = at
        refreshes.unless_crowded(lambda: (refreshed.append(at), meanwhile()))

    read(0.0)
    read(0.1, meanwhile=lambda: read(0.2))
    for moment in (0.9, 1.7, 2.5, 3.6, 3.7):
        read(moment)

    assert refreshed == [0.0, 0.1, 3.6, 3.7]
