"""An installation as one end of a `move`: the real `transit`, called over a connection that may be cut.

What stands in for real code is the database, and the turns, packing and unpacking of `moves`. A bundle is one record,
since its checksums let it be adopted only whole.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import ConflictError, ImpossibleError, UnreachableError
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.receive.arrival import Arrival
from orchestrator.handoff.send import departure
from orchestrator.model.paths import shared_folder
from orchestrator.model.records import AdoptRequest, Brought
from orchestrator.schemas.transfers import Shipment
from orchestrator.sdk.fleet import moving
from orchestrator.service import moves, requests, transit
from simulation.checkpoints import copy_checkpoint
from simulation.cluster import Client
from simulation.disk import Mount
from simulation.journey import Side, copy_records
from simulation.story import SITE
from simulation.world import TTL, Bell, Process
from trainonce.errors import TrainonceError
from trainonce.saving.seal import SEAL_NAME

_BUNDLE = "bundle.json"
_IN_A_BUNDLE = Path("/arm")


class Installation(Side):
    def __init__(self, voyage, name):
        super().__init__(voyage, name)
        self.installation = f"{name}-0123456789"
        self.recorded = self.active = False  # what its database says of the arm
        self.unreachable_until = 0.0
        self._holder = None

    @contextmanager
    def alone(self, process):
        while (holder := self._holder) and not holder.dead:
            process.sleep(1.0)
        self._holder = process
        try:
            yield
        finally:
            self._holder = None


class Connection:
    """A `Terminus`, for one run of `move`."""

    def __init__(self, side, laptop, root):
        self.side, self.name, self.installation, self.root = side, side.name, side.installation, root
        self._laptop, self._world = laptop, side.world
        self._host = side.world.random.choice(("login", "login-2"))

    def ask(self, question):
        return question(self)

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *arguments):
        world, bell, answers = self._world, Bell(self._laptop), []
        if self.side.unreachable_until > world.now:
            raise UnreachableError(f"{self.name} does not answer.")

        def answer(value):
            answers.append(value)
            bell.ring()

        def cut(*_):
            answer(UnreachableError(f"The connection to {self.name} was cut."))

        def body():
            getcurrent().storage = Mount(self.side.disk, process)
            remote = Remote(self.side, process, getcurrent().storage)
            process.step(0.1)
            try:
                work = getattr(remote, method, None) or partial(getattr(transit, method), remote)
                result = work(*arguments)
            except (TrainonceError, OSError) as error:
                world.say(f"{process.name} fails: {error}")
                result = error
            if process.steps_left is not None:
                world.faults["cut"] += 1
                cut()
            answer(result)

        process = RemoteProcess(world, f"{method} at {self.name}", self._host, cut)
        if world.chance(self.side.journey.cuts * (3 if method in ("depart", "arrive") else 1)):
            process.steps_left = world.random.randrange(world.random.choice((1, 10, 40, 150, 400)))
        world.say(f"{self._laptop.name} calls {process.name}")
        process.start(body)
        self.side.journey.processes.append(process)
        bell.wait()
        if isinstance(answers[0], Exception):
            raise answers[0]
        return answers[0]


class RemoteProcess(Process):
    """When its connection is cut it dies, or goes on, at once or much later."""

    steps_left = None

    def step(self, weight=1.0):
        if self.steps_left == 0:
            world, self.steps_left = self.world, None
            world.faults["cut"] += 1
            self._on_exit()
            if world.chance(0.4):
                world.say(f"{self.name} is cut, and dies")
                self.dead = True
                getcurrent().parent.switch()
            world.say(f"{self.name} is cut, and goes on")
            world.faults["outlived its cut"] += 1
            self.sleep(world.random.choice((0, TTL, 4 * TTL, 12 * TTL)) * world.random.random())
        elif self.steps_left:
            self.steps_left -= 1
        super().step(weight)


class Remote:
    """One call's `Context`, with the methods of a station and of `moves` that are stand-ins."""

    actor = "user"

    def __init__(self, side, process, storage):
        self.side, self.clock, self.storage = side, process, storage
        self.settings = SimpleNamespace(make_home=lambda: Path(f"/home/{side.name}"))
        self.database = SimpleNamespace(write=nullcontext)

    def arm_id(self, *_):
        return 1

    def directory(self, *_):
        directory = ArmDirectory(self.side.folder, self.storage)
        while not directory.arm():
            self.clock.sleep(1.0)
        return directory

    def recorded(self, *_):
        return self.directory().history() if self.side.recorded else None

    def reconcile(self, *_):
        self.side.active = self.side.active or not self.directory().history().handed_off
        self.side._tick(self.clock, self.directory())

    def add_request(self, _campaign, _arm, decide, **_):
        self.side.active = True
        self.directory().request(lambda history: decide(history, self.clock.now()))
        self.reconcile()

    def prospectus(self, *_):
        pass

    foresee = prospectus

    def pack_ahead(self, *_):
        with self.side.alone(self.clock):
            requests.require_ours(history := self.recorded())
            return Shipment(folder=str(transit._new_outbox(history)), texts={"draft": ""})

    def inbox(self, arm_id, root):
        return str(transit.inbox(root, arm_id))

    def read_files(self, folder):
        return self.storage.read(Path(folder, _BUNDLE))

    def receive_files(self, folder, bundle):
        self.storage.make_folder(f"{folder}.state")
        self.storage.replace(Path(f"{folder}.state", _BUNDLE), bundle)

    def settle_files(self, folder, _shipment):
        self.storage.make_folder(folder)
        self.storage.move(Path(f"{folder}.state", _BUNDLE), Path(folder, _BUNDLE))

    def clear_inbox(self, arm_id, root):
        self.storage.remove(f"{self.inbox(arm_id, root)}.state")
        self.storage.remove(Path(self.inbox(arm_id, root), _BUNDLE))

    def handoff(self, _campaign, _arm, body, _progress, move):
        directory, out, process = self.directory(), Path(body.out), self.clock
        with self.side.alone(process):
            history = directory.history()
            handoff = moves.plan_handoff(self, history, out, body.to, move.to)
            place, made = departure.place_of_bundle(history), self.read_files(out)
            finished = made and made["handoff"] == handoff.id
            if place and not (place == str(out) and self.storage.exists(out) and (finished or not made)):
                raise departure.one_bundle_only(history)
            if not finished:
                self._pack(directory, handoff, move)
        return body

    def scheduler_of(self, _history):
        return Client(self.side.cluster, self.clock)

    def _pack(self, directory, handoff, move):
        def ask_to_leave(history, time):
            move.require_wanted(history)
            return departure.ask_to_leave(history, self.actor, time, handoff, now=False)

        storage, output, files = self.storage, directory.paths.attempt(1).output, Files()
        self.add_request("c", "a", ask_to_leave)
        if (standing := directory.history().handed_off) is None or standing.id != handoff.id:
            raise ConflictError("It was handed off or reclaimed by another command just now.")
        departure.entomb(directory, self.scheduler_of(None), self.clock, handoff, self.reconcile)
        seals = {name: storage.read(output / name / SEAL_NAME) for name in sorted(storage.names(output))[-2:]}
        storage.make_folder(handoff.out)
        departure.note_bundle(directory, self.actor, self.clock.now(), handoff)
        copy_records(directory, ArmDirectory(_IN_A_BUNDLE, files))
        storage.replace(Path(handoff.out, _BUNDLE), {"handoff": handoff.id, "files": files, "seals": seals})

    def adopt(self, body, *_):
        side, process, bundle = self.side, self.clock, _open(Path(body.bundle))
        with side.alone(process):
            arriving = arrival.kind_of_arrival(here := self.recorded(), bundle.history, bundle.handoff)
            if arriving is not Arrival.DONE:
                arrival.check_owner(self.storage, bundle.folder, bundle.handoff, side.installation)
                if here or not self.storage.exists(side.folder):
                    self._unpack(bundle, coming_back=here is not None)
        side.recorded = side.active = True
        self.reconcile()
        return True

    def _unpack(self, bundle, *, coming_back):
        side, storage, handoff, brought = self.side, self.storage, bundle.handoff, bundle.history
        directory = ArmDirectory(side.folder, storage)
        staged = ArmDirectory(side.folder.with_name(f".adopt-{handoff.id}"), storage)
        storage.remove(staged.paths.folder)
        copy_records(ArmDirectory(_IN_A_BUNDLE, bundle.files), staged)
        unpacked, output = staged.paths.attempt(1).output, directory.paths.attempt(1).output
        for name, seal in bundle.seals.items():
            storage.make_folder(unpacked / name)
            if seal:
                storage.replace(unpacked / name / SEAL_NAME, seal)

        def bring_files():
            for name in bundle.seals:
                copy_checkpoint(storage, unpacked / name, output / name)

        checkpoints = [Brought(update=int(n.split("-")[1]), path=str(output / n), size=0) for n in bundle.seals]
        details = {"after": len(brought.allocations), "spec": side.spec, "site": SITE, "checkpoints": checkpoints}
        staged.append(brought, AdoptRequest(time=0, by=self.actor, reason="", handoff=handoff, **details))
        arrival.leave_receipt(storage, bundle.folder, handoff, side.installation, 0)
        if coming_back:
            arrival.come_back(staged, directory, len(brought.requests) + 1, bring_files)
        else:
            storage.move(staged.paths.folder, side.folder)


class Files:
    """The records in a bundle, as a storage."""

    def __init__(self):
        self._records = {}
        self.read, self.replace = self._records.get, self._records.__setitem__

    def make_folder(self, _):
        pass


class Row:
    """The arm's, in the database."""

    archived, state = False, "handed_off"


def _storage():
    return getcurrent().storage


def _open(folder):
    if (made := _storage().read(folder / _BUNDLE)) is None:
        raise ImpossibleError(f"{folder} holds no bundle.")
    history = ArmDirectory(_IN_A_BUNDLE, made["files"]).history()
    if (handoff := history.handed_off) is None or handoff.id != made["handoff"]:
        raise ImpossibleError(f"The history in {folder} is not that of its hand-off.")
    record = SimpleNamespace(handoff=handoff)
    return SimpleNamespace(**{**made, "handoff": handoff}, folder=folder, history=history, record=record, sums={})


def _copy(giver, shipment, taker, folder, *_):
    if not shipment.texts:
        if (bundle := giver.read_files(shipment.folder)) is None:
            raise ImpossibleError("The bundle changed while it was being sent.")
        taker.receive_files(folder, bundle)
    return 0


def _make_store(root, kind):
    _storage().make_folder(store := shared_folder(root, kind, "any").parent)
    return store


@contextmanager
def stand_ins():
    replaced = {
        moving: {"copy": _copy},
        moves: {
            "recorded": Remote.recorded,
            "handoff": Remote.handoff,
            "adopt": Remote.adopt,
            "installation": lambda remote: SimpleNamespace(name=remote.side.installation),
        },
        transit: {
            "Storage": _storage,
            "Bundle": SimpleNamespace(open=_open),
            "read_history": lambda bundle: bundle.history,
            "hash_file": lambda _: "",
            "make_store": _make_store,
            "add_request": Remote.add_request,
            "reconcile": Remote.reconcile,
            "lock_arm": lambda *_: Row(),
            "_directory": Remote.directory,
            "_shipment": lambda folder, _: Shipment(folder=str(folder)),
        },
        Path: {"mkdir": lambda path, **_: _storage().make_folder(path)},
    }
    with ExitStack() as stack:
        for owner, names in replaced.items():
            stack.enter_context(mock.patch.multiple(owner, **names))
        yield
