"""The two ends of a `move`. The user's machine calls them in turn, and any call may be cut and made again.

ROOT/.trainonce/moves/out-ID-N/         the bundle, at first a draft, of the arm's Nth move
ROOT/.trainonce/moves/out-ID-N.TO.json  which cluster the installation TO is, until the arm has arrived there
ROOT/.trainonce/moves/in-ID/            the other side's copy of the bundle, of which only the receipt stays
HOME/moves/HANDOFF.json                 on that side, the one such folder in which the hand-off's receipt counts

A call that was cut may go on, and act on what it read long ago.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import make_store, require_space
from orchestrator.chain.advance import job_request
from orchestrator.errors import ConflictError, ImpossibleError
from orchestrator.handoff import bundle, copying
from orchestrator.handoff.bundle import Bundle
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.receive.adoption import require_inputs, spec_here
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.receive.unpacking import read_history
from orchestrator.handoff.send import contents, departure, packing
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.paths import shared_folder
from orchestrator.model.records import Handoff, Request, State
from orchestrator.progress import Progress
from orchestrator.rules.waits import eligible_since
from orchestrator.schemas.bodies import AdoptBody, HandoffBody, MoveBody
from orchestrator.schemas.transfers import Landing, Prospectus, Shipment, ShippedFile, WaitingArm, Whereabouts
from orchestrator.schemas.views import Adopted
from orchestrator.service import moves, requests
from orchestrator.service.context import Context
from orchestrator.service.control import add_request
from orchestrator.service.reconciler import open_arm, reconcile
from orchestrator.service.relatives import branches_of
from orchestrator.spec.parsing.documents import parse_overrides
from orchestrator.spec.ranks import require_the_same_ranks
from orchestrator.store.index import lock_arm
from orchestrator.store.tables import ArmRow
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_file, hash_json
from trainonce.storage import Storage

_MOVES = "moves"


def inbox(root: str, arm_id: str) -> Path:
    return make_store(Path(root), _MOVES) / f"in-{hash_json(arm_id)[:16]}"


def _outbox(history: History) -> Path:
    """Each move has its own, so the finished bundle of an earlier one is never taken for this one's."""
    return shared_folder(Path(history.spec.root), _MOVES, f"out-{hash_json(history.arm.id)[:16]}-{_number(history)}")


def _number(history: History) -> int:
    return len(arrival.moves_of(history.before_leaving))


def _note(out: Path | str, to: str | None) -> Path:
    """Two commands may set out for two clusters at once, and only one of them gets to hand the arm off."""
    return Path(f"{out}.{to}.json")


def _agreed_inbox(context: Context, handoff: Handoff, proposed: Path) -> Path:
    """Callers may differ about this cluster's root, and receipts in two folders would not keep each other out."""
    storage, folder = Storage(), context.settings.make_home() / _MOVES
    storage.make_folder(folder)
    storage.create(record := folder / f"{hash_json(handoff.id)[:16]}.json", {"inbox": str(proposed)})
    if (agreed := storage.read(record)) is None:
        raise ImpossibleError(f"{record} was made just now, and cannot be read yet. Run this again.")
    return Path(agreed["inbox"])


def _directory(context: Context, campaign: str, arm: str) -> ArmDirectory:
    return open_arm(context, context.arm_id(campaign, arm)).attempts()[-1]


def whereabouts(context: Context, campaign: str, arm: str) -> Whereabouts | None:
    if (history := moves.recorded(context, campaign, arm)) is None:
        return None
    if (leaving := history.handed_off) is None and history.last_adoption:
        reconcile(context, [context.arm_id(campaign, arm)])  # its return may have been cut before the database heard
    bound = (Storage().read(_note(leaving.out, leaving.to)) if leaving else None) or {}
    return Whereabouts(
        id=history.arm.id,
        campaign=campaign,
        name=arm,
        requests=len(history.requests),
        leaving=leaving,
        to=bound.get("to"),
        unasked=bound.get("unasked", False),
    )


def waiting(context: Context) -> tuple[list[WaitingArm], list[Whereabouts]]:
    """The arms that another cluster might start sooner, and those that are on their way to one."""
    query = (
        select(ArmRow).where(ArmRow.state.in_([State.QUEUED, State.HANDED_OFF]), ~ArmRow.archived).order_by(ArmRow.id)
    )
    with context.database.read() as session:
        rows = [(row.id, row.scheduler_start) for row in session.scalars(query) if row.spec.get("clusters")]
    now, queued, leaving = context.clock.now(), [], []
    for arm_id, start in rows:
        with suppress(TrainonceError, OSError):  # the reconciler reports it
            history = open_arm(context, arm_id).attempts()[-1].history()
            spec, since = history.spec, [eligible_since(history, each) for each in history.allocations if each.pending]
            if history.handed_off:
                leaving += [each for each in [whereabouts(context, spec.campaign, spec.name)] if each and each.unasked]
            elif any(since) and not (history.running or history.needs_its_parent or any(branches_of(history))):
                arrived = history.last_adoption
                said = {
                    "starts_in": start - now if start and start > now else None,
                    "waited": now - min(filter(None, since)),
                    "since_arrival": arrived and now - arrived.time,
                }
                queued.append(
                    WaitingArm(
                        campaign=spec.campaign,
                        name=spec.name,
                        among=spec.clusters,
                        asks_for=hash_json(spec.resources.model_dump(mode="json")),
                        **said,
                    )
                )
    return queued, leaving


def prospectus(context: Context, campaign: str, arm: str, body: MoveBody) -> Prospectus:
    directory = _directory(context, campaign, arm)
    history = directory.history()
    requests.require_its_user(history)
    if waiting := [each.spec.full_name for _, each in branches_of(history) if each.needs_its_parent and each.goes_on]:
        raise ConflictError(
            f"{waiting[0]} has yet to branch from {history.spec.full_name}, and would wait in vain. Move it when the "
            "branch has begun; or cancel and delete the branch, and submit it again after the move."
        )
    gathered = contents.gather(directory, moves.largest_input(body.inputs_up_to))
    secrets, spec = moves.secrets_of(history, gathered, body.not_secret), history.spec
    scrubbed, size = secrets.scrub({"spec": spec.stored()})["spec"], gathered.size
    with suppress(FileNotFoundError):  # a running job may prune as we count
        found, pins = contents.checkpoints_of(directory), history.pins
        size += contents.size_of_checkpoints([*found[:2], *(each for each in found[2:] if each.update in pins)])
    return Prospectus(
        id=history.arm.id,
        spec=scrubbed,
        moves=arrival.moves_of(history),
        duplicate=bool(history.arm.duplicate_reason),
        withheld=secrets.wanted_by(scrubbed, ()),
        inputs={name: [each.digest, spec.science["inputs"][name]] for name, each in gathered.inputs.items()},
        large_inputs=[name for name, each in gathered.inputs.items() if not each.place],
        size=size,
    )


def foresee(context: Context, arm: Prospectus, landing: Landing, thorough: bool) -> float | None:
    """Raises what its adoption would, as far as that can be told while it still trains.

    Return in how many seconds its job would start, if the scheduler says.
    """
    brought = ArmSpec.model_validate(arm.spec)
    here = moves.recorded(context, brought.campaign, brought.name)
    if here and here.arm.id != arm.id:
        raise ConflictError(f"Another arm is on record there as {brought.full_name}. Rename or delete one of the two.")
    if here and not (here.handed_off and (ours := arrival.moves_of(here)) == arm.moves[: len(ours)]):
        raise ConflictError(f"{brought.full_name} has another history there, as after a `reclaim`. Delete one of them.")
    body = _adopting(landing, arm.id, here, hold=False)
    changes, paths = parse_overrides(body.set, Path(landing.folder)), PathMap.parse(body.map, landing.paths)
    paths = paths.undoing(brought.moved, here.spec.moved) if here else paths
    spec, _ = spec_here(brought, arm.withheld, here.spec if here else None, changes, paths, context.settings.home)
    if body.accept is None:
        require_the_same_ranks(brought, spec)
    moves.require_no_former_self(context, arm.id, brought)
    moves.check_twin(context, brought, body.duplicate, known=arm.duplicate)
    was = {
        name: [here.spec.input_digest(name)] if here and here.spec.digest == brought.digest else []
        for name in arm.inputs
    }
    right = {name: [*each, *was[name]] for name, each in arm.inputs.items()}
    require_inputs(spec, changes, right, arm.large_inputs, read=thorough)
    require_space(Path(spec.root), arm.size, "Make room there, or choose another place with --set root=DIR.")
    site = context.settings.site()
    scheduler, starts = context.schedulers(spec.scheduler, site), []
    for shape in spec.resources.shapes:
        job = job_request(spec.model_copy(update={"resources": shape}), site, None, 1, 1, "trial")
        starts.append(scheduler.would_start_in(job))
    return min((each for each in starts if each is not None), default=None)


def pack_ahead(context: Context, campaign: str, arm: str, body: MoveBody, progress: Progress) -> Shipment:
    """A draft of the bundle, of an arm that goes on meanwhile. Its newest checkpoint will be the fallback."""
    directory = _directory(context, campaign, arm)
    with moves.alone(context, directory.history().arm.id, directory.history().spec, progress):
        history = directory.history()
        requests.require_ours(history)
        out = _new_outbox(history)
        handoff = moves.plan_handoff(context, history, out, moves.ANYONE)
        for _ in range(3):
            with suppress(FileNotFoundError, ImpossibleError):  # it has saved, pruned or tidied up under our hands
                gathered = contents.gather(directory, moves.largest_input(body.inputs_up_to))
                choices = contents.choose_checkpoints(directory, history, lambda _: not history.running, with_pins=True)
                secrets = moves.secrets_of(history, gathered, body.not_secret)
                sums = packing.Packer(directory, handoff, secrets, gathered, choices).copy_files(progress, linking=True)
                return _shipment(out, sums)
    return Shipment(folder=str(out))


def depart(
    context: Context, campaign: str, arm: str, to: str, body: MoveBody, unasked: bool, progress: Progress
) -> Shipment:
    """`to` is the installation. From its first step on, the arm trains here no more."""
    history = _directory(context, campaign, arm).history()
    out = Path(history.handed_off.out) if history.handed_off else _new_outbox(history)
    if not history.handed_off:
        Storage().replace(_note(os.path.realpath(out), to), {"to": body.to, "unasked": unasked})
    options = HandoffBody(out=str(out), to=to, now=body.now, inputs_up_to=body.inputs_up_to, not_secret=body.not_secret)
    move = moves.InAMove(to=body.to, only_if_it_waits=unasked, number=_number(history))
    done = moves.handoff(context, campaign, arm, options, progress, move)
    made = Bundle.open(out := Path(done.out))
    return _shipment(out, {**made.sums, **{name: hash_file(out / name) for name in (bundle.RECORD, bundle.SUMS)}})


def arrive(context: Context, arm_id: str, landing: Landing, progress: Progress) -> Adopted | None:
    """Return None if this installation has turned that hand-off away."""
    opened = Bundle.open(folder := inbox(landing.root, arm_id))
    brought, handoff = read_history(opened), opened.record.handoff
    agreed = _agreed_inbox(context, handoff, folder)
    if arrival.receipt_of(Storage(), agreed, handoff) == handoff.source:
        return None
    if os.path.realpath(agreed) != os.path.realpath(folder):
        raise ConflictError(
            f"The move of {brought.spec.full_name} was begun with another root, in {agreed}. Finish it with that "
            "`root` in the cluster's entry."
        )
    here = moves.recorded(context, brought.spec.campaign, brought.spec.name)
    return moves.adopt(context, _adopting(landing, arm_id, here, hold=_was_stopped(brought)), progress, landing.paths)


def turn_away(context: Context, arm: Whereabouts, root: str) -> None:
    """Return only if this installation will never adopt the arm from the hand-off by which it is leaving."""
    assert arm.leaving is not None
    (folder := _agreed_inbox(context, arm.leaving, inbox(root, arm.id))).mkdir(mode=0o700, parents=True, exist_ok=True)
    here = moves.recorded(context, arm.campaign, arm.name)
    if not arrival.turn_away(Storage(), here, folder, arm.leaving, context.clock.now()):
        raise ConflictError(f"It has adopted {arm.campaign}/{arm.name}, or has begun to. Finish that move first.")


def take_back(context: Context, campaign: str, arm: str, handoff: Handoff) -> None:
    """For when the one installation that may adopt it has turned it away."""

    def decide(history: History, time: float) -> Request | None:
        if history.handed_off is None or history.handed_off.id != handoff.id:
            return None
        return departure.reclaim(history, context.actor, time, f"the move was called off, and {handoff.to} agreed.")

    add_request(context, campaign, arm, decide, even_if_handed_off=True)
    _remove_outboxes(_directory(context, campaign, arm).history(), but_the_present=True)


def note_arrival(context: Context, campaign: str, arm: str, handoff: Handoff) -> None:
    """What stays here is out of lists from now on, and still counts as a twin."""
    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id])
    history = _directory(context, campaign, arm).history()
    if history.handed_off and history.handed_off.id == handoff.id:
        with context.database.write() as session:
            row = lock_arm(session, arm_id)
            row.archived = row.archived or row.state == State.HANDED_OFF
            row.next_step = None
        _remove_outboxes(history, but_the_present=False)


def _was_stopped(history: History) -> bool:
    before = history.before_leaving
    return before.held or (before.halt is not None and not before.paused)


def _adopting(landing: Landing, arm_id: str, here: History | None, *, hold: bool) -> AdoptBody:
    """An arm that comes back has its old place."""
    move = landing.move
    place = [] if here else [f"cluster={json.dumps(move.to)}", f"root={json.dumps(landing.root)}"]
    options = move.model_dump(include={"map", "check_paths", "duplicate", "accept"})
    folder = str(inbox(landing.root, arm_id))
    return AdoptBody(bundle=folder, set=[*place, *move.set], set_dir=landing.folder, hold=hold or move.hold, **options)


def _new_outbox(history: History) -> Path:
    make_store(Path(history.spec.root), _MOVES)
    _remove_outboxes(history, but_the_present=True)
    return _outbox(history)


def _remove_outboxes(history: History, *, but_the_present: bool) -> None:
    """Never a later one, which a move may have made since that history was read."""
    present = _outbox(history)
    pattern = re.compile(rf"{present.name.rpartition('-')[0]}-(\d+)(\..*)?")
    for name in sorted(Storage().names(present.parent)):  # each folder before its note
        if (found := pattern.fullmatch(name)) and int(found[1]) <= _number(history) - but_the_present:
            Storage().remove(present.parent / name)


def _shipment(folder: Path, sums: Mapping[str, str]) -> Shipment:
    files = {name: ShippedFile(digest=digest, size=copying.size_of(folder / name)) for name, digest in sums.items()}
    return Shipment(folder=str(folder), files=files)
