import shutil

import pytest

BASE = """
    campaign: c
    command: python -m pkg.train --config={{params.config}} run.sh {{inputs.data}} {{render.cfg}}
    params: {config: conf/a.yaml}
    inputs: {data: data.txt}
    render: {cfg: cfg.txt}
    env: {A: 1}
    arms: {a: }
"""


@pytest.fixture
def digest(lab, arms):
    for name in ("pkg/train.py", "pkg/helper.py", "conf/a.yaml", "run.sh", "data.txt", "cfg.txt"):
        lab.write(name, name)
    return lambda *overrides, **options: arms(BASE, *overrides, **options)["a"].digest


@pytest.mark.parametrize("change", ["seed=1", "params.new=1", "env.A=2", "command=python other.py"])
def test_these_keys_are_science(digest, change):
    assert digest(change) != digest()


@pytest.mark.parametrize("name", ["pkg/train.py", "conf/a.yaml", "run.sh", "data.txt", "cfg.txt"])
def test_the_contents_of_inputs_and_of_named_files_are_science(lab, digest, name):
    before = digest()
    lab.write(name, name.upper())
    assert digest() != before


@pytest.mark.parametrize(
    "change",
    [
        "campaign=d",
        "root=elsewhere",
        "setup=module load x",
        "resources.gpus=8",
        "until=5",
        "checkpoints.every=3",
        "seed=0",
    ],
)
def test_these_keys_are_not(digest, change):
    assert digest(change) == digest()


@pytest.mark.parametrize(
    ("form", "one", "other"),
    [
        ("params.x={}", "1e-4", "0.0001"),
        ("params.x={}", "0.10", "0.1"),
        ("params.x={}", "3.10", "'3.10'"),
        ("command=run {}", "{{ params.config }}", "{{params.config}}"),
        ("env.X={}", "a{{ seed }}", "a{{seed}}"),
        ("env.HF_TOKEN={}", "old", "new"),
        ("env.HF_TOKEN={}", "added", "null"),
        ("env.WANDB_API_KEY={}", "0123abcd", "4567ef89"),
        ("env.MY_TOKEN={}", "first-secret", "second-secret"),
        ("env.DB=pg://me:{}@db/runs", "old", "new"),
        ("params.hub_token={}", "old", "new"),
        ("command=HF_TOKEN={} run", "old", "new"),
        ("command=run --push --hub_token {} --lr 1", "old", "new"),
        ("command=[run, --api-key, {}]", "old", "new"),
        ("command=run --login {}", f"hf_{'a' * 34}", f"hf_{'b' * 34}"),
    ],
)
def test_these_are_one_experiment(digest, form, one, other):
    assert digest(form.format(one)) == digest(form.format(other))


@pytest.mark.parametrize(
    ("form", "one", "other"),
    [
        ("params.x={}", "3.10", "3.1"),
        ("params.x={}", "0123456", "123456"),
        ("env.EOS_TOKEN={}", "</s>", "<eos>"),
        ("env.PAD_TOKEN={}", "padding", "nothing"),
        ("env.MAX_TOKENS={}", "100000", "200000"),
        ("env.TEXT_KEY={}", "chosen_response_v1", "chosen_response_v2"),
        ("env.DB=pg://me:same@{}/runs", "one", "other"),
        ("command=run --tokenizer {}", "gpt2-medium", "gpt2-large"),
        ("command=run --pad_token_id {}", "502560", "502570"),
        ("command=run --use_auth_token {}", "true", "false"),
        ("command=run --num_pass {}", "1", "2"),
    ],
)
def test_these_are_two_though_they_look_alike_or_like_secrets(digest, form, one, other):
    assert digest(form.format(one)) != digest(form.format(other))


def test_neither_spaces_in_a_placeholder_nor_a_token_in_a_render_file_are_science(lab, digest):
    lab.write("cfg.txt", "seed: {{seed}}\nhf_token: old\n")
    before = digest()
    lab.write("cfg.txt", "seed: {{ seed }}\nhf_token: new\n")
    assert digest() == before


def test_nor_are_locations_and_unnamed_files(lab, digest):
    before = digest()
    lab.write("pkg/helper.py", "edited")
    shutil.copytree(lab.project, lab.folder / "copy")
    assert digest(name="../copy/campaign.yaml") == before


def test_a_folder_counts_by_content_or_by_sizes(lab, arms):
    def digests(text):
        lab.write("data/part/0", text)
        specs = arms(
            "{campaign: c, command: x, arms: {a: {inputs: {d: data}}, b: {inputs: {d: {path: data, check: sizes}}}}}"
        )
        return specs["a"].digest, specs["b"].digest

    first, shuffled, longer = digests("abc"), digests("cba"), digests("abcd")
    assert (first[0] != shuffled[0], first[1] == shuffled[1], first[1] != longer[1]) == (True, True, True)


def test_the_digest_of_an_unchanged_file_never_changes(lab, arms):
    """If this fails, every stored arm would look like another experiment."""
    lab.write("corpus.txt", "x" * 100)
    text = "{campaign: c, trainer: {data: corpus.txt, schedule: {updates: 9}, precision: fp32, epochs: 9}, arms: {a: }}"
    assert arms(text)["a"].science == {
        "seed": 0,
        "trainer": {"data": [{}], "schedule": {"updates": 9}},
        "inputs": {"trainer.data[0]": "09ecb6ebc8bcefc733f6f2ec44f791abeed6a99edf0cc31519637898aebd52d8"},
    }
    assert arms(text)["a"].digest == "0caf3a8d7dd24557338c4badb0b696489ff15f41bef4d8de41ff69ac33f04a17"
