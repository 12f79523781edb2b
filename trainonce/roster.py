"""The ranks of one run: who has attached, how far each is, and the points at which they all meet."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainonce.errors import TrainonceError


@dataclass
class Member:
    node: int
    update: int = 0
    present: bool = True
    in_flight: int | None = None  # the update that it is saving while it goes on


@dataclass
class _Meeting:
    brought: dict[int, Any] = field(default_factory=dict)
    over: bool = False
    result: Any = None
    error: Exception | None = None


class Roster:
    def __init__(self) -> None:
        self.size = 0
        self.first_gone: int | None = None
        self._members: dict[int, Member] = {}
        self._meetings: dict[tuple[str, int], _Meeting] = {}
        self._changed = threading.Condition()

    def join(self, rank: int, size: int, node: int) -> None:
        with self._changed:
            known = self._members.get(rank)
            if known is not None and known.present:
                raise TrainonceError(
                    f"Two processes attached as rank {rank}. Give each its own RANK and WORLD_SIZE, as torchrun "
                    "does, or pass rank= and world_size= to attach()."
                )
            if known is not None and known.update:
                raise TrainonceError(
                    f"Rank {rank} was started again within one allocation, and would repeat updates. "
                    "Turn off the launcher's own restarts (torchrun --max-restarts=0)."
                )
            self.size = size
            self._members[rank] = Member(node)
            self.first_gone = None if self.first_gone == rank else self.first_gone

    def leave(self, rank: int) -> None:
        with self._changed:
            self._members[rank].present = False
            self.first_gone = rank if self.first_gone is None else self.first_gone
            self._changed.notify_all()

    def advance(self, rank: int, update: int) -> None:
        with self._changed:
            self._members[rank].update = update
            self._changed.notify_all()

    def note_flight(self, rank: int, update: int) -> None:
        self._members[rank].in_flight = update

    def node_of(self, rank: int) -> int:
        return self._members[rank].node

    def update_of(self, rank: int) -> int:
        return self._members[rank].update

    def straggler(self) -> int | None:
        """The one rank that the others are waiting for, if one stands out."""
        with self._changed:
            places = {
                rank: (member.update, any(rank in meeting.brought for meeting in self._meetings.values()))
                for rank, member in self._members.items()
            }
        behind = [rank for rank, place in places.items() if place == min(places.values())]
        return behind[0] if len(behind) == 1 else None

    def first_of_each_node(self) -> list[int]:
        with self._changed:
            return list({self._members[rank].node: rank for rank in sorted(self._members, reverse=True)}.values())

    def wait_until_alone(self, rank: int, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not any(member.present for other, member in self._members.items() if other != rank), timeout
            )

    def meet(self, name: str, update: int, rank: int, brings: Any, act: Callable[[list[Any]], Any]) -> Any:
        """Wait for all ranks. The last to come runs `act` on what they brought, and all get its result."""
        with self._changed:
            meeting = self._meetings.setdefault((name, update), _Meeting())
            meeting.brought[rank] = brings
            last = len(meeting.brought) == self.size
            if last:
                del self._meetings[name, update]
            while not last and not meeting.over:
                self._check_absent(meeting, update)
                self._changed.wait()
        if last:
            try:
                meeting.result = act(list(meeting.brought.values()))
            except Exception as error:
                meeting.error = error
            with self._changed:
                meeting.over = True
                self._changed.notify_all()
        if meeting.error is not None:
            raise meeting.error
        return meeting.result

    def _check_absent(self, meeting: _Meeting, update: int) -> None:
        for rank, member in self._members.items():
            if rank in meeting.brought:
                continue
            if not member.present:
                raise TrainonceError(f"Rank {rank} ended before it had saved update {update}.")
            if member.update > update != member.in_flight:
                raise TrainonceError(
                    f"Rank {rank} went on without saving update {update}. Every rank must enter "
                    "`with run.saving()`, even one that writes nothing."
                )
