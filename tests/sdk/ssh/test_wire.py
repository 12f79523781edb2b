import os

import pytest

from orchestrator.sdk.ssh.wire import MARK, Wire, WireCutError


@pytest.mark.parametrize("size", [0, 1, 3996, 3997, 7992, 20_000])
def test_a_message_survives_noise_wherever_a_pipe_may_let_that_in(size):
    class Noisy(Wire):
        def write(self, data):
            for start in range(0, len(data), 4096):
                super().write(f"+ echo {MARK} and more\nno line end".encode() + data[start : start + 4096])

    reading, writing = os.pipe()
    wire, payload = Noisy(reading, writing), (f"{MARK} done 1\n".encode() * size)[:size]
    wire.send("done", payload)
    os.close(writing)
    assert wire.receive(1) == ("done", payload)
    with pytest.raises(WireCutError):
        wire.receive(1)
    os.close(reading)
