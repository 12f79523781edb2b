"""The second side of a hand-off: who may adopt a bundle, and the one step that makes the arm theirs.

The arm is staged whole, the receipt is left, and then one rename or one link lets it go on.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluation_directories
from orchestrator.armdir.privacy import outline
from orchestrator.errors import ConflictError, ImpossibleError
from orchestrator.model.history import History, Leaving
from orchestrator.model.records import Handoff, MoveRequest, Request
from trainonce.storage import Storage

RECEIPT = "receipt-"


class Arrival(Enum):
    NEW = auto()
    BACK = auto()  # it was here before, and has been away since
    DONE = auto()  # this very bundle has been adopted here


def kind_of_arrival(here: History | None, brought: History, handoff: Handoff) -> Arrival:
    """Raises unless the bundle's history continues the one that is here."""
    if here is None:
        return Arrival.NEW
    name = here.spec.full_name
    if here.arm.id != brought.arm.id:
        raise ConflictError(
            f"Another arm is on record here as {name}. Rename or delete that, or adopt the bundle in another "
            "TRAINONCE_HOME and root."
        )
    ours, theirs = moves_of(here), moves_of(brought)
    if ours == [*theirs, (len(brought.requests), "adopt", handoff.id)]:
        return Arrival.DONE
    if here.handed_off and ours == theirs:
        raise ConflictError(
            f"This is the bundle that {name} left here in, and a copy of it may have been adopted. "
            "If none has, take the arm back with `trainonce reclaim ARM --force REASON`."
        )
    if here.handed_off and ours == theirs[: len(ours)]:
        return Arrival.BACK
    if ours[: len(theirs)] == theirs:
        raise ConflictError(
            f"The bundle is stale: {name} has moved on since it was made. {here.requests[ours[-1][0]].reason}"
        )
    raise ConflictError(
        f"{name} was reclaimed, so it has one history here and another in the bundle, and they cannot be joined. "
        "Adopt the bundle in another TRAINONCE_HOME and root to look at it."
    )


def check_owner(storage: Storage, bundle: Path, handoff: Handoff, installation: str) -> None:
    if handoff.to not in (None, installation):
        raise ConflictError(
            f"The bundle is for the installation {handoff.to}, and this is {installation}. Adopt it there."
        )
    if (owner := receipt_of(storage, bundle, handoff)) not in (None, installation):
        raise ConflictError(
            f"The bundle has the receipt of {owner}, which owns the arm now. To have it here, hand it off from there."
        )


def leave_receipt(storage: Storage, bundle: Path, handoff: Handoff, installation: str, time: float) -> None:
    """Of all who try at once, one may go on."""
    try:
        storage.create(_receipt(bundle, handoff), {"installation": installation, "time": time})
    except OSError as error:
        if handoff.to is None:
            raise ImpossibleError(
                f"No receipt can be left in {bundle} ({error.strerror}), "
                "so nothing would keep another installation from "
                "adopting it too. Move it to a folder that you can write to."
            ) from None
    check_owner(storage, bundle, handoff, installation)


def turn_away(storage: Storage, here: History | None, inbox: Path, handoff: Handoff, time: float) -> bool:
    """Whether this installation will never adopt that hand-off from that folder, now or from a command under way.

    The sender's receipt takes the place of ours, and only one of the two can be made.
    """
    if here and here.moves_since(handoff.id):
        return False
    storage.create(_receipt(inbox, handoff), {"installation": handoff.source, "time": time})
    return receipt_of(storage, inbox, handoff) == handoff.source


def receipt_of(storage: Storage, bundle: Path, handoff: Handoff) -> str | None:
    record = storage.read(_receipt(bundle, handoff))
    return str(record.get("installation")) if record else None


def come_back(staged: ArmDirectory, here: ArmDirectory, last: int, bring_files: Callable[[], None]) -> None:
    """`last` is the number of the adoption's own request.

    Until the last step the arm is still handed off, so a run that is cut short can be run again.
    """
    storage, seen, requests = here.storage, here.history().requests, staged.history().requests
    records = {n: record for n in range(1, last + 1) if (record := storage.read(staged.paths.request(n)))}
    if not len(records) == len(requests) == last:  # this command has stood still, and lost its turn
        raise ConflictError("Another command is adopting the arm just now. Let it finish, and run this again.")
    for attempt in staged.attempts():
        old = here.of_attempt(attempt.attempt)
        paths, tokens = (
            old.paths.attempt(attempt.attempt),
            {each.number: each.token for each in old.history().allocations},
        )
        storage.make_folder(paths.allocations)
        for allocation in (each for each in attempt.history().allocations if tokens.get(each.number) != each.token):
            place = old.allocation(allocation.number).folder
            if storage.exists(place):  # it was begun by someone who had not seen the hand-off yet
                storage.make_folder(paths.quarantine)
                storage.move(place, paths.quarantine / f"{place.name}-{tokens.get(allocation.number)}")
            storage.move(attempt.allocation(allocation.number).folder, place)
        for evaluation in evaluation_directories(attempt, attempt.history()):
            ours = paths.evaluation(evaluation.number)
            storage.make_folder(ours.folder)
            for source, target in ((evaluation.own.due, ours.due), (evaluation.own.result, ours.result)):
                if record := storage.read(source):
                    storage.replace(target, record)
    bring_files()
    # Readers count up until one is missing, so the lowest shows them all at once. A host that saw only some would
    # take the other side's adoption for ours, so the lowest also says how many there are.
    known = _requests_on_leaving(seen, requests)
    for number in range(last, known, -1):
        record, request = records[number], requests[number - 1]
        if number > known + 1:
            storage.replace(here.paths.request(number), record, outline(request))
        elif not storage.create(
            here.paths.request(number),
            {**record, "through": last},
            outline(request.model_copy(update={"through": last})),
        ):
            raise ConflictError("The arm was reclaimed or adopted by another command just now. See `trainonce events`.")


def _requests_on_leaving(seen: Sequence[Request], brought: Sequence[Request]) -> int:
    """This host may not see the last of our own yet, and the bundle has them all."""
    us = next(each.handoff.source for each in reversed(seen) if isinstance(each, Leaving))
    ours = (n for n, each in enumerate(brought, 1) if isinstance(each, Leaving) and each.handoff.source == us)
    return max([len(seen), *ours])


def is_coming_back(directory: ArmDirectory, history: History) -> bool:
    """Whether an adoption was cut short among its last steps."""
    return (
        len(directory.storage.names(directory.paths.control))
        > len(history.requests)
        == len(directory.history().requests)
    )


def moves_of(history: History) -> list[tuple[int, str, str]]:
    return [
        (index, each.kind, each.handoff.id)
        for index, each in enumerate(history.requests)
        if isinstance(each, MoveRequest)
    ]


def _receipt(bundle: Path, handoff: Handoff) -> Path:
    return bundle / f"{RECEIPT}{handoff.id}.json"  # a hub's folder may still hold that of an earlier bundle
