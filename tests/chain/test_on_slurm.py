"""Chains of jobs on real Slurm. The proof of what was trained is the record that the script keeps itself."""

import os
from pathlib import Path

import httpx2
from support.waiting import until


def test_jobs_on_two_nodes_carry_an_arm_to_its_end_with_nothing_running_outside_slurm(lab, slurm):
    lab.tally(total=3, launch="rank", resources={"nodes": 2, "ranks": 2, "time": "1s"}, stop={"margin": "1s"})
    lab.process("submit", lab.file)
    lab.home.rename(lab.folder / "out-of-reach")  # nothing can be using the database either

    until(lambda: not slurm.queue(), "the chain to end", timeout=240)

    assert not lab.home.exists()
    assert {(entry["rank"], entry["node"]) for entry in lab.record(None)} == set(enumerate(["n1", "n1", "n2", "n2"]))
    assert [lab.trained(rank) for rank in range(4)] == [[1, 2, 3]] * 4
    assert len({entry["job"] for entry in lab.record()}) == 3
    (lab.folder / "out-of-reach").rename(lab.home)
    assert (lab.show()["state"], lab.outcomes()) == ("completed", ["time_limit", "time_limit", "finished"])
    assert [update["update"] for update in lab.json("updates", "a")] == [1, 2, 3]
    assert "[rank3] update 3" in lab.cli("logs", "a", "--rank", "3").out
    lab.assert_weights(3, ranks=4)


def test_a_timeout_in_mid_save_resumes_from_the_last_valid_checkpoint(lab, slurm):
    lab.tally(total=12, checkpoints={"every": 4}, resources={"time": "10m"})
    lab.plant("stall-8")
    lab.submit()
    lab.reached("stall-8")
    first, standby = (allocation["job_id"] for allocation in lab.allocations())
    slurm.run("scontrol", "hold", standby)

    slurm.run("scontrol", "update", f"job={first}", "EndTime=now")
    until(lambda: first not in slurm.queue(), "Slurm to kill the job")
    output = Path(lab.show()["output"])
    assert [len(torn.read_text()) for torn in output.parent.glob("staging/*/checkpoint-8/rank-0")] == [32]
    assert [path.name for path in output.iterdir()] == ["checkpoint-4"]
    lab.lift("stall-8")
    slurm.run("scontrol", "release", standby)
    lab.wait()

    killed, resumed = lab.allocations()[:2]
    assert (killed["outcome"], killed["scheduler_state"], killed["redone"]) == ("time_limit", "TIMEOUT", 4)
    assert (resumed["first_update"], resumed["last_update"]) == (5, 12)
    assert lab.trained() == [*range(1, 9), *range(5, 13)]
    assert [(each["update"], each["allocation"]) for each in lab.json("updates", "a")] == [
        (update, 1 if update <= 4 else 2) for update in range(1, 13)
    ]
    assert not list(output.parent.glob("staging/*/checkpoint-8"))
    lab.assert_weights(12)


def test_submitting_again_queues_nothing_and_cancel_saves_and_removes_the_standby(lab, slurm):
    lab.tally(total=10)
    lab.plant("pause-4")
    lab.submit()
    lab.reached("pause-4")
    queue = slurm.queue()
    assert sorted(queue.values()) == ["PENDING", "RUNNING"]

    assert "Nothing is new" in lab.process("submit", lab.file).out
    with lab.service() as service:
        headers = {"Authorization": f"Bearer {(lab.home / 'token').read_text().strip()}"}
        body = {"spec": lab.file.read_text(), "base_dir": str(lab.project)}
        assert (
            httpx2.post(f"{service.url}/api/v1/campaigns", json=body, headers=headers, timeout=None).status_code == 200
        )
    assert slurm.queue() == queue

    assert lab.json("cancel", "a")[0]["arm"]["state"] == "stopping"
    assert list(slurm.queue().values()) == ["RUNNING"]
    until(lambda: lab.events("stopping"), "the supervisor to see the request")
    lab.lift("pause-4")
    assert lab.wait("cancelled")["update"] == 4
    assert (lab.checkpoints(), lab.outcomes(), slurm.queue()) == ([4], ["cancelled"], {})

    assert "trainonce resume" in lab.submit().out
    assert slurm.queue() == {}
    lab.cli("resume", "a")
    lab.wait()
    assert lab.trained() == list(range(1, 11))


def test_slurm_grants_what_was_asked_and_the_dry_run_shows_the_very_script(lab, slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "high")
    resources = {"gpus": 2, "cpus": 3, "memory": "2g", "time": "61s", "partition": "low", "sbatch": ["--comment='a b'"]}
    lab.campaign(command="echo devices=$CUDA_VISIBLE_DEVICES cpus=$SLURM_CPUS_PER_TASK", resources=resources)
    planned = lab.json("submit", lab.file, "--dry-run")["arms"][0]
    assert any("SBATCH_PARTITION" in note for note in planned["notes"])
    assert (slurm.queue(), lab.json("status"), (lab.project / "runs").exists()) == ({}, [], False)

    lab.submit()
    shown = lab.wait()

    job = slurm.job(lab.allocations()[0]["job_id"])
    granted = [job[key] for key in ("Partition", "TimeLimit", "MinMemoryNode", "NumCPUs", "Requeue")]
    assert granted == ["low", "00:02:00", "2G", "3", "0"]
    assert "devices=0,1 cpus=3" in lab.cli("logs", "a").out
    script = Path(shown["directory"], "attempt-1/allocations/0001/job.sh").read_text()
    (spare,) = (lab.home / "records").iterdir()
    expected = planned["script"].replace("TOKEN", job["JobName"].removeprefix("a."))
    assert script == expected.replace("records/ARM", f"records/{spare.name}")
    assert "--signal" not in script
    assert lab.show(lab.allocations()[0]["job_id"])["name"] == "a"


def test_a_refused_job_fails_the_arm_in_slurms_words_and_amend_repairs_it(lab, slurm):
    arms = {"a": {"resources": {"partition": "nowhere"}}, "b": {"seed": 1, "resources": {"memory": "900G"}}}
    lab.tally(total=3, arms=arms)
    said = lab.submit(expect=1)
    for arm, words in {"a": "Invalid partition name", "b": "Memory specification can not"}.items():
        assert (words in said.out, said.err, words in lab.show(arm)["reason"]) == (True, "", True)

    lab.cli("amend", "a", "--set", "resources.partition=null")
    assert (lab.show()["state"], slurm.queue()) == ("failed", {})
    lab.cli("resume", "a")
    lab.wait()


def test_amended_resources_replace_the_standby_and_leave_the_running_job(lab, slurm):
    lab.tally(total=4, resources={"time": "5m"})
    lab.plant("pause-2")
    lab.submit()
    lab.reached("pause-2")

    lab.cli("amend", "a", "--set", "resources.time=7m")

    running, replaced, standby = lab.allocations()
    assert replaced["outcome"] == "unused"
    assert slurm.queue() == {running["job_id"]: "RUNNING", standby["job_id"]: "PENDING"}
    assert slurm.job(standby["job_id"])["TimeLimit"] == "00:07:00"
    assert slurm.job(standby["job_id"])["Dependency"].startswith(f"afterany:{running['job_id']}")


def test_without_a_time_the_deadline_is_the_limit_that_slurm_grants(lab, slurm):
    slurm.run("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=1")
    lab.tally(total=10**6, pace=0.05, resources={"partition": "short"}, stop={"margin": "57s"})
    lab.submit()

    until(lab.outcomes, "the first chunk to end")

    assert lab.outcomes()[0] == "time_limit"
    assert lab.allocations()[0]["reason"].startswith("Saved update")


def test_names_and_folders_full_of_metacharacters_stay_text(lab, slurm):
    name = "lr=3e-4 $(touch pwned) %j|é'#"
    lab.tally(total=2, root=str(lab.folder / "my runs %x;"), arms={name: {}})
    lab.submit()

    shown = lab.wait(arm=name)

    assert os.path.basename(shown["directory"]) == name
    assert "is job" in lab.cli("logs", name, "--supervisor").out
    assert not list(lab.folder.rglob("pwned"))


def test_arms_take_turns_under_max_running_with_no_command_run(lab, slurm):
    arms = {name: {"seed": seed} for seed, name in enumerate("abc")}
    mark = f"echo {{{{arm}}}} >>{lab.notes}/marks"
    lab.campaign(
        command=f"{mark}; until [ -e {lab.notes}/go ]; do sleep 0.1; done; {mark}", policy={"max_running": 1}, arms=arms
    )
    lab.submit()
    assert lab.show("b")["reason"] == "Waiting for its turn (policy.max_running is 1)."
    until((lab.notes / "marks").exists, "the first arm")

    lab.process("cancel", "c/a")
    until(lambda: "b" in (lab.notes / "marks").read_text(), "the cancelled arm to pass its turn on")
    lab.plant("go")

    until(lambda: (lab.notes / "marks").read_text().count("c") == 2, "the last arm")
    assert (lab.notes / "marks").read_text().split() == list("abbcc")
