"""An arm's shapes race for each chunk, on real Slurm."""

from support.waiting import until


def jobs(slurm):
    """Partition and state, by id."""
    rows = slurm.run("squeue", "-h", "-a", "-t", "PD,R", "-o", "%i %P %T").splitlines()
    return {row.split()[0]: tuple(row.split()[1:]) for row in rows}


def test_the_first_shape_to_start_trains_and_an_scancel_of_one_loser_leaves_the_arm_alone(lab, own_slurm):
    slurm = own_slurm()
    for partition in ("main", "low", "scavenge"):
        slurm.run("scontrol", "update", f"partition={partition}", "state=down")
    others = [{"partition": "low", "time": "5m"}, {"partition": "scavenge"}]
    lab.tally(total=6, resources={"time": "10m", "alternatives": others})
    lab.plant("pause-4")
    lab.submit()
    main, low, scavenge = sorted(jobs(slurm), key=int)
    slurm.run("scancel", scavenge)
    until(lambda: lab.allocations()[2]["outcome"], "the scancel to be seen")
    assert (lab.show()["state"], set(jobs(slurm))) == ("queued", {main, low})

    slurm.run("scontrol", "update", "partition=low", "state=up")
    lab.reached("pause-4")
    waiting = [(partition, "PENDING") for partition in ("low", "main", "scavenge")]
    assert (sorted(state for job, state in jobs(slurm).items() if job != low), main in jobs(slurm)) == (waiting, False)
    slurm.run("scontrol", "update", "partition=low", "state=down")
    slurm.run("scontrol", "update", "partition=main", "state=up")
    slurm.run("scancel", "--batch", "--signal=TERM", low)
    until(lambda: lab.events("stopping"), "the stop")
    lab.lift("pause-4")
    lab.wait()
    assert [slurm.job(entry["job"])["Partition"] for entry in lab.record()] == ["low"] * 4 + ["main"] * 2
    until(lambda: not jobs(slurm), "an empty queue")


def test_of_shapes_that_start_together_only_one_runs_its_set_up(lab, slurm):
    resources = {"time": "10m", "sbatch": "--hold", "alternatives": [{"cpus": 2}, {"cpus": 3}]}
    lab.tally(total=6, resources=resources, setup=f"echo $SLURM_JOB_ID >>{lab.notes}/set-up")
    lab.submit()
    slurm.run("scontrol", "release", ",".join(slurm.queue()))
    lab.wait()
    assert (lab.outcomes(), lab.trained()) == (["finished"], [1, 2, 3, 4, 5, 6])
    assert (lab.notes / "set-up").read_text().split() == [lab.record()[0]["job"]]
    until(lambda: not slurm.queue(), "an empty queue")


def test_a_shape_that_is_refused_or_runs_out_of_memory_is_dropped_while_another_remains(lab, own_slurm):
    slurm = own_slurm()
    slurm.run("scontrol", "update", "partition=low", "state=down")
    lab.write("small.py", "raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')")
    launcher = 'if [ "$SLURM_JOB_PARTITION" = main ]; then python3 small.py; exit; fi; python3'
    others = [{"partition": "no-such"}, {"partition": "low"}]
    lab.tally(total=3, launcher=launcher, resources={"time": "10m", "alternatives": others})
    said = " ".join(lab.submit().out.split())
    assert "also queued with {partition: low}." in said
    assert "{partition: no-such} is dropped. The scheduler refused" in said
    until(lambda: "out_of_memory" in lab.outcomes(), "the small shape to fail")
    until(lambda: list(jobs(slurm).values()) == [("low", "PENDING")], "only the last shape to wait")
    assert (lab.show()["state"], lab.show()["shapes"][0]["dropped"]) == ("queued", "A GPU ran out of memory.")
    slurm.run("scontrol", "update", "partition=low", "state=up")
    lab.wait()
    assert sorted(lab.outcomes()) == ["finished", "out_of_memory", "refused"]
