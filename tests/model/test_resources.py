import pytest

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
