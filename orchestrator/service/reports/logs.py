"""An arm's logs as one stream across its allocations."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluation_directories
from orchestrator.errors import BadInputError, NotFoundError, NotInSightError, listed
from orchestrator.model.history import Allocation, History
from orchestrator.model.past_shapes import most_logs
from orchestrator.model.paths import trash_of
from orchestrator.model.secrets import Masker
from orchestrator.rules.slots import next_purpose
from orchestrator.schemas.filters import LogQuery
from orchestrator.schemas.views import LogPiece
from orchestrator.service.context import Context
from orchestrator.service.reconciler import open_arm, refresh
from orchestrator.service.reports.log_file import PIECE_BYTES, LogFile
from orchestrator.store.queries import get_arm
from trainonce.errors import DamagedRecordError

SEARCH_SECONDS = 0.5  # for one request


def logs(context: Context, campaign: str, arm: str, query: LogQuery) -> LogPiece:
    first = not (query.cursor or query.before)
    try:
        piece = read_logs(open_arm(context, context.arm_id(campaign, arm), check_records=first), query)
    except (OSError, NotInSightError, DamagedRecordError):
        _require_it_still_there(context, campaign, arm)
        raise
    if not (piece.more or piece.ended):  # a follower must learn of a job that died without a word
        refresh(context, campaign, arm)
    return piece


def _require_it_still_there(context: Context, campaign: str, arm: str) -> None:
    """A page's poll may cross a rename or a deletion, whose moving of the directory is no damage."""
    with context.database.read() as session:
        row = get_arm(session, campaign, arm)
        trash = trash_of(Path(row.directory), row.record["id"])
    if os.path.lexists(trash):
        raise NotFoundError(f"{campaign}/{arm} is being deleted. If no `delete` is at work, run it again.")
    context.arm_id(campaign, arm)  # the deletion may have ended meanwhile


def read_logs(directory: ArmDirectory, query: LogQuery) -> LogPiece:
    if query.cursor and query.before:
        raise BadInputError("`cursor` reads on, and `before` reads back. Give one of them.")
    stream = _Stream(directory, query)
    if query.before:
        return stream.before(*stream.place(query.before))
    if query.cursor:
        return stream.after(*stream.place(query.cursor))
    if query.tail is None:
        return stream.after(0, 0)
    return stream.before(*stream.end_of_whole_lines()) if query.search else stream.after(*stream.tail(query.tail))


class _Stream:
    """A place in it is an allocation's number and an offset in that one's log."""

    def __init__(self, directory: ArmDirectory, query: LogQuery) -> None:
        attempts = directory.attempts()
        if query.attempt and query.attempt > len(attempts):
            raise NotFoundError(f"There is no attempt {query.attempt}. `trainonce show` lists them.")
        directory = attempts[(query.attempt or 0) - 1]
        outset = directory.history(allocations=False)
        spec = outset.spec
        processes = 1 if query.evaluation else spec.processes
        if query.rank >= processes and not query.evaluation:
            processes = most_logs(directory.history())
        directory = _of_the_evaluation(directory, outset, query.evaluation) if query.evaluation else directory
        if query.rank >= processes:
            kind = "rank" if spec.per_rank else "node"
            raise NotFoundError(f"{spec.full_name} has one log for each {kind}, numbered from 0 to {processes - 1}.")
        if query.allocation and next(directory.allocations(query.allocation), None) is None:
            raise NotFoundError(f"{spec.full_name} has no allocation {query.allocation}. `trainonce show` lists them.")
        self._directory = directory
        self._query = query
        self._mask = Masker(outset.specs)

    def place(self, cursor: str) -> tuple[int, int]:
        attempt, number, offset = map(int, cursor.split(":"))
        return (number, offset) if attempt == self._directory.attempt else (0, 0)  # it has been restarted

    def tail(self, lines: int) -> tuple[int, int]:
        for allocation in reversed([*self._allocations(1)]):
            file = self._file(allocation.number)
            offset, lines = file.tail(lines)
            if lines == 0 and file.size():
                return allocation.number, offset
        return 0, 0

    def end_of_whole_lines(self) -> tuple[int, int]:
        number, size = self.tail(0)
        last = next(self._allocations(number), None) if number else None
        return number, self._file(number).line_start(size) if last and last.ending is None else size

    def after(self, number: int, offset: int) -> LogPiece:
        for allocation in self._allocations(number):
            offset = offset if allocation.number == number else 0
            number = allocation.number
            text, size = self._file(number).after(offset, final=allocation.ending is not None)
            if size or (allocation.ending is None and not self._is_overtaken(allocation)):
                return LogPiece(
                    allocation=number,
                    job_id=allocation.job_id,
                    text=text,
                    start=self._start(number, offset),
                    cursor=self._cursor(number, offset + size),
                    more=size > 0,
                    ended=False,
                )
        query, history = self._query, self._directory.history()
        more = query.allocation is None and len(history.allocations) > number  # one has come since
        ended = query.allocation is not None or not (
            more or history.goes_on or (query.evaluation and next_purpose(history))
        )
        start, cursor = self._start(number, offset), self._cursor(number, offset)
        return LogPiece(allocation=None, job_id=None, text="", start=start, cursor=cursor, more=more, ended=ended)

    def before(self, number: int, offset: int) -> LogPiece:
        """Lines of one allocation. A search that runs out of time has none, and a `start` to go on from."""
        deadline = time.monotonic() + SEARCH_SECONDS
        lines = PIECE_BYTES if self._query.tail is None else self._query.tail
        cursor = self._cursor(number, offset)
        earlier = [*itertools.takewhile(lambda each: each.number <= number, self._allocations(1))]
        for allocation in reversed(earlier):
            file = self._file(allocation.number)
            end = min(offset, file.size()) if allocation.number == number else file.size()
            text, start = file.before(end, lines, deadline)
            if text or start or (end and time.monotonic() > deadline):
                return LogPiece(
                    allocation=allocation.number,
                    job_id=allocation.job_id,
                    text=text,
                    start=self._start(allocation.number, start),
                    cursor=self._cursor(allocation.number, end) if self._query.before else cursor,
                    more=True,
                    ended=False,
                )
        return LogPiece(allocation=None, job_id=None, text="", cursor=cursor, more=True, ended=False)

    def _is_overtaken(self, allocation: Allocation) -> bool:
        """As a standby is by a start in place, or a racer by the winner. It will then never run the command."""

        def has_output(each: Allocation) -> bool:
            log = self._directory.allocation(each.number).log(0)
            return each.started and not each.stood_aside and LogFile(log, self._mask, "").size() > 0

        return not has_output(allocation) and any(map(has_output, self._allocations(allocation.number + 1)))

    def _start(self, number: int, offset: int) -> str | None:
        earlier = () if self._query.allocation else (each.number for each in self._allocations(1))
        sizes = (self._file(each).size() for each in itertools.takewhile(lambda each: each < number, earlier))
        return self._cursor(number, offset) if offset or any(sizes) else None

    def _cursor(self, number: int, offset: int) -> str:
        return f"{self._directory.attempt}:{number}:{offset}"

    def _file(self, number: int) -> LogFile:
        query, paths = self._query, self._directory.allocation(number)
        own = paths.gate_report(query.rank) if query.gate else paths.log(query.rank)
        log = Path(os.path.realpath(paths.supervisor_log if query.supervisor else own))
        if not log.is_relative_to(os.path.realpath(self._directory.paths.folder)):
            raise NotFoundError(
                f"The log of allocation {number} is a link that leads out of the arm's directory. Read it there."
            )
        return LogFile(log, self._mask, query.search)

    def _allocations(self, first: int) -> Iterator[Allocation]:
        """Each is read before its log: what has ended by then has written everything."""
        only = self._query.allocation
        if only is None:
            return self._directory.allocations(max(1, first))
        return itertools.islice(self._directory.allocations(only), int(first <= only))


def _of_the_evaluation(directory: ArmDirectory, history: History, update: int) -> ArmDirectory:
    found = {due.checkpoint.update: each for each in evaluation_directories(directory, history) if (due := each.due())}
    if update not in found:
        known = listed([*map(str, sorted(found))], 50) or "none"
        raise NotFoundError(f"{history.spec.full_name} has no evaluation of update {update}. It has: {known}.")
    return found[update]
