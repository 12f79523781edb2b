import pytest

from orchestrator.errors import SpecError
from orchestrator.model.resources import Resources, for_one_task


@pytest.mark.parametrize(
    ("resources", "option", "sent"),
    [
        ({"gpus": 4}, "--gpus-per-task=1", ["--gpus-per-node=4"]),
        ({"gpus": 4}, "--gpus-per-task 4 --exclusive", ["--gpus-per-node=4 --exclusive"]),
        ({"ranks": 4}, "--gpus-per-task=h100:1", ["--gpus-per-node=h100:4"]),
        ({"gpus": 4, "gpu_type": "a100"}, "-G4", ["--gpus-per-node=a100:4"]),
        ({"gpus": 4, "nodes": 2}, "--gpus=8", ["--gpus-per-node=4"]),
        ({"gpus": 4, "nodes": 2}, "--gpus=4", ["--gpus-per-node=4"]),
        ({"nodes": 2}, "--gpus=8", ["--gpus-per-node=4"]),
        ({"gpus": 2}, "--gres=tmpfs:10G", ["--gres=tmpfs:10G,gpu:2"]),
        ({"gpus": 2}, "--gpu-bind=single:1", []),
        ({"gpus": 2}, "--gres-flags=enforce-binding", ["--gres-flags=enforce-binding"]),
    ],
)
def test_an_option_for_gpus_gives_each_node_all_that_its_ranks_need(resources, option, sent):
    assert for_one_task([option], Resources(**resources), of_the_job=True) == sent


@pytest.mark.parametrize("option", ["--gpus-per-task=2", "--gpus=6", "--gpus-per-node=2", "--gres=gpu:a100:1"])
def test_one_that_contradicts_gpus_is_refused(arms, option):
    with pytest.raises(SpecError, match="does not come to the 4 on each node"):
        arms(f"{{campaign: c, command: x, resources: {{nodes: 2, gpus: 4, sbatch: ['{option}']}}, arms: {{a: }}}}")


def test_on_this_machine_an_arm_sees_only_the_gpus_that_it_asks_for(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    lab.campaign(
        command='echo "[${CUDA_VISIBLE_DEVICES-all}]"', arms={"a": {}, "b": {"seed": 1, "resources": {"gpus": 1}}}
    )
    assert "a: It asks for no GPU, so it will see none" in lab.submit().out
    lab.wait(), lab.wait(arm="b")
    assert [lab.cli("logs", arm).out for arm in "ab"] == ["[]\n", "[5]\n"]
