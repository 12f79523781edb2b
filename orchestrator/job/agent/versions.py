"""A job that is not pinned starts whatever agent is installed, which an upgrade may have replaced since it began."""

import os
import socket
import sys
import time

from trainonce.channel import ADDRESS_VARIABLE, Channel

# An agent's one argument; the first release gives none. Raise it with any change in what agents or ranks say.
PROTOCOL = "4"


def decline() -> None:
    """Have another release's supervisor hand over to its standby, before any script can misunderstand it.

    A SIGTERM is the one thing that it takes for nobody's fault. Every release understands these messages.
    """
    print("trainonce was upgraded while this job was starting, so the next job trains in its place.", file=sys.stderr)
    channel = Channel.connect(os.environ[ADDRESS_VARIABLE], "node")
    node = int(os.environ.get("TRAINONCE_NODE_RANK") or os.environ["SLURM_PROCID"])
    channel.ask({"node": node, "name": os.environ.get("SLURMD_NODENAME") or socket.gethostname()})
    while channel.ask({"events": [{"kind": "signal"}]})["order"] != "kill":
        time.sleep(0.05)
    channel.ask({"events": [{"kind": "empty"}]})
