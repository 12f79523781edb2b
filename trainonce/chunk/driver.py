"""What makes a chunk's state move: the carrying out of its instructions, and the workers beside it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from trainonce.chunk import events as ev
from trainonce.chunk.state import ChunkState
from trainonce.errors import ContractError, SupersededError, TrainonceError
from trainonce.protocol import Located
from trainonce.saving.checkpoints import Checkpoints
from trainonce.saving.pattern import kept_place

log = logging.getLogger(__name__)


class Driver:
    """For one thread alone. All that changes a checkpoint happens here, in the order that the state gives."""

    def __init__(
        self,
        state: ChunkState,
        checkpoints: Checkpoints,
        workers: Workers,
        clock: Callable[[], float],
        act: Callable[[ev.JobInstruction], None],
        hear_the_logs: Callable[[], None] = lambda: None,
    ) -> None:
        """`hear_the_logs` returns once every line that has been written by now is in the queue."""
        self._state = state
        self._checkpoints = checkpoints
        self._workers = workers
        self._clock = clock
        self._act = act
        self._hear_the_logs = hear_the_logs
        self._results: deque[ev.Event] = deque()

    def dispatch(self, event: ev.Event) -> None:
        """Callers are answered last, and learn of it if something that was done for them has failed."""
        answers: list[ev.Answer] = []
        failure: Exception | None = None
        self._results.append(event)
        while self._results:
            for instruction in self._state.handle(self._results.popleft(), self._clock()):
                if isinstance(instruction, ev.Answer):
                    answers.append(instruction)
                    continue
                try:
                    self._carry_out(instruction)
                except (OSError, TrainonceError) as error:
                    failure = failure or error
        for each in answers:
            each.caller.answer(failure if failure and not isinstance(each.reply, Exception) else each.reply)
        if failure and not answers and not isinstance(failure, SupersededError):
            log.warning("A change to the arm directory failed: %s", failure)

    def clear_leftovers(self) -> None:
        for folder in self._checkpoints.leftovers():
            self._delete(folder)

    def _carry_out(self, instruction: ev.Order) -> None:
        checkpoints = self._checkpoints
        match instruction:
            case ev.Measure():
                self._workers.once("hashing", partial(self._measure, instruction), vital=True)
            case ev.Keep():
                self._workers.once("hashing", partial(self._keep, instruction), vital=True)
            case ev.KeepGenerators():
                self._workers.tidy(partial(checkpoints.keep_generators, instruction.keys, instruction.states))
            case ev.Publish():
                self._results.append(self._publish(instruction))
            case ev.AmendSeal():
                checkpoints.amend_seal(instruction.found, instruction.changes)
            case ev.Prune():
                surplus = partial(checkpoints.surplus, instruction.retention, instruction.below)
                for found, why in checkpoints.storage.patiently(surplus).items():
                    originals = checkpoints.take_out_originals(found, instruction.retention)
                    for part in (*originals, *checkpoints.take_out(found)):
                        self._delete(part)
                    self._results.append(ev.Pruned(found, why))
            case ev.Discard():
                checkpoints.storage.remove(instruction.staged)
            case ev.LookUp():
                known = checkpoints.locate(instruction.folder) is not None
                instruction.caller.answer(Located(known, checkpoints.shape.pattern.text))
            case _:
                self._act(instruction)

    def _measure(self, order: ev.Measure) -> None:
        save, checkpoints = order.save, self._checkpoints
        result: ev.Event
        try:
            if save.staged:
                files = checkpoints.measure(save.staged, save.names, save.known)
                result = ev.Measured(save, checkpoints.place(save.update), files)
            else:
                result = self._measure_in_place(save, order.ranks)
            self._hear_the_logs()  # a line that fails the arm disowns this save
        except Exception as error:  # whatever it is, the ranks are waiting
            result = ev.SaveFailed(save, error)
        self._workers.post(result)

    def _keep(self, order: ev.Keep) -> None:
        save, checkpoints = order.save, self._checkpoints
        result: ev.Event
        try:
            assert save.staged is not None
            found = kept_place(checkpoints.output, save.update)
            result = ev.Measured(save, found, checkpoints.complete(save.staged, save.names, order.note, order.states))
            self._hear_the_logs()
        except Exception as error:
            result = ev.SaveFailed(save, error)
        self._workers.post(result)

    def _measure_in_place(self, save: ev.PendingSave, ranks: int) -> ev.Measured:
        checkpoints = self._checkpoints
        found = checkpoints.locate(save.in_place or "")
        if found is None:
            raise ContractError(
                f"The script saved in {save.in_place}, which is not {checkpoints.shape.pattern.text} in the output "
                "folder. Set checkpoints.path."
            )
        files = checkpoints.measure(found.path, save.names)
        report = checkpoints.storage.patiently(lambda: checkpoints.shape.examine(found, ranks, quick=True))
        if report.status == "invalid":
            raise TrainonceError(f"{found.name} is not whole after its save: {'; '.join(report.problems)}.")
        return ev.Measured(save, found, files)

    def _publish(self, order: ev.Publish) -> ev.Event:
        try:
            if order.save.staged:
                self._checkpoints.publish(order.save.staged, order.found, order.seal)
            else:
                self._checkpoints.seal_in_place(order.found.path, order.seal)
        except (OSError, TrainonceError) as error:
            return ev.SaveFailed(order.save, error)
        return ev.Published(order.save, order.found, order.seal)

    def _delete(self, path: Path) -> None:
        self._workers.tidy(partial(self._checkpoints.storage.remove, path))


class Workers:
    """The threads that wait, so that the loop need not. The death of any of them is an event."""

    def __init__(self, post: Callable[[ev.Event], None]) -> None:
        self.post = post
        self._over = threading.Event()
        self._cleaner = ThreadPoolExecutor(1)

    def guarded(self, name: str, work: Callable[..., object], *, vital: bool = False) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            try:
                work(*arguments)
            except Exception as error:
                log.exception("The %s monitor failed.", name)
                self.post(ev.MonitorDied(name, str(error) or type(error).__name__, vital))

        return run

    def once(self, name: str, work: Callable[[], object], *, vital: bool = False) -> None:
        threading.Thread(target=self.guarded(name, work, vital=vital), name=name, daemon=True).start()

    def every(self, name: str, seconds: float, look: Callable[[], object]) -> None:
        """Storage that fails now and then kills no monitor."""

        def repeat() -> None:
            while not self._over.wait(seconds):
                try:
                    look()
                except OSError as error:
                    log.warning("The %s monitor will try again: %s", name, error)

        self.once(name, repeat)

    def tidy(self, work: Callable[[], None]) -> None:
        """For deletions, which may take long. What fails is left to the next job."""
        self._cleaner.submit(work)

    def close(self) -> None:
        self._over.set()
        self._cleaner.shutdown()
