import codecs
import json

import pytest

from orchestrator.model.arm import ArmSpec
from orchestrator.spec.parsing.documents import read_document


def test_each_layer_beats_those_below_it_and_mappings_merge(lab, arms):
    lab.home.mkdir()
    (lab.home / "clusters.yaml").write_text("big: {template: generic, resources: {account: home, qos: home}}")
    lab.write("clusters.yaml", "big: {resources: {qos: beside, partition: cluster, cpus: 1, memory: 1G}}")
    lab.write("one.yaml", "resources: {partition: one, cpus: 2, gpus: 1}\ncluster: big")
    lab.write("two.yaml", "resources: {cpus: 3, gpus: 2, nodes: 2}")
    text = """
        include: [one.yaml, two.yaml]
        campaign: c
        command: train
        resources: {gpus: 4, nodes: 3, time: 1h}
        arms:
          a: {resources: {nodes: 5, time: 2h, memory: null}}
    """
    spec = arms(text, "resources.time=3h")["a"]

    assert spec.resources.model_dump(exclude_defaults=True) == {
        "account": "home",
        "qos": "beside",
        "partition": "one",
        "cpus": 3,
        "gpus": 4,
        "nodes": 5,
        "time": "3h",
    }
    assert spec.scheduler == "slurm"


def test_a_path_starts_from_the_file_that_holds_it(lab, arms, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(lab.folder / "scratch"))
    monkeypatch.setenv("HOME", str(lab.notes))
    data = lab.write("shared/data.txt", "x")
    lab.write("shared/common.yaml", "inputs: {near: data.txt, far: {path: '~', check: sizes}}")

    spec = arms("{include: shared/common.yaml, campaign: c, command: x, root: $SCRATCH/r, arms: {a: }}")["a"]

    assert (spec.inputs["near"].path, spec.inputs["far"].path) == (str(data), str(lab.notes))
    assert spec.directory == lab.folder / "scratch/r/c/a"


def test_seeds_name_their_arms_and_a_plain_seed_does_not(arms):
    specs = arms("{campaign: c, command: x, seeds: [1, 2], arms: {a: , b: {seed: 7}, c: {seeds: [3]}}}")
    assert {name: spec.seed for name, spec in specs.items()} == {"a-s1": 1, "a-s2": 2, "b": 7, "c-s3": 3}


def test_values_mean_what_was_typed(arms):
    text = """
        campaign: 2024
        command: [train, 1.10, true]
        env: {VERSION: 1.10, FLAG: no}
        params: {lr: 5e-6, day: 2026-01-31, none: null}
        resources: {time: 12:00:00, account: 007}
        arms: {01: }
    """
    spec = arms(text, "setup=echo a: b # c", "params.layers=[1, 2]", "arms.01.params.out={{output}}")["01"]

    assert (spec.campaign, spec.command, spec.env) == (
        "2024",
        ["train", "1.10", "true"],
        {"VERSION": "1.10", "FLAG": "no"},
    )
    assert spec.params == {"lr": 5e-6, "day": "2026-01-31", "none": None, "layers": [1, 2], "out": "{{output}}"}
    assert (spec.resources.time, spec.resources.account, spec.setup) == (43_200, "007", ["echo a: b # c"])
    assert ArmSpec.model_validate(json.loads(json.dumps(spec.stored()))).stored() == spec.stored()


def test_anchors_and_merge_keys_work(arms):
    specs = arms("{campaign: c, command: x, arms: {a: {params: &base {x: 1, y: 2}}, b: {params: {<<: *base, y: 3}}}}")
    assert specs["b"].params == {"x": 1, "y": 3}


def test_the_trainer_takes_typed_values_from_params(lab, arms):
    lab.write("corpus.txt", "x" * 100)
    text = """
        campaign: c
        inputs: {text: corpus.txt}
        trainer: {data: "{{inputs.text}}", optimizer: {lr: "{{params.lr}}"}, schedule: {updates: 9}, epochs: 9}
        arms: {a: {params: {lr: 1e-3}}}
    """
    spec = arms(text)["a"]
    assert (spec.trainer.optimizer.lr, spec.target, spec.snapshot) == (1e-3, 9, None)
    assert spec.trainer.data[0].path == str(lab.project / "corpus.txt")


@pytest.mark.parametrize(
    "data",
    [
        "a: é😀\r\nb: [1]\r\n".encode(),
        codecs.BOM_UTF8 + "a: é😀\nb: [1]".encode(),
        "a: é😀\nb: [1]".encode("utf-16"),
        json.dumps({"a": "é😀", "b": [1]}, indent="\t").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "json with tabs"],
)
def test_files_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read_document(tmp_path / "file").plain() == {"a": "é😀", "b": [1]}
