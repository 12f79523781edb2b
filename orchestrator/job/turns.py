"""`policy.max_running`: the arms of a campaign take turns, with no daemon to hand them out.

    CAMPAIGN/.turns/2/000005    the fifth holder of turn 2, created once

A turn is free when its holder has nothing left to run. An arm needs one to queue any job, so one that loses
its turn in a race with its own `resume` runs beyond the limit for one chunk at most.
"""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules.history import History
from trainonce.errors import TrainonceError


class Turns:
    def __init__(self, directory: ArmDirectory, limit: int) -> None:
        self._storage = directory.storage
        self._campaign, self._name = directory.paths.folder.parent, directory.paths.folder.name
        self._turns = [self._campaign / ".turns" / str(number) for number in range(1, limit + 1)]

    def held(self) -> bool:
        return any(self._holder(turn)[1] == self._name for turn in self._turns)

    def take(self) -> bool:
        """Whether this arm has a turn now."""
        if self.held():
            return True
        for turn in self._turns:
            count, name = self._holder(turn)
            found = self._newest_attempt(name) if name else None
            if found is None or is_done(found[1]):
                self._storage.make_folder(turn)
                # The same arm may be taking it in another process.
                if self._storage.create(turn / f"{count + 1:06d}", {"arm": self._name}) or self.held():
                    return True
        return False

    def waiting(self) -> Iterator[tuple[ArmDirectory, History]]:
        """The campaign's arms that want a job and have none, in the order of submission."""
        arms = filter(None, map(self._newest_attempt, self._storage.names(self._campaign)))
        for directory, history in sorted(arms, key=lambda arm: arm[1].arm.time):
            if history.goes_on and not history.open_numbers:
                yield directory, history

    def _holder(self, turn: Path) -> tuple[int, str | None]:
        count = len(self._storage.names(turn))
        record = self._storage.read(turn / f"{count:06d}")
        return count, record["arm"] if record else None

    def _newest_attempt(self, name: str) -> tuple[ArmDirectory, History] | None:
        try:
            directory = ArmDirectory(self._campaign / name, self._storage).attempts()[-1]
            return directory, directory.history()
        except TrainonceError:  # it was deleted or damaged, and must not hold up the others
            return None


def is_done(history: History) -> bool:
    return not history.goes_on and not any(
        allocation.running and allocation.trains for allocation in history.allocations
    )
