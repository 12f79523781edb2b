"""Every key, default and setting that a manual has shown still means what it did."""

import json

import pytest
from manual import reference
from manual.pages import blocks
from ruamel.yaml import YAML

# Arms that between them use every key and every word. Entries are only ever added.
EVERY_KEY = r"""
include: [common.yaml]
campaign: shown
cluster: newton
root: runs
arms:
  script:
    code: .
    command: python3 train.py {{params.lr}} {{inputs.data}} {{render.config}} {{resume_args}}
    launch: rank
    params: {lr: 1e-4}
    seeds: [1, 2]
    inputs: {data: text.txt, large: {path: tokens.bin, check: sizes}}
    until: 10_000
    env: {MODE: fast}
    setup: [module load cuda]
    exports: {WANDB_MODE: disabled}
    wrap: env
    gate: [python3, train.py]
    after: {command: "echo {{checkpoint}}", resources: {gpus: 1, time: 30m}}
    hook: false
    resume_args: --resume {{checkpoint}}
    render: {config: config.yaml}
    links: {saves: "{{output}}"}
    resources:
      {nodes: 2, gpus: 2, gpu_type: a100, ranks: 2, cpus: 16, memory: 512G, time: "1-04:00:00", time_min: 2h30m,
       shorten: false, partition: gpu, account: lab, qos: long, sbatch: [--exclusive], srun: [--cpu-bind=none],
       omit: [--no-requeue]}
    checkpoints:
      {every: 250, first: 50, keep: 3, pin: [100], path: "saves/v*/iter_{update:07d}", require: [done],
       latest: {current.txt: "{update} {name} {path}"}}
    stop: {by: "signal:USR1", margin: 5m}
    watch: {update: 'step (?P<update>\d+)', fail: [out of luck, going on cold]}
    policy: {max_failures: 5, max_running: 2, start_within: 1h, hang_after: never, on_mismatch: warn}
  words:
    command: [python3, train.py]
    seed: 3
    after: echo done
    checkpoints: {every: auto, keep: all}
    stop: {by: "file:STOP"}
    resources: {queue_ahead: 2h, alternatives: [{partition: h100, gpus: 1}, {qos: short, time: 4h}]}
  gpt:
    until: 2 epochs
    trainer:
      model: {gpt: {layers: 1, width: 8, heads: 2, context: 8, dropout: 0.1, vocabulary: 300}}
      data: [{path: tokens.bin, dtype: uint32, shuffle: false}, {path: records.jsonl, field: body, start: 2, epochs: 9}]
      epochs: 9
      validation: {path: tokens.bin, dtype: uint32, field: body, every: 5, samples: 2}
      optimizer: {name: adamw, lr: 1e-3, betas: [0.8, 0.9], eps: 1e-6, weight_decay: 0, clip: 0, offload: true}
      schedule: {kind: wsd, updates: 12, warmup: 2, decay: 2, min_ratio: 0}
      batch: {micro: 2, accumulation: 2, coalesce: true, pack: true}
      compile: true
      precision: bf16
      deepspeed: {zero_optimization: {reduce_bucket_size: 1000}}
      deterministic: false
      background_saves: false
      activation_checkpointing: true
      workers: 2
      tensorboard: true
  hf:
    trainer:
      model: {hf: some/model, revision: main, context: 8, options: {use_cache: false}, pretrained: false}
      data: text.txt
      validation: text.txt
      optimizer: {name: muon, momentum: 0.9, adamw_lr: 1e-4}
      schedule: {kind: linear, updates: 2}
  factory:
    trainer: {model: {factory: "train:build", options: {width: 8}}, schedule: {kind: constant, updates: 2}}
  trunk:
    command: python3 train.py {{params.lr}}
    grid: {lr: [1e-4, 3e-4]}
    until: 20
    evaluate: {command: "python3 train.py {{checkpoint}} {{update}} {{result}}", every: 5, resources: {gpus: 1}}
    checkpoints: {best: {metric: accuracy, mode: max}}
    policy: {max_gpu_hours: 0.5}
    tags: [paper, 2026]
    note: The stable part.
  cooldown:
    command: python3 train.py {{params.lr}} --decay
    grid: {params.lr: [3e-4]}
    from: trunk@8
    until: 10
    evaluate: python3 train.py {{checkpoint}} {{result}}
    checkpoints: {best: {metric: loss, mode: min}}
  skipping:
    trainer: {data: {path: text.txt, skip: [[2, 3]]}, model: {gpt: {context: 8}}, schedule: {updates: 4}}
"""
CLUSTERS = """
newton:
  {scheduler: local, template: generic, root: other, resources: {time: 24h}, setup: [":"], exports: {A: b}, wrap: env}
"""
LEAST = {
    "script": "{command: python3 train.py, inputs: {data: text.txt}}",
    "trainer": "{trainer: {data: text.txt, validation: text.txt, schedule: {updates: 2}}}",
}
DEFAULTS = {
    "script": """
        command: python3 train.py
        inputs: {data: {path: text.txt, check: content}}
        root: runs
        code: .
        launch: node
        seed: 0
        hook: true
        resources: {nodes: 1, gpus: 0, shorten: true, queue_ahead: auto}
        checkpoints: {keep: auto}
        stop: {by: checkpoint, margin: auto}
        policy: {max_failures: 3, start_within: auto, hang_after: auto, on_mismatch: fail}
    """,
    "trainer": """
        trainer:
          model: {gpt: {layers: 2, width: 64, heads: 4, context: 64, dropout: 0, vocabulary: 256}, pretrained: true}
          data: [{path: text.txt, start: 1, shuffle: true, field: text, dtype: uint16}]
          epochs: 1
          validation: {path: text.txt, every: 100, samples: 1024, field: text, dtype: uint16}
          optimizer:
            {name: adamw, lr: 3e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, offload: false, momentum: 0.95}
          schedule: {kind: cosine, updates: 2, warmup: 0, min_ratio: 0.1}
          batch: {micro: 1, accumulation: 1, coalesce: auto, pack: false}
          compile: auto
          precision: fp32
          deterministic: true
          background_saves: true
          activation_checkpointing: false
          workers: 0
          tensorboard: false
    """,
}
load = YAML(typ="safe").load


@pytest.fixture(autouse=True)
def _files(lab):
    lab.write("train.py", "def build(width): ...")
    lab.write("text.txt", "some text " * 50)
    lab.write("tokens.bin", "\0" * 4000)
    lab.write("records.jsonl", '{"body": "some text"}\n' * 8)
    lab.write("config.yaml", "lr: {{params.lr}}")
    lab.write("common.yaml", "params: {shared: 1}")
    lab.write("clusters.yaml", CLUSTERS)


def paths_in(value, path=""):
    for item in value if isinstance(value, list) else [value]:
        for key, inner in item.items() if isinstance(item, dict) else ():
            yield f"{path}{key}"
            yield from paths_in(inner, f"{path}{'NAME' if path == 'inputs.' else key}.")


def test_every_key_is_taken(lab):
    lab.write("campaign.yaml", EVERY_KEY)
    planned = lab.json("submit", lab.file, "--dry-run")["arms"]
    assert [(arm["name"], arm["until"]) for arm in planned] == [
        ("script-s1", 10_000),
        ("script-s2", 10_000),
        ("words", None),
        ("gpt", 5),
        ("hf", 2),
        ("factory", 2),
        ("trunk-lr=1e-4", 20),
        ("trunk-lr=3e-4", 20),
        ("skipping", 4),
        ("cooldown-lr=3e-4", 10),
    ]


def test_every_key_of_today_is_kept_above():
    file = load(EVERY_KEY)
    assert sorted(reference.keys().keys() - {*file, *paths_in(list(file["arms"].values()))}) == []


@pytest.mark.parametrize("kind", DEFAULTS)
def test_spelling_the_defaults_out_changes_nothing(lab, kind):
    lab.campaign(**load(LEAST[kind]))
    lab.submit("--hold")

    lab.campaign(**load(DEFAULTS[kind]))

    assert [(arm["new"], arm["action"]) for arm in lab.json("submit", lab.file, "--amend")["arms"]] == [(False, None)]


def test_every_template_and_every_cluster_of_the_manual_is_taken(lab):
    clusters = {
        name: keys for block in blocks("yaml", "how-to/describe-a-cluster.md") for name, keys in load(block).items()
    }
    clusters |= {name: {"template": name} for name in ("generic", "leonardo", "marenostrum5", "apptainer")}
    lab.write("clusters.yaml", json.dumps(clusters))
    arms = {name: {"cluster": name, "seed": number} for number, name in enumerate(clusters)}
    lab.campaign(command="python3 train.py", root="runs", exports={"IMAGE": "train.sif"}, arms=arms)
    assert [arm["cluster"] for arm in lab.json("submit", lab.file, "--dry-run")["arms"]] == list(clusters)


# TOKEN, HOST and ALLOWED_HOSTS take any text, and test_api.py uses them.
@pytest.mark.parametrize(
    "name", ["HOME", "DATABASE_URL", "URL", "PORT", "ALERTS", "LEASE_TTL", "POLL_INTERVAL", "LOCAL_CPUS"]
)
def test_a_setting_is_still_read(lab, monkeypatch, name):
    with monkeypatch.context() as changed:
        changed.setenv(f"TRAINONCE_{name}", str(lab.project / "text.txt"))
        assert f"TRAINONCE_{name}" in lab.cli("status", expect=2).err
