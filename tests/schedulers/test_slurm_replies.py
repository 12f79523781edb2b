"""Replies that the test cluster cannot be made to give."""

import pytest

from orchestrator.rules.observation import Phase
from orchestrator.schedulers.slurm_replies import is_refusal, parse_sacct, parse_squeue, parse_submission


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


def test_a_time_out_is_no_refusal():
    assert is_refusal("sbatch: error: Batch job submission failed: Invalid account")
    assert not is_refusal("sbatch: error: Batch job submission failed: Socket timed out on send/recv operation")


@pytest.mark.parametrize(
    "state", ["SUSPENDED", "CONFIGURING", "SIGNALING", "REQUEUE_HOLD", "EXPEDITING", "REVOKED", "?"]
)
def test_a_state_that_is_not_known_to_be_an_end_is_alive(state):
    assert (
        parse_squeue(f"CLUSTER: x\n7|{state}|N/A|1-00:00:01|UNLIMITED|None|a.t\n", None)["a.t"].phase is Phase.RUNNING
    )


def test_sacct_counts_only_for_jobs_that_have_ended():
    jobs = parse_sacct("7|CANCELLED by 1000|a.t\n7|COMPLETED|someone|else\n8|RUNNING|b.t\n", None)
    assert {name: job.cause for name, job in jobs.items()} == {"a.t": "cancelled", "someone|else": None}
