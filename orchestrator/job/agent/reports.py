"""What an agent tells its supervisor. They are dictionaries because they go over the channel as they are."""

from typing import Literal, TypedDict


class Happened(TypedDict):
    """`signal`: the agent got a SIGTERM. `signalled`: it sent the script its own. `empty`: no process is left."""

    kind: Literal["ready", "signal", "signalled", "dumped", "empty", "gpus_free"]


class StepEnded(TypedDict):
    kind: Literal["gate", "shell"]
    status: int


class ProcessEnded(TypedDict):
    kind: Literal["exit"]
    process: int
    status: int


class LineMatched(TypedDict):
    kind: Literal["line"]
    text: str


class MemoryUsed(TypedDict):
    kind: Literal["memory"]
    bytes: int


NodeReport = Happened | StepEnded | ProcessEnded | LineMatched | MemoryUsed


def from_the_shell(line: str) -> NodeReport | None:
    """A line that the launch script wrote to its descriptor 8, or None if it is none of ours."""
    match line.split():
        case ["ready"]:
            return {"kind": "ready"}
        case ["gate", status] if status.isdecimal():
            return {"kind": "gate", "status": int(status)}
        case ["exit", process, status] if (process + status).isdecimal():
            return {"kind": "exit", "process": int(process), "status": int(status)}
    return None
