"""Races that random schedules meet too seldom, most of them on a host with a stale view."""

import errno
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import LeaseBook
from orchestrator.chain import pruning
from orchestrator.chain.advance import Chain
from orchestrator.chain.takeover import take_lease
from orchestrator.errors import ConflictError
from orchestrator.job.lifecycle import await_intent
from orchestrator.model.observation import Holder, JobStatus, Phase
from orchestrator.model.records import (
    AdoptRequest,
    Brought,
    BundledRequest,
    Ending,
    Handoff,
    HandoffRequest,
    RollbackRequest,
    Start,
    Submission,
)
from orchestrator.schedulers.base import RefusedError
from simulation.disk import Disk, Mount
from simulation.family import RUNTIME
from simulation.story import ARM, FOLDER, SITE, SPEC
from simulation.world import TTL, Process, Weather, World
from trainonce.saving.checkpoints import Doubt

AWAY, BACK = (Handoff(id=digit * 16, source="here", out="/bundle") for digit in "ab")
SAID = {"time": 0, "by": "user", "reason": ""}
BROUGHT = FOLDER / "attempt-1/output/checkpoint-4"


def handed_off():
    world = World(0)
    process = Process(world, "job", "n1")
    directory = ArmDirectory(FOLDER, Mount(Disk(world, lambda *_: None), process))
    directory.bind(ARM)
    for kind in (HandoffRequest, BundledRequest):
        directory.append(directory.history(), kind(handoff=AWAY, **SAID))
    return process, directory


def adoption(handoff, **more):
    return AdoptRequest(handoff=handoff, spec=SPEC, site=SITE, **SAID, **more)


def test_a_job_waits_until_it_sees_the_checkpoint_that_the_arm_came_back_with():
    process, directory = handed_off()
    book, taken = LeaseBook(directory.paths.lease, directory.storage, process), []
    book.claim(1, Holder(1, 0, "command", "", TTL, tombstone=AWAY.id), FOLDER).release({"checkpoint": None})
    directory.append(directory.history(), adoption(BACK, checkpoints=[Brought(update=4, path=str(BROUGHT), size=0)]))

    process.start(lambda: taken.append(take_lease(directory, None, process, Holder(1, 1, "job", "1", TTL), bool)))

    process.world.run(TTL / 2)
    assert taken == []
    directory.storage.make_folder(BROUGHT)
    process.world.run(TTL * 0.8)
    assert taken[0].checkpoint == str(BROUGHT)


def test_none_of_the_requests_that_an_arm_came_back_with_counts_until_all_show():
    _, directory = handed_off()
    theirs = [adoption(AWAY, through=5), HandoffRequest(handoff=BACK, **SAID), adoption(BACK)]
    seen = []
    for number, request in enumerate(theirs, 3):
        directory.storage.create(directory.paths.request(number), request.model_dump(mode="json"))
        seen.append((len(directory.history().requests), directory.history().goes_on))
    assert seen == [(2, False), (2, False), (5, True)]


def test_a_job_that_sees_only_the_release_of_a_tombstone_does_not_take_it_for_a_purged_claim():
    process, directory = handed_off()
    book, taken = LeaseBook(directory.paths.lease, directory.storage, process), []
    book.claim(1, Holder(1, 0, "command", "", TTL, tombstone=AWAY.id), FOLDER).release({"checkpoint": None})
    claim = directory.storage._disk.entries[str(book.path(1))]
    claim.hosts, claim.visible_at = {"login"}, TTL / 2

    process.start(lambda: taken.append(take_lease(directory, None, process, Holder(1, 1, "job", "1", TTL), bool)))

    process.world.run(TTL)
    assert taken == [None]


def test_two_who_keep_spare_records_at_once_lose_none():
    process, directory = handed_off()
    disk, spare = directory.storage._disk, spare_records.spare_of(directory.history())
    disk.make_folder(spare, "n1")
    behind = ArmDirectory(FOLDER, Mount(disk, Process(process.world, "command", "login")))
    behind.arm()
    process.world.weather = Weather(stale=TTL)

    spare_records.keep(directory, spare)
    spare_records.keep(behind, spare)
    directory.storage.remove(directory.paths.request(2))
    process.world.now = TTL

    assert spare_records.restore(ArmDirectory(FOLDER, directory.storage), spare) == ["control/000002.json"]


def leaving_with_no_successor():
    process = Process(World(0), "job", "n1")
    directory = ArmDirectory(FOLDER, Mount(Disk(process.world, lambda *_: None), process))
    directory.bind(ARM)
    scheduler, put_off = mock.Mock(), RefusedError("Not now.", temporary=True)
    scheduler.submit.side_effect, scheduler.requeue.side_effect = [Submission(job_id="1"), put_off], put_off
    scheduler.observe.side_effect = lambda jobs: {job.token: JobStatus(Phase.ENDED) for job in jobs}
    token = Chain(directory, scheduler, process).advance({}).allocations[0].token
    directory.start(1, Start(time=0, job_id="1"))
    directory.end(1, Ending(outcome="time_limit", reason="", time=0, sealed=1))
    return directory, scheduler, Chain(directory, scheduler, process, me=token)


def test_a_job_that_its_requeue_kills_has_kept_the_spare_of_its_next_allocation():
    directory, scheduler, chain = leaving_with_no_successor()
    directory.storage.make_folder(Path(SITE.home))
    scheduler.requeue.side_effect = SystemExit
    with pytest.raises(SystemExit):
        chain.hold_over(chain.advance({}))
    spare = spare_records.spare_of(directory.history())
    directory.storage.remove(directory.allocation(3).intent)

    restored = spare_records.restore(ArmDirectory(FOLDER, directory.storage), spare)

    assert restored == ["attempt-1/allocations/0003/intent.json"]


def test_a_job_waits_for_spares_that_cannot_be_read_just_now():
    directory, *_ = leaving_with_no_successor()
    clock, restore = mock.Mock(monotonic=lambda: 0), mock.Mock(side_effect=[OSError(errno.EIO, "error"), []])
    await_intent(directory, 1, clock, restore)
    assert restore.call_count == 2


def test_a_job_whose_requeue_was_put_off_is_not_cancelled_as_a_stray():
    directory, scheduler, chain = leaving_with_no_successor()
    assert not chain.hold_over(chain.advance({}))
    held_over = directory.history().allocations[-1]
    scheduler.cancel.reset_mock()

    chain.advance({held_over.token: JobStatus(Phase.RUNNING, job_id="1")})

    assert (held_over.intent.held_over, scheduler.cancel.call_count) == (True, 0)


def test_the_first_job_after_a_rollback_waits_until_it_sees_the_doubt_that_it_must_end():
    process = Process(World(0), "job", "n1")
    directory = ArmDirectory(FOLDER, Mount(Disk(process.world, lambda *_: None), process))
    directory.bind(ARM.model_copy(update={"runtime": RUNTIME}))
    directory.storage.make_folder(directory.paths.attempt(1).folder)
    take_lease(directory, None, process, Holder(1, 0, "rollback", "", TTL), lambda: False).lease.release({})
    directory.append(directory.history(), RollbackRequest(to=2, after=0, **SAID))

    with mock.patch.object(process, "sleep", side_effect=lambda _: directory.note_doubt(Doubt(2, "why"))) as waits:
        taken = take_lease(directory, None, process, Holder(1, 1, "token", "1", TTL), lambda: False)

    assert (waits.call_count, taken.lease.generation) == (1, 2)


def test_a_rollback_that_comes_second_leaves_the_doubt_of_the_first_though_it_cannot_see_it_yet():
    process = Process(World(0), "rollback", "login")
    directory = ArmDirectory(FOLDER, Mount(Disk(process.world, lambda *_: None), process))
    directory.bind(ARM.model_copy(update={"runtime": RUNTIME}))
    directory.storage.make_folder(directory.paths.attempt(1).folder)
    directory.append(directory.history(), RollbackRequest(to=1, after=0, **SAID))
    to, refused = mock.Mock(update=2), mock.Mock(side_effect=ConflictError("It was resumed just now."))

    with (
        mock.patch.object(pruning, "under_the_lease", lambda *given: given[-1](mock.Mock(find=lambda: [to]))),
        pytest.raises(ConflictError),
    ):
        pruning.roll_back(directory, None, process, to, refused)

    assert directory.doubt().after == 1
