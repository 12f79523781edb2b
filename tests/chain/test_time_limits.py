from support.waiting import until


def test_a_chunk_starts_in_a_gap_and_stops_within_what_it_was_granted(lab, own_slurm):
    slurm = own_slurm(nodes=1)
    slurm.run(
        "scontrol",
        "create",
        "reservation",
        "StartTime=now+5minutes",
        "Duration=60",
        "Nodes=ALL",
        "Users=daemon",
        "Flags=maint",
    )
    lab.tally(total=10**6, pace=0.05, stop={"margin": "10m"}, resources={"time": "24h", "time_min": "2m"})
    lab.submit()

    until(lab.outcomes, "the first chunk")

    first = lab.allocations()[0]
    assert (first["outcome"], first["redone"], slurm.job(first["job_id"])["TimeLimit"][:4]) == ("time_limit", 0, "00:0")


def test_the_last_chunk_asks_only_for_what_it_needs(lab, slurm):
    lab.tally(total=10**7, until=10, pace=0.02, resources={"time": "24h"})
    lab.submit()
    lab.wait()

    def limit_with(*changes):
        lab.cli("amend", "a", *(word for change in changes for word in ("--set", change)))
        return slurm.job(lab.allocations()[-1]["job_id"])["TimeLimit"]

    blocker = slurm.run("sbatch", "--parsable", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 600")
    until(lambda: slurm.queue().get(blocker) == "RUNNING", "a full cluster")
    assert limit_with("until=9999999") == "1-00:00:00"
    assert "00:11:00" <= limit_with("until=20") <= "00:12:00"
    assert limit_with("resources.shorten=false") == "1-00:00:00"
    slurm.run("scancel", blocker)
    lab.wait()
    assert lab.trained() == list(range(1, 21))
