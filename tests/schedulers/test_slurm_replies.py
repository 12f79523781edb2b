"""Replies that the test cluster cannot be made to give."""

import pytest

from orchestrator.model.observation import JobRef, Phase
from orchestrator.model.records import Outcome
from orchestrator.schedulers.slurm_replies import (
    fate,
    is_refusal,
    is_temporary,
    parse_sacct,
    parse_squeue,
    parse_submission,
)


@pytest.mark.parametrize(
    ("stdout", "expected"),
    [
        ("Submitted batch job 12", ("12", None)),
        ("Your job 1 of 200 today\n2026\nSubmitted batch job 12 on cluster gpu\n", ("12", "gpu")),
        ("Maintenance at 10\n12;gpu\n", ("12", "gpu")),
        ("12\n13\n", None),
        ("", None),
    ],
)
def test_the_id_is_found_among_banners_or_not_guessed(stdout, expected):
    found = parse_submission(stdout)
    assert (found and (found.job_id, found.cluster)) == expected


def job(state="RUNNING", preempted="N/A", left="5:00", limit="10:00", reason="None"):
    return parse_squeue(f"CLUSTER: x\n7|{state}|{preempted}|{left}|{limit}|{reason}|n1|a.t\n", None)["a.t"]


@pytest.mark.parametrize(
    ("state", "start", "expected"),
    [
        ("PENDING", "1798908067|", 1798908067),
        ("PENDING", "N/A|", None),
        ("PENDING", "2027-01-02T16:33:51|", None),
        ("PENDING", "", None),
        ("RUNNING", "1798908067|", None),
    ],
)
def test_only_a_waiting_job_has_an_expected_start_and_never_by_a_date(state, start, expected):
    assert parse_squeue(f"7|{state}|N/A|5:00|5:00|Priority||{start}a.t", None)["a.t"].expected_start == expected


# Every word that job_state_string() gives in 22.05 to 25.11. Only EXPEDITING (25.11) is not in all of them.
STATES = [
    ("PENDING", Phase.PENDING, None),
    ("RUNNING", Phase.RUNNING, None),
    ("SUSPENDED", Phase.RUNNING, None),
    ("COMPLETED", Phase.ENDED, None),
    ("CANCELLED", Phase.ENDED, Outcome.CANCELLED),
    ("FAILED", Phase.ENDED, None),
    ("TIMEOUT", Phase.ENDED, Outcome.TIME_LIMIT),
    ("NODE_FAIL", Phase.ENDED, Outcome.NODE_FAILURE),
    ("PREEMPTED", Phase.ENDED, Outcome.PREEMPTED),
    ("BOOT_FAIL", Phase.ENDED, Outcome.NODE_FAILURE),
    ("DEADLINE", Phase.ENDED, None),
    ("OUT_OF_MEMORY", Phase.ENDED, Outcome.OUT_OF_MEMORY),
    ("COMPLETING", Phase.ENDING, None),
    ("STAGE_OUT", Phase.ENDING, None),
    # These hide the base state, and the job may run or come to run.
    ("CONFIGURING", Phase.RUNNING, None),
    ("EXPEDITING", Phase.RUNNING, None),
    ("RESIZING", Phase.RUNNING, None),
    ("REQUEUED", Phase.RUNNING, None),
    ("REQUEUE_FED", Phase.RUNNING, None),
    ("REQUEUE_HOLD", Phase.RUNNING, None),
    ("SPECIAL_EXIT", Phase.RUNNING, None),
    ("STOPPED", Phase.RUNNING, None),
    ("REVOKED", Phase.RUNNING, None),
    ("RESV_DEL_HOLD", Phase.RUNNING, None),
    ("SIGNALING", Phase.RUNNING, None),
    ("?", Phase.RUNNING, None),
]


@pytest.mark.parametrize(("state", "phase", "cause"), STATES)
def test_every_state_of_every_version_is_understood(state, phase, cause):
    status = job(state)
    assert (status.state, status.phase, status.cause) == (state, phase, cause)
    accounted = parse_sacct(f"7|{state}|n1|a.t\n", None)["a.t"].status
    assert (accounted.over, accounted.cause) == (phase is Phase.ENDED, cause)


@pytest.mark.parametrize(
    ("state", "reason", "cause"),
    [
        ("COMPLETING", "TimeLimit", Outcome.TIME_LIMIT),
        ("COMPLETING", "NodeDown", Outcome.NODE_FAILURE),
        ("STAGE_OUT", "OutOfMemory", Outcome.OUT_OF_MEMORY),
        ("COMPLETING", "NonZeroExitCode", None),
        ("PENDING", "NodeDown", None),
        ("PENDING", "ReqNodeNotAvail, UnavailableNodes:n[1-2]", None),
    ],
)
def test_a_reason_is_a_cause_only_while_a_flag_hides_the_end(state, reason, cause):
    status = job(state, reason=reason)
    assert (status.reason, status.cause) == (reason, cause)


@pytest.mark.parametrize("state", ["RUNNING", "SIGNALING", "COMPLETING", "COMPLETED", "CANCELLED"])
def test_only_a_date_as_the_preempt_time_means_a_preemption(state):
    words = ["2025-11-30T23:59:01", "N/A", "NOT_SET", "UNLIMITED"]
    assert [job(state, preempted=word).cause is Outcome.PREEMPTED for word in words] == [True, False, False, False]


@pytest.mark.parametrize(
    ("left", "limit", "seconds"),
    [
        ("0:07", "10:00", (7, 600)),
        ("1:00:01", "2-03:00:00", (3601, 183600)),
        ("UNLIMITED", "UNLIMITED", (None, None)),
        ("NOT_SET", "NOT_SET", (None, None)),
        ("INVALID", "10:00", (0, 600)),  # an overrun
        ("INVALID", "INVALID", (None, None)),  # more than a year
    ],
)
def test_every_form_of_a_time_is_read(left, limit, seconds):
    status = job(left=left, limit=limit)
    assert (status.time_left, status.time_limit) == seconds


# As slurm_errno.c words them.
SBATCH_ERRORS = {
    "the job may exist": [
        "Socket timed out on send/recv operation",
        "Zero Bytes were transmitted or received",
        "Unexpected message received",
        "Unexpected missing socket error",
        "Communication connection failure",
        "Communication shutdown failure",
        "Message send failure",
        "Message receive failure",
        "Unable to contact slurm controller (connect failure)",
        "Insane message length",
        "Header lengths are longer than data received",
        "Received zero length message",  # this and the next two: 22.05 only
        "Received message length < 0",
        "Failed to send entire message",
        "Unable to process incoming file descriptor",  # this and the next: from 24.11
        "Unable to process outgoing file descriptor",
    ],
    "ask again": [
        "Resource temporarily unavailable",
        "Unable to create job record, try again",
        "System submissions disabled",
        "Requested nodes are busy",
        "Required ports are in use",
        "I/O error writing script/environment to file",
        "Required node not available (down, drained or reserved)",
        "Required partition not available (inactive or drain)",
        "Partition in DOWN state",
        "Requested reservation not usable now",
        "Job can not start due to maintenance reservation.",
        "Slurm backup controller in standby mode",
        "Rate limit exceeded, please retry momentarily",  # from 23.02
        "Rate limit exceeded, please retry later",  # from 24.05
    ],
    "final": [
        "Invalid partition name specified",
        "No partition specified or system default partition",
        "User's group not permitted to use this partition",
        "Access denied to requested reservation",
    ],
}


@pytest.mark.parametrize(("error", "kind"), [(each, kind) for kind, some in SBATCH_ERRORS.items() for each in some])
def test_silence_is_told_from_a_passing_refusal_and_a_final_one(error, kind):
    said = f"sbatch: error: Batch job submission failed: {error}"
    assert kind == (("ask again" if is_temporary(said) else "final") if is_refusal(said) else "the job may exist")


@pytest.mark.parametrize(
    ("limit", "passes"),
    [
        ("AssocGrpSubmitJobsLimit", True),
        ("AssocMaxSubmitJobLimit", True),
        ("MaxSubmitJobsPerAccount", True),
        ("QOSGrpSubmitJobsLimit", True),
        ("QOSMaxSubmitJobPerUserLimit", True),
        ("QOSMaxWallDurationPerJobLimit", False),
    ],
)
def test_of_the_limits_that_share_one_message_only_those_on_the_number_of_jobs_pass(limit, passes):
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    assert is_temporary(f"sbatch: error: {limit} sbatch: error: Batch job submission failed: {policy}") is passes


@pytest.mark.parametrize(
    ("started", "in_squeue", "in_sacct", "expected"),
    [
        (False, "", "CANCELLED by 1000|None assigned", ("ENDED", "cancelled", None)),
        (False, "n1", "CANCELLED by 1000|n1", ("ENDED", "cancelled", None)),  # its user's, during the prolog
        (False, "", "CANCELLED by 0|None assigned", ("ENDED", "cancelled", "root")),
        (True, None, "CANCELLED by 0|n1", ("ENDED", "cancelled", "root")),
        (True, None, "CANCELLED by 987654|n1", ("ENDED", "cancelled", "user 987654")),
        (False, "n1", "CANCELLED by 0|n1", ("ENDED", "node_failure", None)),
        (False, None, "CANCELLED by 0|n1", ("ENDED", "node_failure", None)),
        (False, "n1", "RUNNING|n1", ("ENDING", "cancelled", None)),  # the accounts lag
        (False, "n1", "REQUEUED|n1", ("ENDED", "cancelled", None)),  # during the epilog of a requeue
        (False, None, "REQUEUED|n1", ("ENDED", "cancelled", None)),
        (False, "", "", ("ENDING", "cancelled", None)),
        (False, "n1", None, ("ENDED", "node_failure", None)),  # there are no accounts
        (False, "", None, ("ENDED", "cancelled", None)),
        (True, "n1", None, ("ENDED", "cancelled", None)),
        (False, None, "CANCELLED|None assigned", ("ENDED", "lost", None)),
        (False, None, "PENDING|None assigned", ("ENDED", "lost", None)),
        (True, None, "TIMEOUT|n1", ("ENDED", "time_limit", None)),
        (False, None, "", None),
    ],
)
def test_slurm_s_own_cancel_is_told_from_a_person_s(started, in_squeue, in_sacct, expected):
    queued = None if in_squeue is None else parse_squeue(f"7|CANCELLED|N/A|1:00|1:00|None|{in_squeue}|a.t", None)["a.t"]
    rows = f"7|COMPLETED|n1|someone|else\n7|{in_sacct}|a.t\n"
    accounts = None if in_sacct is None else parse_sacct(rows, None)

    status = fate(JobRef("t", "a.t", "7", started=started), queued, accounts, me=1000)

    assert (status and (status.phase.name, status.cause, status.who)) == expected


def test_a_job_that_the_accounts_lack_was_lost_if_they_have_an_earlier_one():
    accounts = parse_sacct("6|COMPLETED|n1|a.s\n", None)
    assert fate(JobRef("t", "a.t", "7"), None, accounts, me=1000).cause == "lost"
