import json

import pytest


def submit(lab, *options, expect=0, until=None, **trainer):
    lab.write("corpus.txt", "x" * 641)
    lab.campaign(trainer={"data": "corpus.txt", "schedule": {"updates": 10}, **trainer}, until=until)
    said = lab.submit("--dry-run", *options, expect=expect)
    return said.out + said.err


def test_the_published_epoch_comes_out(lab):
    lab.write("episodes.jsonl", '{"text": "x"}\n' * 30_815)
    trainer = {"data": "episodes.jsonl", "schedule": {"updates": 7704, "warmup": 232}, "batch": {"accumulation": 4}}
    lab.campaign(trainer=trainer, resources={"ranks": 2}, until="1 epoch")

    assert lab.json("submit", lab.file, "--dry-run")["arms"][0]["until"] == 3852
    refused = lab.submit("--set", "until=null", expect=2).err
    assert (
        "30,815 samples at a global batch of 8 make 3,852 updates an epoch, and updates 1 to 7704 need 2 epochs"
        in refused
    )
    assert "2.00 times" in lab.submit("--dry-run", "--set", "until.epochs=2", "--set", "trainer.epochs=2").out


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        (
            {"data": ["corpus.txt", {"path": "corpus.txt", "start": 5, "epochs": 0.5}]},
            "stage 2 would run out after update 9",
        ),
        ({"data": ["corpus.txt", "corpus.txt"]}, "Give each after the first a `start`"),
        ({"data": "bad.jsonl"}, "bad.jsonl:3: This is not a line of JSON"),
        ({"data": "bad.jsonl"}, "bad.jsonl:4: The record has none of `text`"),
        ({"data": "bad.jsonl"}, "bad.jsonl:5: None of its replies has the role `assistant`"),
        ({"data": "bad.jsonl"}, "bad.jsonl:6: It has the token 999"),
        ({"data": "bad.jsonl", "model": {"factory": "a:b", "context": 8}}, "bad.jsonl:3: This is not a line of JSON"),
        ({"model": {"factory": "a:b", "context": 128}}, "would run out after update 5"),
        ({"deepspeed": {"zero_optimisation": {}}}, "did you mean zero_optimization?"),
        ({"deepspeed": {"bfloat16": {"enabled": True}}}, "and precision makes it false"),
        ({"model": {"factory": "a:b", "context": 8}, "batch": {"pack": True}}, "batch.pack needs a gpt or hf model"),
        ({"compile": "max-autotune"}, "expected `auto`, `true` or `false`"),
        ({"data": "odd.bin"}, "no whole number of uint16"),
        ({"validation": "gone.txt"}, "gone.txt cannot be read"),
        ({"model": {"hf": "./nowhere"}}, "has no config.json"),
        ({"model": {"hf": "gpt2", "factory": "a:b"}}, "only one of"),
        ({"schedule": {"updates": 10, "kind": "wsd", "warmup": 6, "decay": 6}}, "longer than the schedule"),
        (
            {"deepspeed": {"gradient_accumulation_steps": 4}},
            "gradient_accumulation_steps is 4, and batch.accumulation makes it 1",
        ),
        ({"deepspeed": {"zero_optimization": {"stage": 3}, "scheduler": {}}}, "makes it 2; remove scheduler"),
    ],
)
def test_what_cannot_train_is_refused_at_submit(lab, trainer, words):
    chat = json.dumps({"messages": [{"role": role, "content": "a"} for role in ("human", "gpt")]})
    lab.write("bad.jsonl", '{"text": "a"}\n\n{"text": \n{"body": "b"}\n' + chat + '\n{"tokens": [999]}')
    lab.write("odd.bin", "x" * 999)
    assert words in submit(lab, expect=2, **trainer)


def test_a_manifest_gives_the_type_of_the_tokens_and_the_vocabulary(lab):
    lab.write("data/train.bin", "x" * 4 * 641)
    lab.write("data/manifest.json", json.dumps({"dtype": "uint32", "vocabulary": 70_000, "files": {"train.bin": {}}}))
    assert "train.bin has 10 samples" in submit(lab, data="data/train.bin")
    assert "holds uint32" in submit(lab, expect=2, data=[{"path": "data/train.bin", "dtype": "uint16"}])
    assert "SOME FILES ARE READ AS BYTES" in submit(lab, data="data/train.bin", validation="corpus.txt")
    assert "a vocabulary of 70000, and the model 300" in submit(
        lab, expect=2, data="data/train.bin", model={"gpt": {"vocabulary": 300}}
    )


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('\ufeff{"dtype": "uint32", "vocabulary": "70000", "files": {"train.bin": {}}}', 0, "has 10 samples"),
        ('{"dtype": "uint32", "vocabulary": "many", "files": {"train.bin": {}}}', 2, "manifest.json: vocabulary: "),
        ('{"dtype": "uint32", "vocabulary": 70000, "fil', 2, "manifest.json: This is not valid JSON"),
        ("", 2, "manifest.json: This is not valid JSON"),
        ('{"shard": "train.bin"}\n{"shard": "other.bin"}\n', 0, "has 20 samples"),
    ],
)
def test_a_damaged_manifest_is_refused_and_another_tools_is_passed_over(lab, text, status, words):
    lab.write("data/train.bin", "x" * 4 * 641)
    lab.write("data/manifest.json", text)
    assert words in submit(lab, expect=status, data="data/train.bin")


def test_text_for_a_hub_model_and_a_model_that_is_not_pinned_are_remarked_on(lab):
    said = submit(lab, model={"hf": {"name": "some/model", "context": 64}})
    assert all(words in said for words in ("IS READ AS BYTES", "trainer.model.revision"))


def test_what_changes_no_weight_is_no_science_and_a_factorys_code_is(lab):
    def digest(**trainer):
        return json.loads(submit(lab, "--json", **trainer))["arms"][0]["digest"]

    assert digest() == digest(workers=2, tensorboard=True, epochs=3) != digest(optimizer={"clip": 0})
    for name in ("same.txt", "same.json"):
        lab.write(name, '{"text": "so that there is enough of it for ten samples, as bytes too"}\n' * 10)
    assert digest(data="same.txt") != digest(data="same.json")
    lab.write("task.py", "def build(): ...")
    before = digest(model={"factory": "task:build"})
    lab.write("task.py", "def build(): ...  # changed")
    assert digest(model={"factory": "task:build"}) != before
