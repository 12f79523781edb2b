"""What a host with a stale view may see of an arm that has moved. Random schedules meet these too seldom."""

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import LeaseBook
from orchestrator.chain.takeover import take_lease
from orchestrator.model.observation import Holder
from orchestrator.model.records import AdoptRequest, Brought, BundledRequest, Handoff, HandoffRequest
from simulation.disk import Disk, Mount
from simulation.story import ARM, FOLDER, SITE, SPEC
from simulation.world import TTL, Process, World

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
