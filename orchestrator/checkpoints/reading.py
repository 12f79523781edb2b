"""Reading every byte of a checkpoint once, on all cores, for its formats' own checks and for its seal together.

A file is cut where its seal's pieces begin. One core reads each stretch from end to end, and the scans that lie in it
get their bytes from that one reading.
"""

import io
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from orchestrator.checkpoints.layouts.spans import BLOCK, ByteSpan, DamageError, Scan, UncheckedError
from orchestrator.checkpoints.layouts.survey import GONE, Survey
from trainonce.pieces import on_all_cores
from trainonce.saving import digests
from trainonce.saving.digests import RunningDigest, from_pieces
from trainonce.saving.seal import Files


@dataclass(frozen=True)
class _Stretch:
    """One piece of a file, or several that a scan runs across."""

    name: str
    span: ByteSpan
    scans: list[Scan]


class _Cursor:
    """Goes through a stretch, and shows each of its bytes to `see` once and in order, whatever the scans ask for."""

    def __init__(self, file: io.FileIO, span: ByteSpan, see: Callable[[memoryview], None]) -> None:
        self._file = file
        self._position, self._end = span.start, span.end
        self._see = see
        self._buffer = memoryview(b"")  # used again, as fresh memory for each block would add a fifth to the time

    def read(self, span: ByteSpan) -> Iterator[memoryview]:
        for start in range(span.start, span.end, BLOCK):
            self.skip_to(start)
            block = self._block(start, span.end)
            if start <= self._position:
                self._pass(block[self._position - start : self._end - start])
            yield block

    def skip_to(self, position: int) -> None:
        while self._position < (end := min(position, self._end)):
            self._pass(self._block(self._position, end))

    def _pass(self, block: memoryview) -> None:
        self._see(block)
        self._position += len(block)

    def _block(self, start: int, end: int) -> memoryview:
        if len(self._buffer) < (size := min(BLOCK, end - start)):
            self._buffer = memoryview(bytearray(size))
        block = rest = self._buffer[:size]
        self._file.seek(start)
        while rest:
            if not (count := self._file.readinto(rest)):
                raise DamageError("became shorter while it was read")
            rest = rest[count:]
        return block


class FullReading:
    def __init__(self, survey: Survey, progress: Callable[[int], None] | None, *, hashing: bool) -> None:
        self._survey = survey
        self._progress = progress
        self._hashing = hashing
        self._piece_size = digests.PIECE_SIZE
        self._lock = threading.Lock()
        # By a file's name, and then by the place in it.
        self._remarks: dict[str, list[tuple[int, str | Exception]]] = defaultdict(list)
        self._pieces: dict[str, dict[int, list[str]]] = {name: {} for name in survey.files}

    def run(self) -> Files:
        """What is wrong goes into the survey. If nothing is, `hashing` gives the files as a seal has them."""
        survey = self._survey
        largest_first = sorted(survey.files, key=survey.files.__getitem__, reverse=True)
        on_all_cores(self._read, chain.from_iterable(map(self._stretches, largest_first)))
        for name in sorted(self._remarks):
            self._report(name)
        if survey.problems or not self._hashing:
            return {}
        return {
            name: from_pieces(survey.files[name], self._piece_size, [*chain(*map(pieces.__getitem__, sorted(pieces)))])
            for name, pieces in self._pieces.items()
        }

    def _stretches(self, name: str) -> Iterator[_Stretch]:
        survey, whole, size = self._survey, self._survey.span(name), self._piece_size
        if name in survey.examined and name not in survey.scans and not self._hashing:
            self._advance(whole.size)  # it has been read as far as it can be checked
            return
        scans = self._cut(name, chain.from_iterable(survey.scans.get(name, ())))
        start, end, inside = 0, min(size, whole.size), list[Scan]()
        for scan in sorted(scans, key=lambda scan: scan.span.start):
            while end <= scan.span.start and end < whole.size:
                yield _Stretch(name, whole.part(start, end - start), inside)
                start, end, inside = end, min(end + size, whole.size), []
            inside.append(scan)
            end = max(end, min(scan.span.end + -scan.span.end % size, whole.size))
        yield _Stretch(name, whole.part(start, end - start), inside)
        for rest in whole.part(end, whole.size - end).cut(size):
            yield _Stretch(name, rest, [])

    def _cut(self, name: str, scans: Iterable[Scan]) -> Iterator[Scan]:
        """So that as few as possible run from one piece into the next."""
        size = self._piece_size
        for scan in scans:
            if scan.split is None or scan.span.start % size + scan.span.size <= size:
                yield scan
                continue
            try:
                yield from self._cut(name, scan.split(size))
            except (DamageError, *GONE) as error:
                self._remark(name, scan.span, error)

    def _read(self, stretch: _Stretch) -> None:
        name, span, digest = stretch.name, stretch.span, RunningDigest(self._piece_size)

        def see(block: memoryview) -> None:
            if self._hashing:
                digest.update(block)
            self._advance(len(block))

        try:
            with span.path.open("rb", buffering=0) as file:
                cursor = _Cursor(file, span, see)
                for scan in stretch.scans:
                    try:
                        self._remark(name, scan.span, scan.run(cursor.read))
                    except DamageError as error:
                        self._remark(name, scan.span, error)
                cursor.skip_to(span.end)
            self._pieces[name][span.start] = digest.pieces
        except (DamageError, *GONE) as error:
            self._remark(name, span, error)

    def _advance(self, size: int) -> None:
        if self._progress:
            with self._lock:
                self._progress(size)

    def _remark(self, name: str, span: ByteSpan, remark: str | Exception | None) -> None:
        if remark:
            with self._lock:  # a traceback would keep the blocks that were read
                self._remarks[name].append(
                    (span.start, remark if isinstance(remark, str) else type(remark)(*remark.args))
                )

    def _report(self, name: str) -> None:
        for _, remark in sorted(self._remarks[name], key=lambda each: each[0]):
            if isinstance(remark, str):
                self._survey.warnings.append(f"{name} {remark}")
                continue
            with self._survey.reading(name):
                raise remark
            if not isinstance(remark, UncheckedError):  # one cause for each file is enough
                return
