"""An arm's logs as one stream across its allocations."""

import codecs
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluation_directories
from orchestrator.errors import NotFoundError, listed
from orchestrator.model.history import Allocation, History
from orchestrator.model.secrets import Masker
from orchestrator.rules.slots import next_purpose
from orchestrator.schemas.bodies import LogQuery
from orchestrator.schemas.views import LogPiece
from orchestrator.service.context import Context
from orchestrator.service.reconciler import open_arm, refresh

PIECE_BYTES = 4 * 1024 * 1024
_BLOCK = 64 * 1024


def logs(context: Context, campaign: str, arm: str, query: LogQuery) -> LogPiece:
    piece = read_logs(open_arm(context, context.arm_id(campaign, arm), check_records=not query.cursor), query)
    if not (piece.more or piece.ended):  # a follower must learn of a job that died without a word
        refresh(context, campaign, arm)
    return piece


def read_logs(directory: ArmDirectory, query: LogQuery) -> LogPiece:
    attempts = directory.attempts()
    if query.attempt and query.attempt > len(attempts):
        raise NotFoundError(f"There is no attempt {query.attempt}. `trainonce show` lists them.")
    directory = attempts[(query.attempt or 0) - 1]
    outset = directory.history(allocations=False)
    spec, mask = outset.spec, Masker(outset.specs)
    processes = 1 if query.evaluation else spec.processes
    directory = _of_the_evaluation(directory, outset, query.evaluation) if query.evaluation else directory
    if query.rank >= processes:
        kind = "rank" if spec.per_rank else "node"
        raise NotFoundError(f"{spec.full_name} has one log for each {kind}, numbered from 0 to {processes - 1}.")
    if query.allocation and next(directory.allocations(query.allocation), None) is None:
        raise NotFoundError(f"{spec.full_name} has no allocation {query.allocation}. `trainonce show` lists them.")

    def path(allocation: Allocation) -> Path:
        paths = directory.allocation(allocation.number)
        own = paths.gate_report(query.rank) if query.gate else paths.log(query.rank)
        log = Path(os.path.realpath(paths.supervisor_log if query.supervisor else own))
        if not log.is_relative_to(os.path.realpath(directory.paths.folder)):
            raise NotFoundError(
                f"The log of allocation {allocation.number} is a link that leads out of the arm's directory. "
                "Read it there."
            )
        return log

    def allocations(first: int) -> Iterator[Allocation]:
        """Each is read before its log: what has ended by then has written everything."""
        if query.allocation is None:
            return directory.allocations(max(1, first))
        return itertools.islice(directory.allocations(query.allocation), int(first <= query.allocation))

    if query.cursor:
        attempt, number, offset = map(int, query.cursor.split(":"))
        number, offset = (number, offset) if attempt == directory.attempt else (0, 0)  # it has been restarted
    else:
        number, offset = (0, 0) if query.tail is None else _start([*allocations(1)], path, query.tail)
    for allocation in allocations(number):
        offset = offset if allocation.number == number else 0
        number = allocation.number
        text, size = _read(path(allocation), offset, mask, final=allocation.ending is not None)
        if size or allocation.ending is None:
            cursor = f"{directory.attempt}:{number}:{offset + size}"
            return LogPiece(
                allocation=number, job_id=allocation.job_id, text=text, cursor=cursor, more=size > 0, ended=False
            )
    history = directory.history()
    more = query.allocation is None and len(history.allocations) > number  # one has come since
    ended = query.allocation is not None or not (
        more or history.goes_on or (query.evaluation and next_purpose(history))
    )
    cursor = f"{directory.attempt}:{number}:{offset}"
    return LogPiece(allocation=None, job_id=None, text="", cursor=cursor, more=more, ended=ended)


def _of_the_evaluation(directory: ArmDirectory, history: History, update: int) -> ArmDirectory:
    found = {due.checkpoint.update: each for each in evaluation_directories(directory, history) if (due := each.due())}
    if update not in found:
        known = listed([*map(str, sorted(found))], 50) or "none"
        raise NotFoundError(f"{history.spec.full_name} has no evaluation of update {update}. It has: {known}.")
    return found[update]


def _read(path: Path, offset: int, mask: Masker, *, final: bool) -> tuple[str, int]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(PIECE_BYTES)
    except FileNotFoundError:
        return "", 0
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data, final=final and len(data) < PIECE_BYTES)
    # Half a character waits for its other half, and so does what may be half a secret.
    whole = len(text) - (0 if final and len(data) < PIECE_BYTES else mask.unfinished(text))
    return mask(text[:whole]), len(data) - len(decoder.getstate()[0]) - len(text[whole:].encode())


def _start(allocations: Sequence[Allocation], path: Callable[[Allocation], Path], tail: int) -> tuple[int, int]:
    for allocation in reversed(allocations):
        if not path(allocation).exists():
            continue
        with path(allocation).open("rb") as file:
            position = size = file.seek(0, os.SEEK_END)
            if tail == 0:
                return allocation.number, size
            while position > 0:
                end, position = position, max(0, position - _BLOCK)
                file.seek(position)
                block = file.read(end - position - (end == size))  # the last line's own end starts no line
                index = len(block)
                while (index := block.rfind(b"\n", 0, index)) >= 0:
                    if (tail := tail - 1) == 0:
                        return allocation.number, position + index + 1
        if size and (tail := tail - 1) == 0:
            return allocation.number, 0
    return 0, 0
