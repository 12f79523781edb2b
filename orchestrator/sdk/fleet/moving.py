"""`move`: a hand-off, a copy and an adoption, which the user's machine carries from one installation to another.

    foresee, copy ahead   the arm trains on, and nothing is at stake
    depart                from now on it trains nowhere, and one installation alone may adopt it
    copy, arrive          it trains there
    tidy up

This machine keeps no state. Wherever it was cut, the next run reads from both sides how far it got.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from orchestrator.errors import ConflictError, UnreachableError
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import MoveBody
from orchestrator.schemas.transfers import Landing, Shipment, Whereabouts
from orchestrator.schemas.views import Adopted
from orchestrator.sdk.fleet.mirror import copy

if TYPE_CHECKING:
    from orchestrator.schemas.station import Station

T = TypeVar("T")


class Terminus(Protocol):
    """One end of a move."""

    @property
    def name(self) -> str: ...

    @property
    def installation(self) -> str: ...

    @property
    def root(self) -> str: ...

    def ask(self, question: "Callable[[Station], T]") -> T: ...


@dataclass
class Passage:
    """What a move has done."""

    source: str
    adopted: Adopted | None = None
    called_off: str | None = None  # the cluster that it had been on its way to
    copied_ahead: int = 0
    copied_in_the_pause: int = 0
    seconds_copying: float = 0.0
    pause: float = 0.0


@dataclass
class Courier:
    """`copies` has what each end that could be asked knows of the arm, and `others` are all that it could go to."""

    copies: dict[Terminus, Whereabouts]
    others: list[Terminus]
    target: Terminus
    body: MoveBody
    land: Callable[[Terminus], Landing]  # prepares the target for an arm from that source
    progress: Progress = unwatched
    unasked: bool = False

    def run(self) -> Passage:
        source = max(self.copies, key=lambda each: self.copies[each].requests)
        arm, passage = self.copies[source], Passage(source.name)
        for side, left in self.copies.items():
            if left.requests < arm.requests and left.leaving and left.to:  # an earlier move was cut at its very end
                with suppress(UnreachableError):
                    self._tidy_up(side, left, next((each for each in self.others if each.name == left.to), source))
        if arm.leaving and arm.leaving.to != self.target.installation:
            passage.called_off = self._call_off(source, arm)
        if source is self.target:
            return passage
        if arm.leaving and not passage.called_off:
            self._carry(source, arm, passage, ahead=False)
            if passage.adopted:
                return passage
            self._call_off(source, arm)  # someone had begun to, and was cut
        self._carry(source, arm, passage, ahead=True)
        if passage.adopted is None:
            raise ConflictError(
                f"The move of {arm.campaign}/{arm.name} to {self.target.name} was called off by another command. "
                "To move it all the same, run this again."
            )
        return passage

    def _carry(self, source: Terminus, arm: Whereabouts, passage: Passage, *, ahead: bool) -> None:
        target, body, progress, named = self.target, self.body, self.progress, (arm.campaign, arm.name)
        landing = self.land(source)
        if ahead:
            progress(f"Checking that {target.name} can carry it on", 0, 0)
            prospectus = source.ask(lambda station: station.prospectus(*named, body))
            target.ask(lambda station: station.foresee(prospectus, landing, True))
        inbox = target.ask(lambda station: station.inbox(arm.id, landing.root))

        def bring(shipment: Shipment, what: str) -> int:
            began = time.monotonic()
            size = source.ask(
                lambda giver: target.ask(lambda taker: copy(giver, shipment, taker, inbox, what, progress))
            )
            passage.seconds_copying += time.monotonic() - began
            return size

        if ahead:
            draft = source.ask(lambda station: station.pack_ahead(*named, body, progress))
            passage.copied_ahead = bring(draft, f"Copying to {target.name}, while it goes on")
        stopped = time.monotonic()
        shipment = source.ask(lambda station: station.depart(*named, target.installation, body, self.unasked, progress))
        passage.copied_in_the_pause = bring(shipment, f"Copying the rest to {target.name}")
        target.ask(lambda station: station.settle_files(inbox, shipment))
        passage.adopted = target.ask(lambda station: station.arrive(arm.id, landing, progress))
        passage.pause = time.monotonic() - stopped
        if passage.adopted:
            self._tidy_up(source, arm, target)

    def _tidy_up(self, source: Terminus, arm: Whereabouts, target: Terminus) -> None:
        """The source is last, as its note is what tells the next run that there is something left to do."""
        taken = target.ask(lambda station: station.whereabouts(arm.campaign, arm.name))
        left = source.ask(lambda station: station.whereabouts(arm.campaign, arm.name))
        if taken and left and left.leaving and taken.id == left.id and taken.requests > left.requests:
            handoff = left.leaving
            target.ask(lambda station: station.clear_inbox(arm.id, target.root))
            source.ask(lambda station: station.note_arrival(arm.campaign, arm.name, handoff))

    def _call_off(self, source: Terminus, arm: Whereabouts) -> str:
        """The source takes it back only once the other side has bound itself never to adopt it."""
        assert arm.leaving is not None
        handoff, name = arm.leaving, f"{arm.campaign}/{arm.name}"
        by_name = sorted((each for each in self.others if each is not source), key=lambda each: each.name != arm.to)
        bound_for = next((each for each in by_name if arm.to and each.installation == handoff.to), None)
        if bound_for is None and handoff.cluster and not arm.to:
            raise ConflictError(
                f"{name} has arrived on {handoff.cluster}, and is not found there under that name. If it was renamed, "
                "use its new name."
            )
        if bound_for is None:
            raise ConflictError(
                f"{name} was handed off from {source.name} to {handoff.to or 'whoever adopts it'}, in {handoff.out}. "
                "If nobody has adopted it, `trainonce reclaim` takes it back."
            )
        bound_for.ask(lambda station: station.turn_away(arm, bound_for.root))
        source.ask(lambda station: station.take_back(arm.campaign, arm.name, handoff))
        bound_for.ask(lambda station: station.clear_inbox(arm.id, bound_for.root))
        return bound_for.name
