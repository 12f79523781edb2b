import re
import shutil

from lasting.test_how_to import commands_of, run
from support.waiting import until


def test_a_zero_2_arm_that_moves_twice_as_the_how_to_says_ends_with_the_bytes_of_an_unbroken_run(
    lab, laptop, two_slurms, launchers, examples, connect, monkeypatch
):
    for cluster in two_slurms:
        variables = {**launchers, "LD_PRELOAD": shutil.copy(launchers["LD_PRELOAD"], cluster.folder)}
        cluster.write(".bash_profile", "".join(f"export {name}={value}\n" for name, value in variables.items()))
    campaign = examples / "builtin/campaign.yaml"
    campaign.write_text(re.sub("updates: 100,", "updates: 20000,", campaign.read_text()).replace(": 20 ", ": 9999 "))
    monkeypatch.chdir(lab.folder)
    submit, there, back, *rest = (each for each in commands_of("work-from-a-laptop") if " cluster " not in each)
    session = connect()

    def trains_on(cluster, beyond):
        def update():
            (arm,) = session.status("slow-s1")
            assert arm.state != "failed", lab.story("slow-s1")
            return arm.cluster == cluster and arm.update > beyond and arm.update

        return until(update, f"training on {cluster}", timeout=300)

    def moved_at(command):
        return int(re.search(r"at update (\d+)", run(lab, [command]))[1])

    run(lab, [submit])
    trains_on("newton", 0)
    trains_on("leo", moved_at(there))
    trains_on("newton", moved_at(back))
    lab.end_soon(30, "slow-s1")
    run(lab, rest)

    shown = session.show("slow-s1")
    ran = [each for each in shown.attempts[0].allocations if each.last_update]
    assert [each.first_update for each in ran] == [1, *(each.last_update + 1 for each in ran[:-1])]
    assert len(ran) >= 3
    unbroken = {"cluster": "local", "until": shown.update, "campaign": "unbroken"}
    session.submit(campaign, "slow-s1", set=unbroken, duplicate="to compare")
    session.wait("unbroken")
    session.export("unbroken", out="unbroken")
    assert (lab.folder / "weights/model.safetensors").read_bytes() == (
        lab.folder / "unbroken/model.safetensors"
    ).read_bytes()
