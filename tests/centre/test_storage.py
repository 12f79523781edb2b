"""Arms of an ordinary user outlive network storage that caches and fails, with no command from anyone."""

import errno
from pathlib import Path

import pytest
from support.sandbox import FIRST_JOB, SECOND_JOB
from support.waiting import until

ENDLESS = {"total": 10**6, "pace": 0.05, "checkpoints": {"every": 10**6}}


def left_alone(centre):
    until(lambda: not centre.slurm.queue(), "the chain to end, with no command run", timeout=240)


def test_a_job_takes_errors_for_a_stall_and_loses_nothing(centre):
    lab = centre.lab()
    lab.tally(**ENDLESS)
    lab.submit()
    lab.await_training(beyond=5)
    log = lab.project / "runs/c/a/attempt-1/allocations/0001/supervisor.log"

    for number in (errno.EIO, errno.ESTALE):
        with centre.failing(number):
            until(lambda: stopped(lab.record()[-1]["pid"]), "the rank to be suspended")
        lab.await_training(beyond=lab.trained()[-1] + 5)

    last = lab.finish()
    assert (lab.outcomes(), lab.trained()) == (["finished"], list(range(1, last + 1))), log.read_text()
    assert lab.cli("logs", "a").out.splitlines() == [f"[rank0] update {update}" for update in lab.trained()]


def stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().split()[2] == "T"


@pytest.mark.parametrize(("number", "kind"), [(errno.EIO, "all"), (errno.ENOSPC, "write")])
def test_a_job_that_starts_while_storage_fails_waits_then_goes_back_into_the_queue(own_centre, number, kind):
    centre = own_centre("--requeue-delay", "5", nodes=1, cache=1)
    lab = centre.lab()
    lab.variables["TRAINONCE_LEASE_TTL"] = "1s"
    lab.tally(total=3)

    with centre.failing(number, kind):
        lab.submit()
        (job,) = centre.slurm.queue()
        until(lambda: centre.slurm.job(job)["Restarts"] != "0", "it to give its node back")
    left_alone(centre)

    assert (lab.wait()["update"], lab.outcomes(), lab.allocations()[0]["job_id"]) == (3, ["finished"], job)


def test_a_job_that_ends_while_storage_fails_waits_to_say_so(centre):
    lab = centre.lab()
    lab.tally(total=6, checkpoints={"every": 2})
    lab.plant("stall-4", only=FIRST_JOB)
    lab.submit()
    lab.reached("stall-4")

    with centre.failing(errno.EIO):
        lab.lift("stall-4")  # the script's own write fails
        until(lambda: not Path(f"/proc/{lab.record()[-1]['pid']}").exists(), "the script to die")
        assert centre.slurm.queue() == {FIRST_JOB: "RUNNING", SECOND_JOB: "PENDING"}
    left_alone(centre)

    lab.wait()
    assert (lab.outcomes(), lab.trained()) == (["crashed", "finished"], [1, 2, 3, 4, 3, 4, 5, 6])
    lab.assert_weights(6)


def test_storage_with_no_hard_links_is_refused(centre):
    lab = centre.lab()
    lab.tally()
    centre.host("login1")
    with centre.failing(errno.EPERM, "link", ["login1"]):
        assert "has no hard links" in lab.submit(expect=None).err
    assert (lab.json("status"), centre.slurm.queue()) == ([], {})


LAST_NODE_SAVES = """
[ "$TRAINONCE_NODE_RANK" = 1 ] || exit 0
mkdir $1/5; echo half >$1/5/weights; echo step 5 loss 1 lr 1
sleep 2  # the supervisor's node has now looked for the marker
echo whole >>$1/5/weights; touch $1/5/done
"""


def test_what_another_node_saved_as_it_exited_is_waited_for(own_centre):
    centre = own_centre(cache=8)  # longer than the lease's TTL
    lab = centre.lab()
    lab.write("run.sh", LAST_NODE_SAVES)
    lab.plain(command="bash run.sh {{output}}", resources={"nodes": 2}, until=5)
    lab.submit()
    left_alone(centre)

    lab.wait()
    assert (lab.outcomes(), lab.checkpoints()) == (["finished"], [5])


def test_chunks_that_change_nodes_resume_from_each_other_s_saves(centre):
    lab = centre.lab()
    lab.tally(total=6, launch="rank", resources={"nodes": 2, "time": "1m"}, stop={"margin": "1m"})
    lab.submit()
    left_alone(centre)

    lab.wait()
    assert (lab.trained(0), lab.trained(1), lab.show()["warnings"]) == ([*range(1, 7)], [*range(1, 7)], [])
    lab.assert_weights(6, ranks=2)
