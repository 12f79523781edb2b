"""With this folder on PYTHONPATH, a new interpreter has the forker run its program, and only waits for the status."""

import os
import sys


def _hand_over(address):
    import json
    import signal
    import socket

    umask = os.umask(0)
    blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    state = {"words": sys.orig_argv[1:], "path": sys.path, "environment": dict(os.environ), "folder": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as forker:
        forker.connect(address)
        socket.send_fds(forker, [b"."], [0, 1, 2])
        forker.sendall(json.dumps({**state, "umask": umask, "blocked": blocked}).encode() + b"\n")
        os._exit((forker.recv(1) or b"\xff")[0])


_is_ours = any(word.startswith(("orchestrator.", "trainonce.")) for word in sys.orig_argv)
_is_cold = "FORKER" not in os.environ or os.path.exists(os.environ.get("FORKER_UNLESS", ""))
if not (_is_ours or _is_cold or hasattr(sys, "forked")):
    _hand_over(os.environ["FORKER"])
