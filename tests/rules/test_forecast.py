from support.histories import seen

from orchestrator.model.observation import JobRef
from orchestrator.rules.forecast import scheduler_start


def test_the_earliest_job_of_a_race_counts_unless_it_has_been_withdrawn():
    starts = {"late": 300.0, "early": 200.0, "unplanned": None, "withdrawn": 100.0}
    jobs = {token: seen("pending", expected_start=start) for token, start in starts.items()}
    refs = [JobRef(token, token, settled=token == "withdrawn") for token in (*starts, "unasked")]

    assert (scheduler_start(jobs, refs), scheduler_start({}, refs)) == (200.0, None)
