"""Finding, in the end of a log, the lines that say why a command failed."""

import re
from collections.abc import Sequence

from trainonce.patches.stacks import HEADING

_MAX_LENGTH = 300
_CONTEXT = 8
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x1b\][^\x07\x1b\n]*|[\x00-\x08\x0e-\x1f]")
_PREFIX = re.compile(r"^\[rank(\d+)\]: ?")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Exit)\b")
# A launcher's report, and the complaints of ranks that lost a peer, come last and say nothing of the cause.
_AFTERMATH = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|Connection (closed|reset) by peer"
    r"|ended before it had saved|connection to the supervisor"
)
_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|torch\.(cuda\.)?OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED"
)
_HOST_MEMORY = re.compile(
    r"MemoryError\b|[Cc]an('t|not) allocate memory|std::bad_alloc|oom[-_]kill event"
    r"|unable to write to file </torch_|insufficient shared memory"
)
_WARNING = re.compile(r"\b(WARN(ING)?|INFO|\w*Warning)\b")
_OUR_SHELL = re.compile(r"/node-\d+(\.go)?\.sh: line \d+: +\d+ ")  # bash's report of a child that a signal killed
_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_FRAME = re.compile(r'File ".*", line \d+')
# Another node, or another minute, may cure these.
_OF_THE_SURROUNDINGS = re.compile(
    r"CUDA|NCCL|cuDNN|CUBLAS|ECC|HIP|[Gg]loo|Dist\w+Error|Time[Oo]ut|timed out|Connection|HTTPError|Network"
    r"|Errno (5|116)\b|Address already in use|EADDRINUSE|killed by signal|Bus error"
)
_OF_THE_NODE = re.compile(
    r"\bECC\b|\bXid\b|NVLink|fallen off the bus|GPU is lost|unspecified launch failure|CUDA unknown error"
    r"|driver initialization failed|[Nn]o (CUDA|HIP)(-capable)? (GPUs|device)|busy or unavailable"
    r"|IBV_WC_|Errno (5|116)\b"
)


def decisive_lines(log: str, rank: int | None = None) -> list[str]:
    """The last exception and what leads up to it, or else the last lines. The cause is the last line."""
    lines = _lines(log)
    # torch marks each line of a traceback with its rank, which sorts out a log that ranks share.
    own = [line for line in lines if (mark := _PREFIX.match(line)) and int(mark[1]) == rank]
    for candidates in (own, lines):
        bare = [_PREFIX.sub("", line) for line in candidates]
        causes = [index for index, line in enumerate(bare) if _EXCEPTION.match(line) and not _AFTERMATH.search(line)]
        if causes:
            return bare[: causes[-1] + 1][-_CONTEXT:]
    return lines[-_CONTEXT:]


def own_fault(lines: Sequence[str]) -> list[str] | None:
    """Of decisive lines that are a traceback which blames the script: what would be the same if it came again."""
    frames = [frame[0] for line in lines if (frame := _FRAME.search(line))]
    if not (frames and _EXCEPTION.match(lines[-1])) or _OF_THE_SURROUNDINGS.search(lines[-1]):
        return None
    return [re.sub(r"0x[0-9a-f]+|/allocations/\d+|/tmp\w*/\w+", "", line) for line in (*frames, lines[-1])]


def stack_lines(log: str, rank: int | None) -> list[str]:
    """The top of the main thread's stack in a rank, or else in the last process that gave its stacks."""
    dumps = [_lines(HEADING + dump) for dump in log.split(HEADING)[1:]]
    ranked = [dump for dump in dumps if f"rank {rank or 0}," in dump[0]]
    heading, *frames = (ranked[:1] or dumps[-1:] or [[""]])[0]
    main = max((index for index, line in enumerate(frames) if "most recent call first" in line), default=0)
    return [heading, *frames[main + 1 :][:_CONTEXT]] if frames else []


def plain(line: str) -> str:
    """Without colours and other control characters."""
    return _CONTROL.sub("", line)


def out_of_gpu_memory(lines: Sequence[str]) -> bool:
    return _ends_in(_GPU_MEMORY, lines)


def out_of_host_memory(lines: Sequence[str]) -> bool:
    return _ends_in(_HOST_MEMORY, lines)


def blames_the_node(lines: Sequence[str]) -> bool:
    """Its hardware, its drivers or its mounts."""
    return any(map(_OF_THE_NODE.search, lines))


def disk_is_full(lines: Sequence[str]) -> bool:
    return _ends_in(_DISK, lines)


def _ends_in(fault: re.Pattern[str], lines: Sequence[str]) -> bool:
    return bool(lines and fault.search(lines[-1]) and not _WARNING.search(lines[-1]))


def _lines(log: str) -> list[str]:
    return [
        line.rstrip()[:_MAX_LENGTH] for line in plain(log).splitlines() if line.strip() and not _OUR_SHELL.search(line)
    ]
