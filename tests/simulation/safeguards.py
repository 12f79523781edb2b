"""Each safeguard, a way to switch it off, and the promise that must then break."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.holds import CheckpointHolds
from orchestrator.armdir.lease import Lease, LeaseBook
from orchestrator.chain import takeover
from orchestrator.chain.advance import Chain
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.send import departure
from orchestrator.job import lifecycle
from orchestrator.job.lifecycle import Life
from orchestrator.job.monitors import requests, scheduler
from orchestrator.job.monitors.standby import StandbyMonitor
from orchestrator.model.history import History
from orchestrator.model.observation import JobStatus, Phase, jobs_of_interest
from orchestrator.rules import chain as rule
from orchestrator.rules import in_place, race, waits
from orchestrator.service import moves, transit
from simulation import checkpoints, family, job, journey, rush, story, voyage
from simulation.cluster import Client
from simulation.disk import Mount
from trainonce.chunk.account import Account
from trainonce.chunk.driver import Driver

_create, _next_move, _observe, _facts = Mount.create, takeover.next_move, Chain.observe, rule._record_facts


def _not_exclusive(wanted):
    def create(self, path, record, outline=None):
        if not wanted(path.name):
            return _create(self, path, record)
        self.replace(path, record)
        return True

    return mock.patch.object(Mount, "create", create)


def _silence_means_gone(self):
    refs = jobs_of_interest(self._directory.history())
    return _observe(self) or {ref.token: JobStatus(Phase.ABSENT) for ref in refs if ref.job_id}


def _never_gives_up_a_submission(*arguments):
    return (act for act in _facts(*arguments) if not (isinstance(act, rule.Withdraw) and act.allocation.job_id is None))


@contextmanager
def _deaf_to_a_hand_off():
    with (
        mock.patch.object(Life, "_wanted", lambda *_: True),
        mock.patch.object(takeover, "next_move", lambda *args, **facts: _next_move(*args, **{**facts, "lifted": True})),
    ):
        yield


@contextmanager
def _forgets_its_branches(held=CheckpointHolds.__call__):
    with (
        mock.patch.object(CheckpointHolds, "__call__", lambda holds: held(holds, branches=False)),
        mock.patch.object(job, "cadence_of", _with_no_pins),
        mock.patch.object(requests, "cadence_of", _with_no_pins),
    ):
        yield


def _with_no_pins(history, cadence_of=requests.cadence_of):
    return cadence_of(replace(history, requests=()))


@contextmanager
def _sets_nothing_aside():
    with (
        mock.patch.object(ArmDirectory, "note_doubt", lambda *_: None),
        mock.patch.object(checkpoints.SimulatedCheckpoints, "set_aside", lambda *_: None),
    ):
        yield


def _prunes_at_once(self, *arguments, saved=Account.saved):
    saved(self, *arguments)
    self._prune(below=self.sealed + 1)


def _without(owner, name, result=None):
    return lambda: mock.patch.object(owner, name, lambda *_: result)


def _hopes_for_the_best(*arguments, train=Life._train):
    result = train(*arguments)
    return result and replace(result, ranks_dead=True, unfit=None)


@contextmanager
def _keeps_its_number():
    with (
        _without(Life, "_is_overtaken")(),
        mock.patch.object(Life, "_train", lambda life, taken, work: life._wanted(work) and work.train(taken.lease)),
    ):
        yield


def _only_looks(_storage, here, _inbox, handoff, _time):
    return not (here and here.moves_since(handoff.id))


OF_A_MOVE = {
    "asking the other side before calling a move off": (_without(transit, "turn_away"), journey.ONE_SIDE),
    "the receipt that turns an arm away": (
        lambda: mock.patch.object(arrival, "turn_away", _only_looks),
        journey.ONE_SIDE,
    ),
    "one inbox for a hand-off's receipt": (
        lambda: mock.patch.object(transit, "_agreed_inbox", lambda *given: given[-1]),
        journey.ONE_SIDE,
    ),
    "a late departure gives up": (_without(moves.InAMove, "require_wanted"), voyage.ARRIVES),
}
SAFEGUARDS = {
    "pruning waits for a later loss": (lambda: mock.patch.object(Account, "saved", _prunes_at_once), checkpoints.KEPT),
    "a failed check disowns the save under way": (
        lambda: mock.patch.object(Account, "_refuse_if_in_doubt", lambda *_: None),
        checkpoints.DISOWNED,
    ),
    "hearing the logs before a seal": (
        lambda: mock.patch.object(Driver, "__init__", lambda *given, make=Driver.__init__: make(*given[:-1])),
        checkpoints.DISOWNED,
    ),
    "the wait after a takeover": (lambda: mock.patch.object(Life, "_outwait", lambda *_: True), story.ONE_TRAINER),
    "suspending unconfirmed ranks": (lambda: mock.patch.object(Lease, "valid_for", lambda _: 99.0), story.ONE_TRAINER),
    "one claim for each generation": (lambda: _not_exclusive(str.isdigit), story.ONE_TRAINER),
    "the gate": (lambda: mock.patch.object(LeaseBook, "_close", lambda *_: None), story.FENCE),
    "waiting to see the last checkpoint": (
        lambda: mock.patch.object(
            takeover, "next_move", lambda *args, **facts: _next_move(*args, **{**facts, "work_visible": True})
        ),
        story.ONCE,
    ),
    "reading the requests before training": (
        lambda: mock.patch.object(Life, "_wanted", lambda *_: True),
        story.CANCELLED,
    ),
    "a scancel ends the arm": (lambda: mock.patch.object(History, "accounts_for", lambda *_: True), story.CANCELLED),
    "removing jobs that are not needed": (
        lambda: mock.patch.object(Chain, "_cancel", lambda *_: None),
        story.NO_JOB_LEFT,
    ),
    "one intent for each allocation": (lambda: _not_exclusive("intent.json".__eq__), story.ONE_JOB),
    "giving up a submission that was cut short": (
        lambda: mock.patch.object(rule, "_record_facts", _never_gives_up_a_submission),
        story.ENDS,
    ),
    "a failed query is no news": (lambda: mock.patch.object(Chain, "observe", _silence_means_gone), story.ENDS),
    "holding a job over": (lambda: mock.patch.object(rule, "can_hold_over", lambda *_: False), story.ENDS),
    "the spare records": (lambda: mock.patch.object(spare_records, "restore", lambda *_: []), story.RECORDS),
    "the tombstone": (lambda: mock.patch.object(departure, "entomb", lambda *_: None), journey.ONE_SIDE),
    "the receipt": (lambda: mock.patch.object(arrival, "receipt_of", lambda *_: None), journey.ONE_SIDE),
    "a job heeds the hand-off": (_deaf_to_a_hand_off, journey.STANDBY),
    "confirming a successor before leaving": (
        lambda: mock.patch.object(Life, "_hand_over", lambda *_: None),
        story.NO_JOB_LEFT,
    ),
    "keeping a branch's origin": (_forgets_its_branches, family.ORIGIN_KEPT),
    "keeping what is to be evaluated": (
        lambda: mock.patch.object(CheckpointHolds, "__call__", lambda _: ()),
        family.NOT_LOST,
    ),
    "an evaluation's standby looks before it runs": (
        lambda: mock.patch.object(lifecycle, "may_run", lambda *_: True),
        family.NOT_DOUBLED,
    ),
    "waiting to see an evaluation's result": (
        lambda: mock.patch.object(lifecycle, "result_may_be_unseen", lambda *_: False),
        family.NOT_DOUBLED,
    ),
    "a rollback sets later checkpoints aside": (_sets_nothing_aside, family.SET_ASIDE),
    "no start in place beside old ranks": (
        lambda: mock.patch.object(Life, "_train", _hopes_for_the_best),
        story.ONE_TRAINER,
    ),
    "leaving nodes that fail twice": (_without(in_place, "obstacle"), rush.GETS_THERE),
    "a new number for a standby that was passed": (_keeps_its_number, rush.IN_ORDER),
    "withdrawing a race's losers": (_without(race, "winner_over"), rush.LOSERS_GO),
    "a racer's scancel leaves the arm alone": (_without(rule, "_ending_of_a_spare_job"), rush.GETS_THERE),
    "an early successor's scancel leaves it alone": (_without(scheduler, "goes_before"), rush.GETS_THERE),
    "dropping a shape, and not the arm": (lambda: mock.patch.object(race, "OF_THE_SHAPE", ()), rush.GETS_THERE),
    "asking the predecessor to leave": (_without(ArmDirectory, "note_ready"), rush.RELIEF),
    "looking for room before queuing ahead": (_without(StandbyMonitor, "_there_is_room"), rush.NO_CUT),
    "giving way to jobs at a limit": (_without(Client, "kept_waiting_by_a_limit", set()), rush.NO_CUT),
    "one early start in vain at most": (_without(waits, "_started_in_vain"), rush.ONE_VAIN_START),
    **OF_A_MOVE,
}
# Where the search begins. A change to the order of any step moves these, and `--safeguards` then prints the new ones.
KNOWN_SEEDS = {
    "pruning waits for a later loss": 244,
    "a failed check disowns the save under way": 36,
    "hearing the logs before a seal": 36,
    "the wait after a takeover": 73,
    "one claim for each generation": 758,
    "the gate": 996,
    "waiting to see the last checkpoint": 105,
    "reading the requests before training": 516,
    "a scancel ends the arm": 129,
    "one intent for each allocation": 28,
    "holding a job over": 121,
    "the spare records": 76,
    "a job heeds the hand-off": 351,
    "confirming a successor before leaving": 33,
    "an evaluation's standby looks before it runs": 397,
    "waiting to see an evaluation's result": 9077,
    "a rollback sets later checkpoints aside": 149,
    "no start in place beside old ranks": 322,
    "leaving nodes that fail twice": 290,
    "a new number for a standby that was passed": 398,
    "a racer's scancel leaves the arm alone": 514,
    "an early successor's scancel leaves it alone": 78,
    "dropping a shape, and not the arm": 146,
    "looking for room before queuing ahead": 34,
    "one early start in vain at most": 30,
    "one inbox for a hand-off's receipt": -185,
    "a late departure gives up": -221,
}
