"""Whatever surrounds or garbles Slurm's replies, a job is read rightly or not at all."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.model.observation import Phase
from orchestrator.schedulers import slurm_replies

OURS = "41|RUNNING|N/A|59:00|1:00:00|None|n1|a.token"
PIECES = [
    "|",
    "|",
    "7",
    "9" * 5000,
    "PENDING",
    "COMPLETED",
    "N/A",
    "INVALID",
    "1-",
    ":",
    " ",
    "\r",
    "\x0c",
    "\u2028",
    "é",
]
noise = st.lists(st.sampled_from(PIECES)).map("".join)


@given(st.lists(noise), st.lists(noise))
def test_other_lines_change_nothing(before, after):
    def read(parse, line):
        return parse("\n".join([*before, line, *after]), None)["a.token"]

    running = read(slurm_replies.parse_squeue, OURS)
    assert (running.phase, running.job_id, running.time_left) == (Phase.RUNNING, "41", 3540)
    assert read(slurm_replies.parse_sacct, "41|CANCELLED by 0|n1|a.token").status.cause == "cancelled"
    assert slurm_replies.parse_submission("\n".join([*before, "Submitted batch job 41", *after])).job_id == "41"


@given(st.from_regex(r"[A-Z_]{1,6}X", fullmatch=True), st.integers(0, len(OURS)))
def test_neither_an_unknown_state_nor_a_line_cut_short_ends_a_job(state, cut):
    statuses = slurm_replies.parse_squeue(OURS.replace("RUNNING", state) + "\n" + OURS[:cut], None)
    assert statuses["a.token"].alive
